"""Frozen linear layers that multiply in int8 both ways: alone, with LoRA, or as a feed-forward part."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.fast.compiler import Array
from lorakit.fast.int8 import PANEL, Int8Matrix, Rounded, lora_gradient, padded
from lorakit.fast.kernels import ALONE, ALONE_GRAD, CURVE_MODES, GATE_GRAD, GATED, PLAIN, UP_GRAD, activate
from lorakit.fast.ops import WIDE


class Lora(NamedTuple):
    """A frozen matrix and its update, scale * b @ a. Without one, the rank is 0."""

    matrix: Int8Matrix
    a: Tensor
    b: Tensor
    scale: float


class _Ready(NamedTuple):
    """The same as the kernels take it, made once for both directions."""

    matrix: Int8Matrix
    a: Array
    scaled_b: Array
    """scale * b.T"""
    scale: float


class Int8Linear(nn.Linear):
    def __init__(self, weight: Tensor, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.matrix = Int8Matrix(weight, bias)
        self.register_parameter("bias", bias)
        # peft reads the device from `weight`, and for DoRA calls dequantize on a layer that has `W_q`.
        self.weight = self.W_q = torch.empty(0, dtype=torch.int8)
        self.bare = Lora(self.matrix, torch.empty(0, self.in_features), torch.empty(self.out_features, 0), 1)

    def forward(self, x: Tensor) -> Tensor:
        return Int8Layers([self.bare])(x)

    def dequantize(self) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return self.matrix.dequantize()


@dataclass(frozen=True)
class Int8Layers:
    """One layer, or those of a feed-forward part with that curve: see model/parts.py. In fp32."""

    layers: Sequence[Lora]
    curve: str = "gelu"
    ready: Sequence[_Ready] = ()

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).float()
        if torch.is_grad_enabled():
            out = _Layers.apply(rows, self, *(param for layer in self.layers for param in (layer.a, layer.b)))
        else:
            out = _forward_all(rows, self.settled())[0]
        return out.view(*x.shape[:-1], -1)

    def settled(self) -> "Int8Layers":
        """For as long as a and b keep their values."""
        return self if self.ready else replace(self, ready=list(map(_ready, self.layers)))

    def mode(self, gates: Sequence[Tensor]) -> int:
        """Of the last layer's input."""
        return CURVE_MODES[self.curve] + (GATED if gates[1:] else ALONE) if gates else PLAIN


class _Layers(torch.autograd.Function):
    """It keeps each layer's input as the bytes that the matmul used, and the gates in fp16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, part: Int8Layers, *_: Tensor) -> Tensor:
        ctx.part = part.settled()
        out, kept, gates = _forward_all(x, ctx.part)
        if x.shape[1] >= WIDE:  # The backward pass makes again what is cheap to make.
            ctx.part = part
            if gates:
                kept[-1] = kept[-1]._replace(values=np.empty(0, np.int8))
        ctx.save_for_backward(*(torch.from_numpy(array) for rounded in kept for array in rounded), *gates)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *firsts, last = layers = ctx.part.settled().ready
        saved, size = ctx.saved_tensors, len(Rounded._fields)
        kept = [Rounded(*map(Tensor.numpy, saved[n * size : (n + 1) * size])) for n in range(len(layers))]
        gates, needed = saved[len(kept) * size :], ctx.needs_input_grad[0]
        grad = padded(grad.float())
        if gates and not kept[-1].values.size:
            _, again = last.matrix.matmul(grad, mode=ctx.part.mode(gates), gates=gates, only_rounds=True)
            kept[-1] = kept[-1]._replace(values=again.values)
        grad, *of_last = _backward(last, kept[-1], grad, needed or bool(firsts))
        curve = CURVE_MODES[ctx.part.curve]
        modes = [curve + GATE_GRAD, curve + UP_GRAD] if gates[1:] else [curve + ALONE_GRAD]
        if len(gates) > len(firsts):  # One layer gave both, and takes their gradients as one row.
            grad, modes, gates = torch.cat([activate(m, grad, *gates) for m in modes], dim=1), [PLAIN], ()
        grad_x, of_firsts = None if firsts else grad, []
        for layer, own, mode in zip(firsts, kept, modes, strict=False):
            part, *of_factors = _backward(layer, own, grad, needed, mode=mode, gates=gates)
            grad_x = part if grad_x is None else grad_x.add_(part)
            of_firsts += of_factors
        return _cut(grad_x, layers[0].matrix.inputs.width) if needed else None, None, *of_firsts, *of_last


def _forward_all(x: Tensor, part: Int8Layers) -> tuple[Tensor, list[Rounded], tuple[Tensor, ...]]:
    (*firsts, last), x = part.ready, padded(x)
    passes = [layer.matrix.matmul(x, layer.a, layer.scaled_b, dtype=torch.float16) for layer in firsts]
    gates = tuple(out for out, _ in passes)
    if firsts and firsts[0].matrix.outputs.width == 2 * last.matrix.inputs.width:
        gates = gates[0].chunk(2, dim=1)
    out, rounded = last.matrix.matmul(x, last.a, last.scaled_b, mode=part.mode(gates), gates=gates)
    return _cut(out, last.matrix.outputs.width), [*(kept for _, kept in passes), rounded], gates


def _backward(
    layer: _Ready, kept: Rounded, grad: Tensor, needed: bool, **options: Any
) -> tuple[Any, Any, Any]:
    """The gradients of the input if it is needed, of a, and of b."""
    matrix, a, scaled_b, scale = layer
    grad_x, rounded = matrix.matmul(grad, scaled_b, a, backward=True, only_rounds=not needed, **options)
    if not len(a):
        return grad_x, None, None
    grad_a = lora_gradient(rounded.low_rank, 1, kept, matrix.inputs)
    grad_b = lora_gradient(kept.low_rank, scale, rounded, matrix.outputs)
    return grad_x, torch.from_numpy(grad_a), torch.from_numpy(grad_b.T)


def _ready(layer: Lora) -> _Ready:
    """numpy takes a fraction of torch's time over such small arrays."""
    a, b = layer.a.float().numpy(force=True), layer.b.float().numpy(force=True)
    scaled_b = np.multiply(b.T, layer.scale, order="C")
    return _Ready(layer.matrix, _in_panels(np.ascontiguousarray(a)), _in_panels(scaled_b), layer.scale)


def _in_panels(rows: Array) -> Array:
    spare = -rows.shape[1] % PANEL
    return np.pad(rows, ((0, 0), (0, spare))) if spare else rows


def _cut(rows: Any, width: int) -> Tensor:
    return rows if rows.shape[1] == width else rows[:, :width].contiguous()
