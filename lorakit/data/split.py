"""Choosing the validation split so that training gives nothing about it away.

Each example has a group: a hash that is equal for examples that share a prompt or a line.
"""

import hashlib
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from lorakit.data.records import Conversation, Example, Stats

if TYPE_CHECKING:
    from lorakit.data.template import TemplateConfig

PASSAGE_TOKENS = 32
_PASSAGE_WEIGHTS = np.cumprod(np.full(PASSAGE_TOKENS, 0x9E3779B97F4A7C15, np.uint64))

TRAIN, VALIDATION, LEFT_OUT = range(3)

Grouped = tuple[Example, int]
Groups = NDArray[np.uint64]
Mask = NDArray[np.bool_]


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def text_group(conversation: Conversation) -> int:
    """By the line or the prompt, whatever its case and spacing."""
    messages = conversation.messages
    asked = " ".join([message.content for message in messages if message.role == "user"])
    return digest(" ".join((asked.strip() or messages[-1].content).casefold().split()).encode())


def passages(ids: NDArray[np.integer]) -> tuple[Groups, NDArray[np.int64]]:
    """An eighth of all passages, and where each ends. Their hash picks them, so copies give the same."""
    hashes = np.correlate(ids.astype(np.uint64), _PASSAGE_WEIGHTS[: len(ids)]).view(np.uint64)
    [starts] = np.nonzero(hashes < 2**61)
    return hashes[starts], starts + min(PASSAGE_TOKENS, len(ids)) - 1


def hold_out(groups: Groups, fraction: float, seed: int, config: "TemplateConfig", stats: Stats) -> Mask:
    """Which examples to hold out: none if there are too few, and never all."""
    held, wanted = np.zeros(len(groups), np.bool_), min(int(len(groups) * fraction + 0.5), len(groups) - 1)
    if config.has_people:  # Their latest conversations were held out as they were read.
        return held
    # NumPy promises this older generator's numbers for ever, so an upgrade keeps the split.
    random = np.random.RandomState(seed)
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if config.format == "text":
        # Neighbouring blocks share names and phrases, so scattered ones would flatter the model.
        start = random.randint(len(groups) - wanted + 1)
        held[start : start + wanted] = True
    elif wanted and len(sizes) > 1:
        order = random.permutation(np.flatnonzero(sizes <= max(wanted, sizes.min())))
        taken = max(1, int(np.searchsorted(np.cumsum(sizes[order]), wanted, side="right")))
        held = np.isin(group_of, order[:taken])
    how = "in one piece" if config.format == "text" else "at random"
    told = f"Held out {held.sum():,} of {len(held):,} examples, {how}. data.eval_fraction sets that."
    stats.remark(told if held.any() else "The data is too small or too alike to hold any out.")
    return held
