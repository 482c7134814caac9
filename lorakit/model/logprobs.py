"""The forward pass: the log-probability that a model gives each learned token of a batch.

The speed-ups stand in for parts of the model only for a while. Outside, it is a stock model:

    with patches.applied():
        logprobs = token_logprobs(patches.model, batch, patches.head)
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from lorakit.model import PACKING
from lorakit.system.hardware import Hardware

IGNORE_INDEX = -100
"""The label of a token that is not learned."""
NO_LIMIT = 2**31

Model: TypeAlias = PeftModel | PreTrainedModel
Replacement = tuple[object, str, object]
"""An object, the name of one of its attributes, and what takes that attribute's place."""
Batch = dict[str, Any]
"""What a collator makes: `input_ids` and `labels`, with `position_ids` if packed or else `attention_mask`."""
Head = Callable[[Tensor, Tensor], Tensor]
"""From the model's outputs at some positions, and the tokens that follow, to their log-probabilities."""


@dataclass(frozen=True)
class PackedRow:
    """What the patches need to know of a packed batch. It stays on the host, so they wait for no GPU."""

    ids: NDArray[np.int64]
    lengths: list[int]
    shared: list[int]
    """How many tokens each example takes over from the one before it: see fast/patches.py."""
    learned: NDArray[np.int64]
    """The places whose next token is learned."""


def softmax_head(logits: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(logits.float(), targets, reduction="none")


def token_logprobs(model: nn.Module, batch: Batch, head: Head = softmax_head) -> Sequence[Tensor]:
    """A tensor for each example, with a value for each of its learned tokens. Gradients flow through them.

    A stock model gives logits. A patched one may give its last hidden states, for a faster head to finish.
    """
    outputs, targets, counts = (_forward_packed if "position_ids" in batch else _forward_padded)(model, batch)
    return head(outputs, to_device(targets[targets != IGNORE_INDEX], model)).split(counts)


def to_device(values: Tensor | NDArray[Any], like: nn.Module | Tensor) -> Tensor:
    device = (like if isinstance(like, Tensor) else next(like.parameters())).device
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def common_length(one: NDArray[Any], other: NDArray[Any]) -> int:
    """How many tokens two examples both begin with."""
    both = min(len(one), len(other))
    return int(np.append(one[:both] != other[:both], True).argmax())


def rope_limit(model: Any) -> int:
    """With LongRoPE, a sequence longer than this changes the angles of all that are in its batch."""
    config = getattr(model, "module", model).config.get_text_config()  # It may be wrapped for several GPUs.
    given = getattr(config, "rope_parameters", None) or {}
    ropes = [rope for rope in (given, *given.values()) if isinstance(rope, dict)]  # One, or one a layer type.
    limits = (own["original_max_position_embeddings"] for own in ropes if own.get("rope_type") == "longrope")
    return min(limits, default=NO_LIMIT)


def _forward_padded(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor, list[int]]:
    """Position i predicts token i + 1. The last token predicts nothing, so it need not enter the model."""
    inputs = {
        name: to_device(batch[name][:, :-1], model)
        for name in ("input_ids", "attention_mask")
        if name in batch
    }
    targets = batch["labels"][:, 1:]
    learned = targets != IGNORE_INDEX
    outputs = model(**inputs, use_cache=False).logits  # (rows, positions, vocabulary or width)
    places = to_device(np.flatnonzero(learned), model)
    return outputs.flatten(0, 1).index_select(0, places), targets, learned.sum(dim=1).tolist()


def _forward_packed(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor, list[int]]:
    """The same for each example in the one row. An example ends where the next position is 0."""
    is_last = batch["position_ids"].roll(-1) == 0
    ids, positions, targets = (
        values[~is_last] for values in (batch["input_ids"], batch["position_ids"], batch["labels"].roll(-1))
    )
    lengths, learned = batch["position_ids"][is_last].tolist(), targets != IGNORE_INDEX
    if min(lengths) <= rope_limit(model) < max(lengths):
        names, sizes = ("input_ids", "position_ids", "labels"), [length + 1 for length in lengths]
        examples = zip(*(batch[name].split(sizes, dim=1) for name in names), strict=True)
        alone = [_forward_packed(model, dict(zip(names, example, strict=True))) for example in examples]
        return torch.cat([own[0] for own in alone]), targets, [own[2][0] for own in alone]
    row = PackedRow(ids.numpy(), lengths, [0] * len(lengths), np.flatnonzero(learned))
    inputs = {"input_ids": ids[None], "position_ids": positions[None], "logits_to_keep": row.learned}
    # transformers hands unknown arguments on to the blocks and to attention, where the patches read `packed`.
    outputs = model(
        **{name: to_device(values, model) for name, values in inputs.items()}, packed=row, use_cache=False
    )
    return outputs.logits[0], targets, [int(mask.sum()) for mask in learned.split(lengths)]


@dataclass(frozen=True)
class Patches:
    """The speed-ups on one model. With none, it is the plain model in the hardware's precision."""

    model: Model
    hardware: Hardware
    replacements: list[Replacement] = field(default_factory=list)
    head: Head = softmax_head
    """What turns the patched model's outputs into log-probabilities."""
    exact: list[str] = field(default_factory=list)
    approximate: list[str] = field(default_factory=list)
    deviation: str = ""

    @property
    def names(self) -> list[str]:
        return self.exact + self.approximate

    @property
    def packs(self) -> bool:
        """Whether the model keeps examples apart that lie end to end in one row."""
        return PACKING in self.exact

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Around the forward and the backward pass. Autocast wraps only the first, as torch advises."""
        base = base_of(self.model)
        with (
            replaced(self.replacements),
            replaced([(base, "forward", self.hardware.autocast()(base.forward))]),
        ):
            yield


@contextmanager
def replaced(replacements: Iterable[Replacement]) -> Iterator[None]:
    """On these very objects: no class is changed, and so no other model."""
    with ExitStack() as undo:
        for owner, name, new in replacements:
            old = getattr(owner, name)
            if inspect.ismethod(old) and name not in vars(owner):
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, old)
            setattr(owner, name, new)
        yield


def base_of(model: Model) -> PreTrainedModel:
    return model.get_base_model() if isinstance(model, PeftModel) else model
