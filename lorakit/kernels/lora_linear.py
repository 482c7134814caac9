"""A frozen linear layer and its LoRA update as one operation."""

from typing import Any

import torch
from torch import Tensor


def lora_linear(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """x @ (weight + scale * b @ a).T + bias, in the weight's type. Only x, a and b get gradients."""
    rows, a, b = (each.to(weight.dtype) for each in (x.flatten(0, -2), a, b))
    return _LoraLinear.apply(rows, weight, bias, a, b, scale).unflatten(0, x.shape[:-1])


class _LoraLinear(torch.autograd.Function):
    """Adds the update in place both ways, where plain autograd makes three more tensors of the full size."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        narrow = x @ a.T
        ctx.save_for_backward(x, narrow, weight, a, b)
        ctx.scale = scale
        return torch.nn.functional.linear(x, weight, bias).addmm_(narrow, b.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, weight, a, b = ctx.saved_tensors
        grad_narrow = (grad @ b).mul_(ctx.scale)
        grad_x = (grad @ weight).addmm_(grad_narrow, a) if ctx.needs_input_grad[0] else None
        return grad_x, None, None, grad_narrow.T @ x, (narrow.T @ grad).mul_(ctx.scale).T, None
