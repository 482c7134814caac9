"""Templates for a messenger's chats: the tokens that say who speaks, and where a turn ends.

Messages and what stands between them are encoded apart and joined as ids, so no message can forge a turn.
"""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jinja2 import TemplateError

from lorakit.data import jinja
from lorakit.data.records import Conversation, Example, Message, Prompt
from lorakit.data.split import Grouped, digest
from lorakit.data.tally import Tally
from lorakit.data.template import Template, TemplateConfig
from lorakit.data.tokenizer import SafeTokenizer, batched
from lorakit.data.tokens import speaker_of, speaker_token
from lorakit.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Turn(NamedTuple):
    speaker: str
    ids: list[int]
    """The message alone."""
    learned: bool = True


class ChatTemplate(Template, ABC):
    """Subclasses say what stands between the messages."""

    takes_messages = True
    turn_end_id: int
    lead: str
    """The space before a message, if there is one. It belongs to the first word's token."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", config: TemplateConfig) -> None:
        super().__init__(tokenizer, config)
        self.has_roles = config.turns != "people"
        self._nameless = SafeTokenizer(tokenizer, [token for token in config.tokens if not speaker_of(token)])

    @abstractmethod
    def gaps(self, speakers: Sequence[str]) -> list[list[int]]:
        """The ids before each message, and those after the last."""

    def learned_opening(self, speaker: str) -> int:
        """How many of the tokens before a message are learned with it."""
        return 0

    def examples(self, records: Iterable[Conversation], max_length: int, tally: Tally) -> Iterator[Grouped]:
        records, ahead = itertools.tee(records)
        turns = self._turns(message for record in ahead for message in record.messages)
        for record in records:
            try:
                for window in self._windows(itertools.islice(turns, len(record.messages)), max_length, tally):
                    example = self._example(window)
                    yield example, digest(example["input_ids"].tobytes())
            except UserError as error:
                raise UserError(f"{record.messages[0].origin}: {error}") from error

    def encode_prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        """With roles, a prompt is the user's turn. Among people it is free text, which may name a speaker."""
        if not self.has_roles:
            return super().encode_prompts(prompts)
        system = [Turn("system", ids) for ids in self.encode_messages([self.config.system or ""]) if ids]
        asked = (Turn("user", ids) for ids in self.encode_messages(prompts))
        return [self.prompt([*system, turn, Turn("assistant", [])]) for turn in asked]

    def decode_continuation(self, prompt: str, ids: Sequence[int]) -> str:
        return self.decode_message(ids) if self.has_roles else super().decode_continuation(prompt, ids)

    def sample_prompt(self, example: Example) -> Prompt | None:
        return None

    def encode_messages(self, texts: Sequence[str]) -> list[list[int]]:
        return self._nameless.encode([self.lead + text if text else "" for text in texts])

    def decode_message(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids).removeprefix(self.lead)

    def prompt(self, turns: Sequence[Turn]) -> list[int]:
        """The same ids as in training, with the last turn left open."""
        gaps = self.gaps([turn.speaker for turn in turns])[:-1]
        return [id_ for before, turn in zip(gaps, turns, strict=True) for id_ in (*before, *turn.ids)]

    def recent(self, turns: Sequence[Turn], room: int) -> list[Turn]:
        """The latest turns that fit, and at least two. A system prompt stays, and a user speaks first."""
        pinned = int(self.has_roles and turns[0].speaker == "system")
        kept: list[Turn] = []
        for start in reversed(range(pinned, len(turns) - 1)):
            if start == pinned or not self.has_roles or turns[start].speaker == "user":
                longer = [*turns[:pinned], *turns[start:]]
                if kept and self._length(longer) > room:
                    break
                kept = longer
        return kept or list(turns)

    def _turns(self, messages: Iterable[Message]) -> Iterator[Turn]:
        for batch in batched(messages, lambda message: [message.text]):
            encoded = self.encode_messages([message.text for message in batch])
            yield from (Turn(m.speaker, ids, m.learned) for m, ids in zip(batch, encoded, strict=True))

    def _windows(self, turns: Iterable[Turn], max_length: int, tally: Tally) -> Iterator[list[Turn]]:
        """A conversation, cut between messages. Context stays with the learned turn that it leads to."""
        system: list[Turn] = []
        window: list[Turn] = []
        waiting: list[Turn] = []
        for index, turn in enumerate(turns):
            if index == 0 and self.has_roles and turn.speaker == "system":
                system = [turn]
                continue
            waiting.append(turn)
            if not turn.learned:
                continue
            if window and self._length(window + waiting) <= max_length:
                window += waiting
            else:
                if window:
                    yield window
                window = self.recent(system + waiting, max_length)
                if lost := len(system + waiting) - len(window):
                    tally.dropped["messages (context beyond max_length)"] += lost
            waiting = []
        if unanswered := len(waiting if window else system + waiting):
            tally.dropped["messages (context that nothing learned follows)"] += unanswered
        if window:
            yield window

    def _length(self, turns: Sequence[Turn]) -> int:
        speakers, messages, _ = zip(*turns, strict=True)
        return sum(map(len, self.gaps(speakers))) + sum(map(len, messages))

    def _example(self, turns: Sequence[Turn]) -> Example:
        """A learned turn includes its end, which teaches the model to stop."""
        first, *gaps = self.gaps([turn.speaker for turn in turns])
        ids, loss_mask = list(first), np.zeros(self._length(turns), np.bool_)
        for turn, after in zip(turns, gaps, strict=True):
            start = len(ids) - self.learned_opening(turn.speaker)
            ids += turn.ids
            closing = after.index(self.turn_end_id) + 1 if self.turn_end_id in after else 0
            loss_mask[start : len(ids) + closing] = turn.learned
            ids += after
        return Example(input_ids=np.array(ids, np.int32), loss_mask=loss_mask)


