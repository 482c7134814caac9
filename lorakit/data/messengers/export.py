"""What the readers of all apps fill in."""

import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, NamedTuple

from lorakit.data.messengers.files import ExportFile
from lorakit.data.records import Message, Origin
from lorakit.data.tally import Tally
from lorakit.recipe import DataSection

LOG_LEVEL = re.compile(r"\b(?:TRACE|DEBUG|INFO|NOTICE|WARN|WARNING|ERROR|FATAL|CRITICAL)\b")
"""What a program's log has where a chat has a name."""
UNDATED = datetime(1000, 1, 1)
"""The first day of a chat that has only times of day."""


class Drop(StrEnum):
    """Why a row of an export is not speech."""

    NOTICE = "written by the app"
    CALL = "call"
    REACTION = "reaction"
    ACTION = "/me action"
    DELETED = "deleted"
    MEDIA = "media without a caption"
    POLL = "poll, event or location"
    EMPTY = "empty"
    FORWARDED = "forwarded"
    BOT = "written by a bot"
    TOOL = "tool call or result"
    NOT_A_CONVERSATION = "in a channel, bot chat or notes to self"
    NO_SPEAKER = "no speaker"
    MALFORMED = "malformed"
    PREAMBLE = "before the first message"
    OVERLAP = "also in another export"


class Said(NamedTuple):
    speaker: str
    text: str
    time: datetime | None = None
    learned: bool = True


Entry = Said | Drop


@dataclass
class Export:
    data: DataSection = field(default_factory=DataSection)
    tally: Tally = field(default_factory=Tally)
    apps: list[str] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    """Chat by chat, each oldest first. Times have no zone: they are UTC if the export gives one."""
    role_based: bool = False
    """Speakers are roles such as user and assistant, and only the assistant's messages are `learned`."""

    def add(
        self, file: ExportFile | str, chat: str, entries: Iterable[tuple[int, Entry]], unit: str = "line"
    ) -> None:
        """Each entry comes with the number of its line or, in a JSON document, of its record."""
        source = sys.intern(file if isinstance(file, str) else str(file.path))
        for number, entry in entries:
            if isinstance(entry, Drop):
                self.drop(entry)
            elif not entry.text.strip():
                self.drop(Drop.EMPTY)
            elif not entry.speaker.strip():
                self.drop(Drop.NO_SPEAKER)
            else:
                speaker, origin = sys.intern(entry.speaker.strip()), Origin(source, number, unit)
                text = entry.text.replace("\r\n", "\n").strip(" \t\r\n")
                self.messages.append(Message(speaker, text, origin, chat, entry.time, entry.learned))

    def drop(self, why: Drop, count: int = 1) -> None:
        self.tally.dropped[f"messages ({why})"] += count


def parsed(parse: Callable[[Any], Entry], row: object) -> Entry:
    """Apps change their layouts unannounced. One odd row is counted, and does not cost all the others."""
    try:
        entry = parse(row)
    except (ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError):
        return Drop.MALFORMED
    is_sound = isinstance(entry, Drop) or (isinstance(entry.speaker, str) and isinstance(entry.text, str))
    return entry if is_sound else Drop.MALFORMED


def oldest_first(entries: list[tuple[int, Entry]]) -> list[tuple[int, Entry]]:
    """A list that runs backwards is turned before sorting, so that messages of the same second turn too.

    If some message has no time, the order stays as it is.
    """
    times = [entry.time or datetime.min for _, entry in entries if isinstance(entry, Said)]
    if not times or datetime.min in times:
        return entries
    ordered = reversed(entries) if times[0] > times[-1] else entries
    return sorted(ordered, key=lambda numbered: getattr(numbered[1], "time", datetime.min))


def is_dated(time: datetime) -> bool:
    return time.year >= 1900


def from_epoch(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)


def from_iso(stamp: str) -> datetime | None:
    """Nothing for other spellings, such as a spreadsheet's 01/02/2025, which has two meanings."""
    try:
        time = datetime.fromisoformat(stamp.strip().removesuffix(" UTC"))
        return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
    except (ValueError, OverflowError):
        return None
