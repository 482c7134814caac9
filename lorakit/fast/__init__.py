"""The speed-ups, and which of them a run gets. The core reaches them through `lorakit.model.FAST` alone.

Read on in this order:

    patches.py       which parts of a model are replaced
    ops.py, head.py  what replaces them: tensors in, tensors out
    parity.py        the check that they train as the plain fp32 model does
    kernels.py       the CPU's kernels in floats, on compiler.py and vectors.py
    int8*.py         the CPU's int8 matmul: its layers, its arithmetic and its innermost loops
    paged.py         attention over the cache of a model that answers
    race.py          whether a Mac's CPU beats its GPU
"""

import hashlib
import json
import logging
import platform
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import torch

from lorakit.fast.head import SPARSE_HEAD
from lorakit.fast.ops import float_obstacle, has_flash
from lorakit.fast.patches import GENERATION_PATCHES, patch_names
from lorakit.model import FUSED_HEAD, FUSED_LORA, PACKING, SHARED_PREFIXES, Speedups, kernel_obstacle
from lorakit.model.load import ModelSpec
from lorakit.recipe import Precision, Quantize
from lorakit.system.hardware import Hardware, choose_hardware, remembered

logger = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "numba")
_SAMPLE_TOKENS = 60


def choose(
    spec: ModelSpec,
    sample: Sequence[Sequence[int]],
    precision: Precision,
    quantize: Quantize,
    earlier: Speedups | None,
) -> Speedups:
    """Checked once for each model, kind of data, machine and software. `earlier` is what a run began with."""
    hardware, is_auto = choose_hardware(spec.device.type, precision), precision == "auto"
    has_kernel = not kernel_obstacle(quantize, spec.device, spec.config)
    if is_auto and has_kernel:
        # What lies between its matmuls gains nothing from bf16.
        hardware = replace(hardware, precision="fp32")
    # Whoever names a precision gets no shortcut that they did not ask for.
    names = [name for name in patch_names() if is_auto or name != SPARSE_HEAD]
    if quantize != "none" and not spec.train:
        names = list(GENERATION_PATCHES) if has_kernel else []
    # What passed on a handful of tokens is not taken to hold for more.
    tokens = min(_SAMPLE_TOKENS, sum(map(len, sample)))
    # Attention rests on the first token, so a model may round well only after the one that chats begin with.
    firsts = {int(ids[0]) for ids in sample}
    common_first = firsts.pop() if len(firsts) == 1 else None
    key = _key(spec, hardware, [quantize, has_kernel, is_auto, names, tokens, common_first])

    def check(hardware: Hardware, names: list[str]) -> Speedups:
        from lorakit.fast.parity import check_parity, samples_of

        if spec.train and not earlier:
            logger.info("Checking the fast paths against fp32. This is done once for such a model and data.")
        return replace(check_parity(spec, samples_of(sample), hardware, quantize, names, is_auto), key=key)

    if not earlier:
        return remembered(key, lambda: asdict(check(hardware, names)), lambda fields: Speedups(**fields))
    if earlier.key == key:
        return earlier
    # On another machine, or after an upgrade, a run may step down from where it was, and never up.
    hardware = next((h for h in hardware.and_safer() if h.precision == earlier.precision), hardware)
    return check(hardware, [name for name in names if name in earlier.patches])


def fast_paths(hardware: Hardware) -> list[str]:
    """The main ones on this hardware, with the kernels that really run."""
    paths = [PACKING, SHARED_PREFIXES, FUSED_HEAD, FUSED_LORA]
    if hardware.device.type == "cuda":
        paths.append(
            "FlashAttention" if has_flash(hardware.device, hardware.dtype, 64) else "padded attention"
        )
    if hardware.device.type == "cpu" and not float_obstacle():
        from lorakit.fast.compiler import CPU

        paths += [f"compiled kernels for {CPU.name}", SPARSE_HEAD]
    return paths


def _key(spec: ModelSpec, hardware: Hardware, settings: object) -> str:
    """Of all that the result depends on. That includes the back end: a kernel, or its fallback."""
    adapter = spec.lora and spec.lora.to_dict() | {
        "trainable_token_indices": bool(spec.lora.trainable_token_indices)
    }
    model = [spec.config.to_dict(), spec.scratch or spec.files.identity, adapter, spec.train, spec.scale]
    on_gpu = hardware.device.type == "cuda"
    device = torch.cuda.get_device_name(hardware.device) if on_gpu else hardware.device.type
    machine = [platform.system(), dict(torch.cpu.get_capabilities()), device, hardware.precision]
    parts = [settings, model, machine, fast_paths(hardware), _software()]
    text = json.dumps(parts, default=lambda value: sorted(value) if isinstance(value, set) else str(value))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache
def _software() -> list[str]:
    package = Path(__file__).parents[1]
    files = sorted(file for folder in ("fast", "model") for file in (package / folder).rglob("*.py"))
    versions = [found.version for name in _LIBRARIES for found in distributions(name=name)]
    return [*versions, hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()]
