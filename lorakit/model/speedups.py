"""The core's side of the speed-ups: choosing them as plain values, and putting them on a model.

speedups = choose_speedups(spec, sample)        # checked against fp32; a run stores this
patches = patch(build_model(spec, speedups.precision), speedups)
with patches.applied(): ...                     # outside, it is a stock model
"""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from lorakit.errors import UserError
from lorakit.model import fast, has_fast
from lorakit.model.layers import Replacement, replaced
from lorakit.model.load import Model, ModelSpec, build_model
from lorakit.model.logprobs import Head, softmax_head
from lorakit.recipe import Device, Precision, Quantize
from lorakit.system.allocator import keep_freed_memory
from lorakit.system.hardware import CPU, Hardware, choose_hardware, gpu_obstacle

logger = logging.getLogger(__name__)

# The patches that change what a batch looks like, or how much memory it takes. Checkpoints store these names.
PACKING = "packing"
SHARED_PREFIXES = "shared prefixes"
FUSED_HEAD = "fused head and loss"
FUSED_LORA = "fused LoRA"
FUSED_INT8 = "fused int8 feed-forward"

SAMPLE_SIZE = 45
"""More examples than this are of no use to the parity check."""

# Not the prompts: they may be empty, and a model should pass or fail whatever it is asked.
_PROBES = (
    "The train left the station at nine, and by noon it had crossed the river and reached the hills.",
    "Could you tell me how much this costs? I would like to pay for it before the shop closes.",
    "Mix the flour with two eggs and a little milk, then let the dough rest for half an hour.",
)


@dataclass(frozen=True)
class Speedups:
    """What the parity check allows. `asdict` gives what a checkpoint stores."""

    precision: str = "fp32"
    patches: list[str] = field(default_factory=list)
    """By name, whether or not the model has a part for them."""
    deviation: str = ""
    """How far all this is from the plain fp32 model, in words."""
    notices: list[str] = field(default_factory=list)
    refusal: str = ""
    """Set if what the user named fails. It names the setting that works."""
    key: str = ""
    """Of the model, the machine and the software that it was checked with."""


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


def choose_device(wanted: Device, quantize: Quantize = "none") -> torch.device:
    """A card that is passed over is named, and on a Mac the GPU has to beat the CPU."""
    device = choose_hardware(wanted).device
    if wanted == "auto" and device == CPU and (obstacle := gpu_obstacle()):
        logger.info(f"Using the CPU. {obstacle}")
    if wanted == "auto" and device.type == "mps" and has_fast() and fast("cpu_beats_mps")(quantize == "int8"):
        logger.info(
            "Using the CPU, which is faster at this than the Mac's GPU. The device mps overrides that."
        )
        return CPU
    return device


def choose_speedups(
    spec: ModelSpec,
    sample: Sequence[Sequence[int]],
    precision: Precision = "auto",
    quantize: Quantize = "none",
    stored: Mapping[str, Any] | None = None,
) -> Speedups:
    """The fastest precision and the patches that give the plain model's loss and gradient on `sample`.

    `sample` is the token ids of the longest examples. `stored` is what a run that resumes began with.
    """
    if not has_fast():
        return Speedups("fp32" if precision == "auto" else precision)
    speedups = fast("check")(spec, sample, precision, quantize, Speedups(**stored) if stored else None)
    if speedups.refusal and stored is None:
        raise UserError(f"{spec.files.adapter or spec.files.name}: {speedups.refusal}")
    if speedups.refusal:
        logger.info(f"This run goes on as it began, but {speedups.refusal}")
    for notice in speedups.notices:
        logger.info(notice)
    return speedups


def patch(model: Model, speedups: Speedups) -> Patches:
    """Prepares those of the patches that the model has a part for."""
    hardware = Hardware(model.eval().device, speedups.precision)
    patches = fast("patch")(model, hardware, speedups.patches) if has_fast() else Patches(model, hardware)
    if hardware.device == CPU:
        keep_freed_memory()
    return replace(patches, deviation=speedups.deviation)


def load_for_generation(
    spec: ModelSpec, quantize: Quantize = "none", checked: Collection[str] | None = None
) -> Model:
    """In fp32, or quantized if that passes the parity check. `checked` are patches that a run passed."""
    if quantize == "none" or not has_fast():
        return build_model(spec, quantize=quantize)
    if checked is None:
        sample = spec.files.load_tokenizer()(list(_PROBES), add_special_tokens=False).input_ids
        checked = choose_speedups(spec, sample, "fp32", quantize).patches
    model = build_model(spec, quantize=quantize)
    return fast("patch")(model, Hardware(spec.device, "fp32"), checked, generating=True).model


def base_of(model: Model) -> PreTrainedModel:
    return model.get_base_model() if isinstance(model, PeftModel) else model
