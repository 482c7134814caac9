"""How much memory a run will take, and how much of the machine this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedModel

from lorakit.kernels.head_loss import CHUNK
from lorakit.kernels.int8_check import int8_obstacle
from lorakit.model.load import block_layers
from lorakit.recipe.keys import Quantize
from lorakit.system.hardware import Hardware

_LIBRARIES = 560 * 2**20
"""Python with torch, transformers, peft and a tokenizer loaded."""
_GAPS = 1.35
"""Freed blocks that the allocator cannot reuse, as micro-batches differ in size."""
_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def estimate_peak(
    skeleton_model: PreTrainedModel,
    *,
    hardware: Hardware,
    quantize: Quantize,
    trainable_parameters: int,
    train_all: bool,
    tokens: int,
    checkpointing: bool,
) -> int:
    """Bytes at the peak, with `tokens` in a micro-batch: the process's RSS, or what a GPU allocates."""
    on_cpu = hardware.device.type == "cpu"
    integer_kernel = quantize == "int8" and on_cpu and not int8_obstacle()
    layers = block_layers(skeleton_model).values()
    in_blocks = sum(layer.weight.numel() for layer in layers)
    vocabulary, width = skeleton_model.get_output_embeddings().weight.shape
    size = hardware.dtype.itemsize

    per_weight = {"none": 4 if train_all else size, "int8": 2 if integer_kernel else 1, "nf4": 0.57}[quantize]
    others = (skeleton_model.num_parameters() - in_blocks) * 4
    # The int8 head adds a byte for each weight, and takes two off the embedding.
    head_copy = vocabulary * width * (1 - 2 if integer_kernel else size if size < 4 else 0)
    # A gradient and Adam's two averages. An adapter's weights come on top, and a trained head has its
    # gradient made three times before the sum.
    learning = trainable_parameters * (12 if train_all else 16) + train_all * 2 * vocabulary * width * 4

    # The backward pass keeps about as many numbers as the block layers take in and give out.
    per_token = sum(sum(layer.weight.shape) for layer in layers) * (2 if integer_kernel else size)
    if checkpointing:
        depth = skeleton_model.config.num_hidden_layers
        per_token = 2 * per_token // depth + depth * width * 4
    passing = (tokens * per_token + min(tokens, CHUNK) * vocabulary * 4) * _GAPS
    training = in_blocks * per_weight + others + head_copy + learning + passing

    # bitsandbytes reads the whole mapped file before letting go of it, and a GPU gets floats in fp32 first.
    whole_at_first = (on_cpu and quantize != "none" and not integer_kernel) or (
        not on_cpu and quantize == "none"
    )
    loading = others + in_blocks * (4 + on_cpu * per_weight) if whole_at_first else 0
    return int(_LIBRARIES * on_cpu + max(training, loading))


def available_memory(hardware: Hardware) -> int:
    """The bytes that this process may reach, counting those it holds already."""
    if hardware.device.type == "cuda":
        return torch.cuda.mem_get_info(hardware.device)[0] + torch.cuda.memory_reserved(hardware.device)
    if hardware.device.type == "mps":
        return torch.mps.recommended_max_memory()
    free = min(psutil.virtual_memory().available, *_free_in_cgroups(), math.inf)
    return int(free) // _local_processes() + psutil.Process().memory_info().rss


def limit_threads() -> None:
    """torch starts a thread for each of the host's cores, which a container's quota then stalls in turn."""
    if "OMP_NUM_THREADS" not in os.environ and (quotas := list(_cpu_quotas())):
        share = int(min(quotas) / _local_processes())
        torch.set_num_threads(max(1, min(share, torch.get_num_threads())))


def _local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _free_in_cgroups() -> Iterator[int]:
    versions = (
        ("memory.max", "memory.current", ""),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    )
    for group in _cgroups("memory"):
        for limit_file, usage_file, prefix in versions:
            limit, usage = _words(group / limit_file), _words(group / usage_file)
            if limit and usage and limit != ["max"]:
                words = _words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=True))
                # The usage counts cached files, which the kernel drops before it kills anything.
                cached = sum(int(stat.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                yield max(0, int(limit[0]) - int(usage[0]) + cached)


def _cpu_quotas() -> Iterator[float]:
    """In cores."""
    for group in _cgroups("cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():
                yield int(quota) / int(period)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control groups and those above them, as any of them may set a limit."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        # Version 2 has a single tree and names no controller; version 1 has a tree for each.
        if not controllers or controller in controllers.split(","):
            root, group = _CGROUPS / controllers, Path(path.lstrip("/"))
            yield from (root / each for each in (group, *group.parents))


def _words(file: Path) -> list[str]:
    return _read(file).split()


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
