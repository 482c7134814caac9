"""A format says what the data is: how a source's rows become records, and which template lays those out.

To add one, subclass Format and name it in recipe.py. Chats have theirs in chat_format.py.
"""

import itertools
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from lorakit.data import columns, conversations, cutting, plain_text, split
from lorakit.data.dialogues import Dialogues, choose_layout
from lorakit.data.records import Conversation, Record, Text, texts_of
from lorakit.data.rendered_template import RenderedTemplate
from lorakit.data.sources.opening import PlainFile, Source, Table, Wanted, empty_data, training_sources
from lorakit.data.tally import Tally
from lorakit.data.template import PairTemplate, RunningTextTemplate, Template, TemplateConfig
from lorakit.errors import UserError
from lorakit.recipe import COLUMN_KEYS, FORMATS, TEMPLATE_KEYS, ChatSection, DataSection, Recipe
from lorakit.results import ChatFacts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Records:
    """All that a format has read. The records may be lazy: they are gone through once."""

    train: Iterable[Record]
    validation: Iterable[Record]
    config: TemplateConfig
    """The data can add to it: a chat's speakers get tokens."""
    sample_prompts: list[str] = field(default_factory=list)
    chat: ChatFacts | None = None
    completed: Callable[["Records"], "Records"] = lambda records: records
    """Adds what is known only once the records were gone through."""


class Format:
    summary = ""
    """What it is, for the recipe that `init` writes."""
    wants: Wanted = "any"
    """How a file is opened when its name does not say."""
    column_keys: tuple[str, ...] = ()
    """Which of the recipe's data.*_column keys it reads."""
    max_length = 1024
    template_class: type[Template] = Template
    cut = staticmethod(cutting.split)
    hold_out = staticmethod(split.random_groups)

    def __init__(self, name: str) -> None:
        self.name = name

    def recognise(self, source: Source, data: DataSection) -> str | None:
        """Under `data.format: auto`: why the source looks like this format, or None if it does not."""
        return None

    def variant(self, sources: Sequence[Source], data: DataSection) -> "Format":
        """The format that reads these very sources. Most have only one way."""
        return self

    def parse(self, source: Source, data: DataSection, tally: Tally) -> Iterator[Record]:
        """The source's records. Whatever is left out is counted in `tally`."""
        raise NotImplementedError

    def records(self, sources: Sequence[Source], data: DataSection, tally: Tally) -> Iterator[Any]:
        record = None
        for source in sources:
            for record in self.parse(source, data, tally):
                yield record
        if sources and record is None:
            raise empty_data(sources, tally)

    def read(
        self,
        sources: Sequence[Source],
        eval_sources: Sequence[Source],
        recipe: Recipe,
        template: Template,
        tally: Tally,
        *,
        trained: bool,
    ) -> Records:
        """`trained` says that the model is finished, and can get no new tokens."""
        if replace(recipe.chat, scrub=None) != ChatSection():
            raise UserError(
                f"The data is read as {self.name}, where the chat section would hide or change nothing. "
                "Set data.format to chat, or remove the section."
            )
        if unfit := [key for key in TEMPLATE_KEYS if getattr(recipe.data, key)]:
            raise UserError(
                f"The data is read as {self.name}, which has no use for data.{unfit[0]}. Remove it, or make "
                "pairs with data.prompt_template and data.completion_template."
            )
        train, validation = (self.records(each, recipe.data, tally) for each in (sources, eval_sources))
        return Records(train, validation, template.config)

    def template(self, tokenizer: "PreTrainedTokenizerBase", config: TemplateConfig) -> Template:
        return (RenderedTemplate if config.turns == "rendered" else self.template_class)(tokenizer, config)

    def as_json(self, record: Record) -> list[dict[str, Any]]:
        """The lines that `preview --records` prints for a record."""
        if isinstance(record, Conversation):
            return [
                {"speaker": each.alias or each.speaker, "text": each.text, **(each.extras or {})}
                for each in record.messages
            ]
        return [{"text": record.text}]


