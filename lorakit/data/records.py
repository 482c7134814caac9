"""What the data is called on its way in: a row, then a conversation of messages, then an example.

Stats go along, and count what is lost on the way.
"""

import itertools
import json
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

TEXT = ""
"""The role of text that nobody says: a line, a table's cell, or a stretch of a file."""
_FILE_NAME = re.compile(r".*?\.\w+(?=:? )|")
_PARTICULARS = re.compile(r'".*"|\b\d[\d,]*')


class Origin(NamedTuple):
    """A place in the user's data, for messages."""

    source: str
    line: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.source}, {self.unit} {self.line}"


NOWHERE = Origin("", 0)


class Row(NamedTuple):
    """A table's row or a JSON object, before its columns are given a meaning."""

    cells: dict[str, object]
    origin: Origin
    stored: Sequence[tuple[str, object]] | None = None
    """For LosslessStats: the cells as the file has them, where they may differ. A name may come twice."""
    problem: str = ""
    """Likewise: why other reading would refuse or drop the row."""

    def listed(self) -> str:
        """Its columns, for messages."""
        return _listed(list(self.cells), 30) or "(none)"


class Number(str):
    """A number in JSON, kept as it was typed: 1.50 is not 1.5 to someone who wants it learned."""

    __slots__ = ()


class SheetCell(str):
    """The text that a workbook's cell shows, with what is behind it."""

    value: object
    number_format: str


class Message(NamedTuple):
    role: str
    """Such as user or assistant, or a person's name."""
    content: str
    train: bool = True
    """Whether it is in the loss mask."""
    origin: Origin = NOWHERE
    chat: str = ""
    """In a messenger's export: equal for the messages of one chat, and for no others."""
    time: datetime | None = None
    extras: dict[str, Any] | None = None
    """What chat templates take beside the content: reasoning_content, tool_calls, tool_call_id and name."""
    alias: str = ""
    """What the file calls this role, such as gpt."""

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.extras)

    @property
    def has_reasoning(self) -> bool:
        in_tags = "<think>" in self.content or "</think>" in self.content
        return self.role == "assistant" and (in_tags or "reasoning_content" in (self.extras or ()))


class Conversation(NamedTuple):
    """What every source ends in. A pair is two messages, and a text is one."""

    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()
    rejected: Sequence[Message] = ()
    """Of a preference row: the same messages with the worse answer."""
    held_out: bool = False
    is_stretch: bool = False
    """Stretches of text join up to their file."""

    @classmethod
    def of_text(cls, text: str, origin: Origin, *, is_stretch: bool = False) -> Self:
        return cls((Message(TEXT, text, True, origin),), is_stretch=is_stretch)

    @property
    def origin(self) -> Origin:
        return self.messages[0].origin

    @property
    def contents(self) -> list[str]:
        return [message.content for message in self.messages]

    @property
    def is_pair(self) -> bool:
        """A prompt and a completion, and at most a system prompt before them."""
        roles = [message.role for message in self.messages]
        is_plain = not self.tools and not any(message.extras for message in self.messages)
        return is_plain and roles in (["user", "assistant"], ["system", "user", "assistant"])

    @property
    def question(self) -> "Conversation":
        """Without its last answer."""
        asked = itertools.dropwhile(lambda message: message.role == "assistant", reversed(self.messages))
        return Conversation(list(asked)[::-1], self.tools)

    @property
    def prompt(self) -> str:
        """What the user said last."""
        return next((message.content for message in reversed(self.messages) if message.role == "user"), "")


def with_system(messages: Sequence[Message], system: str | None) -> Sequence[Message]:
    """With this system prompt, unless they have their own."""
    if not (system and messages) or messages[0].role == "system":
        return messages
    return [Message("system", system, False, messages[0].origin), *messages]


class Example(TypedDict):
    """A row of the tokenized data set."""

    input_ids: NDArray[np.integer]
    loss_mask: NDArray[np.bool_]
    """Which tokens the model learns to predict. Nothing predicts the first."""
    rejected: NotRequired["Example"]
    """Of a preference row: the same prompt with the worse answer."""


def sides(example: Example) -> list[Example]:
    """The sequences that go through the model for an example."""
    return [example, example["rejected"]] if "rejected" in example else [example]


class Prompt(NamedTuple):
    """What a model is asked: as people read it, and as the template lays it out."""

    text: str
    ids: list[int]
    tools: Sequence[dict[str, Any]] | None = None
    """Those that the model may call."""


@dataclass
class Stats:
    """They are kept with the tokens, not logged at once, so that a run from the cache tells the same."""

    dropped: Counter[str] = field(default_factory=Counter)
    """What is neither trained on nor held out. Each reason names its unit: lines, rows or tokens."""
    counted: Counter[str] = field(default_factory=Counter)
    """What was changed or is worth knowing, and how often."""
    remarks: dict[str, None] = field(default_factory=dict)
    """Guesses. One that is about a file starts with its name."""

    def remark(self, message: str) -> None:
        self.remarks[message] = None

    def name_unused(self, columns: Iterable[str]) -> None:
        if names := list(columns):
            self.remark(f"Columns that are not used: {_listed(names, 100)}.")

    def add(self, other: "Stats") -> None:
        self.dropped.update(+other.dropped)
        self.counted.update(other.counted)
        self.remarks |= other.remarks

    def notices(self) -> list[str]:
        """Every kind of guess is told, but for a folder of a thousand files only once."""
        kinds = defaultdict(list)
        for remark in self.remarks:
            kinds[_PARTICULARS.sub("", _FILE_NAME.sub("", remark, count=1))].append(remark)
        told = []
        for alike in kinds.values():
            told += alike if len(alike) <= 3 else [f"{alike[0]} Likewise for {len(alike) - 1:,} more files."]
        return [*told, *(f"{what}: {count:,}." for what, count in self.counted.items() if count)]


class LosslessStats(Stats):
    """Asks a reader for a table that can be written back: with its empty, hidden and malformed rows."""


def _listed(names: list[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name[:60]) for name in names[:most]) + more


def drops(dropped: Mapping[str, int]) -> list[str]:
    return [f"Dropped {reason}: {count:,}." for reason, count in dropped.items() if count]


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """A column's name without the differences that people do not see or mean."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())


def map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    """At any depth, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_strings(item, change) for item in value)
    return value


def with_numbers(cell: object) -> Any:
    """With JSON's numbers as numbers again. Each still prints as it was typed."""

    def number(text: str) -> object:
        if not isinstance(text, Number) or len(text) > 100:
            return text
        value = json.loads(text)
        return value if str(value) == text else _Typed(text)

    return map_strings(cell, number)


class _Typed(float):
    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (they are no paths)
