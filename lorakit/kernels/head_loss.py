"""The language model head and its cross-entropy in one pass, without ever holding all the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

CHUNK = 256
"""Positions at a time. Their logits take 51 MB with GPT-2's vocabulary."""


class Rows(NamedTuple):
    """Trainable rows that stand in for some of the head's own."""

    ids: Tensor
    values: Tensor


def head_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, rows: Rows | None = None
) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy of hidden @ weight.T, and each position's share (without a gradient)."""
    ids, values = rows or (targets[:0], weight.detach()[:0])
    return _HeadLoss.apply(hidden, weight, values, ids, targets, torch.is_grad_enabled())


class _HeadLoss(torch.autograd.Function):
    """The gradient of a summed loss is known as soon as the logits are, so forward computes it too."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, ids: Tensor, targets: Tensor, learning: bool
    ) -> tuple[Tensor, Tensor]:
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        grad_hidden, grad_rows = torch.empty_like(hidden), torch.zeros_like(rows)
        grad_weight = torch.zeros_like(weight) if learning and ctx.needs_input_grad[1] else None
        for start in range(0, len(hidden), CHUNK):
            chunk = slice(start, start + CHUNK)
            h, target = hidden[chunk], targets[chunk, None]
            logits = (h @ weight.T).float()
            logits[:, ids] = (h @ rows.T).float()
            log_probs = torch.log_softmax(logits, dim=1, out=logits)
            losses[chunk] = -log_probs.gather(1, target)[:, 0]
            if not learning:
                continue
            grad_logits = log_probs.exp_().scatter_add_(1, target, torch.full_like(losses[chunk, None], -1))
            grad_new = grad_logits[:, ids]
            grad_logits[:, ids] = 0
            grad_hidden[chunk] = grad_logits @ weight + grad_new @ rows
            grad_rows += grad_new.T @ h
            if grad_weight is not None:
                grad_weight.addmm_(grad_logits.T, h.float())
        ctx.save_for_backward(grad_hidden, grad_weight, grad_rows)
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad * scale for grad in ctx.saved_tensors), None, None, None
