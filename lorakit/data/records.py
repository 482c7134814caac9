"""What the data is called on its way in: a row, then a record, then an example."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray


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


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]

    @classmethod
    def pair(cls, prompt: str, completion: str, origin: Origin) -> "Conversation":
        return cls((Message("user", prompt, origin, learned=False), Message("assistant", completion, origin)))


Record = Text | Conversation


class Example(TypedDict):
    """A row of the tokenized data set."""

    input_ids: NDArray[np.integer]
    loss_mask: NDArray[np.bool_]
    """Which tokens the model learns to predict. Nothing predicts the first."""


def texts_of(record: Record) -> list[str]:
    return [record.text] if isinstance(record, Text) else [message.text for message in record.messages]
