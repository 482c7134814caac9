"""What the readers of all apps share: the files that they read, and the export that they fill."""

import heapq
import operator
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from lorakit.data.records import Message, Origin, Stats
from lorakit.recipe import DataSection
from lorakit.system.text_file import TextFile

Chat = list[Message]

LOG_LEVEL = re.compile(r"\b(?:TRACE|DEBUG|INFO|NOTICE|WARN|WARNING|ERROR|FATAL|CRITICAL)\b")
"""What a program's log has where a chat has a name."""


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
    QUOTED = "only quoted text"
    NO_PLAIN_TEXT = "mail without a plain-text part"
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
Entries = list[tuple[int, Entry]]
"""Each with the number of its line or, in a JSON document, of its record."""


@dataclass(eq=False)
class ExportFile(TextFile):
    data: DataSection = field(default_factory=DataSection)
    by_name: dict[str, list["ExportFile"]] = field(default_factory=dict, repr=False)
    """All files of the same export."""
    attachments: set[str] = field(default_factory=set)
    """Once it is read: the names of the files beside it that were sent in its chat."""

    @cached_property
    def place(self) -> PurePosixPath:
        """The path with forward slashes. Zips made on Windows may have the other kind."""
        return PurePosixPath(str(self.path).replace("\\", "/"))

    def nearest(self, name: str) -> "ExportFile | None":
        """The export's file of that name. Of several, the one whose path is most like this one's."""
        return max(
            self.by_name.get(name, []),
            key=lambda other: list(map(operator.eq, other.place.parts, self.place.parts)),
            default=None,
        )


@dataclass
class Export:
    data: DataSection = field(default_factory=DataSection)
    stats: Stats = field(default_factory=Stats)
    apps: list[str] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    """Chat by chat, each oldest first. Times have no zone: they are UTC if the export gives one."""

    def add(
        self, file: ExportFile | str, chat: str, entries: Iterable[tuple[int, Entry]], unit: str = "line"
    ) -> None:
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
                self.messages.append(Message(speaker, text, entry.learned, origin, chat, entry.time))

    def drop(self, why: Drop, count: int = 1) -> None:
        self.stats.dropped[f"messages ({why})"] += count


def parsed(parse: Callable[[Any], Entry], row: object) -> Entry:
    """Apps change their layouts unannounced. One odd row is counted, and does not cost all the others."""
    try:
        entry = parse(row)
    except (ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError):
        return Drop.MALFORMED
    is_sound = isinstance(entry, Drop) or (isinstance(entry.speaker, str) and isinstance(entry.text, str))
    return entry if is_sound else Drop.MALFORMED


def oldest_first(entries: Entries) -> Entries:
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


# Overlapping exports of one chat count once.


def merge_overlaps(messages: Iterable[Message]) -> list[Message]:
    """The messages chat by chat, the oldest chat first, without those that another file also has."""
    by_name: defaultdict[str, Chat] = defaultdict(list)
    for message in messages:
        by_name[message.chat].append(message)
    timed = [chat for chat in by_name.values() if all(message.time for message in chat)]
    untimed = [chat for chat in by_name.values() if not all(message.time for message in chat)]
    merged = sorted(map(_merge, _group_copies(timed)), key=lambda chat: _time(chat[0]))
    return [message for chat in (*merged, *untimed) for message in chat]


def _group_copies(chats: Sequence[Chat]) -> list[list[Chat]]:
    """Some exports do not name their chat, so copies are known by the messages that they share."""
    if len({chat[0].origin.source for chat in chats}) < 2:
        return [[chat] for chat in chats]
    groups: list[list[Chat]] = []
    group_with: dict[int, int] = {}
    for chat in sorted(chats, key=lambda chat: (_time(chat[0]), -len(chat))):
        marks = [hash(_mark(message)) for message in chat]
        shared = Counter(group_with[mark] for mark in marks if mark in group_with)
        likely = (index for index, _ in shared.most_common(3))
        home = next((i for i in likely if any(_same_chat(chat, other) for other in groups[i])), len(groups))
        if home == len(groups):
            groups.append([])
        groups[home].append(chat)
        group_with.update(dict.fromkeys(marks, home))
    return groups


def _same_chat(one: Chat, other: Chat) -> bool:
    """Copies agree on most of the time that both cover. One greeting sent to two chats is not enough."""
    if one[0].origin.source == other[0].origin.source:
        return False
    start = max(_mark(one[0])[0], _mark(other[0])[0])
    end = min(_mark(one[-1])[0], _mark(other[-1])[0])
    ours, theirs = (
        {mark: message.role for message in chat if start <= (mark := _mark(message))[0] <= end}
        for chat in (one, other)
    )
    shared = ours.keys() & theirs.keys()
    if 2 * len(shared) <= min(len(ours), len(theirs)):
        return False
    is_dialogue = len({ours[mark] for mark in shared}) > 1
    return is_dialogue or {message.role for message in one} == {message.role for message in other}


def _merge(copies: Sequence[Chat]) -> Chat:
    """A message is kept as often as the file that has it most often, since repeats in one file are real."""
    files: defaultdict[str, Chat] = defaultdict(list)
    for chat in copies:
        for message in chat:
            files[message.origin.source].append(message)
    if len(files) == 1:
        return copies[0]
    name = copies[0][0].chat
    kept: Counter[tuple[datetime, str]] = Counter()
    additions = []
    for file in files.values():
        seen: Counter[tuple[datetime, str]] = Counter()
        added = []
        for message in file:
            mark = _mark(message) if len(copies) > 1 else (_time(message), message.content)
            seen[mark] += 1
            if seen[mark] > kept[mark]:
                kept[mark] += 1
                added.append(message if message.chat == name else message._replace(chat=name))
        additions.append(added)
    # Unlike a sort, this keeps each file's own order where its clock steps back.
    return list(heapq.merge(*additions, key=_time))


def _mark(message: Message) -> tuple[datetime, str]:
    """What two phones agree on: one may write no seconds, and each has its own names for people."""
    return _time(message).replace(second=0, microsecond=0), message.content


def _time(message: Message) -> datetime:
    return message.time or datetime.min
