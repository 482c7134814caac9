"""lorakit preview: what would be learned, before any weights load."""

import json
import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lorakit.display.console import harmless, notice
from lorakit.display.preview import show_corpus
from lorakit.recipe.keys import Recipe
from lorakit.recipe.load import load_recipe

if TYPE_CHECKING:
    from lorakit.data.corpus import ChatFacts, Corpus


@dataclass(frozen=True)
class PreviewResult:
    """The counts are of the training data, unless their name says otherwise."""

    format: str
    examples: int
    tokens: int
    target_tokens: int
    eval_examples: int
    eval_tokens: int
    eval_target_tokens: int
    max_length: int
    longest: int
    duplicates: int
    overlap: int
    dropped: dict[str, int]
    notices: list[str]
    cache_bytes: int
    chat: "ChatFacts | None"
    """Of all messages, the held-out ones too."""


def preview(
    source: str | os.PathLike[str] | None = None, *, show: bool = False, **settings: Any
) -> PreviewResult:
    """Read, tokenize and cache the data, and show what will be learned. Loads no weights.

    Args:
        source: A recipe, or a data file to read on defaults.
        show: Draw counts, lengths and examples on stdout.
        **settings: Recipe keys, which win over the recipe's.
    """
    corpus = _corpus(load_recipe(source, settings))
    for message in corpus.notices:
        notice(message)
    if show:
        show_corpus(corpus)
    return PreviewResult(
        format=corpus.template.layout.format,
        examples=len(corpus.train),
        tokens=corpus.train.token_count,
        target_tokens=corpus.train.target_count,
        eval_examples=len(corpus.eval or ()),
        eval_tokens=corpus.eval.token_count if corpus.eval else 0,
        eval_target_tokens=corpus.eval.target_count if corpus.eval else 0,
        max_length=corpus.max_length,
        longest=corpus.longest,
        duplicates=corpus.duplicates,
        overlap=corpus.overlap,
        dropped=corpus.dropped,
        notices=corpus.notices,
        cache_bytes=corpus.cache_bytes,
        chat=corpus.chat,
    )


def print_records(source: str | os.PathLike[str] | None = None, **settings: Any) -> None:
    """Print the training records as they were read, one JSON object a line. Needs no model.

    Args:
        source: A recipe, or a data file to read on defaults.
        **settings: Recipe keys, which win over the recipe's.
    """
    from lorakit.data.chat_messages import read_chats
    from lorakit.data.reading import choose_format, empty_data, read_records
    from lorakit.data.sources.opening import training_sources
    from lorakit.data.tally import Tally

    data, tally = load_recipe(source, settings).data, Tally()
    sources = training_sources(data, tally)
    format_ = choose_format(sources, data, tally)
    printed = False
    records = (record for each in sources for record in read_records(each, format_, data, tally))
    for record in read_chats(sources, data, tally).messages if format_ == "chat" else records:
        keys = ("speaker", "text", "prompt", "completion")
        print(_json_line({key: getattr(record, key) for key in keys if hasattr(record, key)}))
        printed = True
    if not printed:
        raise empty_data(sources, tally.dropped)
    for message in [*tally.notices(), *tally.drops()]:
        notice(message)


def _corpus(recipe: Recipe) -> "Corpus":
    from lorakit.adapter.output import is_half_published
    from lorakit.data.prepare import prepare_recipe
    from lorakit.model.source import resolve_source
    from lorakit.system.file_names import MANIFEST

    model = resolve_source(recipe.model)
    if not (model.adapter or (model.folder / MANIFEST).exists() or is_half_published(model.folder)):
        # A plain base has nothing more to check, and importing peft would cost 2 s and 100 MiB.
        return prepare_recipe(recipe, model.load_tokenizer(), model.position_limit, None)

    from lorakit.adapter.saved import open_stored

    start = open_stored(recipe.model, allow_pickle=True)
    return prepare_recipe(recipe, start.tokenizer, start.source.position_limit, start.layout)


def _json_line(record: dict[str, str]) -> str:
    """Readable where that is safe, and escaped where the terminal would obey or garble it."""
    line = json.dumps(record, ensure_ascii=False)
    unicode_out = (sys.stdout.encoding or "utf-8").lower() == "utf-8"
    return line if unicode_out and harmless(line) == line else json.dumps(record)
