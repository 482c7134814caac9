"""The model: its files, its weights, LoRA and the forward pass.

Everything here works without lorakit/fast/. That package plugs in through the table below, and nowhere else.
"""

import pkgutil
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

FAST = {
    "check": "lorakit.fast.parity:check",
    "patch": "lorakit.fast:patch",
    "int8_obstacle": "lorakit.fast.kernels.self_check:int8_obstacle",
    "int8_layer": "lorakit.fast.kernels.compiled.int8_linear:Int8Linear",
    "cpu_beats_mps": "lorakit.fast.race:cpu_beats_mps",
    "fast_paths": "lorakit.fast:fast_paths",
}


def has_fast() -> bool:
    return find_spec("lorakit.fast") is not None


def fast(job: str) -> Callable[..., Any]:
    """What does that job in lorakit/fast/. It is imported on first use."""
    return pkgutil.resolve_name(FAST[job])
