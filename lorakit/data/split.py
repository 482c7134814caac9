"""Choosing the validation split so that training gives nothing about it away.

Each example has a group: a hash that is equal for examples that share a prompt, a line or a passage.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from lorakit.data.records import Conversation, Example, Record, texts_of
from lorakit.data.tally import Tally

PASSAGE_TOKENS = 32
_PASSAGE_WEIGHTS = np.cumprod(np.full(PASSAGE_TOKENS, 0x9E3779B97F4A7C15, np.uint64))

TRAIN, VALIDATION, LEFT_OUT = range(3)

Grouped = tuple[Example, int]
Groups = NDArray[np.uint64]
Mask = NDArray[np.bool_]


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def text_group(record: Record) -> int:
    """By the line or the prompt, whatever its case and spacing."""
    messages = record.messages if isinstance(record, Conversation) else ()
    asked = " ".join(message.text for message in messages if message.speaker == "user")
    return digest(" ".join((asked.strip() or texts_of(record)[-1]).casefold().split()).encode())


def passage_group(block: Example) -> int:
    """The least hash of any passage in the block, so blocks of one text often agree however they were cut."""
    return int(_passage_hashes(block["input_ids"]).min())


def passages(ids: NDArray[np.integer]) -> Groups:
    """The hashes of a quarter of all passages. The hash picks them, so copies of a text give the same."""
    hashes = _passage_hashes(ids)
    return hashes[hashes < 2**62]


def _passage_hashes(ids: NDArray[np.integer]) -> Groups:
    return np.correlate(ids.astype(np.uint64), _PASSAGE_WEIGHTS[: len(ids)])


def random_groups(groups: Groups, fraction: float, seed: int, tally: Tally) -> Mask:
    """Which examples to hold out: none if there are too few, and never all."""
    held, wanted = np.zeros(len(groups), np.bool_), _wanted(groups, fraction)
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if wanted and len(sizes) > 1:
        # NumPy promises this older generator's numbers for ever, so an upgrade keeps the split.
        order = np.random.RandomState(seed).permutation(np.flatnonzero(sizes <= max(wanted, sizes.min())))
        taken = max(1, int(np.searchsorted(np.cumsum(sizes[order]), wanted, side="right")))
        held = np.isin(group_of, order[:taken])
    return _announced(held, "at random", tally)


def one_stretch(groups: Groups, fraction: float, seed: int, tally: Tally) -> Mask:
    """Neighbouring blocks share names and phrases, so scattered ones would flatter the model."""
    held, wanted = np.zeros(len(groups), np.bool_), _wanted(groups, fraction)
    start = np.random.RandomState(seed).randint(len(groups) - wanted + 1)
    held[start : start + wanted] = True
    return _announced(held, "in one piece", tally)


def nothing(groups: Groups, fraction: float, seed: int, tally: Tally) -> Mask:
    """For a format that holds records out as it reads them."""
    return np.zeros(len(groups), np.bool_)


def _wanted(groups: Groups, fraction: float) -> int:
    return min(int(len(groups) * fraction + 0.5), len(groups) - 1)


def _announced(held: Mask, how: str, tally: Tally) -> Mask:
    if held.any():
        tally.remark(
            f"Held out {held.sum():,} of {len(held):,} examples, {how}. data.eval_fraction sets that."
        )
    else:
        tally.remark("The data is too small or too alike to hold any out.")
    return held
