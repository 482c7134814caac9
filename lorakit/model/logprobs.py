"""The forward pass: the log-probability that a model gives each learned token of a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lorakit.model.prefixes import outputs_with_shared_prefixes

IGNORED = -100
"""The label of a token that is not learned."""

Batch = dict[str, Any]
"""What a collator makes: `input_ids` and `labels`, with `position_ids` if packed or else `attention_mask`."""
Head = Callable[[Tensor, Tensor], Tensor]
"""From the model's outputs at some positions, and the tokens that follow, to their log-probabilities."""


def softmax_head(logits: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(logits.float(), targets, reduction="none")


def token_logprobs(model: nn.Module, batch: Batch, head: Head = softmax_head) -> Sequence[Tensor]:
    """A tensor for each example, with a value for each of its learned tokens. Gradients flow through them.

    A stock model gives logits. A patched one may give its last hidden states, for a faster head to finish.
    """
    inputs, targets, counts = _shift_packed(batch) if "position_ids" in batch else _shift_padded(batch)
    device = next(model.parameters()).device
    inputs = {name: each.to(device) if isinstance(each, Tensor) else each for name, each in inputs.items()}
    if batch.get("share_prefixes"):
        outputs = outputs_with_shared_prefixes(model, **inputs, use_cache=False)
    else:
        outputs = model(**inputs, use_cache=False).logits  # (rows, positions, vocabulary or width)
    learned = targets != IGNORED
    return head(outputs[learned], targets[learned].to(device)).split(counts)


def _shift_padded(batch: Batch) -> tuple[Batch, Tensor, list[int]]:
    """Position i predicts token i + 1. The last token predicts nothing, so it need not enter the model."""
    inputs: Batch = {name: batch[name][:, :-1] for name in ("input_ids", "attention_mask") if name in batch}
    targets = batch["labels"][:, 1:]
    return inputs, targets, (targets != IGNORED).sum(dim=1).tolist()


def _shift_packed(batch: Batch) -> tuple[Batch, Tensor, list[int]]:
    """The same for each example in the one row. An example ends where the next position is 0."""
    positions = batch["position_ids"]
    is_last = positions.roll(-1) == 0
    lengths = positions[is_last].tolist()
    inputs: Batch = {name: batch[name][~is_last][None] for name in ("input_ids", "position_ids")}
    targets = batch["labels"].roll(-1)[~is_last]
    counts = [int(each.sum()) for each in (targets != IGNORED).split(lengths)]
    # transformers hands unknown arguments on to attention, where the packing patch reads this one.
    return inputs | {"sequence_lengths": lengths}, targets[None], counts
