"""The language model head and its softmax in one pass, without ever holding all the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorakit.kernels.heads import Head
from lorakit.kernels.self_check import is_compiled_for

CHUNK = 256
"""Positions at a time. Their logits take 51 MB with GPT-2's vocabulary."""


class Rows(NamedTuple):
    """Trainable rows that stand in for some of the head's own."""

    ids: Tensor
    values: Tensor


def head_logprobs(hidden: Tensor, head: Head, targets: Tensor, rows: Rows | None = None) -> Tensor:
    """log_softmax(hidden @ head.weight.T) at the targets."""
    ids, values = rows or (targets[:0], head.weight.detach()[:0].float())
    # The head chooses the type of its two large products. All else is cheap, and stays in fp32.
    with torch.autocast(hidden.device.type, enabled=False):
        return _Logprobs.apply(
            hidden.float(), head.weight, values, head, ids, targets, torch.is_grad_enabled()
        )


class _Logprobs(torch.autograd.Function):
    """But for a factor, a position's gradient is known as soon as its logits are. So forward takes it too."""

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
    ) -> Tensor:
        losses, *gradients = _sweep(hidden, head, Rows(ids, rows), targets, learning)
        ctx.save_for_backward(hidden, rows, ids, targets, *gradients)
        ctx.head = head
        return -losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, rows, ids, targets, grad_hidden, *sums = ctx.saved_tensors
        factors = -upstream[:, None]
        scale = factors[:1].sum()
        # The head's own gradients are sums over the positions, taken as if all counted alike.
        if any(ctx.needs_input_grad[1:3]) and (factors != scale).any():
            _, _, *sums = _sweep(hidden, ctx.head, Rows(ids, rows), targets, True, factors)
            scale = torch.ones_like(scale)
        return grad_hidden * factors, *(None if each is None else each * scale for each in sums), *[None] * 4


def _sweep(
    hidden: Tensor, head: Head, rows: Rows, targets: Tensor, learning: bool, factors: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """Each position's cross-entropy, and its gradients: for `hidden`, the head's weight and the rows."""
    losses = hidden.new_empty(len(hidden))
    grad_hidden, grad_rows = torch.empty_like(hidden), torch.zeros_like(rows.values)
    grad_weight = torch.zeros_like(head.weight) if learning and head.weight.requires_grad else None
    for start in range(0, len(hidden), CHUNK):
        chunk = slice(start, start + CHUNK)
        h, target = hidden[chunk], targets[chunk, None]
        scores = head.logits(h)
        scores[:, rows.ids] = h @ (rows.values - head.centre).T
        losses[chunk] = _to_probabilities(scores, target)
        if learning:
            scores.scatter_(1, target, scores.gather(1, target) - 1)  # Now the logits' gradient.
            grad_new = scores[:, rows.ids]
            scores[:, rows.ids] = 0
            weighted = h if factors is None else h * factors[chunk]
            grad_rows.addmm_(grad_new.T, weighted)
            if grad_weight is not None:
                _add_product(grad_weight, scores.T, weighted, head.dtype)
            # The target's term is the largest and the only negative one, so it is taken exactly.
            exact = (scores.gather(1, target) * head.weight[target[:, 0]]).addmm_(grad_new, rows.values)
            grad_hidden[chunk] = exact + head.mix(scores.scatter_(1, target, 0), target[:, 0])
        del scores  # Or two chunks' logits would be held at once.
    return losses, grad_hidden, grad_weight, grad_rows


def _to_probabilities(logits: Tensor, target: Tensor) -> Tensor:
    """Takes the softmax in place, and returns the losses. Only the likeliest token's can never underflow."""
    if is_compiled_for(logits):
        from lorakit.kernels.compiled.softmax import to_probabilities

        return to_probabilities(logits, target[:, 0])
    behind = logits.amax(dim=1) - logits.gather(1, target)[:, 0]
    return behind - torch.softmax(logits, dim=1, out=logits).amax(dim=1).log()


def _add_product(total: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype) -> None:
    if dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left.to(dtype) @ right.to(dtype))
