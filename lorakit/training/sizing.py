"""Fitting a run into the memory that is free."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from peft import LoraConfig
from transformers import PreTrainedModel

from lorakit.console import size
from lorakit.errors import UserError
from lorakit.model.memory import Footprint
from lorakit.model.patches import SHARED_PREFIXES, patch_names
from lorakit.recipe import Quantize, Recipe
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
    patches: Collection[str] | None = None,
    available: int | None = None,
) -> Sizing:
    """The fastest way that fits. A resumed run keeps its `earlier_tokens` if it can, to round alike.

    Before the weights load, it counts on every fast path, so that it refuses only what cannot fit. Afterwards
    it is given the `patches` in use, and what was `available` before.
    """
    train, available = recipe.train, available or available_memory(hardware)
    longest_first = np.sort(lengths)[::-1]
    longest = int(longest_first[0])
    if train.micro_batch_size:
        examples = min(train.micro_batch_size, train.batch_size, len(longest_first))
        limits = [MicroBatchSize(examples * longest, examples)]
    else:
        step_tokens = int(longest_first[: train.batch_size].sum())
        fastest = min(earlier_tokens or _FASTEST_TOKENS[hardware.device.type], step_tokens)
        halves = (fastest >> shift for shift in range(fastest.bit_length()))
        # On a GPU, attention spreads the row out again, and takes as much memory as ever.
        shares = SHARED_PREFIXES in (patches or ()) and hardware.device.type == "cpu"
        limits = [
            MicroBatchSize(tokens, None, shares) for tokens in [*(n for n in halves if n > longest), longest]
        ]

    footprint = Footprint(
        skeleton,
        hardware,
        recipe.model.quantize,
        lora,
        patch_names() if patches is None else patches,
        longest,
    )
    modes = [False, True] if train.gradient_checkpointing is None else [train.gradient_checkpointing]
    options = [
        Sizing(limit, mode, footprint.peak(limit.tokens, mode), available)
        for mode in modes
        for limit in limits
    ]
    fitting = [option for option in options if option.estimate <= available]
    insisted = train.micro_batch_size and train.gradient_checkpointing is not None
    if fitting or insisted:
        return (fitting or options)[0]
    raise UserError(
        f"This run needs about {size(options[-1].estimate)} of memory, and {size(available)} is free. "
        f"{_remedy(footprint, available)} "
        "To try regardless, set both train.micro_batch_size and train.gradient_checkpointing."
    )


def _remedy(footprint: Footprint, available: int) -> str:
    """The mildest change that would fit."""
    changes = {"train.micro_batch_size: 1 and train.gradient_checkpointing: true": footprint}
    if footprint.lora:
        kinds: list[Quantize] = ["int8", "nf4"]
        changes |= {f"model.quantize: {kind}": replace(footprint, quantize=kind) for kind in kinds}
    else:
        changes["train.method: lora"] = replace(footprint, lora=LoraConfig(target_modules=".*"))
    lengths = [n for n in (512, 256, 128, 64) if n < footprint.longest]
    changes |= {f"data.max_length: {n}": replace(footprint, longest=n) for n in lengths}
    for change, changed in changes.items():
        if (needed := changed.peak(changed.longest, checkpointing=True)) <= available:
            return f"With {change}, it would need {size(needed)}."
    return "No setting makes it fit: close other programs, or choose a smaller model.name."
