"""The two products of a language model's head: in fp32, 16 bits or 8, and with a sparse gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

CERTAIN = 2**-10
"""A sparse gradient keeps every probability above this: with its sample of the rest, some 230 a position."""


class Head:
    """The exact products. `weight` is (vocabulary, width)."""

    dtype = torch.float32

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.centre = weight.new_zeros(weight.shape[1])

    def logits(self, hidden: Tensor) -> Tensor:
        """hidden @ (weight - centre).T, in fp32. No centre changes the softmax."""
        return hidden @ self.weight.T

    def mix(self, probs: Tensor, targets: Tensor) -> Tensor:
        """probs @ weight"""
        return probs @ self.weight


class HalfHead(Head):
    """GPT-2's logits lie near -100, where bf16 counts in halves. Without the mean row they lie near zero."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.weight, self.centre, self.dtype = weight, weight.detach().mean(dim=0), dtype
        self._centred = torch.empty_like(weight, dtype=dtype)
        torch.sub(weight.detach(), self.centre, out=self._centred)

    def logits(self, hidden: Tensor) -> Tensor:
        return (hidden.to(self._centred) @ self._centred.T).float()

    def mix(self, probs: Tensor, targets: Tensor) -> Tensor:
        return (probs.to(self._centred) @ self._centred).float().addr_(probs.sum(dim=1), self.centre)


class Int8Head(Head):
    """A few channels of GPT-2's last state are a hundred times the rest, and all rows nearly agree in those.

    So the rows are centred, and each channel's spread moves from the rows to the state. That takes the
    error of a token's loss from 0.38 to 0.02.
    """

    def __init__(self, weight: Tensor) -> None:
        from lorakit.fast.kernels.compiled.int8 import Int8Matrix

        self.weight, self.centre = weight, weight.mean(dim=0)
        self._spread = weight.std(dim=0).clamp_(min=1e-12)
        self._matrix = Int8Matrix(weight, prepare=self._evened)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._matrix(hidden * self._spread)

    def mix(self, probs: Tensor, targets: Tensor) -> Tensor:
        return (self._matrix(probs, backward=True) * self._spread).addr_(probs.sum(dim=1), self.centre)

    def _evened(self, rows: Tensor) -> Tensor:
        return (rows - self.centre).div_(self._spread)


class SparseHead(Head):
    """Another head's logits, with a gradient from few rows of the vocabulary. For the CPU.

    A probability p below CERTAIN counts as CERTAIN with chance p / CERTAIN, so the sum is right on average
    however flat the distribution is. Cutting them off leaves three times the error for as many rows.
    """

    def __init__(self, dense: Head) -> None:
        self.weight, self.centre, self._dense = dense.weight, dense.centre, dense
        self._mean = self.weight.mean(dim=0)
        vocabulary = len(self.weight)
        draws = torch.rand(2 * vocabulary, generator=torch.Generator().manual_seed(0)) * CERTAIN
        # A window of draws for each target: they vary by position, but not with what else is in the batch.
        self._thresholds = draws

    def logits(self, hidden: Tensor) -> Tensor:
        return self._dense.logits(hidden)

    def mix(self, probs: Tensor, targets: Tensor) -> Tensor:
        from lorakit.fast.kernels.compiled.softmax import sample

        columns, counts = sample(probs, self._thresholds, targets, most=round(2 / CERTAIN))
        positions = torch.repeat_interleave(counts)
        shares = probs[positions, columns].clamp_(min=CERTAIN)
        starts = counts.cumsum(0) - counts
        weights = shares.to(self.weight.dtype)
        mixed = F.embedding_bag(columns, self.weight, starts, mode="sum", per_sample_weights=weights).float()
        # The rows have much in common, so mass that the sample misses or doubles goes to their mean.
        return mixed.addr_(probs.sum(dim=1).index_add_(0, positions, shares, alpha=-1), self._mean)
