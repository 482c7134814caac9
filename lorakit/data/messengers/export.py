"""What the readers of all apps fill in."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, NamedTuple

from lorakit.data.messengers.files import ExportFile
from lorakit.data.records import Message, Origin


class Drop(StrEnum):
    """Why a row of an export is not speech."""

    NOTICE = "written by the app"
    CALL = "call"
    REACTION = "reaction"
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
    apps: list[str] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    """Chat by chat, each oldest first. Times have no zone: they are UTC if the export gives one."""
    dropped: Counter[str] = field(default_factory=Counter)
    notices: list[str] = field(default_factory=list)
    """Guesses that the user should be told of."""
    role_based: bool = False
    """Speakers are roles such as user and assistant, and only the assistant's messages are `learned`."""

    def add(
        self, file: ExportFile | str, chat: str, entries: Iterable[tuple[int, Entry]], unit: str = "line"
    ) -> None:
        """Each entry comes with the number of its line or, in a JSON document, of its record."""
        source = sys.intern(file if isinstance(file, str) else str(file.path))
        for number, entry in entries:
            if isinstance(entry, Drop):
                self.dropped[entry.value] += 1
            elif not entry.text.strip():
                self.dropped[Drop.EMPTY.value] += 1
            elif not entry.speaker.strip():
                self.dropped[Drop.NO_SPEAKER.value] += 1
            else:
                speaker, origin = sys.intern(entry.speaker.strip()), Origin(source, number, unit)
                text = entry.text.replace("\r\n", "\n").strip(" \t\r\n")
                self.messages.append(Message(speaker, text, origin, chat, entry.time, entry.learned))

    def notify(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)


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


def from_epoch(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)


def from_iso(stamp: str) -> datetime | None:
    """Nothing for other spellings, such as a spreadsheet's 01/02/2025, which has two meanings."""
    try:
        time = datetime.fromisoformat(stamp.strip().removesuffix(" UTC"))
        return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
    except (ValueError, OverflowError):
        return None
