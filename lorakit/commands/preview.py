"""lorakit preview: what would be learned, before any weights load."""

import json
import os
import sys
from collections import Counter
from typing import TYPE_CHECKING, Any

from lorakit.commands.entry import command
from lorakit.display.console import harmless, notice
from lorakit.display.preview import show_data, show_replaced, spans
from lorakit.recipe.keys import Recipe
from lorakit.recipe.load import load_recipe
from lorakit.recipe.rows import Data
from lorakit.results import PreviewResult

if TYPE_CHECKING:
    from lorakit.data.prepare import TokenizedData


@command
def preview(source: Data | None = None, *, show: bool = False, **settings: Any) -> PreviewResult:
    """Read, tokenize and cache the data, and show what will be learned. Loads no weights.

    Args:
        source: A recipe, or a data file to read on defaults.
        show: Draw counts, lengths and examples on stdout.
        **settings: Recipe keys, which win over the recipe's.
    """
    from lorakit.adapter.versions import with_data_version
    from lorakit.privacy.values import replaced_values

    recipe = with_data_version(load_recipe(source, settings))
    data = _prepare(recipe)
    notice(*data.notices)
    if show:
        show_data(data)
        if data.chat and data.chat.replaced:
            show_replaced(replaced_values(recipe))
    return PreviewResult(
        format=data.template.config.format,
        examples=len(data.train),
        tokens=data.train.token_count,
        target_tokens=data.train.target_count,
        eval_examples=len(data.validation or ()),
        eval_tokens=data.validation.token_count if data.validation else 0,
        eval_target_tokens=data.validation.target_count if data.validation else 0,
        max_length=data.max_length,
        longest=data.longest,
        duplicates=data.duplicates,
        overlap=data.overlap,
        dropped=data.dropped,
        notices=data.notices,
        cache_bytes=data.cache_bytes,
        chat=data.chat,
    )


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


def _prepare(recipe: Recipe) -> "TokenizedData":
    from lorakit.adapter.output import is_half_published
    from lorakit.adapter.versions import with_data_version
    from lorakit.data.prepare import prepare
    from lorakit.data.template import TemplateConfig
    from lorakit.model.source import resolve_source
    from lorakit.system.file_names import MANIFEST

    recipe, model = with_data_version(recipe), resolve_source(recipe.model)
    if not (model.adapter or (model.folder / MANIFEST).exists() or is_half_published(model.folder)):
        # A plain base has nothing more to check, and importing peft would cost 2 s and 100 MiB.
        return prepare(recipe, model.load_tokenizer(), model.position_limit, TemplateConfig())

    from lorakit.adapter.saved import open_saved

    start = open_saved(recipe.model, allow_pickle=True)
    return prepare(recipe, start.tokenizer, start.source.position_limit, start.template_config)


def _json_line(record: dict[str, Any]) -> str:
    """Readable where that is safe, and escaped where the terminal would obey or garble it."""
    line = json.dumps(record, ensure_ascii=False)
    unicode_out = (sys.stdout.encoding or "utf-8").lower() == "utf-8"
    return line if unicode_out and harmless(line) == line else json.dumps(record)
