"""The language model head and its softmax in one pass: on learned positions only, a chunk at a time."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from lorakit.fast.ops import is_compiled_for
from lorakit.model import HEAD_CHUNK, has_int8_kernel, int8_head_chunk
from lorakit.model.embeddings import Rows, split_rows
from lorakit.model.logprobs import Replacement, replaced
from lorakit.model.streamed import give_back, mean_row, parts, stored, widened
from lorakit.system.hardware import Hardware

INT8_HEAD = "int8 head and fp16 embedding"
SPARSE_HEAD = "sparse head gradient"
CERTAIN = 2**-10
"""A sparse gradient keeps every probability above this: with its sample of the rest, some 230 a position."""
_TINY = 2**-20
"""A cap leaves numbers that are so small as they are."""


class Head:
    """The two matmuls of a head, exactly. `weight` is (vocabulary, width)."""

    dtype, chunk = torch.float32, HEAD_CHUNK
    bias: Tensor | None = None
    cap: float | None = None
    """What follows the first matmul: cap * tanh((logits + bias) / cap)."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.centre = torch.zeros(weight.shape[1], device=weight.device)

    def logits(self, hidden: Tensor) -> Tensor:
        """hidden @ (weight - centre).T, in fp32. No centre changes the softmax."""
        return hidden @ self.weight.T

    def backward(self, probs: Tensor, targets: Tensor) -> Tensor:
        """probs @ weight"""
        return probs @ self.weight


