"""A messenger as a source: its chats as conversations, cut at silences, with the latest held out."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

from lorakit.chats import apps, rows
from lorakit.chats.export import Chat, Export, merge_overlaps
from lorakit.data.records import Conversation, Message
from lorakit.data.sources.kinds import ChatExport, Source
from lorakit.data.template import TemplateConfig
from lorakit.data.tokenizer import MAX_TOKEN_CHARACTERS, speaker_token
from lorakit.data.transforms import Conversations, Reading
from lorakit.errors import UserError
from lorakit.results import ChatFacts

SILENCE = timedelta(hours=3)
# A token's row is learned from its own turns alone. For someone who hardly speaks, the name says more.
FREQUENT_MESSAGES = 10
FREQUENT_SHARE = 0.05
MAX_SPEAKER_TOKENS = 200
# People repeat "ok" and "good night". An app repeats longer phrases, or brackets them.
_SHORTEST_PHRASE = 12
_FEWEST_REPEATS = 3


def read(sources: Sequence[Source], reading: Reading) -> Iterator[Conversation]:
    """Chat by chat. The sources are read together, since what two of them have counts once."""
    export = Export(reading.spec.data, reading.stats)
    paths = [source.path for source in sources if isinstance(source, ChatExport)]
    for path in {path.resolve(): path for path in paths}.values():
        apps.read(path, export)
    if tables := [source for source in sources if not isinstance(source, ChatExport)]:
        rows.read_rows((row for table in tables for row in table.rows(export.stats)), tables[0].name, export)
        export.apps.append("table")
    if not export.messages:
        raise apps.no_messages(paths[0] if paths else Path(sources[0].name), export)
    if untimed := sum(message.time is None for message in export.messages):
        export.stats.remark(
            f"{untimed:,} messages have no time written like 2025-04-17 21:05. They keep the file's order, "
            "and are not cut at silences."
        )
    chats = merge_overlaps(export.messages)
    export.drop("also in another export", len(export.messages) - sum(map(len, chats)))
    reading.apps = reading.apps or export.apps
    return map(Conversation, chats)


def settle(chats: Conversations, reading: Reading) -> Conversations:
    spec, stats = reading.spec, reading.stats
    train, validation, messages = list[Chat](), list[Chat](), Chat()
    for chat in chats:
        messages += chat.messages
        (validation if chat.held_out else train).extend(_cut_at_silences(chat.messages))
    if not _has_targets(train):
        raise UserError(
            f"{spec.sources[0].name}: no message is left to learn. Check chat.learn and chat.leave_out."
        )
    if spec.eval_sources and not _has_targets(validation):
        stats.remark(
            f"{spec.eval_sources[0].name}: no held-out message is of a kind that is learned, so nothing is "
            "evaluated. Check chat.learn and chat.leave_out."
        )
    if spec.data.eval_fraction and not spec.eval_sources:
        earlier, latest = hold_out_latest(train, spec.data.eval_fraction)
        if not _has_targets(latest):
            stats.remark(
                "The latest conversations hold nothing to measure. All is trained on, none evaluated."
            )
        elif not _has_targets(earlier):
            raise UserError("Every message to learn was held out. Lower data.eval_fraction.")
        else:
            train, validation, held = earlier, latest, sum(map(len, latest))
            stats.remark(
                f"Held out the latest {held:,} of {len(messages):,} messages. data.eval_fraction sets that."
            )

    reading.config = _with_speakers(train, reading)
    reading.facts = _facts(messages, len(train) + len(validation), reading)
    return [*map(Conversation, train), *(Conversation(part, held_out=True) for part in validation)]


def hold_out_latest(
    conversations: Sequence[Chat], fraction: float, *, may_cut: bool = True
) -> tuple[list[Chat], list[Chat]]:
    """The conversations to train on, and the latest ones, which hold about `fraction` of the messages.

    A random choice would let the model train on what was said after, and about, the held-out messages.
    Without times, later in the file is later. If a whole conversation would double the held-out share, only
    its end is taken, given `may_cut`. Something is always left to train on.
    """
    train = sorted(conversations, key=lambda conversation: conversation[-1].time or datetime.min)
    held_out: list[Chat] = []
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


def _cut_at_silences(messages: Sequence[Message]) -> list[Chat]:
    conversations = [[messages[0]]]
    for earlier, later in itertools.pairwise(messages):
        if earlier.time and later.time and later.time - earlier.time > SILENCE:
            conversations.append([])
        conversations[-1].append(later)
    return conversations


def _has_targets(conversations: list[Chat]) -> bool:
    return any(message.train for conversation in conversations for message in conversation)


def _with_speakers(conversations: list[Chat], reading: Reading) -> TemplateConfig:
    config, counts, learned = reading.config, Counter[str](), Counter[str]()
    for message in itertools.chain.from_iterable(conversations):
        counts[message.role] += 1
        learned[message.role] += message.train
    names = sorted(counts, key=lambda name: (-learned[name], -counts[name]))
    enough = min(FREQUENT_MESSAGES, FREQUENT_SHARE * counts.total())
    frequent = [] if reading.trained else [speaker_token(name) for name in names if counts[name] >= enough]
    # Someone called |endoftext| or s must not be given a token that already means something.
    taken = reading.tokenizer.get_vocab()
    new = [token for token in frequent if token not in taken and len(token) <= MAX_TOKEN_CHARACTERS]
    tokens = (*config.tokens, *new[:MAX_SPEAKER_TOKENS])
    speakers = [name for name in names if speaker_token(name) in tokens]
    reading.stats.counted["Speakers without a token, whose name is spelled out"] = len(names) - len(speakers)
    return replace(config, tokens=tokens, speakers=tuple(dict.fromkeys([*speakers, *config.speakers])))


def _facts(messages: Chat, conversations: int, reading: Reading) -> ChatFacts:
    """What was understood from an export, for a person to check."""
    # An earlier year stands for a chat that has only times of day.
    times = [message.time for message in messages if message.time and message.time.year >= 1900]
    lines = Counter(message.content for message in messages if _could_be_placeholder(message.content))
    return ChatFacts(
        apps=reading.apps,
        chats=len({message.chat for message in messages}),
        conversations=conversations,
        first=min(times).isoformat() if times else None,
        last=max(times).isoformat() if times else None,
        speakers=dict(Counter(message.role for message in messages).most_common()),
        frequent_lines={line: count for line, count in lines.most_common(5) if count >= _FEWEST_REPEATS},
        replaced=reading.replaced_kinds,
    )


def _could_be_placeholder(text: str) -> bool:
    bracketed = text.startswith(("<", "[", "(")) and text.endswith((">", "]", ")"))
    # Bytes, because a phrase in Chinese has few characters.
    return "\n" not in text and (bracketed or len(text.encode(errors="replace")) >= _SHORTEST_PHRASE)
