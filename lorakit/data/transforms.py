"""The one way from sources to the template: every source is read as conversations, which pass TRANSFORMS.

A transform takes the conversations, those for training first, and gives them back changed. Text streams
through to the tokenizer. Messages are gone through whole first, since they settle the template's config.
"""

import itertools
import pickle
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from lorakit.data import columns, rows
from lorakit.data.answers import MAX_LABELS
from lorakit.data.detect import DataSpec
from lorakit.data.records import Conversation, Message, Origin, Stats, with_system
from lorakit.data.sources.kinds import ChatExport, PlainFile, Source, Table, chats
from lorakit.data.template import TemplateConfig, has_own_template
from lorakit.data.tokenizer import batched, speaker_token
from lorakit.data.turns import CONTEXT_ROLES, ROLES
from lorakit.errors import UserError, did_you_mean
from lorakit.recipe import PREFERENCE_OBJECTIVES, Recipe
from lorakit.results import ChatFacts

_WITH_TOKENS = ("assistant", "user")
_BREAKS = ("\n\n", ".\n", "\n", ", ", " ")

Conversations = Iterable[Conversation]


@dataclass
class Reading:
    """What the transforms are told, and what they find out."""

    spec: DataSpec
    recipe: Recipe
    config: TemplateConfig = field(default_factory=TemplateConfig)
    tokenizer: Any = None
    trained: bool = False
    """The model is finished: it can get no new tokens, and a name of the chat section need not occur."""
    folder: Path | None = None
    """For temporary files."""

    objective: str = "sft"
    has_references: bool = False
    """Whether an answer that is a list is several answers."""
    apps: list[str] = field(default_factory=list)
    facts: ChatFacts | None = None
    replaced: Counter[tuple[str, str]] | None = None
    """What scrubbing took out, by kind and value. Never to be saved. None if scrubbing is off."""
    private_values: dict[str, str] = field(default_factory=dict)

    @property
    def stats(self) -> Stats:
        return self.spec.stats

    @property
    def replaced_kinds(self) -> dict[str, int] | None:
        if self.replaced is None:
            return None
        return dict(Counter(kind for kind, _ in self.replaced.elements()))


def read(sources: Sequence[Source], reading: Reading) -> Iterator[Conversation]:
    """As they were written. Whatever is left out is counted."""
    has_people, stats = reading.spec.format.has_people, reading.stats
    in_chats = [source for source in sources if has_people or isinstance(source, ChatExport)]
    parts = [chats("read")(in_chats, reading)] if in_chats else []
    if not has_people:
        parts += [_read_one(source, reading) for source in sources if not isinstance(source, ChatExport)]
    conversation = None
    for conversation in itertools.chain.from_iterable(parts):
        yield conversation
    if sources and conversation is None:
        names = sources[0].name + (" and the other files" if len(sources) > 1 else "")
        reasons = "".join(f" ({reason}: {count:,})" for reason, count in (+stats.dropped).items())
        raise UserError(f"{names}: the data is empty{reasons}. Give a file that has text in it.")


def _read_one(source: PlainFile | Table, reading: Reading) -> Iterator[Conversation]:
    format_, data, stats = reading.spec.format, reading.spec.data, reading.stats
    if format_.has_roles:
        yield from rows.conversations(source.rows(stats), data, stats, has_references=reading.has_references)
    elif isinstance(source, Table):
        yield from rows.texts(source.rows(stats), data, stats)
    else:
        stats.add(source.losses)
        yield from (_stretches if format_.name == "text" else _lines)(source, stats)


def _lines(file: PlainFile, stats: Stats) -> Iterator[Conversation]:
    source = str(file.path)
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield Conversation.of_text(line.removesuffix("\n"), Origin(source, number))
        else:
            stats.dropped["blank lines"] += 1


def _stretches(file: PlainFile, stats: Stats) -> Iterator[Conversation]:
    """Each ends at the largest break nearby, so that no private value lies in two."""
    if not file.head.strip() and not any(map(str.strip, file.text())):
        stats.dropped["files without text"] += 1
        return
    line, text = 1, ""
    for chunk in file.text():
        if text:
            ends = (place + len(gap) for gap in _BREAKS if (place := text.rfind(gap, -2000)) >= 0)
            end = next(ends, len(text))
            yield Conversation.of_text(text[:end], Origin(str(file.path), line), is_stretch=True)
            line, text = line + text.count("\n", 0, end), text[end:]
        text += chunk
    yield Conversation.of_text(text, Origin(str(file.path), line), is_stretch=True)


