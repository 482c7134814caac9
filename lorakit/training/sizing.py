"""Fitting a run into the memory that is free."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

from lorakit.display.console import size
from lorakit.errors import UserError
from lorakit.evaluation.loss import MicroBatchLimit
from lorakit.model.lora import trainable_count
from lorakit.model.memory import available_memory, estimate_peak
from lorakit.system.hardware import Hardware
from lorakit.training.job import Job

_FASTEST_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 16384}
"""Beyond this many tokens at once, a micro-batch costs memory and gains no speed."""


@dataclass(frozen=True)
class Sizing:
    limit: MicroBatchLimit
    checkpointing: bool
    estimate: int
    available: int


def choose_sizing(job: Job, earlier_tokens: int = 0) -> Sizing:
    """The fastest way that fits. A resumed run keeps its `earlier_tokens` if it can, to round alike."""
    train, available = job.recipe.train, available_memory(job.hardware)
    longest_first = np.sort(job.corpus.train.lengths)[::-1]
    longest = int(longest_first[0])
    if train.micro_batch_size:
        examples = min(train.micro_batch_size, train.batch_size, len(longest_first))
        limits = [MicroBatchLimit(examples * longest, examples)]
    else:
        step_tokens = int(longest_first[: train.batch_size].sum())
        fastest = min(earlier_tokens or _FASTEST_TOKENS[job.hardware.device.type], step_tokens)
        halves = (fastest >> shift for shift in range(fastest.bit_length()))
        limits = [MicroBatchLimit(tokens) for tokens in [*(n for n in halves if n > longest), longest]]

    estimate = partial(
        estimate_peak,
        job.skeleton,
        hardware=job.hardware,
        quantize=job.recipe.model.quantize,
        trainable_parameters=trainable_count(job.lora, job.skeleton)
        if job.lora
        else job.skeleton.num_parameters(),
        train_all=job.lora is None,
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
        f"{_remedy(job, estimate, longest, available)} "
        "To try regardless, set both train.micro_batch_size and train.gradient_checkpointing."
    )


def _remedy(job: Job, estimate: Callable[..., int], longest: int, available: int) -> str:
    """The mildest change that would fit."""
    frugal = partial(estimate, tokens=longest, checkpointing=True)
    changes = {"train.micro_batch_size: 1 and train.gradient_checkpointing: true": frugal()}
    if job.lora is None:
        changes["train.method: lora"] = frugal(train_all=False, trainable_parameters=0)
    else:
        changes |= {f"model.quantize: {kind}": frugal(quantize=kind) for kind in ("int8", "nf4")}
    changes |= {f"data.max_length: {n}": frugal(tokens=n) for n in (512, 256, 128, 64) if n < longest}
    for change, needed in changes.items():
        if needed <= available:
            return f"With {change}, it would need {size(needed)}."
    return "No setting makes it fit: close other programs, or choose a smaller model.name."


def peak_memory(hardware: Hardware) -> int:
    """Bytes so far: allocated on a CUDA device, else resident in this process."""
    if hardware.device.type == "cuda":
        return torch.cuda.max_memory_allocated(hardware.device)
    if sys.platform == "linux":
        # Linux carries ru_maxrss over from the parent process, so that would not do.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
