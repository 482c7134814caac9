"""lorakit preview: what would be learned, before any weights load."""

import itertools
import json
import logging
import os
import sys
from collections import Counter, deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lorakit.commands import command
from lorakit.console import harmless, shows_results
from lorakit.display.terminal import show_preview, show_replaced
from lorakit.recipe import Data, Recipe
from lorakit.recipe_file import load_recipe
from lorakit.results import PreviewResult

if TYPE_CHECKING:
    from lorakit.data.dataset import TokenizedData
    from lorakit.data.records import Conversation, Example
    from lorakit.data.tokenizer import SafeTokenizer

logger = logging.getLogger(__name__)


@command
def preview(source: Data | None = None, **settings: Any) -> PreviewResult:
    """Read, tokenize and cache the data, and show what will be learned. Loads no weights.

    Args:
        source: A recipe, or a data file to read on defaults.
        **settings: Recipe keys, which win over the recipe's.
    """
    recipe = load_recipe(source, settings)
    data, inherited = _prepare(recipe)
    _log(data.notices)
    if shows_results():
        examples, tokenizer = data.train.dataset, data.template.tokenizer
        show_preview(
            data.overview(),
            data.train.lengths.tolist(),
            lambda index: [
                spans(side, tokenizer) for side in (examples[index], examples[index].get("rejected")) if side
            ],
        )
        if data.summary.scrubbed:
            show_replaced(_replaced_values(recipe, inherited))
    return data.overview()


def print_records(source: str | os.PathLike[str] | None = None, **settings: Any) -> None:
    """Print the training records as they were read, one JSON object a line. Needs no model."""
    from lorakit.data.detect import detect
    from lorakit.data.transforms import Reading, read

    spec = detect(recipe := load_recipe(source, settings))
    for conversation in read(spec.sources, Reading(spec, recipe)):
        print(*map(_json_line, _records(conversation, spec.format.name)), sep="\n")
    _log(spec.stats.notices(), spec.stats.dropped)


def print_examples(source: str | os.PathLike[str] | None = None, **settings: Any) -> None:
    """Print every training example as the model gets it, one JSON object a line."""
    data, _ = _prepare(load_recipe(source, settings))
    _log(data.notices, data.dropped)
    for example in data.train.dataset:
        print(_json_line(_fields(example, data.template.tokenizer)))


def _fields(example: "Example", tokenizer: "SafeTokenizer") -> dict[str, Any]:
    return {
        "input_ids": example["input_ids"].tolist(),
        "loss_mask": example["loss_mask"].tolist(),
        "spans": [{"text": text, "learned": learned} for text, learned in spans(example, tokenizer)],
    } | ({"rejected": _fields(example["rejected"], tokenizer)} if "rejected" in example else {})


def spans(example: "Example", tokenizer: "SafeTokenizer") -> list[tuple[str, bool]]:
    """The example's text, with its special tokens spelled out, in runs that are learned or not."""
    tokens = zip(example["input_ids"].tolist(), example["loss_mask"].tolist(), strict=True)
    runs = itertools.groupby(tokens, key=lambda token: token[1])
    return [
        (tokenizer.decode((id_ for id_, _ in run), continues=place > 0), learned)
        for place, (learned, run) in enumerate(runs)
    ]


def _prepare(recipe: Recipe) -> tuple["TokenizedData", dict[str, Any]]:
    """With the settings that the model hands down."""
    from lorakit.data.prepare import prepare
    from lorakit.data.template import TemplateConfig
    from lorakit.model.files import find_model
    from lorakit.system.file_names import MANIFEST
    from lorakit.training.defaults import with_base

    model = find_model((recipe := with_base(recipe)).model)
    if not (model.adapter or (model.folder / MANIFEST).exists()):
        # A plain base has nothing more to check, and importing peft would cost 2 s and 100 MiB.
        return prepare(recipe, model.load_tokenizer(), model.position_limit, TemplateConfig()), {}

    from lorakit.adapter.open import open_saved
    from lorakit.adapter.trained_on import data_for, earlier_data, inherited_settings

    start = open_saved(recipe.model)
    return data_for(recipe, start, earlier_data(start)), inherited_settings(start.manifest)


def _replaced_values(recipe: Recipe, inherited: dict[str, Any]) -> Counter[tuple[str, str]]:
    """What scrubbing takes out. The data is read again, since the cache must not hold these."""
    from lorakit.data.detect import detect
    from lorakit.data.transforms import TRANSFORMS, Reading, scrub, transformed

    reading = Reading(detect(recipe, inherited), recipe)
    transforms = TRANSFORMS[reading.spec.format.holds]
    deque(transformed(reading, transforms[: transforms.index(scrub) + 1]), 0)
    return reading.replaced or Counter()


def _records(conversation: "Conversation", format_name: str) -> list[dict[str, Any]]:
    if format_name in ("lines", "text"):
        return [{"text": text} for text in conversation.contents]
    if format_name == "pairs" and conversation.is_pair:
        names = ("system", "prompt", "completion")[-len(conversation.messages) :]
        records: list[dict[str, Any]] = [dict(zip(names, conversation.contents, strict=True))]
    else:
        records = [
            {"speaker": m.alias or m.role, "text": m.content, **(m.extras or {})}
            for m in conversation.messages
        ]
    if conversation.rejected:
        records[-1]["rejected"] = "\n\n".join(m.content for m in conversation.rejected if m.train)
    return records


def _log(notices: list[str], dropped: Mapping[str, int] | None = None) -> None:
    from lorakit.data.records import drops

    for notice in [*notices, *drops(dropped or {})]:
        logger.info(notice)


def _json_line(record: dict[str, Any]) -> str:
    """Readable where that is safe, and escaped where the terminal would obey or garble it."""
    line = json.dumps(record, ensure_ascii=False)
    unicode_out = (sys.stdout.encoding or "utf-8").lower() == "utf-8"
    return line if unicode_out and harmless(line) == line else json.dumps(record)