def choose_speakers(conversations: Conversations, reading: Reading) -> Conversations:
    """chat.rename, chat.leave_out and chat.learn. The last two know a speaker by the old name and the new."""
    format_, chat, stats = reading.spec.format, reading.spec.chat, reading.stats
    rename = dict(map(_old_and_new, chat.rename))
    leave_out, learn = set(map(_as_typed, chat.leave_out)), set(map(_as_typed, chat.learn))
    old_names, new_names = set[str](), set[str]()

    @cache
    def fate(name: str, role: str) -> tuple[str | None, bool]:
        """The new role, unless it is left out, and whether it is learned."""
        old = _as_typed(name)
        role = rename.get(old, role)
        old_names.add(old)
        new_names.add(new := _as_typed(role))
        is_learned = bool({old, new} & learn) if learn else format_.has_people or role == "assistant"
        return None if {old, new} & leave_out else role, is_learned

    def chosen(messages: Sequence[Message]) -> Iterator[Message]:
        for message in messages:
            role, is_learned = fate(message.alias or message.role, message.role)
            # An answer that the data switches off stays off.
            train = is_learned and (message.train or message.role in CONTEXT_ROLES)
            if role is not None:
                is_same = role == message.role and train == message.train
                yield message if is_same else message._replace(role=role, train=train)

    for conversation in conversations:
        messages = list(chosen(conversation.messages))
        stats.dropped["messages (chat.leave_out)"] += len(conversation.messages) - len(messages)
        if messages:
            yield conversation._replace(messages=messages, rejected=list(chosen(conversation.rejected)))
    if not reading.trained:  # A misspelt name would leave someone in unnoticed.
        own, known = reading.recipe.chat, old_names | new_names
        _check_names("rename", dict(map(_old_and_new, own.rename)), old_names)
        _check_names("leave out", own.leave_out, known)
        _check_names("learn", own.learn, known)


def _old_and_new(entry: str) -> tuple[str, str]:
    old, _, new = entry.rpartition("=")
    if not old.strip():
        raise UserError(f'chat.rename: {entry!r} does not name two people. Write "Old name = New name".')
    if not new.strip():
        raise UserError("A person cannot be renamed to nothing. Give a name, or leave them out.")
    return _as_typed(old), new.strip()


def _as_typed(name: str) -> str:
    """Exports put no-break spaces and hyphens in names, which look like the ones on a keyboard."""
    return " ".join(name.split()).replace("\u2011", "-")


def _check_names(purpose: str, names: Iterable[str], known: set[str]) -> None:
    for name in names:
        if _as_typed(name) not in known:
            hint = did_you_mean(name, known) or " `lorakit preview --records` shows the names."
            raise UserError(f"Cannot {purpose} {name!r}: nobody in the chats has that name.{hint}")


def end_with_an_answer(conversations: Conversations, reading: Reading) -> Conversations:
    """Up to the last answer that is learned, and after the model's system prompt."""
    system, roles, has_answers = reading.config.system, set[str](), False

    def trimmed(messages: Sequence[Message], stats: Stats) -> Sequence[Message]:
        if empty := sum(message.train and message.is_empty for message in messages):
            stats.counted["Empty answers, which are not learned"] += empty
            messages = [
                message._replace(train=False) if message.is_empty else message for message in messages
            ]
        if not (end := next((end for end in range(len(messages), 0, -1) if messages[end - 1].train), 0)):
            return ()
        stats.dropped["messages (context that nothing learned follows)"] += len(messages) - end
        if system and messages[0].role != "system":
            stats.counted["Rows that were given the system prompt that the model was trained with"] += 1
        return with_system(messages[:end], system)

    for conversation in conversations:
        if not has_answers:
            roles.update(message.role for message in conversation.messages)
        if messages := trimmed(conversation.messages, reading.stats):
            has_answers |= not conversation.held_out
            rejected = conversation.rejected and trimmed(conversation.rejected, Stats())
            yield conversation._replace(messages=messages, rejected=rejected)
        else:
            reading.stats.dropped["rows without an answer to learn"] += 1
    if not has_answers:
        raise UserError(
            f"{reading.spec.sources[0].name}: no message is left to learn. Data with roles needs turns by "
            f"the assistant, and this has {', '.join(sorted(roles)[:10]) or 'none'}. "
            "Check chat.rename, chat.learn and chat.leave_out."
        )


def scrub(conversations: Conversations, reading: Reading) -> Conversations:
    """Replaces private values, or else counts them."""
    is_on = reading.spec.chat.scrubs(by_default=reading.spec.is_personal)
    transform = chats("scrub") if is_on else chats("count", optional=True)
    return transform(conversations, reading) if transform else conversations


class Spool:
    """Conversations on disk, which can be gone through again without being read again."""

    def __init__(self, conversations: Conversations, reading: Reading) -> None:
        self._file, self._starts = tempfile.TemporaryFile(dir=reading.folder), []  # noqa: SIM115 (closed with the spool)
        weakref.finalize(self, self._file.close)
        for batch in batched(conversations, lambda conversation: conversation.contents):
            self._starts.append(self._file.tell())
            pickle.dump(batch, self._file)

    def __iter__(self) -> Iterator[Conversation]:
        for start in self._starts:
            self._file.seek(start)
            yield from pickle.load(self._file)