class HalfHead(Head):
    """GPT-2's logits lie near -100, where bf16 counts in halves. Without the mean row they lie near zero."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.weight, self.centre, self.dtype = weight, weight.detach().mean(dim=0), dtype
        self._centred = torch.empty_like(weight, dtype=dtype)
        torch.sub(weight.detach(), self.centre, out=self._centred)

    def logits(self, hidden: Tensor) -> Tensor:
        return (hidden.to(self._centred) @ self._centred.T).float()

    def backward(self, probs: Tensor, targets: Tensor) -> Tensor:
        return (probs.to(self._centred) @ self._centred).float().addr_(probs.sum(dim=1), self.centre)


class Int8Head(Head):
    """A few channels of GPT-2's last state are a hundred times the rest, and all rows nearly agree in those.

    So the rows are centred, and each channel's spread moves from the rows to the state. That takes the
    error of a token's loss from 0.38 to 0.02.
    """

    def __init__(self, weight: Tensor) -> None:
        from lorakit.fast.compiler import kept
        from lorakit.fast.int8 import Int8Matrix

        self.weight = weight
        self.centre, self.spread = kept("moments", [stored(weight)], lambda: _moments(weight))
        self._matrix = Int8Matrix(stored(weight), prepare=self._evened)
        self.chunk = int8_head_chunk(*weight.shape)
        give_back(weight)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._matrix(hidden * self.spread)

    def backward(self, probs: Tensor, targets: Tensor) -> Tensor:
        return (self._matrix(probs, backward=True) * self.spread).addr_(probs.sum(dim=1), self.centre)

    def _evened(self, rows: Tensor) -> Tensor:
        return (rows - self.centre).div_(self.spread)


def _moments(weight: Tensor) -> list[Tensor]:
    mean = mean_row(weight)
    squares = sum((part.sub_(mean).square_().sum(dim=0) for part in widened(weight)), 0 * mean)
    return [mean, (squares / len(weight)).sqrt().clamp_(min=1e-12)]


class SparseHead(Head):
    """Another head's logits, with a gradient from few rows of the vocabulary. For the CPU.

    A probability p below CERTAIN counts as CERTAIN with chance p / CERTAIN, so the sum is right on average
    however flat the distribution is. Cutting them off leaves three times the error for as many rows.
    """

    def __init__(self, dense: Head) -> None:
        self.weight, self.centre, self._dense = dense.weight, dense.centre, dense
        self._mean = dense.centre if isinstance(dense, Int8Head) else mean_row(self.weight)
        self._spread, self.chunk = getattr(dense, "spread", 1), dense.chunk
        self._bytes = None if getattr(self.weight, "pages", None) is None else self._rounded()
        vocabulary = len(self.weight)
        # A window of draws for each target: they vary by position, but not with what else is in the batch.
        self._thresholds = torch.rand(2 * vocabulary, generator=torch.Generator().manual_seed(0)) * CERTAIN

    def _rounded(self) -> Tensor:
        """The file is too slow to read for each position. Each row is followed by its scale and its zero."""
        rows = torch.empty((len(self.weight), len(self._mean) + 8), dtype=torch.uint8)
        for own, part in zip(rows.split(len(parts(self.weight)[0])), widened(self.weight), strict=True):
            own[:] = torch.ops.quantized.embedding_bag_byte_prepack(part.sub_(self._mean).div_(self._spread))
        return rows

    def logits(self, hidden: Tensor) -> Tensor:
        return self._dense.logits(hidden)

    def backward(self, probs: Tensor, targets: Tensor) -> Tensor:
        from lorakit.fast.kernels import sample_columns

        columns, counts = sample_columns(probs, self._thresholds, targets, most=round(2 / CERTAIN))
        positions = torch.repeat_interleave(counts)
        shares = probs[positions, columns].clamp_(min=CERTAIN)
        starts = counts.cumsum(0) - counts
        if self._bytes is not None:
            bag = torch.ops.quantized.embedding_bag_byte_rowwise_offsets
            centred = bag(self._bytes, columns, starts, per_sample_weights=shares) * self._spread
            return centred.addr_(probs.sum(dim=1), self._mean)
        rows = stored(self.weight)
        mixed = F.embedding_bag(columns, rows, starts, mode="sum", per_sample_weights=shares.to(rows)).float()
        # The rows have much in common, so mass that the sample misses or doubles goes to their mean.
        return mixed.addr_(probs.sum(dim=1).index_add_(0, positions, shares, alpha=-1), self._mean)


def head_logprobs(hidden: Tensor, head: Head, targets: Tensor, rows: Rows | None = None) -> Tensor:
    """The log_softmax of the head's logits, at the targets."""
    ids, values = rows or (targets[:0], hidden.detach()[:0].float())
    # The head chooses the type of its two large matmuls. All else is cheap, and stays in fp32.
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
    for start in range(0, len(hidden), head.chunk):
        chunk = slice(start, start + head.chunk)
        h, target = hidden[chunk], targets[chunk, None]
        scores = head.logits(h)
        scores[:, rows.ids] = h @ (rows.values - head.centre).T
        if head.bias is not None:
            scores += head.bias
        slopes = _cap(scores.add_((h @ head.centre)[:, None]), head.cap) if head.cap else None
        losses[chunk] = _to_probabilities(scores, target)
        if learning:
            scores.scatter_(1, target, scores.gather(1, target) - 1)  # Now the logits' gradient.
            if slopes is not None:
                scores *= slopes
            grad_new[chunk] = scores[:, rows.ids]
            scores.index_fill_(1, rows.ids, 0)
            if grad_weight is not None and factors is not None:
                _add_matmul(grad_weight, scores.T, h * factors[chunk], head.dtype)
            # The target's term is the largest and the only negative one, so it is taken exactly.
            exact = scores.gather(1, target) * head.weight[target[:, 0]]
            exact.addmm_(grad_new[chunk], rows.values)
            grad_hidden[chunk] = exact + head.backward(scores.scatter_(1, target, 0), target[:, 0])
        del scores, slopes  # Or two chunks' logits would be held at once.
    return losses, grad_hidden, grad_new, grad_weight


def _cap(logits: Tensor, cap: float) -> Tensor:
    """Caps them in place, and returns the derivative."""
    logits.div_(cap).tanh_().mul_(cap)
    return torch.addcmul(logits.new_ones(()), logits, logits, value=-(cap**-2))


def _to_probabilities(logits: Tensor, target: Tensor) -> Tensor:
    """Takes the softmax in place, and returns the losses. Only the likeliest token's can never underflow."""
    if is_compiled_for(logits):
        from lorakit.fast.kernels import to_probabilities

        return to_probabilities(logits, target[:, 0])
    behind = logits.amax(dim=1) - logits.gather(1, target)[:, 0]
    return behind - torch.softmax(logits, dim=1, out=logits).amax(dim=1).log()


def _add_matmul(total: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype) -> None:
    if dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left.to(dtype) @ right.to(dtype))


