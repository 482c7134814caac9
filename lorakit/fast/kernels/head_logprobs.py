"""The language model head and its softmax in one pass, without ever holding all the logits."""

from typing import Any

import torch
from torch import Tensor

from lorakit.fast.kernels.heads import Head
from lorakit.fast.kernels.self_check import is_compiled_for
from lorakit.model.embeddings import Rows
from lorakit.model.memory import HEAD_CHUNK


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
        # The head's own gradient is a sum over the positions, taken as if all counted alike. To check
        # afterwards that they do would make the host wait for a GPU.
        alike = hidden.new_ones((len(hidden), 1)) if learning and hidden.is_cpu else None
        losses, *gradients = _sweep(hidden, head, Rows(ids, rows), targets, learning, alike)
        ctx.save_for_backward(hidden, rows, ids, targets, *gradients)
        ctx.head = head
        return -losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, rows, ids, targets, grad_hidden, grad_new, grad_weight = ctx.saved_tensors
        factors = -upstream[:, None]
        if grad_weight is not None and (factors == factors[:1]).all():
            grad_weight = grad_weight * factors[:1].sum()
        elif ctx.needs_input_grad[1]:
            grad_weight = _sweep(hidden, ctx.head, Rows(ids, rows), targets, True, factors)[-1]
        return grad_hidden * factors, grad_weight, (grad_new * factors).T @ hidden, *[None] * 4


def _sweep(
    hidden: Tensor, head: Head, rows: Rows, targets: Tensor, learning: bool, factors: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Each position's cross-entropy, and its gradients: for `hidden`, the rows' logits and the weight."""
    losses = hidden.new_empty(len(hidden))
    grad_hidden, grad_new = torch.empty_like(hidden), hidden.new_empty((len(hidden), len(rows.ids)))
    grad_weight = torch.zeros_like(head.weight) if factors is not None and head.weight.requires_grad else None
    for start in range(0, len(hidden), HEAD_CHUNK):
        chunk = slice(start, start + HEAD_CHUNK)
        h, target = hidden[chunk], targets[chunk, None]
        scores = head.logits(h)
        scores[:, rows.ids] = h @ (rows.values - head.centre).T
        losses[chunk] = _to_probabilities(scores, target)
        if learning:
            scores.scatter_(1, target, scores.gather(1, target) - 1)  # Now the logits' gradient.
            grad_new[chunk] = scores[:, rows.ids]
            scores.index_fill_(1, rows.ids, 0)
            if grad_weight is not None and factors is not None:
                _add_product(grad_weight, scores.T, h * factors[chunk], head.dtype)
            # The target's term is the largest and the only negative one, so it is taken exactly.
            exact = scores.gather(1, target) * head.weight[target[:, 0]]
            exact.addmm_(grad_new[chunk], rows.values)
            grad_hidden[chunk] = exact + head.mix(scores.scatter_(1, target, 0), target[:, 0])
        del scores  # Or two chunks' logits would be held at once.
    return losses, grad_hidden, grad_new, grad_weight


def _to_probabilities(logits: Tensor, target: Tensor) -> Tensor:
    """Takes the softmax in place, and returns the losses. Only the likeliest token's can never underflow."""
    if is_compiled_for(logits):
        from lorakit.fast.kernels.compiled.softmax import to_probabilities

        return to_probabilities(logits, target[:, 0])
    behind = logits.amax(dim=1) - logits.gather(1, target)[:, 0]
    return behind - torch.softmax(logits, dim=1, out=logits).amax(dim=1).log()


def _add_product(total: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype) -> None:
    if dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left.to(dtype) @ right.to(dtype))
