"""Taking a run's model through the gate: once for each model and machine, and alike in every process."""

import hashlib
import json
import platform
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lorakit.console import notice
from lorakit.data.dataset import Split
from lorakit.data.prepare import TokenizedData
from lorakit.errors import UserError
from lorakit.model.load import Storage
from lorakit.model.patches import Patches, patch_names
from lorakit.model.patches.check import sample_rows
from lorakit.model.patches.gate import Gate, Load, Verdict, admit
from lorakit.model.quantize import uses_int8_kernel
from lorakit.model.source import ModelSource
from lorakit.recipe import Recipe
from lorakit.system import processes
from lorakit.system.garbage import rare_collections
from lorakit.system.hardware import Hardware
from lorakit.system.verdicts import remembered
from lorakit.training.sizing import Sizing
from lorakit.training.state import RunState

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "numba")
_SETTINGS = ("model.", "lora.", "scratch.", "train.method", "train.precision")
"""The part of a run's identity that its arithmetic depends on."""


@rare_collections()
def load_checked(
    recipe: Recipe,
    hardware: Hardware,
    source: ModelSource,
    data: TokenizedData,
    state: RunState,
    load: Load,
    size: Callable[..., Sizing],
) -> tuple[Patches, Sizing]:
    """The patched model, and how it fits into memory. `state` records both, for resuming."""
    quantize, samples = recipe.model.quantize, samples_from(data.train)
    if hardware.approximate and uses_int8_kernel(quantize, hardware, source.config):
        # What lies between its products gains nothing from bf16.
        hardware = replace(hardware, precision="fp32")
    sized = cache(lambda where: size(where, earlier_tokens=state.micro_batch_tokens))
    available = sized(hardware).available  # Refuses before any weights load.

    def load_if_it_fits(where: Hardware, storage: Storage) -> torch.nn.Module:
        if storage == quantize:
            sized(where)
        return load(where, storage)

    gate, names = Gate(load_if_it_fits, *samples), patch_names()
    settings = {key: each for key, each in state.identity.items() if key.startswith(_SETTINGS)}
    facts = [settings, source.config.to_dict(), bool(data.template.config.tokens), sum(map(len, samples[0]))]
    earlier = state.arithmetic
    key = _key(hardware, facts)
    if earlier:
        # On another machine, or after an upgrade, the run may step down from where it was, and never up.
        hardware = next((h for h in hardware.and_safer() if h.precision == earlier["precision"]), hardware)
        names = earlier["patches"]

    def judge_anew() -> dict[str, object]:
        notice("Checking the fast paths against fp32. This is done once for each model and machine.")
        return asdict(gate.judge(hardware, quantize, names))

    def judge() -> Verdict:
        if not earlier:
            return remembered(key, judge_anew, lambda fields: Verdict(**fields))
        if earlier["key"] == key:
            return Verdict(**{name: each for name, each in earlier.items() if name != "key"})
        return gate.judge(hardware, quantize, names)

    verdict = processes.on_first(judge)
    if verdict.refusal and not state.step:
        raise UserError(f"{recipe.model.name}: {verdict.refusal}")
    if verdict.refusal:
        notice(f"This run goes on as it began, but {verdict.refusal}")
    notice(*verdict.notices)
    state.arithmetic = {"key": key, **asdict(verdict)}
    patches = admit(gate, verdict, hardware, quantize)
    sizing = size(
        patches.hardware, earlier_tokens=state.micro_batch_tokens, patches=patches.names, available=available
    )
    state.micro_batch_tokens = sizing.micro_batch_size.tokens
    return patches, sizing


def samples_from(split: Split) -> list[list[Tensor]]:
    """Up to five. Each takes three examples, unless they are very short."""
    longest_first = np.argsort(-split.lengths, kind="stable")
    return [
        sample_rows(split.dataset[int(index)]["input_ids"] for index in longest_first[first:])
        for first in range(0, min(15, len(split)), 3)
    ]


def _key(hardware: Hardware, facts: object) -> str:
    on_gpu = hardware.device.type == "cuda"
    device = torch.cuda.get_device_name(hardware.device) if on_gpu else hardware.device.type
    machine = [platform.system(), dict(torch.cpu.get_capabilities()), device, hardware.precision]
    parts = json.dumps([facts, machine, patch_names(), _software()], sort_keys=True, default=str)
    return hashlib.sha256(parts.encode()).hexdigest()[:32]


@cache
def _software() -> list[str]:
    package = Path(__file__).parents[1]
    files = sorted(file for folder in ("kernels", "model") for file in (package / folder).rglob("*.py"))
    versions = [each.version for name in _LIBRARIES for each in distributions(name=name)]
    return [*versions, hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()]