class Lines(Format):
    summary = "each line or row is an example"
    column_keys = ("text_column",)

    def recognise(self, source: Source, data: DataSection) -> str | None:
        if isinstance(source, Table):
            return "has a text in each row" if source.first_row else None
        return (
            "is a list of separate lines" if isinstance(source, PlainFile) and source.head.strip() else None
        )

    def parse(self, source: Source, data: DataSection, tally: Tally) -> Iterator[Text]:
        if isinstance(source, PlainFile):
            return plain_text.lines(source, tally)
        return columns.texts(source.rows(tally), data, tally)


class RunningText(Format):
    summary = "one running text, cut into blocks"
    wants = "plain"
    column_keys = ("text_column",)
    max_length = 256
    template_class = RunningTextTemplate
    hold_out = staticmethod(split.one_stretch)

    def recognise(self, source: Source, data: DataSection) -> str | None:
        return plain_text.sign_of_running_text(source) if isinstance(source, PlainFile) else None

    def parse(self, source: Source, data: DataSection, tally: Tally) -> Iterator[Text]:
        if isinstance(source, PlainFile):
            return plain_text.stretches(source, tally)
        return columns.texts(source.rows(tally), data, tally)


class Pairs(Format):
    summary = "prompts and completions; only the completion is learned"
    wants = "table"
    column_keys = ("prompt_column", "completion_column")
    max_length = 2**17
    template_class = PairTemplate
    cut = staticmethod(cutting.split_answers)

    def recognise(self, source: Source, data: DataSection) -> str | None:
        if isinstance(source, Table) and source.first_row and columns.holds_pairs(source.first_row, data):
            return "has prompts and completions"
        return None

    def parse(self, source: Source, data: DataSection, tally: Tally) -> Iterator[Conversation]:
        return conversations.read(source.rows(tally), data, tally)

    def read(
        self,
        sources: Sequence[Source],
        eval_sources: Sequence[Source],
        recipe: Recipe,
        template: Template,
        tally: Tally,
        *,
        trained: bool,
    ) -> Records:
        dialogues = Dialogues(recipe.chat, template.config.system, sources[0].name, tally, checks=not trained)
        train, validation = (
            dialogues.prepared(self.records(each, recipe.data, tally)) for each in (sources, eval_sources)
        )
        first = list(itertools.islice(train, 1))
        is_chat = self.name == "chat"
        config = choose_layout(template, is_chat or not all(each.is_pair for each in first), trained, tally)

        def completed(records: Records) -> Records:
            settled = replace(config, system=dialogues.finish())
            return replace(records, config=settled, chat=dialogues.facts() if is_chat else None)

        return Records(itertools.chain(first, train), validation, config, completed=completed)

    def as_json(self, record: Record) -> list[dict[str, Any]]:
        if isinstance(record, Conversation) and record.rejected:
            *earlier, last = self.as_json(replace(record, rejected=None))
            rejected = [each.text for each in record.rejected.messages if each.learned]
            return [*earlier, last | {"rejected": "\n\n".join(rejected)}]
        if self.name == "chat" or not (isinstance(record, Conversation) and record.is_pair):
            return super().as_json(record)
        return [
            dict(
                zip(
                    ("system", "prompt", "completion")[-len(record.messages) :], texts_of(record), strict=True
                )
            )
        ]


def format_named(name: str) -> Format:
    return pkgutil.resolve_name(FORMATS[name])(name)


def template_for(tokenizer: "PreTrainedTokenizerBase", config: TemplateConfig) -> Template:
    return format_named(config.format).template(tokenizer, config)


def open_data(data: DataSection, tally: Tally) -> tuple[Format, list[Source]]:
    """What data.train names, and its format: data.format, or that of the first source with content."""
    if data.format != "auto":
        named = format_named(data.format)
        for key in (key for key in COLUMN_KEYS if getattr(data, key) and key not in named.column_keys):
            tally.remark(f"data.{key} is not used, as data.format is {data.format}. Change one of them.")
        sources = training_sources(data, tally, named.wants)
        return named.variant(sources, data), sources
    if data.text_column and columns.names_pairs(data):
        raise UserError(
            "data.text_column and the columns of pairs are both set. Keep one, or set data.format."
        )
    sources = training_sources(data, tally)
    for source in sources:
        for format_ in map(format_named, reversed(FORMATS)):
            if reason := format_.recognise(source, data):
                tally.remark(
                    f"Format: {format_.name}, as {source.name} {reason}. Set data.format for another."
                )
                return format_.variant(sources, data), sources
    return format_named("text"), sources
