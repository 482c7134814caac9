"""Prompts from the data, with which to compare the model before and after training."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from lorakit.data.records import Example
from lorakit.data.tokenizer import SafeTokenizer

if TYPE_CHECKING:
    from lorakit.data.dataset import Split

CANDIDATES = 50
SHORT_CHARACTERS = 200
OPENING_WORDS = 5


def choose_prompts(splits: Sequence["Split"], prompt_of: Callable[[Example], str]) -> list[str]:
    """Two different prompts from across the first split that has any, and short ones if there are such."""
    for split in splits:
        spread = range(0, len(split), max(1, len(split) // CANDIDATES))
        prompts = dict.fromkeys(prompt_of(split.dataset[index]) for index in spread)
        if usable := [prompt for prompt in prompts if prompt.strip() and "\ufffd" not in prompt]:
            short = [prompt for prompt in usable if len(prompt) <= SHORT_CHARACTERS]
            return [short[0], short[len(short) // 2]] if len(short) > 1 else sorted(usable, key=len)[:2]
    return []


def context(example: Example, tokenizer: SafeTokenizer, separator: str) -> str:
    """A pair's prompt. The later pieces of a cut pair have none."""
    text = _text(example["input_ids"][: example["loss_mask"].argmax()], tokenizer)
    return text.removesuffix(separator) if text.endswith(separator) else ""


def opening_words(ids: NDArray[np.integer], tokenizer: SafeTokenizer, tokens: Sequence[str]) -> str:
    lines = [line for line in _text(ids, tokenizer).split("\n") if line.strip()] or [""]
    starts_mid_line = len(lines) > 1 and ids[0] != tokenizer.start_id
    words = (max(lines[1:], key=len) if starts_mid_line else lines[0]).strip().split(" ")
    count = min(OPENING_WORDS, max(1, len(words) // 2))
    while count < len(words) and _ends_inside(" ".join(words[:count]), tokens):
        count += 1
    return " ".join(words[:count]) if len(words) > 1 else words[0][:20]


def _text(ids: NDArray[np.integer], tokenizer: SafeTokenizer) -> str:
    return tokenizer.decode(ids[(ids != tokenizer.start_id) & (ids != tokenizer.end_id)])


def _ends_inside(text: str, tokens: Sequence[str]) -> bool:
    """Whether the text breaks off in an added token with a space, such as <Lady Capulet>."""
    return any(
        text.endswith(token[:i]) for token in tokens for i, char in enumerate(token) if i and char == " "
    )
