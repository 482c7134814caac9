"""Muon on LoRA's factors (Jordan and others, 2024), and AdamW on whatever else is trained.

A factor's gradient is dominated by one or two of its directions. Muon keeps the directions and sets all their
sizes to one, so that the whole rank learns from the first step. Before that, each channel is divided by its
usual size here, or GPT-2's few large channels would decide every direction.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM, _CHANNEL_MEMORY = 0.8, 0.95
"""Lower than usual, as runs are short."""
_SIZE = 0.3
"""The root mean square of an update, over the rate. It is about that of AdamW's."""
_GROWING, _SETTLING = (3.4445, -4.775, 2.0315), (1.875, -1.25, 0.375)
"""Odd polynomials of a singular value. The first grows small ones fast, but overshoots."""


class Muon(torch.optim.Optimizer):
    found_inf: Tensor
    """As in torch's fused optimizers: 1 skips the step. Being a tensor, it makes the host wait for no GPU."""
    _step_supports_amp_scaling = True  # Without this, fp16's scaler would read `found_inf` itself.

    def __init__(self, model: nn.Module, lr: float, weight_decay: float) -> None:
        trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
        factors = [trained.pop(name) for name in list(trained) if ".lora_A." in name or ".lora_B." in name]
        groups = [{"params": factors}, {"params": list(trained.values())}]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group, direction in zip(self.param_groups, (_muon, _adam), strict=True):
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for alike in by_shape.values():
                self._move(alike, direction, group["lr"], group["weight_decay"])

    def _move(self, weights: list[Any], direction: Any, lr: float, weight_decay: float) -> None:
        """All of one shape at once: one by one, the calls would take longer than the arithmetic."""
        grads = torch.stack([weight.grad for weight in weights])
        states = [self.state[weight] for weight in weights]
        old = {name: torch.stack([state[name] for state in states]) for name in states[0]}
        updates, new = direction(grads, **old)
        if weight_decay:
            updates += weight_decay * torch.stack(weights)
        is_skipped = getattr(self, "found_inf", grads.new_zeros(())) > 0
        for weight, update in zip(weights, torch.where(is_skipped, 0, updates), strict=True):
            weight.sub_(update, alpha=lr)
        for name, values in new.items():
            for state, value in zip(states, torch.where(is_skipped, old.get(name, 0), values), strict=True):
                state[name] = value


def _muon(grads: Tensor, momentum: Any = 0, channels: Any = 0) -> tuple[Tensor, dict[str, Tensor]]:
    is_tall = grads.shape[1] > grads.shape[2]
    squares = grads.square().mean(dim=2 if is_tall else 1, keepdim=True)
    momentum, channels = _MOMENTUM * momentum + grads, _CHANNEL_MEMORY * channels + _relative(squares)
    ahead = (grads + _MOMENTUM * momentum) / (_relative(channels) + 1e-3).sqrt()  # Nesterov's look ahead.
    updates = orthogonalized(ahead.mT).mT if is_tall else orthogonalized(ahead)
    return updates * (_SIZE * math.sqrt(max(grads.shape[1:]))), {"momentum": momentum, "channels": channels}


def _adam(grads: Tensor, mean: Any = 0, square: Any = 0, count: Any = 0) -> tuple[Tensor, dict[str, Tensor]]:
    """For added tokens' rows and DoRA's magnitudes."""
    mean, square = 0.9 * mean + 0.1 * grads, 0.999 * square + 0.001 * grads.square()
    count = count + grads.new_ones([len(grads)] + [1] * (grads.dim() - 1))
    updates = mean / (1 - 0.9**count) / ((square / (1 - 0.999**count)).sqrt() + 1e-8)
    return updates, {"mean": mean, "square": square, "count": count}


def _relative(values: Tensor) -> Tensor:
    return values / values.mean(dim=(1, 2), keepdim=True).clamp(min=1e-30)


def orthogonalized(wide: Tensor) -> Tensor:
    """U @ V.T of each matrix U @ S @ V.T, by Newton-Schulz steps. A decomposition would make a GPU wait.

    They work on the small Gram matrix, and bring singular values of a thousandth of the whole up to 1.
    """
    x = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    identity = torch.eye(x.shape[1], device=x.device)
    # The Gram matrix is taken anew halfway, as its rounding errors grow with the small values.
    for steps in ([_GROWING] * 3, [_GROWING] * 2 + [_SETTLING] * 2):
        gram, whole = x @ x.mT, identity
        for a, b, c in steps:
            step = a * identity + b * gram + c * gram @ gram
            gram, whole = step @ gram @ step, step @ whole
        x = whole @ x
    return x
