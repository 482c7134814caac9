"""Rotary position embeddings in one pass each way. transformers spells them as six."""

from typing import Any

import torch
from numba import prange
from torch import Tensor

from lorakit.fast.kernels.compiled.compiler import Array, empty, kernel
from lorakit.fast.kernels.compiled.tasks import claimed, new_tasks
from lorakit.fast.kernels.compiled.vectors import load, store

STEP = 8
"""Half of a head's width is a multiple of this."""


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns (tokens, heads, width) by the angles of (tokens, width), pairing the two halves. Gives fp32."""
    return _Rotate.apply(heads, cos.float().contiguous(), sin.float().contiguous())


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        _turn(out := empty(heads.shape), heads.contiguous(), cos, sin, 1.0)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        _turn(out := empty(grad.shape), grad.contiguous(), *ctx.saved_tensors, -1.0)
        return out, None, None


@kernel
def _turn(threads: int, out: Array, heads: Array, cos: Array, sin: Array, sign: float) -> None:
    tasks, count, half = new_tasks(), len(heads), heads.shape[2] // 2
    for _ in prange(threads):
        for first in claimed(tasks, count, 16):
            for token in range(first, min(first + 16, count)):
                for head in range(heads.shape[1]):
                    for d in range(0, half, STEP):
                        c, s = load(cos, (token, d), STEP), load(sin, (token, d), STEP) * sign
                        x, y = load(heads, (token, head, d), STEP), load(heads, (token, head, half + d), STEP)
                        store(out, (token, head, d), x * c - y * s)
                        store(out, (token, head, half + d), y * c + x * s)
