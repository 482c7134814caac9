"""The passes over a head's logits: their softmax, and the sample of it that a sparse gradient takes."""

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lorakit.fast.kernels.compiled.compiler import Array, helper, kernel
from lorakit.fast.kernels.compiled.tasks import claimed, new_tasks
from lorakit.fast.kernels.compiled.vectors import any_above, exp, full, larger, largest, load, store, total

_STEP = 32


def to_probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    """Takes the softmax in place, and returns the losses."""
    losses = torch.empty(len(logits))
    _softmax(losses, logits, targets.contiguous())
    return losses


def sample(probs: Tensor, thresholds: Tensor, offsets: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The columns in which a row is above the thresholds from its offset on, and how many each row has."""
    columns, counts = (
        torch.empty((len(probs), most), dtype=torch.long),
        torch.empty(len(probs), dtype=torch.long),
    )
    _sample(columns, counts, probs, thresholds, offsets.contiguous())
    return columns[torch.arange(most) < counts[:, None]], counts


@helper
def _softmax_row(row: Array, target: int) -> float:
    whole = len(row) // _STEP * _STEP
    top = full(-np.inf, _STEP)
    for k in range(0, whole, _STEP):
        top = larger(top, load(row, k, _STEP))
    peak = largest(top)
    for k in range(whole, len(row)):
        peak = max(peak, row[k])
    behind, sums = peak - row[target], full(0, _STEP)
    for k in range(0, whole, _STEP):
        each = exp(load(row, k, _STEP) - peak)
        store(row, k, each)
        sums = sums + each
    mass = total(sums)
    for k in range(whole, len(row)):
        row[k] = math.exp(row[k] - peak)
        mass += row[k]
    share = np.float32(1 / mass)
    for k in range(0, whole, _STEP):
        store(row, k, load(row, k, _STEP) * share)
    for k in range(whole, len(row)):
        row[k] *= share
    return behind + math.log(mass)


@kernel
def _softmax(threads: int, losses: Array, logits: Array, targets: Array) -> None:
    tasks = new_tasks()
    for _ in prange(threads):
        for m in claimed(tasks, len(logits), 1):
            losses[m] = _softmax_row(logits[m], targets[m])


@kernel
def _sample(
    threads: int, columns: Array, counts: Array, probs: Array, thresholds: Array, offsets: Array
) -> None:
    tasks, width = new_tasks(), probs.shape[1]
    for _ in prange(threads):
        for m in claimed(tasks, len(probs), 1):
            count, offset = 0, offsets[m]
            for k in range(0, width, 16):
                if k + 16 > width or any_above(load(probs, (m, k), 16), load(thresholds, offset + k, 16)):
                    for column in range(k, min(k + 16, width)):
                        if probs[m, column] > thresholds[offset + column] and count < columns.shape[1]:
                            columns[m, count] = column
                            count += 1
            counts[m] = count
