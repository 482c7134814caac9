"""The one place where text becomes ids, for training and for generation alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from lorakit.data.codec import Codec
from lorakit.data.example import Example
from lorakit.data.framing import Framing, NamedFraming, OwnFraming, Turn, speaker_of
from lorakit.data.records import Pair, Text
from lorakit.recipe.keys import Format

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Turns = Literal["people", "roles", "model"]


@dataclass(frozen=True)
class Layout:
    """How records are laid out as tokens. It is saved with the adapter."""

    format: Format = "text"
    tokens: tuple[str, ...] = ()
    """The special tokens that are recognised in the user's text. In a chat's messages, no <name> is."""
    separator: str = "\n"
    """What follows the prompt of a pair."""
    turns: Turns = "people"
    """Of a chat: people or roles under their names, or roles in the model's own chat template."""
    speakers: tuple[str, ...] = ()
    """Of a chat: those who have a token, with the one who is learned most first."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Layout":
        tuples: dict[str, Any] = {key: tuple(fields[key]) for key in ("tokens", "speakers")}
        return cls(**fields | tuples)

    @property
    def has_roles(self) -> bool:
        return self.format == "chat" and self.turns != "people"

    @property
    def cast(self) -> dict[str, str]:
        """Who plays the assistant and the user unless others are chosen."""
        if self.has_roles or not self.speakers:
            return {"assistant": "assistant", "user": "user"}
        return {"assistant": self.speakers[0], "user": self.speakers[:2][-1]}


class Template:
    """A layout joined with a tokenizer."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", layout: Layout) -> None:
        self.layout = layout
        self.codec = Codec(tokenizer, layout.tokens)
        self._tokenizer = tokenizer

    @cached_property
    def framing(self) -> Framing:
        """How a conversation is laid out. Running text has one in which each line is a turn."""
        layout = self.layout
        codec = Codec(self._tokenizer, [token for token in layout.tokens if speaker_of(token) is None])
        if layout.turns == "model":
            return OwnFraming(codec, self._tokenizer)
        start, end = codec.start_id, codec.end_id
        if layout.format != "chat":
            start = end = codec.encode(["\n"])[0][-1]
        return NamedFraming(codec, layout.tokens, roles=layout.has_roles, start_id=start, end_id=end)

    @property
    def stop_ids(self) -> list[int]:
        return [self.codec.end_id, self.framing.end_id] if self.layout.has_roles else [self.codec.end_id]

    @property
    def starts_with_token(self) -> bool:
        """Whether every prompt begins with the start token."""
        return self.encode_prompts(["a"])[0][0] == self.codec.start_id

    def encode_lines(self, lines: Sequence[Text]) -> list[Example]:
        """The start token lets the first word be learned, and the end token teaches the model to stop."""
        texts = self.codec.encode([line.text for line in lines])
        return [self._example([self.codec.start_id], ids) for ids in texts]

    def encode_pairs(self, pairs: Sequence[Pair]) -> list[Example]:
        """The halves are encoded apart, so that no token spans the place where generation starts."""
        prompts = self.encode_prompts([pair.prompt for pair in pairs])
        completions = self.codec.encode([pair.completion for pair in pairs])
        return [self._example(*halves) for halves in zip(prompts, completions, strict=True)]

    def encode_prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        """The ids that stood before the learned tokens in training. With roles, a prompt is the user's."""
        if self.layout.has_roles:
            asked = self.framing.encode(prompts)
            return [self.framing.prompt([Turn("user", ids), Turn("assistant", [])]) for ids in asked]
        encoded = self.codec.encode([self._prompt_text(prompt) for prompt in prompts])
        always_start = self.layout.format in ("lines", "chat") or self.codec.expects_start
        return [[self.codec.start_id, *ids] if always_start or not ids else ids for ids in encoded]

    def decode_continuation(self, prompt: str, ids: Sequence[int]) -> str:
        """The text that `ids` add to `prompt`."""
        if self.layout.has_roles:
            return self.framing.decode(ids)
        text = self.codec.decode(ids)
        return text.removeprefix(" ") if self._holds_back_space(prompt) else text

    def _prompt_text(self, prompt: str) -> str:
        if self.layout.format == "pairs":
            return prompt + self.layout.separator
        return prompt[:-1] if self._holds_back_space(prompt) else prompt

    def _holds_back_space(self, prompt: str) -> bool:
        # In training a space is part of the next word's token, so the model has to supply it.
        return self.layout.format != "pairs" and prompt.endswith(" ")

    def _example(self, given: list[int], learned: list[int]) -> Example:
        ids = np.array([*given, *learned, self.codec.end_id], dtype=np.int32)
        return Example(ids, np.arange(len(ids)) >= len(given))
