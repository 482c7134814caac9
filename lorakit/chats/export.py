"""The export that the readers of all apps fill, and in which overlapping copies of a chat count once."""

import heapq
import itertools
import operator
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path, PurePosixPath

from lorakit.data.records import Message, Origin, Stats
from lorakit.recipe import DataSection
from lorakit.system.text_file import TextFile

Chat = list[Message]
Entry = Message | str
"""What a row of an export is: a message, or the reason why it is none."""

NOTICE = "written by the app"
LOG_LEVEL = re.compile(r"\b(?:TRACE|DEBUG|INFO|NOTICE|WARN|WARNING|ERROR|FATAL|CRITICAL)\b")
"""What a program's log has where a chat has a name."""
_UNIX_TIME = re.compile(r"\d{9,10}(?:\.\d+|(?P<milliseconds>\d{3}))?")
_EPOCH = datetime(1970, 1, 1)


@dataclass
class Export:
    data: DataSection
    stats: Stats
    apps: list[str] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    """Times have no zone: they are UTC if the export gives one."""
    files: dict[str, list[TextFile]] = field(default_factory=dict)
    """Those of the folder or zip that is being read, by name."""
    attachments: set[PurePosixPath] = field(default_factory=set)
    """The files that were only sent in a chat."""

    def add(
        self, source: object, chat: str, entries: Iterable[tuple[int, Entry]], unit: str, sort: bool = True
    ) -> None:
        """Each entry comes with the number of its `unit`, such as a line."""
        name, messages = sys.intern(str(source)), []
        for number, entry in entries:
            if isinstance(entry, str):
                self.drop(entry)
            elif not entry.content.strip():
                self.drop("without text, such as media")
            elif not entry.role.strip():
                self.drop("no speaker")
            else:
                speaker, origin = sys.intern(entry.role.strip()), Origin(name, number, unit)
                text = entry.content.replace("\r\n", "\n").strip(" \t\r\n")
                messages.append(Message(speaker, text, entry.train, origin, chat, entry.time))
        if sort and messages and all(message.time for message in messages):
            # A list that runs backwards is turned first, so that messages of the same second turn too.
            messages = sorted(
                messages[::-1] if _time(messages[0]) > _time(messages[-1]) else messages, key=_time
            )
        self.messages += messages

    def drop(self, why: str, count: int = 1) -> None:
        if count:
            self.stats.dropped[f"messages ({why})"] += count

    def nearest(self, name: str, file: TextFile) -> TextFile | None:
        """The export's file of that name. Of several, the one whose path is most like `file`'s."""
        return max(
            self.files.get(name, []),
            key=lambda other: list(map(operator.eq, place(other.path).parts, place(file.path).parts)),
            default=None,
        )


def place(path: Path) -> PurePosixPath:
    """The path with forward slashes. Zips made on Windows may have the other kind."""
    return PurePosixPath(str(path).replace("\\", "/"))


def parse_time(stamp: object) -> datetime | None:
    """ISO 8601 or Unix time. Not other spellings, such as 01/02/2025, which has two meanings."""
    text = str(stamp).strip().removesuffix(" UTC")
    if unix := _UNIX_TIME.fullmatch(text):
        return _EPOCH + timedelta(0, float(text) / (1000 if unix["milliseconds"] else 1))
    try:
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
    except (ValueError, OverflowError):
        return None


def merge_overlaps(messages: Iterable[Message]) -> list[Chat]:
    """The chats, the oldest first, without the messages that another file also has."""
    by_name: defaultdict[str, Chat] = defaultdict(list)
    for message in messages:
        by_name[message.chat].append(message)
    timed = [chat for chat in by_name.values() if all(message.time for message in chat)]
    untimed = [chat for chat in by_name.values() if not all(message.time for message in chat)]
    return sorted(map(_merge, _group_copies(timed)), key=lambda chat: _time(chat[0])) + untimed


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
    for message in itertools.chain(*copies):
        files[message.origin.source].append(message)
    if len(files) == 1:
        return copies[0]
    name, kept, additions = copies[0][0].chat, Counter[tuple[datetime, str]](), []
    for file in files.values():
        seen, added = Counter[tuple[datetime, str]](), []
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
