"""A recipe's chats as the model gets to see them: read, renamed and scrubbed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lorakit.data.messengers import ROLES, Export, People, read_exports, read_role_rows
from lorakit.data.reading import empty_data
from lorakit.data.records import Message
from lorakit.data.sources.opening import Source, Table
from lorakit.data.tally import Tally
from lorakit.errors import UserError
from lorakit.privacy.scrub import Scrubber
from lorakit.recipe.keys import ChatSection, DataSection


@dataclass(frozen=True)
class Chats:
    train: list[Message]
    held_out: list[Message]
    """Those of data.eval."""
    apps: list[str]
    role_based: bool


def read_chats(sources: Sequence[Source], data: DataSection, tally: Tally) -> Export:
    """The messages as they were written."""
    export = Export(role_based=True)
    if paths := [source.path for source in sources if not isinstance(source, Table)]:
        export = read_exports(
            paths,
            encoding=data.encoding,
            speaker_column=data.speaker_column,
            text_column=data.text_column,
            delimiter=data.delimiter,
        )
    for table in (source for source in sources if isinstance(source, Table)):
        read_role_rows(table.rows(tally), table.name, export)
    for notice in export.notices:
        tally.remark(notice)
    tally.dropped.update({f"messages ({why})": count for why, count in export.dropped.items()})
    if not export.messages:
        raise empty_data(sources, tally.dropped)
    return export


def chosen_chats(
    sources: Sequence[Source],
    eval_sources: Sequence[Source],
    data: DataSection,
    chat: ChatSection,
    tally: Tally,
    *,
    check_names: bool,
) -> Chats:
    """The messages under their new names, without those that are left out. Not yet scrubbed."""
    export = read_chats(sources, data, tally)
    held_out = read_chats(eval_sources, data, tally).messages if eval_sources else []
    speakers = {message.speaker for part in (export.messages, held_out) for message in part}
    roles = {name: ROLES.get(name.lower(), name.lower()) for name in speakers} if export.role_based else {}
    people = People(roles | dict(map(_old_and_new, chat.rename)), chat.leave_out, chat.learn)
    if check_names:
        people.check(speakers)
    (train, left_out), (held_out, also_left_out) = people.apply(export.messages), people.apply(held_out)
    if left_out or also_left_out:
        tally.dropped["messages (chat.leave_out)"] += left_out + also_left_out
    if not any(message.learned for message in train):
        raise UserError(
            f"{sources[0].name}: no message is left to learn. Check chat.learn and chat.leave_out; "
            "data with roles needs turns by the assistant."
        )
    return Chats(train, held_out, export.apps or ["messages with roles"], export.role_based)


def scrubbed(chats: Chats, chat: ChatSection, tally: Tally) -> tuple[Chats, dict[str, int] | None]:
    """The same messages in the same order, and the replacements by kind: None if scrubbing is off."""
    if not chat.scrub:
        tally.counted["Entries of chat.private_words that hide nothing, as chat.scrub is off"] = len(
            chat.private_words
        )
        return chats, None
    scrubber = Scrubber(chat.private_words)
    train, held_out = map(scrubber.scrub_messages, (chats.train, chats.held_out))
    if unmatched := scrubber.unmatched_words():
        # By their place in the list, since a misspelt private word is still private.
        places = ", ".join(f"#{place}" for place in unmatched[:10]) + (", ..." if len(unmatched) > 10 else "")
        what = f"Entries of chat.private_words that match nothing ({places}; check their spelling)"
        tally.counted[what] = len(unmatched)
    return replace(chats, train=train, held_out=held_out), {str(k): n for k, n in scrubber.counts.items()}


def _old_and_new(entry: str) -> tuple[str, str]:
    old, _, new = entry.rpartition("=")
    if not old.strip():
        raise UserError(f'chat.rename: {entry!r} does not name two people. Write "Old name = New name".')
    return old.strip(), new.strip()
