"""What every reader produces: text as the user wrote it, with the place it came from."""

from dataclasses import dataclass
from datetime import datetime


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
    """A line, a table cell, or a stretch of running text."""

    text: str
    origin: Origin


@dataclass(frozen=True, slots=True)
class Pair:
    """A prompt, and the completion to learn."""

    prompt: str
    completion: str
    origin: Origin


@dataclass(frozen=True, slots=True)
class Message:
    """What one speaker said in one chat."""

    speaker: str
    text: str
    origin: Origin
    chat: str
    """Equal for the messages of one chat, and for no others."""
    time: datetime | None = None
    learned: bool = True
