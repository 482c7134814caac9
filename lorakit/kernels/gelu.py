"""GPT-2's GELU for the CPU, where torch takes four times as long over a tanh as over a sigmoid."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_GAIN = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715


def gelu(x: Tensor, slope_dtype: torch.dtype = torch.float32) -> Tensor:
    """F.gelu(x, approximate="tanh"). Keeps its slope for the backward pass, in `slope_dtype`."""
    if x.device.type != "cpu" or x.dtype != torch.float32:
        return F.gelu(x, approximate="tanh")
    if torch.is_grad_enabled() and x.requires_grad:
        return _Gelu.apply(x, slope_dtype)
    return _argument(x).sigmoid_().mul_(x)


class _Gelu(torch.autograd.Function):
    """(1 + tanh(u / 2)) / 2 is sigmoid(u), so GELU is x * sigmoid(u), with u a cubic in x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slope_dtype: torch.dtype) -> Tensor:
        u = _argument(x)
        gate = u.sigmoid()
        # The slope is gate + gate * (1 - gate) * x * du/dx, and x * du/dx is 3 * (u - 2 / 3 * _GAIN * x).
        third = u.sub_(x, alpha=2 / 3 * _GAIN)
        torch.ops.aten.sigmoid_backward(third, gate, grad_input=third)
        ctx.save_for_backward(torch.add(gate, third, alpha=3, out=third).to(slope_dtype))
        return gate.mul_(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (slope,) = ctx.saved_tensors
        return (grad * slope if slope.dtype == grad.dtype else slope.to(grad).mul_(grad)), None


def _argument(x: Tensor) -> Tensor:
    cube = x.pow(3)
    return torch.add(x, cube, alpha=_CUBIC, out=cube).mul_(_GAIN)