def skip_head(model: PreTrainedModel) -> list[Replacement]:
    """The model gives its last hidden states in place of logits, and FusedHead goes on from there.

    They get the scale that the model has for its logits. They pass its cap unharmed, as they are made tiny.
    """
    head = model.get_output_embeddings()
    if "scale_and_cap" not in vars(head):  # It takes a forward pass.
        head.scale_and_cap = _scale_and_cap(model)
    if not head.scale_and_cap:
        return []
    return [(head, "forward", lambda hidden: hidden.float() * _TINY)]


class FusedHead:
    def __init__(self, model: PreTrainedModel, hardware: Hardware, allowed: Collection[str]) -> None:
        self._hardware = hardware
        self._layer, self._rows = split_rows(model.get_output_embeddings())
        self._scale, self._cap = model.get_output_embeddings().scale_and_cap
        weight = self._layer.weight
        suits = {
            INT8_HEAD: has_int8_kernel(model),
            # A GPU would wait for the CPU to learn how many rows are kept.
            SPARSE_HEAD: not weight.requires_grad and is_compiled_for(weight),
        }
        self.approximations = [name for name in suits if suits[name] and name in allowed]
        if INT8_HEAD in self.approximations:
            self._frozen_head  # noqa: B018 (made now, before a step needs the memory)
            self._layer.forward = model.get_output_embeddings().forward = self._logits

    def __call__(self, hidden: Tensor, targets: Tensor) -> Tensor:
        # A frozen head is prepared once; a trained one changes with every step.
        head = self._new_head() if self._layer.weight.requires_grad else self._frozen_head
        head.bias, head.cap = None if self._layer.bias is None else self._layer.bias * self._scale, self._cap
        return head_logprobs(hidden / _TINY, head, targets, self._rows)

    def _logits(self, hidden: Tensor) -> Tensor:
        """The model's own head, for generating. The model goes on to scale and cap them."""
        head, rows = self._frozen_head, hidden.flatten(0, -2).float()
        if rows.requires_grad:
            logits = rows @ head.weight.T
        else:
            with torch.autocast("cpu", enabled=False):
                # No matmul, whose rounding would depend on the number of rows.
                logits = head.logits(rows).add_((rows * head.centre).sum(dim=1, keepdim=True))
        if self._rows:
            logits[:, self._rows.ids] = (rows.double() @ self._rows.values.double().T).to(logits)
        if self._layer.bias is not None:
            logits += self._layer.bias
        return logits.unflatten(0, hidden.shape[:-1])

    @cached_property
    def _frozen_head(self) -> Head:
        return SparseHead(self._new_head()) if SPARSE_HEAD in self.approximations else self._new_head()

    def _new_head(self) -> Head:
        weight = self._layer.weight
        if INT8_HEAD in self.approximations:
            # Kept with the weight, which the copies of a model share.
            return vars(weight).get("int8_head") or vars(weight).setdefault("int8_head", Int8Head(weight))
        return Head(weight) if self._hardware.precision == "fp32" else HalfHead(weight, self._hardware.dtype)


@torch.no_grad()
def _scale_and_cap(model: PreTrainedModel) -> tuple[float, float | None] | None:
    """If the logits are cap * tanh(scale * x / cap) or scale * x, where x is from a linear layer."""
    head = model.get_output_embeddings()
    frozen, _ = split_rows(head)
    if type(frozen) is not nn.Linear or (frozen.bias is not None and frozen.bias.requires_grad):
        return None
    # A cap hardly shows on the small logits of a short probe, so the head is made to give large ones too.
    # With one token, attention would take an outer product, which on CUDA needs Triton and a C compiler.
    given = torch.linspace(-100, 100, frozen.out_features).repeat(2, 1)
    given[0, :2] = torch.tensor([_TINY, 1 / _TINY])
    with replaced([(head, "forward", lambda _: given[None].to(model.device, copy=True))]):
        ids = torch.zeros((1, 2), dtype=torch.long, device=model.device)
        logits = model(input_ids=ids, use_cache=False).logits[0].float().cpu()
    scale, top = float(logits[0, 0]) / _TINY, float(logits[0, 1])
    cap = top if top < scale / _TINY / 2 else None
    expected = cap * torch.tanh(scale * given / cap) if cap else scale * given
    return (scale, cap) if logits.shape == given.shape and logits.allclose(expected, atol=1e-5) else None
