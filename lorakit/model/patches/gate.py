"""The one gate for precision, quantization and patches: do they, together, train the plain fp32 model?

It judges twice. First the patches alone, in fp32, where a small fault cannot hide in rounding. Then all that
will really run. Both are held to the loss and the gradient of stock transformers and peft in fp32.
"""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel

from lorakit.model.load import Storage
from lorakit.model.patches import Patches, make_patches, patch_names
from lorakit.model.patches.attention import Unsupported
from lorakit.model.patches.check import Difference, Measurement, difference, measure
from lorakit.model.patches.head import INT8_HEAD
from lorakit.recipe import Quantize
from lorakit.system.allocator import close_gaps, keep_freed_memory
from lorakit.system.hardware import Hardware

Load = Callable[[Hardware, Storage], PeftModel | PreTrainedModel]

# docs/fast-paths.md has what real models measure against these.
_EXACT = Difference(loss=1e-4, gradient=0.02, scale=0.01)
_NEAR_EXACT = Difference(loss=1e-4, gradient=0.06, scale=0.03)
_ROUNDED = Difference(loss=0.06, gradient=0.6, scale=0.25)
_FOUR_BITS = Difference(loss=0.25, gradient=1.2, scale=0.6)


@dataclass(frozen=True)
class Verdict:
    precision: str
    patches: list[str]
    """Those that may be used, whether or not the model has a part for them."""
    deviation: str
    """How far that is from the plain model, in words."""
    notices: list[str] = field(default_factory=list)
    refusal: str = ""
    """Set if what the user named fails. It names the setting that works."""


class Gate:
    """It holds one model at a time, and the last that it judged is the one that runs."""

    def __init__(self, load: Load, *samples: list[Tensor]) -> None:
        self._load, self._samples, self._rows = load, samples, samples[0]
        self._held: tuple[Storage, Sequence[str], Patches] | None = None
        self._plain = Measurement(torch.empty(0), {})
        self._measured: dict[tuple[object, ...], Difference] = {}

    def judge(self, hardware: Hardware, quantize: Quantize, names: list[str]) -> Verdict:
        """The fastest arithmetic that passes, from `hardware` and the patches in `names` down.

        Rounding can upset a rare token's gradient in a model that trains well, whereas a fault shows in any
        sample. So if the first sample speaks against the rounding, the majority decides.
        """
        votes: dict[bool, list[Verdict]] = {True: [], False: []}
        for rows in self._samples:
            self._rows = rows
            verdict, is_unharmed = self._judge_sample(hardware, quantize, names)
            votes[is_unharmed].append(verdict)
            if not votes[False] or len(votes[is_unharmed]) > len(self._samples) / 2:
                return votes[is_unharmed][0]
        return votes[False][0]

    def _judge_sample(self, hardware: Hardware, quantize: Quantize, names: list[str]) -> tuple[Verdict, bool]:
        """With whether all that passed in fp32 also passes rounded."""
        in_floats = hardware.precision == "fp32" and quantize == "none"
        plain: tuple[Hardware, Storage] = (
            (hardware, "none") if in_floats else (Hardware(torch.device("cpu"), "fp32"), "streamed")
        )
        self._plain = measure(self.build(*plain, []), self._rows)
        self._measured = {(*plain, ()): Difference(0, 0, 0)}
        sound = self._passing(*plain, names) or []

        failed: dict[str, Difference] = {}
        for each in hardware.and_safer():
            if (kept := self._passing(each, quantize, sound)) is not None:
                break
            failed[each.precision] = self._difference(each, quantize, sound)
        if kept is None or (failed and not hardware.approximate):
            found = failed[hardware.precision]
            if kept is None:
                named, works = (
                    quantize.replace("none", hardware.device.type),
                    self._remedy(hardware, quantize),
                )
            else:
                named, works = hardware.precision, f"train.precision: {each.precision}"
            refusal = f"{named} does not suit this model: against fp32, it moves {found}. Use {works}."
            return Verdict(hardware.precision, sound, str(found), refusal=refusal), False

        notices = [
            f"Using {each.precision}, as {precision} does not suit this model: it moves {found}."
            for precision, found in failed.items()
        ]
        if dropped := [name for name in names if name not in kept]:
            notices.append(f"Not using {', '.join(dropped)}: this model's loss or gradient would change.")
        deviation = str(self._difference(each, quantize, kept))
        return Verdict(each.precision, kept, deviation, notices), not failed and kept == sound

    def build(self, hardware: Hardware, storage: Storage, names: Sequence[str]) -> Patches:
        """The model with those patches. It is loaded anew only if the one at hand is rounded otherwise."""
        if self._held and (self._held[0], self._held[2].hardware) == (storage, hardware):
            if self._held[1] == names:
                return self._held[2]
            if INT8_HEAD not in self._held[2].names:
                self._held = storage, names, make_patches(self._held[2].model, hardware, names)
                return self._held[2]
        if self._held:
            self._held = None
            gc.collect()
            close_gaps()
        self._held = storage, names, make_patches(self._load(hardware, storage), hardware, names)
        return self._held[2]

    def _passing(self, hardware: Hardware, storage: Storage, names: list[str]) -> list[str] | None:
        """As many of the patches as pass together, or None if the model fails even without them."""

        def passes(some: list[str]) -> bool:
            found = self._difference(hardware, storage, some)
            return found.within(_limits(self.build(hardware, storage, some), storage))

        if passes(names):
            return names
        if not passes([]):
            return None
        kept: list[str] = []
        for name in names:
            if passes([*kept, name]):
                kept = [*kept, name]
        return kept

    def _difference(self, hardware: Hardware, storage: Storage, names: list[str]) -> Difference:
        patches = self.build(hardware, storage, names)
        key = hardware, storage, tuple(patches.names)
        if key not in self._measured:
            try:
                self._measured[key] = difference(measure(patches, self._rows), self._plain)
            except Unsupported:
                self._measured[key] = Difference(math.inf, math.inf, math.inf)
        return self._measured[key]

    def _remedy(self, hardware: Hardware, quantize: Quantize) -> str:
        """When no precision helps."""
        if quantize == "none":
            return "train.device: cpu"
        int8_works = quantize == "nf4" and self._passing(hardware.and_safer()[-1], "int8", []) is not None
        is_free = hardware.approximate or hardware.precision == "fp32"
        return f"model.quantize: {'int8' if int8_works else 'none'}" + " and train.precision: auto" * (
            not is_free
        )


@torch.no_grad()
def choose_patches(model: PeftModel | PreTrainedModel, hardware: Hardware, rows: list[Tensor]) -> Patches:
    """For evaluating a model that is in memory in fp32, and so its own reference."""
    gate = Gate(lambda *_: model, rows)
    return admit(gate, gate.judge(hardware, "none", patch_names()), hardware, "none")


def admit(gate: Gate, verdict: Verdict, hardware: Hardware, quantize: Quantize) -> Patches:
    patches = gate.build(replace(hardware, precision=verdict.precision), quantize, verdict.patches)
    if hardware.device.type == "cpu":
        keep_freed_memory()
    return replace(patches, deviation=verdict.deviation)


def _limits(patches: Patches, storage: Storage) -> Difference:
    if storage == "nf4":
        return _FOUR_BITS
    is_quantized = storage == "int8" or getattr(patches.model, "is_quantized", False)  # Or was saved so.
    if is_quantized or patches.hardware.precision != "fp32":
        return _ROUNDED
    return _NEAR_EXACT if patches.hardware.approximate else _EXACT
