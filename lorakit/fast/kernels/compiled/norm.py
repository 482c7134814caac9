"""LayerNorm and RMSNorm with frozen weights, in one pass each way."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from lorakit.fast.kernels.compiled.compiler import Array, empty, helper, kernel
from lorakit.fast.kernels.compiled.tasks import claimed, new_tasks
from lorakit.fast.kernels.compiled.vectors import full, load, store, total

STEP = 32
"""The width is a multiple of this."""
_ROWS = 16


def norm(
    x: Tensor, gain: Tensor, shift: Tensor | None, epsilon: float, kept: torch.dtype = torch.float32
) -> Tensor:
    """LayerNorm if there is a `shift`, else RMSNorm. The backward pass gets the normed input as `kept`."""
    if shift is not None and not torch.is_grad_enabled():  # Nothing is kept, and torch's starts sooner.
        return F.layer_norm(x.float(), gain.shape, gain, shift, epsilon)
    rows = x.reshape(-1, x.shape[-1]).float().contiguous()
    return _Norm.apply(rows, gain, shift, epsilon, kept).view(x.shape)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, shift: Tensor | None, epsilon: float, kept: torch.dtype
    ) -> Tensor:
        out, normed, factors = empty(x.shape), empty(x.shape, kept), torch.empty(len(x))
        ctx.is_centred = shift is not None
        _forward(
            out, normed, factors, x, gain, gain if shift is None else shift, ctx.is_centred, float(epsilon)
        )
        ctx.save_for_backward(normed, factors, gain)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out = empty(grad.shape)
        _backward(out, grad.contiguous(), *ctx.saved_tensors, ctx.is_centred)
        return out, None, None, None, None


@helper
def _mean(x: Array, m: int) -> float:
    sums = full(0, STEP)
    for k in range(0, x.shape[1], STEP):
        sums = sums + load(x, (m, k), STEP)
    return total(sums) / x.shape[1]


@kernel
def _forward(
    threads: int,
    out: Array,
    normed: Array,
    factors: Array,
    x: Array,
    gain: Array,
    shift: Array,
    is_centred: bool,
    epsilon: float,
) -> None:
    tasks, (count, width) = new_tasks(), x.shape
    for _ in prange(threads):
        for first in claimed(tasks, count, _ROWS):
            for m in range(first, min(first + _ROWS, count)):
                mean, squares = _mean(x, m) if is_centred else 0.0, full(0, STEP)
                for k in range(0, width, STEP):
                    each = load(x, (m, k), STEP) - mean
                    squares = squares + each * each
                factor = factors[m] = np.float32(1 / math.sqrt(total(squares) / width + epsilon))
                for k in range(0, width, STEP):
                    each = (load(x, (m, k), STEP) - mean) * factor
                    store(normed, (m, k), each)
                    each = each * load(gain, k, STEP)
                    store(out, (m, k), each + load(shift, k, STEP) if is_centred else each)


@kernel
def _backward(
    threads: int, out: Array, grad: Array, normed: Array, factors: Array, gain: Array, is_centred: bool
) -> None:
    """What would only shift or stretch the row is taken out of its gradient."""
    tasks, (count, width) = new_tasks(), grad.shape
    for _ in prange(threads):
        for first in claimed(tasks, count, _ROWS):
            for m in range(first, min(first + _ROWS, count)):
                sums = products = full(0, STEP)
                for k in range(0, width, STEP):
                    each = load(grad, (m, k), STEP) * load(gain, k, STEP)
                    sums, products = sums + each, products + each * load(normed, (m, k), STEP)
                mean, along = total(sums) / width if is_centred else 0.0, total(products) / width
                for k in range(0, width, STEP):
                    each = load(grad, (m, k), STEP) * load(gain, k, STEP) - mean
                    store(out, (m, k), (each - load(normed, (m, k), STEP) * along) * factors[m])
