"""A frozen linear layer and its LoRA update as one operation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Weight = Callable[[], Tensor]
"""Gives the frozen (outputs, inputs) matrix. It is asked in each direction, so that it can stay packed."""


def lora_linear(x: Tensor, weight: Weight, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """x @ (weight + scale * b @ a).T + bias, in the weight's type. Only x, a and b get gradients."""
    return _LoraLinear.apply(x, weight, bias, a, b, scale)


class _LoraLinear(torch.autograd.Function):
    """Adds the update in place both ways, where plain autograd makes three more tensors of the full size.

    The casts and reshapes are in here too: a GPU mostly waits for the host, and autograd would record each.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Weight, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        frozen = weight()
        rows, a, b = (each.to(frozen.dtype) for each in (x.flatten(0, -2), a, b))
        narrow = rows @ a.T
        ctx.save_for_backward(rows, narrow, a, b)
        ctx.weight, ctx.scale, ctx.shape = weight, scale, x.shape
        out = torch.nn.functional.linear(rows, frozen, bias).addmm_(narrow, b.T, alpha=scale)
        # autograd would not let the model change a view from in here in place.
        return out.view(*x.shape[:-1], len(b)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, narrow, a, b), grad, grad_x = ctx.saved_tensors, grad.flatten(0, -2), None
        grad_narrow = grad @ b
        if ctx.needs_input_grad[0]:
            grad_x = (grad @ ctx.weight()).addmm_(grad_narrow, a, alpha=ctx.scale).view(ctx.shape)
        grad_a, grad_b = (
            torch.mul(each, ctx.scale, out=each.new_empty(each.shape, dtype=torch.float32))
            for each in (grad_narrow.T @ rows, (narrow.T @ grad).T)
        )
        return grad_x, None, None, grad_a, grad_b, None
