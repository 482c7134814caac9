"""The tokens around a chat's messages: who speaks, and where the turn ends.

Messages and their frames are encoded apart and joined as ids, so nothing in a message can become a frame.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jinja2 import TemplateError

from lorakit.data.codec import Codec
from lorakit.data.example import Example
from lorakit.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Turn(NamedTuple):
    speaker: str
    ids: list[int]
    """The message alone."""
    learned: bool = True


def speaker_token(name: str) -> str:
    return f"<{name}>"


def speaker_of(token: str) -> str | None:
    return token[1:-1] if token.startswith("<") and token.endswith(">") else None


class Framing(ABC):
    """Lays turns out as ids. Subclasses say what stands between the messages."""

    end_id: int
    """The token that ends a turn."""
    lead: str
    """The space before a message, if there is one. It belongs to the first word's token."""

    def __init__(self, codec: Codec, *, roles: bool) -> None:
        self._codec, self.roles = codec, roles

    @abstractmethod
    def gaps(self, speakers: Sequence[str]) -> list[list[int]]:
        """The ids before each message, and those after the last."""

    def learned_opening(self, speaker: str) -> int:
        """How many of the tokens before a message are learned with it."""
        return 0

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._codec.encode([self.lead + text if text else "" for text in texts])

    def decode(self, ids: Sequence[int]) -> str:
        return self._codec.decode(ids).removeprefix(self.lead)

    def length(self, turns: Sequence[Turn]) -> int:
        speakers, messages, _ = zip(*turns, strict=True)
        return sum(map(len, self.gaps(speakers))) + sum(map(len, messages))

    def example(self, turns: Sequence[Turn]) -> Example:
        """A learned turn includes its end, which teaches the model to stop."""
        first, *gaps = self.gaps([turn.speaker for turn in turns])
        ids, learned = list(first), np.zeros(self.length(turns), np.bool_)
        for turn, after in zip(turns, gaps, strict=True):
            start = len(ids) - self.learned_opening(turn.speaker)
            ids += turn.ids
            closing = after.index(self.end_id) + 1 if self.end_id in after else 0
            learned[start : len(ids) + closing] = turn.learned
            ids += after
        return Example(np.array(ids, np.int32), learned)

    def prompt(self, turns: Sequence[Turn]) -> list[int]:
        """The same ids as in training, with the last turn left open."""
        gaps = self.gaps([turn.speaker for turn in turns])[:-1]
        return [id_ for before, turn in zip(gaps, turns, strict=True) for id_ in (*before, *turn.ids)]

    def recent(self, turns: Sequence[Turn], room: int) -> list[Turn]:
        """The latest turns that fit, and at least two. A system prompt stays, and a user speaks first."""
        pinned = int(self.roles and turns[0].speaker == "system")
        kept: list[Turn] = []
        for start in reversed(range(pinned, len(turns) - 1)):
            if start == pinned or not self.roles or turns[start].speaker == "user":
                longer = [*turns[:pinned], *turns[start:]]
                if kept and self.length(longer) > room:
                    break
                kept = longer
        return kept or list(turns)


class NamedFraming(Framing):
    """`<Ann> hello` and an end token. A name that has no token is spelled out, in the same brackets."""

    lead = " "

    def __init__(
        self, codec: Codec, tokens: Sequence[str], *, roles: bool, start_id: int, end_id: int
    ) -> None:
        super().__init__(codec, roles=roles)
        self.start_id, self.end_id = start_id, end_id
        self.speaker_ids = {
            name: codec.added_ids[token]
            for token in tokens
            if (name := speaker_of(token)) and codec.added_ids[token] not in (codec.start_id, codec.end_id)
        }
        self._between = cache(lambda speaker: [end_id, *self._name(speaker)])

    def gaps(self, speakers: Sequence[str]) -> list[list[int]]:
        first, *others = map(self._between, speakers)
        return [[self.start_id, *first[1:]], *others, [self.end_id]]

    def learned_opening(self, speaker: str) -> int:
        """Among people the model also learns who speaks next."""
        return 0 if self.roles else len(self._between(speaker)) - 1

    def _name(self, speaker: str) -> list[int]:
        if speaker in self.speaker_ids:
            return [self.speaker_ids[speaker]]
        return self._codec.encode([speaker_token(speaker)])[0]


class OwnFraming(Framing):
    """The model's own chat template. It is only ever given placeholders, never the user's text."""

    def __init__(self, codec: Codec, tokenizer: "PreTrainedTokenizerBase") -> None:
        super().__init__(codec, roles=True)
        self._tokenizer = tokenizer
        self._gaps = lru_cache(maxsize=1024)(self._encode_gaps)
        _, before, after = self._render(("user", "assistant"))
        self.lead = " " if before.endswith(" ") else ""
        special = [id_ for id_ in self._ids(after) if id_ in codec.added_ids.values()]
        if not special:
            raise self._misfit("it ends the assistant's turn with no special token", "Choose another model")
        self.end_id = special[0]

    def gaps(self, speakers: Sequence[str]) -> list[list[int]]:
        return self._gaps(tuple(speakers))

    def _encode_gaps(self, roles: tuple[str, ...]) -> list[list[int]]:
        return [self._ids(gap.removesuffix(self.lead)) for gap in self._render(roles)]

    def _render(self, roles: tuple[str, ...]) -> list[str]:
        advice = "Mend that conversation, or use chat.rename or chat.leave_out"
        # A role becomes part of the frame, where special tokens count.
        if odd := [role for role in roles if not re.fullmatch(r"[\w -]+", role)]:
            raise self._misfit(f"{odd[0]!r} is not a role", advice)
        messages = [{"role": role, "content": f"\ue000{n}\ue000"} for n, role in enumerate(roles)]
        try:
            parts = self._tokenizer.apply_chat_template(messages, tokenize=False).split("\ue000")
        except TemplateError as error:
            raise self._misfit(str(error), advice) from error
        if parts[1::2] != [str(n) for n in range(len(roles))]:
            raise self._misfit(f"it drops or reorders turns by {', '.join(dict.fromkeys(roles))}", advice)
        return parts[::2]

    def _ids(self, frame: str) -> list[int]:
        return self._tokenizer(frame, add_special_tokens=False).input_ids

    def _misfit(self, cause: str, advice: str) -> UserError:
        return UserError(f"The model's chat template cannot be used ({cause}). {advice}.")
