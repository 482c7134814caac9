"""Cuts chats into conversations, and holds out the latest."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from lorakit.data.records import Message

Messages = list[Message]


def split_conversations(
    messages: Iterable[Message], silence: timedelta = timedelta(hours=3)
) -> list[Messages]:
    """A conversation ends with its chat, or when nobody writes for longer than `silence`."""
    conversations: list[Messages] = []
    current: dict[str, Messages] = {}
    for message in messages:
        conversation = current.get(message.chat)
        if conversation is None or _pause(conversation[-1], message) > silence:
            conversation = current[message.chat] = []
            conversations.append(conversation)
        conversation.append(message)
    return conversations


def hold_out_latest(
    conversations: Sequence[Messages], fraction: float, *, may_cut: bool = True
) -> tuple[list[Messages], list[Messages]]:
    """The conversations to train on, and the latest ones, which hold about `fraction` of the messages.

    A random choice would let the model train on what was said after, and about, the held-out messages.
    Without times, later in the file is later. If a whole conversation would double the held-out share, only
    its end is taken, given `may_cut`. Something is always left to train on.
    """
    train = sorted(conversations, key=lambda conversation: conversation[-1].time or datetime.min)
    held_out: list[Messages] = []
    missing = wanted = max(1, round(fraction * sum(map(len, train)))) if fraction else 0
    while missing > 0 and train:
        latest = train[-1]
        if may_cut and len(latest) > missing and (len(train) == 1 or len(latest) > missing + wanted):
            train[-1] = latest[:-missing]
            held_out.append(latest[-missing:])
        elif len(train) > 1:
            held_out.append(train.pop())
        else:
            break
        missing -= len(held_out[-1])
    return train, held_out[::-1]


def _pause(earlier: Message, later: Message) -> timedelta:
    return later.time - earlier.time if earlier.time and later.time else timedelta(0)
