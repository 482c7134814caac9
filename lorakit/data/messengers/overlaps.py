"""Counts overlapping exports of one chat once."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime

from lorakit.data.records import Message

Chat = list[Message]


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
        {mark: message.speaker for message in chat if start <= (mark := _mark(message))[0] <= end}
        for chat in (one, other)
    )
    shared = ours.keys() & theirs.keys()
    if 2 * len(shared) <= min(len(ours), len(theirs)):
        return False
    is_dialogue = len({ours[mark] for mark in shared}) > 1
    return is_dialogue or {message.speaker for message in one} == {message.speaker for message in other}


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
            mark = _mark(message) if len(copies) > 1 else (_time(message), message.text)
            seen[mark] += 1
            if seen[mark] > kept[mark]:
                kept[mark] += 1
                added.append(message if message.chat == name else replace(message, chat=name))
        additions.append(added)
    # Unlike a sort, this keeps each file's own order where its clock steps back.
    return list(heapq.merge(*additions, key=_time))


def _mark(message: Message) -> tuple[datetime, str]:
    """What two phones agree on: one may write no seconds, and each has its own names for people."""
    return _time(message).replace(second=0, microsecond=0), message.text


def _time(message: Message) -> datetime:
    return message.time or datetime.min
