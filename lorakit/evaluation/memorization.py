"""How much of what a model writes is copied from its training data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lorakit.data.records import Example
from lorakit.inference.generate import GenerationConfig, generate

SPAN = 8
"""So many tokens in a row, about six words, count as copied. Shorter runs recur in any text."""
PROMPTS = 32
PROMPT_TOKENS = 4
NEW_TOKENS = 48


def copied_share(model: Any, train: Sequence[Example], end_id: int) -> float:
    """Starts the model on the openings of training examples, and looks its greedy text up in all of them."""
    picked = np.random.default_rng(0).choice(len(train), min(PROMPTS, len(train)), replace=False)
    prompts = [_opening(train[int(index)]) for index in picked]
    continuations = generate(model, prompts, GenerationConfig(NEW_TOKENS), [end_id], quiet=True)
    # The end of the prompt counts towards a span, so that a short answer can be a copy too.
    texts = [[*prompt[1 - SPAN :], *new] for prompt, new in zip(prompts, continuations, strict=True)]
    written = {span for text in texts for span in _spans(np.array(text))}
    found = {span for example in train for span in written.intersection(_spans(example["input_ids"]))}

    copied = 0
    for text, new in zip(texts, continuations, strict=True):
        starts = [start for start, span in enumerate(_spans(np.array(text))) if span in found]
        covered = {position for start in starts for position in range(start, start + SPAN)}
        copied += sum(position >= len(text) - len(new) for position in covered)
    return copied / max(1, sum(map(len, continuations)))


def _opening(example: Example) -> list[int]:
    """A pair's prompt, or else the first few tokens."""
    given = 1 + int(np.argmax(example["loss_mask"][1:]))
    ids = example["input_ids"]
    return ids[: given if given > 1 else min(PROMPT_TOKENS + 1, len(ids) - 1)].tolist()


def _spans(ids: NDArray[np.integer]) -> list[bytes]:
    if len(ids) < SPAN:
        return []
    windows = np.ascontiguousarray(sliding_window_view(ids.astype(np.int32), SPAN))
    return windows.view(f"V{4 * SPAN}").ravel().tolist()
