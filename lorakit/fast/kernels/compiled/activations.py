"""GELU and SwiGLU with their slopes: as a pass of their own, or as a part of the int8 kernel's rounding."""

from typing import Any

import torch
from numba import prange
from torch import Tensor

from lorakit.fast.kernels.compiled.compiler import Array, empty, helper, kernel
from lorakit.fast.kernels.compiled.tasks import claimed, new_tasks
from lorakit.fast.kernels.compiled.vectors import exp, full, load, smaller, store

PLAIN, GELU, SILU_TIMES, TIMES_GELU_SLOPE, TIMES_SILU, TIMES_SILU_SLOPE = range(6)
"""Of a gradient or an input x, a gate u, and what it gates, v:

x, gelu(u), silu(u) * v, x * gelu'(u), x * silu(u), x * silu'(u) * v
"""
_LINEAR, _CUBIC = 1.5957691216, 1.5957691216 * 0.044715
"""(1 + tanh(z / 2)) / 2 is sigmoid(z), so GPT-2's GELU is u * sigmoid(_LINEAR * u + _CUBIC * u**3)."""
_TASK = 2**14


@helper
def activated(mode: int, x: Array, u: Array, v: Array, at: Any) -> Any:
    """32 values, from `at` on."""
    if mode == PLAIN:
        return load(x, at, 32)
    gate = load(u, at, 32)
    is_gelu = mode in (GELU, TIMES_GELU_SLOPE)
    minus = gate * (gate * gate * -_CUBIC - _LINEAR) if is_gelu else gate * -1
    share = full(1, 32) / (exp(smaller(minus, 40)) + 1)
    if mode == GELU:
        return gate * share
    if mode == SILU_TIMES:
        return gate * share * load(v, at, 32)
    if mode == TIMES_SILU:
        return gate * share * load(x, at, 32)
    change = gate * (share - share * share)
    if is_gelu:
        return (share + change * (gate * gate * (3 * _CUBIC) + _LINEAR)) * load(x, at, 32)
    return (share + change) * load(v, at, 32) * load(x, at, 32)


def activation(gate: Tensor, gated: Tensor | None = None) -> Tensor:
    """gelu(gate), or silu(gate) * gated. It keeps only its inputs for the backward pass."""
    return _Activation.apply(gate, gated)


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, gated: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, gated)
        return _apply(GELU, gate, gate, gate) if gated is None else _apply(SILU_TIMES, gate, gate, gated)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        gate, gated = ctx.saved_tensors
        if gated is None:
            return _apply(TIMES_GELU_SLOPE, grad, gate, gate), None
        return _apply(TIMES_SILU_SLOPE, grad, gate, gated), _apply(TIMES_SILU, grad, gate, gate)


def _apply(mode: int, *tensors: Tensor) -> Tensor:
    count = tensors[0].numel()
    flat = [each.reshape(-1) for each in tensors]
    if spare := -count % 32:
        flat = [torch.nn.functional.pad(each, (0, spare)) for each in flat]
    out = empty([count + spare], tensors[0].dtype)
    _activate(out, mode, *(each.contiguous() for each in flat))
    return out[:count].view(tensors[0].shape)


@kernel
def _activate(threads: int, out: Array, mode: int, x: Array, u: Array, v: Array) -> None:
    tasks = new_tasks()
    for _ in prange(threads):
        for first in claimed(tasks, len(out), _TASK):
            for at in range(first, min(first + _TASK, len(out)), 32):
                store(out, at, activated(mode, x, u, v, at))
