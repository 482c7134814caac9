"""The language model head and its cross-entropy in one pass, without ever holding all the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorakit.kernels.heads import Head

CHUNK = 256
"""Positions at a time. Their logits take 51 MB with GPT-2's vocabulary."""


class Rows(NamedTuple):
    """Trainable rows that stand in for some of the head's own."""

    ids: Tensor
    values: Tensor


def head_loss(hidden: Tensor, head: Head, targets: Tensor, rows: Rows | None = None) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy of hidden @ head.weight.T, and each position's share (without a gradient)."""
    ids, values = rows or (targets[:0], head.weight.detach()[:0].float())
    # The head chooses the type of its two large products. All else is cheap, and stays in fp32.
    with torch.autocast(hidden.device.type, enabled=False):
        return _HeadLoss.apply(
            hidden.float(), head.weight, values, head, ids, targets, torch.is_grad_enabled()
        )


class _HeadLoss(torch.autograd.Function):
    """The gradient of a summed loss is known as soon as the logits are, so forward computes it too."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        rows: Tensor,
        head: Head,
        ids: Tensor,
        targets: Tensor,
        learning: bool,
    ) -> tuple[Tensor, Tensor]:
        losses = hidden.new_empty(len(hidden))
        grad_hidden, grad_rows = torch.empty_like(hidden), torch.zeros_like(rows)
        grad_weight = torch.zeros_like(weight) if learning and ctx.needs_input_grad[1] else None
        for start in range(0, len(hidden), CHUNK):
            chunk = slice(start, start + CHUNK)
            h, target = hidden[chunk], targets[chunk, None]
            scores = head.logits(h)
            scores[:, ids] = h @ (rows - head.centre).T
            losses[chunk] = _to_probabilities(scores, target)
            if learning:
                scores.scatter_(1, target, scores.gather(1, target) - 1)  # Now the logits' gradient.
                grad_new = scores[:, ids]
                scores[:, ids] = 0
                grad_rows.addmm_(grad_new.T, h)
                if grad_weight is not None:
                    _add_product(grad_weight, scores.T, h, head.dtype)
                # The target's term is the largest and the only negative one, so it is taken exactly.
                exact = (scores.gather(1, target) * weight[target[:, 0]]).addmm_(grad_new, rows)
                grad_hidden[chunk] = exact + head.mix(scores.scatter_(1, target, 0), target[:, 0])
            del scores  # Or two chunks' logits would be held at once.
        ctx.save_for_backward(grad_hidden, grad_weight, grad_rows)
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad * scale for grad in ctx.saved_tensors), *[None] * 4


def _to_probabilities(logits: Tensor, target: Tensor) -> Tensor:
    """Takes the softmax in place, and returns the losses. Only the likeliest token's can never underflow."""
    behind = logits.amax(dim=1) - logits.gather(1, target)[:, 0]
    return behind - torch.softmax(logits, dim=1, out=logits).amax(dim=1).log()


def _add_product(total: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype) -> None:
    if dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left.to(dtype) @ right.to(dtype))
