"""Frozen linear layers that multiply in int8 both ways: alone, with LoRA, and as a whole feed-forward part."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lorakit.kernels.compiled import activations
from lorakit.kernels.compiled.int8 import Int8Matrix, Rounded, padded, thin_gradient


class Lora(NamedTuple):
    """A frozen matrix and its update, scale * b @ a. Without one, the rank is 0."""

    matrix: Int8Matrix
    a: Tensor
    b: Tensor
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
        return int8_layers(x, self.bare)

    def dequantize(self) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return self.matrix.dequantize()


def int8_layers(x: Tensor, *layers: Lora) -> Tensor:
    """One layer; or two, with GELU between; or the gate, the gated and the last layer of SwiGLU. In fp32."""
    factors = [factor for layer in layers for factor in (layer.a, layer.b)]
    rows = x.reshape(-1, x.shape[-1]).float()
    return _Layers.apply(rows, layers, *factors).view(*x.shape[:-1], -1)


class _Layers(torch.autograd.Function):
    """It keeps each layer's input as the bytes that the product used, and the gates in fp16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layers: Sequence[Lora], *_: Tensor) -> Tensor:
        *firsts, last = layers
        x = padded(x)
        passes = [_forward(layer, x, dtype=torch.float16) for layer in firsts]
        gates = tuple(out for out, _ in passes)
        mode = (activations.PLAIN, activations.GELU, activations.SILU_TIMES)[len(gates)]
        passes.append(_forward(last, x, mode=mode, gates=gates))
        ctx.save_for_backward(*(each for _, kept in passes for each in kept), *gates)
        ctx.layers = layers
        return _cut(passes[-1][0], last.matrix.outputs.width)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *firsts, last = ctx.layers
        saved, size = ctx.saved_tensors, len(_Kept._fields)
        kept = [_Kept(*saved[n * size : (n + 1) * size]) for n in range(len(ctx.layers))]
        gates, needed = saved[len(kept) * size :], ctx.needs_input_grad[0]
        grad, *of_last = _backward(last, kept[-1], padded(grad.float()), needed or bool(firsts))
        modes = (
            [activations.TIMES_SILU_SLOPE, activations.TIMES_SILU]
            if gates[1:]
            else [activations.TIMES_GELU_SLOPE]
        )
        grad_x, of_firsts = None if firsts else grad, []
        for layer, own, mode in zip(firsts, kept, modes, strict=False):
            part, *of_factors = _backward(layer, own, grad, needed, mode=mode, gates=gates)
            grad_x = part if grad_x is None else grad_x.add_(part)
            of_firsts += of_factors
        return _cut(grad_x, ctx.layers[0].matrix.inputs.width) if needed else None, None, *of_firsts, *of_last


class _Kept(NamedTuple):
    values: Tensor
    steps: Tensor
    narrow: Tensor
    a: Tensor
    scaled_b: Tensor


def _forward(layer: Lora, x: Tensor, **options: Any) -> tuple[Tensor, _Kept]:
    a, scaled_b = padded(layer.a.detach().float()), padded(layer.b.T.float() * layer.scale)
    out, rounded = layer.matrix.multiply(x, a, scaled_b, **options)
    return out, _Kept(*rounded, a, scaled_b)


def _backward(layer: Lora, kept: _Kept, grad: Tensor, needed: bool, **options: Any) -> tuple[Any, Any, Any]:
    """The gradients of the input if it is needed, of a, and of b."""
    matrix = layer.matrix
    grad_x, rounded = matrix.multiply(
        grad, kept.scaled_b, kept.a, backward=True, only_rounds=not needed, **options
    )
    if not len(kept.a):
        return grad_x, None, None
    grad_a = thin_gradient(rounded.narrow, Rounded(*kept[:3]), matrix.inputs)
    return grad_x, grad_a, thin_gradient(kept.narrow * layer.scale, rounded, matrix.outputs).T


def _cut(rows: Any, width: int) -> Tensor:
    return rows if rows.shape[1] == width else rows[:, :width].contiguous()
