"""Fitting a run into the memory that is free."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from peft import LoraConfig
from transformers import PreTrainedModel

from lorakit.display.console import size
from lorakit.errors import UserError
from lorakit.model.lora import trainable_count
from lorakit.model.memory import estimate_peak
from lorakit.recipe.keys import Recipe
from lorakit.system.hardware import Hardware
from lorakit.system.memory import available_memory
from lorakit.training.batches import MicroBatchSize

_FASTEST_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 16384}
"""Beyond this many tokens at once, a micro-batch costs memory and gains no speed."""


@dataclass(frozen=True)
class Sizing:
    micro_batch_size: MicroBatchSize
    gradient_checkpointing: bool
    estimate: int
    available: int


def choose_sizing(
    recipe: Recipe,
    hardware: Hardware,
    skeleton: PreTrainedModel,
    lora: LoraConfig | None,
    lengths: NDArray[np.int32],
    earlier_tokens: int = 0,
) -> Sizing:
    """The fastest way that fits. A resumed run keeps its `earlier_tokens` if it can, to round alike."""
    train, available = recipe.train, available_memory(hardware)
    longest_first = np.sort(lengths)[::-1]
    longest = int(longest_first[0])
    if train.micro_batch_size:
        examples = min(train.micro_batch_size, train.batch_size, len(longest_first))
        limits = [MicroBatchSize(examples * longest, examples)]
    else:
        step_tokens = int(longest_first[: train.batch_size].sum())
        fastest = min(earlier_tokens or _FASTEST_TOKENS[hardware.device.type], step_tokens)
        halves = (fastest >> shift for shift in range(fastest.bit_length()))
        limits = [MicroBatchSize(tokens) for tokens in [*(n for n in halves if n > longest), longest]]

    estimate = partial(
        estimate_peak,
        skeleton,
        hardware=hardware,
        quantize=recipe.model.quantize,
        trainable_parameters=trainable_count(lora, skeleton) if lora else skeleton.num_parameters(),
        train_all=lora is None,
    )
    modes = [False, True] if train.gradient_checkpointing is None else [train.gradient_checkpointing]
    options = [
        Sizing(limit, mode, estimate(tokens=limit.tokens, checkpointing=mode), available)
        for mode in modes
        for limit in limits
    ]
    fitting = [option for option in options if option.estimate <= available]
    insisted = train.micro_batch_size and train.gradient_checkpointing is not None
    if fitting or insisted:
        return (fitting or options)[0]
    raise UserError(
        f"This run needs about {size(options[-1].estimate)} of memory, and {size(available)} is free. "
        f"{_remedy(bool(lora), estimate, longest, available)} "
        "To try regardless, set both train.micro_batch_size and train.gradient_checkpointing."
    )


def _remedy(has_lora: bool, estimate: Callable[..., int], longest: int, available: int) -> str:
    """The mildest change that would fit."""
    frugal = partial(estimate, tokens=longest, checkpointing=True)
    changes = {"train.micro_batch_size: 1 and train.gradient_checkpointing: true": frugal()}
    if not has_lora:
        changes["train.method: lora"] = frugal(train_all=False, trainable_parameters=0)
    else:
        changes |= {f"model.quantize: {kind}": frugal(quantize=kind) for kind in ("int8", "nf4")}
    changes |= {f"data.max_length: {n}": frugal(tokens=n) for n in (512, 256, 128, 64) if n < longest}
    for change, needed in changes.items():
        if needed <= available:
            return f"With {change}, it would need {size(needed)}."
    return "No setting makes it fit: close other programs, or choose a smaller model.name."
