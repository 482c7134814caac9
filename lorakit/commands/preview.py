"""lorakit preview: what would be learned, before any weights load."""

import itertools
import json
import os
import sys
from collections import Counter
from typing import TYPE_CHECKING, Any

from lorakit.commands import command
from lorakit.console import harmless, notice, shows_results
from lorakit.display.preview import show_preview, show_replaced
from lorakit.recipe import Recipe
from lorakit.recipe_file import load_recipe
from lorakit.results import PreviewResult
from lorakit.rows import Data

if TYPE_CHECKING:
    from lorakit.data.dataset import TokenizedData
    from lorakit.data.records import Example
    from lorakit.data.tokenizer import SafeTokenizer


@command
def preview(source: Data | None = None, **settings: Any) -> PreviewResult:
    """Read, tokenize and cache the data, and show what will be learned. Loads no weights.

    Args:
        source: A recipe, or a data file to read on defaults.
        **settings: Recipe keys, which win over the recipe's.
    """
    from lorakit.privacy.values import replaced_values

    recipe = load_recipe(source, settings)
    data = _prepare(recipe)
    notice(*data.notices)
    if shows_results():
        examples, tokenizer = data.train.dataset, data.template.tokenizer
        show_preview(
            data.overview(),
            data.train.lengths.tolist(),
            lambda index: [
                spans(side, tokenizer) for side in (examples[index], examples[index].get("rejected")) if side
            ],
        )
        if data.chat and data.chat.replaced:
            show_replaced(replaced_values(recipe))
    return data.overview()


def print_records(source: str | os.PathLike[str] | None = None, **settings: Any) -> None:
    """Print the training records as they were read, one JSON object a line. Needs no model."""
    from lorakit.data.formats import open_data
    from lorakit.data.tally import Tally

    data, tally = load_recipe(source, settings).data, Tally()
    format_, sources = open_data(data, tally)
    for record in format_.records(sources, data, tally):
        print(*map(_json_line, format_.as_json(record)), sep="\n")
    notice(*tally.notices(), *tally.drops())


def print_examples(source: str | os.PathLike[str] | None = None, **settings: Any) -> None:
    """Print every training example as the model gets it, one JSON object a line."""
    from lorakit.data.tally import Tally

    data = _prepare(load_recipe(source, settings))
    notice(*data.notices, *Tally(dropped=Counter(data.dropped)).drops())

    def fields(example: Any) -> dict[str, Any]:
        shown = [
            {"text": text, "learned": learned} for text, learned in spans(example, data.template.tokenizer)
        ]
        return {
            "input_ids": example["input_ids"].tolist(),
            "loss_mask": example["loss_mask"].tolist(),
            "spans": shown,
        } | ({"rejected": fields(example["rejected"])} if "rejected" in example else {})

    for example in data.train.dataset:
        print(_json_line(fields(example)))


def spans(example: "Example", tokenizer: "SafeTokenizer") -> list[tuple[str, bool]]:
    """The example's text, with its special tokens spelled out, in runs that are learned or not."""
    tokens = zip(example["input_ids"].tolist(), example["loss_mask"].tolist(), strict=True)
    runs = itertools.groupby(tokens, key=lambda token: token[1])
    return [
        (tokenizer.decode((id_ for id_, _ in run), continues=place > 0), learned)
        for place, (learned, run) in enumerate(runs)
    ]


def _prepare(recipe: Recipe) -> "TokenizedData":
    from lorakit.data.prepare import prepare
    from lorakit.data.template import TemplateConfig
    from lorakit.model.files import find_model
    from lorakit.system.file_names import JOURNAL, MANIFEST

    model = find_model(recipe.model)
    if not (model.adapter or (model.folder / MANIFEST).exists() or (model.folder / JOURNAL).exists()):
        # A plain base has nothing more to check, and importing peft would cost 2 s and 100 MiB.
        return prepare(recipe, model.load_tokenizer(), model.position_limit, TemplateConfig())

    from lorakit.adapter.open import open_saved
    from lorakit.adapter.trained_on import earlier_data

    start = open_saved(recipe.model)
    return prepare(
        recipe,
        start.tokenizer,
        start.source.position_limit,
        start.template_config,
        earlier=earlier_data(start),
    )


def _json_line(record: dict[str, Any]) -> str:
    """Readable where that is safe, and escaped where the terminal would obey or garble it."""
    line = json.dumps(record, ensure_ascii=False)
    unicode_out = (sys.stdout.encoding or "utf-8").lower() == "utf-8"
    return line if unicode_out and harmless(line) == line else json.dumps(record)
