"""What the data is called on its way in: a row, then a record, then an example."""

import itertools
import json
import os
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from lorakit.data.tally import Tally


@dataclass(frozen=True, slots=True)
class Origin:
    """A place in the user's data, for messages."""

    source: str
    line: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.source}, {self.unit} {self.line}"


@dataclass(frozen=True, slots=True)
class Row:
    """A table's row or a JSON object, before its columns are given a meaning."""

    cells: dict[str, object]
    origin: Origin

    def listed(self) -> str:
        """Its columns, for messages."""
        names = [repr(name[:40]) for name in itertools.islice(self.cells, 30)]
        return ", ".join(names) + (" and more" if len(self.cells) > len(names) else "") if names else "(none)"


class Number(str):
    """A number in JSON, kept as it was typed: 1.50 is not 1.5 to someone who wants it learned."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Text:
    """A line, a table's cell, or a stretch of a long file."""

    text: str
    origin: Origin
    is_stretch: bool = False
    """Stretches begin and end anywhere, and join up to their file."""


@dataclass(frozen=True, slots=True)
class Message:
    """What one speaker said: a person, or a role such as user."""

    speaker: str
    text: str
    origin: Origin
    chat: str = ""
    """In an export: equal for the messages of one chat, and for no others."""
    time: datetime | None = None
    learned: bool = True
    extras: dict[str, Any] | None = None
    """What chat templates take beside the text: reasoning_content, tool_calls, tool_call_id and name."""
    alias: str = ""
    """What the file calls this role, such as gpt."""


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()
    rejected: "Conversation | None" = None
    """Of a preference row: the same conversation with the worse answer."""

    @classmethod
    def pair(cls, prompt: str, completion: str, origin: Origin) -> "Conversation":
        return cls((Message("user", prompt, origin, learned=False), Message("assistant", completion, origin)))

    @property
    def is_pair(self) -> bool:
        """A prompt and a completion, and at most a system prompt before them."""
        speakers = [message.speaker for message in self.messages]
        is_plain = not self.tools and not any(message.extras for message in self.messages)
        return is_plain and speakers in (["user", "assistant"], ["system", "user", "assistant"])

    @property
    def question(self) -> "Conversation":
        """Without its last answer."""
        asked = itertools.dropwhile(lambda message: message.speaker == "assistant", reversed(self.messages))
        return Conversation(list(asked)[::-1], self.tools)

    def with_system(self, text: str | None) -> "Conversation":
        """With this system prompt, unless it has its own."""
        if not text or self.messages[0].speaker == "system":
            return self
        system = Message("system", text, self.messages[0].origin, learned=False)
        return replace(self, messages=[system, *self.messages])

    @property
    def prompt(self) -> str:
        """What the user said last."""
        return next((message.text for message in reversed(self.messages) if message.speaker == "user"), "")


Record = Text | Conversation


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


def texts_of(record: Record) -> list[str]:
    return [record.text] if isinstance(record, Text) else [message.text for message in record.messages]


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """A column's name without the differences that people do not see or mean."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())


def whole_characters(text: str, tally: Tally) -> str:
    """JSON can spell half of an emoji, which is what cutting a string short in JavaScript leaves."""
    try:
        text.encode()
    except UnicodeEncodeError:
        tally.counted["Cells in which half a character was replaced by \ufffd"] += 1
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    """At any depth, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_strings(each, change) for each in value)
    return value


def map_texts(message: Message, change: Callable[[str], str]) -> Message:
    return replace(message, text=change(message.text), extras=map_strings(message.extras, change))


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
