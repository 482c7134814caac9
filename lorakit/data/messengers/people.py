"""Renames, merges and leaves out people, and chooses whose messages are learned."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from lorakit.data.records import Message
from lorakit.errors import UserError, did_you_mean
from lorakit.recipe import ChatSection


@dataclass(frozen=True)
class People:
    """`leave_out` and `learn` know a person by the export's name and by the new one."""

    rename: Mapping[str, str] = field(default_factory=dict)
    """The export's name to a new one. People who get the same name are merged."""
    leave_out: Collection[str] = ()
    learn: Collection[str] = ()
    """Whose messages are learned; the others' are only context. Empty means everyone."""

    @classmethod
    def of(cls, chat: ChatSection, roles: Mapping[str, str] | None = None) -> "People":
        return cls({**(roles or {}), **dict(map(_old_and_new, chat.rename))}, chat.leave_out, chat.learn)

    def check(self, speakers: Iterable[str]) -> None:
        """A misspelt name would leave someone in unnoticed. Pass the held-out data's speakers too."""
        known = {_as_typed(speaker) for speaker in speakers}
        renamed = known | {_as_typed(name) for name in self.rename.values()}
        for purpose, names, allowed in (
            ("rename", self.rename, known),
            ("leave out", self.leave_out, renamed),
            ("learn", self.learn, renamed),
        ):
            for name in names:
                if _as_typed(name) not in allowed:
                    hint = did_you_mean(name, allowed) or " `lorakit preview --records` shows the names."
                    raise UserError(f"Cannot {purpose} {name!r}: nobody in the chats has that name.{hint}")
        if "" in renamed:
            raise UserError("A person cannot be renamed to nothing. Give a name, or leave them out.")

    def apply(self, messages: Iterable[Message]) -> tuple[list[Message], int]:
        """The messages that remain, and how many were left out."""
        rename = {_as_typed(old): new for old, new in self.rename.items()}
        leave_out, learn = set(map(_as_typed, self.leave_out)), set(map(_as_typed, self.learn))
        kept, left_out = [], 0
        for message in messages:
            speaker = rename.get(_as_typed(message.speaker), message.speaker)
            names = {_as_typed(message.speaker), _as_typed(speaker)}
            if names & leave_out:
                left_out += 1
                continue
            learned = bool(names & learn) if learn else message.learned
            unchanged = speaker == message.speaker and learned == message.learned
            kept.append(message if unchanged else replace(message, speaker=speaker, learned=learned))
        return kept, left_out


def _old_and_new(entry: str) -> tuple[str, str]:
    old, _, new = entry.rpartition("=")
    if not old.strip():
        raise UserError(f'chat.rename: {entry!r} does not name two people. Write "Old name = New name".')
    return old.strip(), new.strip()


def _as_typed(name: str) -> str:
    """Exports put no-break spaces and hyphens in names, which look like the ones on a keyboard."""
    return " ".join(name.split()).replace("\u2011", "-")
