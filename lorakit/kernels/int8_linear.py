"""A frozen linear layer that multiplies in int8 both ways, alone or with its LoRA update."""

from typing import Any

import torch
from torch import Tensor, nn

from lorakit.kernels.int8 import ZERO, Int8Matrix, rotate, thin_linear, to_bytes


class Int8Linear(nn.Linear):
    """Holds its weight twice, as each direction needs it rotated, rounded and laid out along another side."""

    def __init__(self, weight: Tensor, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.matrix, self.transposed = Int8Matrix(weight), Int8Matrix(weight.T)
        self.register_parameter("bias", bias)
        # peft reads the device from `weight`, and for DoRA calls dequantize on a layer that has `W_q`.
        self.weight = self.W_q = torch.empty(0, dtype=torch.int8)

    def forward(self, x: Tensor) -> Tensor:
        return _Frozen.apply(_rows(x), self).unflatten(0, x.shape[:-1])

    def with_lora(self, x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
        """forward(x) + scale * x @ a.T @ b.T"""
        rows = _rows(x)
        return _WithLora.apply(rows, self, a.to(rows), b.to(rows), scale).unflatten(0, x.shape[:-1])

    def dequantize(self) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return self.matrix.dequantize()


def _rows(x: Tensor) -> Tensor:
    """All the work around the integer product is done in autocast's type."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
    return x.flatten(0, -2).to(dtype)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Int8Linear) -> Tensor:
        ctx.layer = layer
        return layer.matrix(to_bytes(x), layer.bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.transposed(to_bytes(grad)), None


class _WithLora(torch.autograd.Function):
    """Keeps the input as the bytes that the product used: a quarter of the memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Int8Linear, a: Tensor, b: Tensor, scale: float) -> Tensor:
        narrow, rows = thin_linear(x, a).mul_(scale), to_bytes(x)
        ctx.save_for_backward(*rows, narrow, a, b)
        ctx.layer, ctx.scale = layer, scale
        return layer.matrix(rows, layer.bias).addmm_(narrow, b.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, steps, narrow, a, b = ctx.saved_tensors
        grad_narrow, grad_b = thin_linear(grad, b.T).mul_(ctx.scale), (narrow.T @ grad).T
        # grad_narrow.T @ x, with the steps and the rotation undone on the narrow side.
        signed = (values ^ ZERO).view(torch.int8).to(grad)
        grad_a = rotate((grad_narrow * steps).T @ signed)[:, : a.shape[1]]
        needed = ctx.needs_input_grad[0]
        grad_x = ctx.layer.transposed(to_bytes(grad)).addmm_(grad_narrow, a) if needed else None
        return grad_x, None, grad_a, grad_b, None
