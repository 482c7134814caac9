"""The data that a stored model was trained on, or is to be measured on, read the way training read it."""

import os
from collections.abc import Mapping
from typing import Any

from lorakit.adapter.manifest import Manifest
from lorakit.adapter.saved import Stored
from lorakit.data.corpus import Corpus, Examples
from lorakit.data.prepare import prepare
from lorakit.data.template import Template
from lorakit.errors import UserError
from lorakit.recipe.keys import Recipe, TokensSection
from lorakit.recipe.load import load_recipe
from lorakit.system.text_file import Notify

COLUMNS = ("text_column", "prompt_column", "completion_column", "speaker_column")


def held_out_examples(
    stored: Stored, data: str | os.PathLike[str] | None, reading: Mapping[str, Any], notify: Notify
) -> tuple[Examples, Template]:
    """All of `data`, or else what training held out. `reading` has data keys that win over training's."""
    if data is None:
        if reading:
            raise UserError(
                f"{next(iter(reading))} says how to read the data. Name the data too: --data FILE."
            )
        corpus = _training_corpus(stored, notify, "Name the text to measure on with --data FILE.")
        if corpus.eval:
            return corpus.eval, corpus.template
        raise UserError("Nothing was held out in training. Name the text to measure on with --data FILE.")
    as_trained: dict[str, Any] = {}
    if stored.manifest:
        as_trained = {"format": stored.layout.format, "max_length": stored.manifest.max_length}
        if not reading.keys() & {"format", *COLUMNS}:
            as_trained |= {
                key: value for key, value in stored.manifest.section("data").items() if key in COLUMNS
            }
    keys = {**as_trained, **reading, "train": data, "eval_fraction": 0}
    chat = stored.manifest.section("chat") if stored.manifest and keys["format"] == "chat" else {}
    corpus = _prepare(stored, load_recipe(None, {"data": keys, "chat": chat}))
    for message in [
        *corpus.notices,
        *(f"Dropped: {why}: {count:,}" for why, count in corpus.dropped.items()),
    ]:
        notify(message)
    return corpus.train, corpus.template


def training_examples(stored: Stored, notify: Notify) -> Examples:
    return _training_corpus(stored, notify, "Memorization can only be measured where that data is.").train


def training_recipe(manifest: Manifest) -> Recipe:
    """The keys that decide the data, with nothing left to guess."""
    data = manifest.section("data") | {"format": manifest.template.format, "max_length": manifest.max_length}
    seed = manifest.section("train").get("seed", 0)
    return load_recipe(None, {"data": data, "chat": manifest.section("chat"), "train.seed": seed})


def data_has_changed(stored: Stored) -> bool:
    manifest = stored.manifest
    try:
        return (
            not manifest
            or _prepare(stored, training_recipe(manifest)).fingerprint != manifest.data_fingerprint
        )
    except UserError:
        return True


def _training_corpus(stored: Stored, notify: Notify, advice: str) -> Corpus:
    folder = stored.source.named_folder
    if not (stored.manifest and stored.manifest.section("data").get("train")):
        raise UserError(f"{folder} does not say what it was trained on. {advice}")
    try:
        corpus = _prepare(stored, training_recipe(stored.manifest))
    except UserError as error:
        raise UserError(f"Cannot read the data that {folder} was trained on. {error} {advice}") from error
    if corpus.fingerprint != stored.manifest.data_fingerprint:
        notify("The data has changed since training, so what is held out now may have been trained on.")
    return corpus


def _prepare(stored: Stored, recipe: Recipe) -> Corpus:
    return prepare(
        recipe.data,
        TokensSection(),
        stored.tokenizer,
        seed=recipe.train.seed,
        position_limit=stored.source.position_limit,
        chat=recipe.chat,
        inherited=stored.layout,
        trained=True,
    )
