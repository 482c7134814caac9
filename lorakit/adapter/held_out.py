"""The data that a stored model was trained on, or is to be measured on, read the way training read it."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from lorakit.adapter.stored import Stored
from lorakit.data.corpus import Corpus, Examples
from lorakit.data.prepare import prepare
from lorakit.errors import UserError
from lorakit.recipe import TokensSection
from lorakit.recipe_file import load_recipe

Notify = Callable[[str], None]
_COLUMNS = ("text_column", "prompt_column", "completion_column")


def held_out_examples(
    stored: Stored, data: str | os.PathLike[str] | None, reading: Mapping[str, Any], notify: Notify
) -> Examples:
    """All of `data`, or else what training held out. `reading` has data keys that win over training's."""
    if data is None:
        if reading:
            raise UserError(
                f"{next(iter(reading))} says how to read the data. Name the data too: --data FILE."
            )
        if held_out := _training_corpus(stored, notify, "Name the text to measure on with --data FILE.").eval:
            return held_out
        raise UserError("Nothing was held out in training. Name the text to measure on with --data FILE.")
    as_trained: dict[str, Any] = {}
    if stored.manifest:
        as_trained = {"format": stored.layout.format, "max_length": stored.manifest.max_length}
        if not reading.keys() & {"format", *_COLUMNS}:
            as_trained |= {
                key: value for key, value in stored.manifest.section("data").items() if key in _COLUMNS
            }
    corpus = _prepare(stored, {"data": {**as_trained, **reading, "train": data, "eval_fraction": 0}})
    for message in [
        *corpus.notices,
        *(f"Dropped: {why}: {count:,}" for why, count in corpus.dropped.items()),
    ]:
        notify(message)
    return corpus.train


def training_examples(stored: Stored, notify: Notify) -> Examples:
    return _training_corpus(stored, notify, "Memorization can only be measured where that data is.").train


def _training_corpus(stored: Stored, notify: Notify, advice: str) -> Corpus:
    folder = stored.source.named_folder
    if not (stored.manifest and (data := stored.manifest.section("data"))):
        raise UserError(f"{folder} does not say what it was trained on. {advice}")
    as_trained = {"format": stored.layout.format, "max_length": stored.manifest.max_length}
    try:
        corpus = _prepare(
            stored, {"data": data | as_trained, "train.seed": stored.manifest.section("train").get("seed", 0)}
        )
    except UserError as error:
        raise UserError(f"Cannot read the data that {folder} was trained on. {error} {advice}") from error
    if corpus.fingerprint != stored.manifest.data_fingerprint:
        notify("The data has changed since training, so what is held out now may have been trained on.")
    return corpus


def _prepare(stored: Stored, settings: Mapping[str, Any]) -> Corpus:
    recipe = load_recipe(None, settings)
    return prepare(
        recipe.data,
        TokensSection(),
        stored.tokenizer,
        seed=recipe.train.seed,
        position_limit=stored.source.position_limit,
        inherited_tokens=stored.layout.tokens,
    )
