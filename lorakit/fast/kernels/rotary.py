"""Rotary position embeddings in three of torch's operations each way. transformers takes six or more."""

from typing import Any

import torch
from torch import Tensor


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns (tokens, heads, width) by the angles of (tokens, width), pairing the two halves."""
    return _Rotate.apply(heads, cos[:, None], sin[:, None, : sin.shape[1] // 2])


class _Rotate(torch.autograd.Function):
    """The gradient is turned back by the same angles."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin, -1), None, None


def _turn(heads: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    out = torch.empty_like(heads, memory_format=torch.contiguous_format)
    (x, y), (x_cos, y_cos), (new_x, new_y) = (each.chunk(2, dim=-1) for each in (heads, heads * cos, out))
    torch.addcmul(x_cos, y, sin, value=-sign, out=new_x)
    torch.addcmul(y_cos, x, sin, value=sign, out=new_y)
    return out
