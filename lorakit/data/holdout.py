"""Choosing held-out examples so that training gives nothing about them away."""

import numpy as np
from numpy.typing import NDArray

from lorakit.data.store import Examples


def choose_held_out(examples: Examples, fraction: float, seed: int, *, running: bool) -> NDArray[np.bool_]:
    """Which examples to hold out: none if there are too few, and never all."""
    held = np.zeros(len(examples), np.bool_)
    wanted = min(int(len(examples) * fraction + 0.5), len(examples) - 1)
    # NumPy promises this older generator's numbers for ever, so an upgrade keeps the split.
    random = np.random.RandomState(seed)
    if wanted and running:
        # Neighbouring blocks share names and phrases, so scattered ones would flatter the model.
        start = random.randint(len(examples) - wanted + 1)
        held[start : start + wanted] = True
    elif wanted:
        _, family, sizes = np.unique(examples.kin, return_inverse=True, return_counts=True)
        if len(sizes) > 1:
            order = random.permutation(np.flatnonzero(sizes <= max(wanted, sizes.min())))
            taken = max(1, int(np.searchsorted(np.cumsum(sizes[order]), wanted, side="right")))
            held = np.isin(family, order[:taken])
    return held


def count_duplicates(examples: Examples) -> int:
    return len(examples) - len(np.unique(examples.digests))


def count_overlap(train: Examples, held_out: Examples) -> int:
    """The held-out examples that share a prompt, a line or a passage with the training data."""
    return int(np.isin(held_out.kin, train.kin).sum())