class SpeakerTemplate(ChatTemplate):
    """`<Ann> hello` and an end token. A name that has no token is spelled out, in the same brackets."""

    lead = " "

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", config: TemplateConfig, *, by_lines: bool = False
    ) -> None:
        """`by_lines` is for running text, in which each line is a turn."""
        super().__init__(tokenizer, config)
        line_end = self.tokenizer.encode(["\n"])[0][-1]
        self.chat_start_id, self.turn_end_id = (
            (line_end, line_end) if by_lines else (self.start_id, self.end_id)
        )
        ids = self.tokenizer.added_ids
        self.speaker_ids = {
            name: ids[token]
            for token in config.tokens
            if (name := speaker_of(token)) and ids[token] not in (self.start_id, self.end_id)
        }
        self._between = cache(lambda speaker: [self.turn_end_id, *self._name(speaker)])

    def gaps(self, speakers: Sequence[str]) -> list[list[int]]:
        first, *others = map(self._between, speakers)
        return [[self.chat_start_id, *first[1:]], *others, [self.turn_end_id]]

    def learned_opening(self, speaker: str) -> int:
        """Among people the model also learns who speaks next."""
        return 0 if self.has_roles else len(self._between(speaker)) - 1

    @property
    def cast(self) -> dict[str, str]:
        """Who plays the assistant and the user unless others are chosen."""
        if self.has_roles or not (speakers := self.config.speakers):
            return {"assistant": "assistant", "user": "user"}
        return {"assistant": speakers[0], "user": speakers[:2][-1]}

    def jinja(self) -> str:
        return jinja.for_speakers({r: name for r, name in self.cast.items() if r not in self.config.speakers})

    def _name(self, speaker: str) -> list[int]:
        if speaker in self.speaker_ids:
            return [self.speaker_ids[speaker]]
        return self._nameless.encode([speaker_token(speaker)])[0]


class ModelTemplate(ChatTemplate):
    """The model's own chat template. It is only ever given placeholders, never the user's text."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", config: TemplateConfig) -> None:
        super().__init__(tokenizer, config)
        self._gaps = lru_cache(maxsize=1024)(self._encode_gaps)
        _, before, after = self._render(("user", "assistant"))
        self.lead = " " if before.endswith(" ") else ""
        special = [id_ for id_ in self._ids(after) if id_ in self.tokenizer.added_ids.values()]
        if not special:
            raise self._misfit("it ends the assistant's turn with no special token", "Choose another model")
        self.turn_end_id = special[0]
        self.stop_ids.append(self.turn_end_id)

    def gaps(self, speakers: Sequence[str]) -> list[list[int]]:
        return self._gaps(tuple(speakers))

    def _encode_gaps(self, roles: tuple[str, ...]) -> list[list[int]]:
        return [self._ids(gap.removesuffix(self.lead)) for gap in self._render(roles)]

    def _render(self, roles: tuple[str, ...]) -> list[str]:
        advice = "Mend that conversation, or use chat.rename or chat.leave_out"
        # A role is written between the messages, where special tokens count.
        if odd := [role for role in roles if not re.fullmatch(r"[\w -]+", role)]:
            raise self._misfit(f"{odd[0]!r} is not a role", advice)
        messages = [{"role": role, "content": f"\ue000{n}\ue000"} for n, role in enumerate(roles)]
        try:
            parts = self.tokenizer.pretrained.apply_chat_template(messages, tokenize=False).split("\ue000")
        except TemplateError as error:
            raise self._misfit(str(error), advice) from error
        if parts[1::2] != [str(n) for n in range(len(roles))]:
            raise self._misfit(f"it drops or reorders turns by {', '.join(dict.fromkeys(roles))}", advice)
        return parts[::2]

    def _ids(self, gap: str) -> list[int]:
        return self.tokenizer.pretrained(gap, add_special_tokens=False).input_ids

    def _misfit(self, cause: str, advice: str) -> UserError:
        return UserError(f"The model's chat template cannot be used ({cause}). {advice}.")
