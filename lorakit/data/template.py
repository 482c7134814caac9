"""The one place where text becomes ids, for training and for generation alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lorakit.data.codec import Codec
from lorakit.data.example import Example
from lorakit.data.records import Pair, Text
from lorakit.recipe import Format

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Layout:
    """How records are laid out as tokens. It is saved with the adapter."""

    format: Format = "text"
    tokens: tuple[str, ...] = ()
    """The special tokens that are recognised in the user's text."""
    separator: str = "\n"
    """What follows the prompt of a pair."""


class Template:
    """A layout joined with a tokenizer."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", layout: Layout) -> None:
        self.layout = layout
        self.codec = Codec(tokenizer, layout.tokens)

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
        """The ids that stood before the learned tokens in training."""
        encoded = self.codec.encode([self._prompt_text(prompt) for prompt in prompts])
        always_start = self.layout.format == "lines" or self.codec.expects_start
        return [[self.codec.start_id, *ids] if always_start or not ids else ids for ids in encoded]

    def decode_continuation(self, prompt: str, ids: Sequence[int]) -> str:
        """The text that `ids` add to `prompt`."""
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
