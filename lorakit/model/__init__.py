"""The model: its files, its weights, LoRA and the forward pass.

Everything here works without lorakit/fast/. That package plugs in through the table below, and this file has
all that the core knows of it.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from lorakit.recipe import Quantize

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig

FAST = {
    "choose": "lorakit.fast:choose",
    "fast_paths": "lorakit.fast:fast_paths",
    "patch": "lorakit.fast.patches:patch",
    "int8_obstacle": "lorakit.fast.ops:int8_obstacle",
    "int8_layer": "lorakit.fast.int8_linear:Int8Linear",
    "paged_attention": "lorakit.fast.paged:paged_attention",
    "cpu_beats_mps": "lorakit.fast.race:cpu_beats_mps",
}

# The patches that change what a batch looks like, or how much memory it takes. Checkpoints store these names.
PACKING = "packing"
SHARED_PREFIXES = "shared prefixes"
FUSED_HEAD = "fused head and loss"
FUSED_LORA = "fused LoRA"
FUSED_INT8 = "fused int8 feed-forward"

SAMPLE_SIZE = 45
"""More examples than this are of no use to the parity check."""
HEAD_CHUNK = 256
"""The positions that the fused head takes at a time. Their logits take 51 MB with GPT-2's vocabulary."""


@dataclass(frozen=True)
class Speedups:
    """What the parity check allows. `asdict` gives what a checkpoint stores."""

    precision: str = "fp32"
    patches: list[str] = field(default_factory=list)
    """By name: those that the model has a part for. The memory estimate counts on them."""
    deviation: str = ""
    """How far all this is from the plain fp32 model, in words."""
    notices: list[str] = field(default_factory=list)
    refusal: str = ""
    """Set if what the user named fails. It names the setting that works."""
    key: str = ""
    """Of the model, the machine and the software that it was checked with."""


def int8_head_chunk(vocabulary: int, width: int) -> int:
    """Fewer where the head is large. Bytes are quick to read again, so that costs little time."""
    return HEAD_CHUNK if vocabulary * width < 60e6 else HEAD_CHUNK // 4


def has_fast() -> bool:
    return find_spec("lorakit.fast") is not None


def fast(job: str) -> Callable[..., Any]:
    """What does that job in lorakit/fast/. It is imported on first use."""
    return pkgutil.resolve_name(FAST[job])


def kernel_obstacle(
    quantize: Quantize, device: "torch.device", config: "PreTrainedConfig | None"
) -> str | None:
    """Why the int8 kernel cannot hold this base, or None if it can."""
    if quantize != "int8" or device.type != "cpu":
        return "the integer kernel is for int8 on a CPU"
    if getattr(config, "quantization_config", None):
        return "the model is saved in its form"
    return fast("int8_obstacle")() if has_fast() else "the integer kernel is not installed"


def describe_backend(
    quantize: Quantize, device: "torch.device", config: "PreTrainedConfig | None" = None
) -> str:
    """What multiplies the quantized layers, and why nothing faster does."""
    obstacle = kernel_obstacle(quantize, device, config)
    return f"bitsandbytes ({obstacle})" if obstacle else "lorakit's integer kernel"


def has_int8_kernel(model: "torch.nn.Module") -> bool:
    return any(map(is_int8, model.modules()))


def is_int8(layer: "torch.nn.Module") -> bool:
    """Without importing the class, and with it the compiler."""
    return type(layer).__name__ == "Int8Linear"