def merge_labels(conversations: Conversations, reading: Reading) -> Conversations:
    """Where the answers are a few short texts over and over, "Refund" and "refund " are one of them."""
    labels = Counter[str]()
    for conversation in conversations:
        labels[label := conversation.messages[-1].content] += 1
        if conversation.rejected or len(label) >= columns.MAX_LABEL_CHARACTERS or len(labels) > MAX_LABELS:
            return conversations
    spelling = columns.spellings(labels)
    changed = sum(count for label, count in labels.items() if spelling[label] != label)
    if not changed or 3 * len(set(spelling.values())) > labels.total():
        return conversations
    what = "Labels that differ from a commoner one only in case or spacing, and were spelled like it"
    reading.stats.counted[what] = changed

    def merged(conversation: Conversation) -> Conversation:
        *context, answer = conversation.messages
        return conversation._replace(messages=[*context, answer._replace(content=spelling[answer.content])])

    return Spool(map(merged, conversations), reading)


def settle_objective(conversations: Conversations, reading: Reading) -> Conversations:
    """`auto` is dpo for rows with a rejected answer."""
    rejected, training = 0, Counter[bool]()
    for conversation in conversations:
        rejected += bool(conversation.rejected)
        training[bool(conversation.rejected)] += not conversation.held_out
        yield conversation
    if (objective := reading.recipe.train.objective) == "auto":
        if 0 < training[True] < training[False]:
            raise UserError(
                f"{reading.spec.sources[0].name}: the rows are mixed. A rejected answer is in only "
                f"{training[True]:,} of {training.total():,}. Set train.objective to sft to learn every "
                "row's answer, or to dpo to learn from these few alone."
            )
        objective = PREFERENCE_OBJECTIVES[0] if training[True] else "sft"
    if objective not in PREFERENCE_OBJECTIVES:
        reading.stats.dropped[f"rejected answers, which {objective} does not use"] += rejected
    reading.objective = objective


def settle_roles(conversations: Conversations, reading: Reading) -> Conversations:
    """The model's own chat template. Else our plain one, with a token for each role unless all are pairs."""
    config, stats = reading.config, reading.stats
    roles, systems, count, has_turns = Counter[str](), set[str | None](), 0, config.format == "chat"
    may_skip = not reading.trained and "think" in str(getattr(reading.tokenizer, "chat_template", ""))
    for conversation in conversations:
        may_skip = may_skip and not any(
            m.has_reasoning for m in (*conversation.messages, *conversation.rejected)
        )
        messages, count, has_turns = conversation.messages, count + 1, has_turns or not conversation.is_pair
        roles.update([message.role for message in messages])
        if len(systems) < 2:
            systems.add(messages[0].content if messages[0].role == "system" else None)
        if all(message.role in ("system", "assistant") or message.is_empty for message in messages):
            stats.counted["Rows with an empty prompt, which were kept"] += 1
        yield conversation
    if unknown := sorted(roles.keys() - ROLES.values())[:10]:
        stats.remark(
            "These roles are not known, and reach the template as they are: "
            f"{', '.join(map(repr, unknown))}. chat.rename makes them the user or the assistant."
        )
    if len(systems) > 1:
        stats.remark("The rows differ in their system prompts, so none is saved as the default.")
    config = replace(config, system=systems.pop() if len(systems) == 1 else None)

    if has_own_template(reading.tokenizer):
        stats.remark("The turns are laid out by the model's own chat template.")
        skips = config.skips_reasoning if reading.trained else may_skip
        config = replace(config, turns="rendered", skips_reasoning=skips)
    elif has_turns or {*_WITH_TOKENS} <= {*config.speakers}:
        new = () if reading.trained else _WITH_TOKENS
        tokens = tuple(dict.fromkeys([*config.tokens, *map(speaker_token, new)]))
        speakers = tuple(dict.fromkeys([*new, *config.speakers]))
        config = replace(config, turns="rendered", tokens=tokens, speakers=speakers)
    reading.config = config
    if config.format == "chat":
        reading.facts = ChatFacts(
            apps=reading.apps or ["messages with roles"],
            chats=count,
            conversations=count,
            first=None,
            last=None,
            speakers=dict(roles.most_common()),
            frequent_lines={},
            replaced=reading.replaced_kinds,
        )


def settle_people(conversations: Conversations, reading: Reading) -> Conversations:
    """Cuts a messenger's chats at silences, holds out the latest, and gives people their tokens."""
    return chats("settle")(conversations, reading)


Transform = Callable[[Conversations, Reading], Conversations]
TRANSFORMS: dict[str, list[Transform]] = {
    "text": [scrub],
    "roles": [
        choose_speakers,
        end_with_an_answer,
        scrub,
        settle_objective,
        settle_roles,
        Spool,
        merge_labels,
    ],
    "people": [choose_speakers, scrub, settle_people],
}
"""By what the format holds."""


def transformed(reading: Reading, transforms: Sequence[Transform] | None = None) -> Conversations:
    held_out = (row._replace(held_out=True) for row in read(reading.spec.eval_sources, reading))
    conversations: Conversations = itertools.chain(read(reading.spec.sources, reading), held_out)
    for transform in TRANSFORMS[reading.spec.format.holds] if transforms is None else transforms:
        conversations = transform(conversations, reading)
    return conversations
