"""Choosing a device, and the arithmetic that it really has."""

import os
from dataclasses import dataclass, replace

import torch

from lorakit.errors import UserError
from lorakit.recipe.keys import Device, Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    """Where the model runs, and in what type its matrix products are taken."""

    device: torch.device
    precision: str
    approximate: bool = False
    """Whether the user left the arithmetic to us, so that near-exact shortcuts are allowed."""

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def autocast(self) -> torch.autocast:
        half = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half)

    def and_safer(self) -> list["Hardware"]:
        """This, and then each slower precision that rounds less. Every GPU with bf16 has fp16."""
        between = ["fp16"] if self.precision == "bf16" and self.device.type == "cuda" else []
        return [replace(self, precision=each) for each in dict.fromkeys([self.precision, *between, "fp32"])]

    def describe(self) -> str:
        if self.device.type == "cuda":
            return f"cuda ({torch.cuda.get_device_name(self.device)})"
        if self.device.type == "cpu":
            name, threads = torch.cpu.get_capabilities()["cpu_name"], torch.get_num_threads()
            return f"cpu ({name}, {threads} {'thread' if threads == 1 else 'threads'})"
        return self.device.type


def choose_hardware(device: Device = "auto", precision: Precision = "auto") -> Hardware:
    chosen = _choose_device(device)
    native = _native_precisions(chosen)
    if precision == "auto":
        return Hardware(chosen, native[0], approximate=True)
    if precision not in native:
        raise UserError(
            f"train.precision: this {chosen.type} has no fast {precision}; emulating it can be a hundred "
            f"times slower. Use auto or {' or '.join(native)}."
        )
    return Hardware(chosen, precision)


def _choose_device(wanted: Device) -> torch.device:
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    present = [name for name, is_present in found.items() if is_present]
    if wanted not in ("auto", *present):
        raise UserError(
            f"The device {wanted} was asked for, but torch {torch.__version__} finds none. "
            f"Use {' or '.join(present)}, or install a build of torch and a driver for {wanted}."
        )
    name = present[0] if wanted == "auto" else wanted
    return torch.device(name, int(os.environ.get("LOCAL_RANK", 0))) if name == "cuda" else torch.device(name)


def _native_precisions(device: torch.device) -> list[str]:
    """Fastest first. torch's own is_bf16_supported counts emulation, so this asks the hardware."""
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        if generation >= 8:
            return ["bf16", "fp16", "fp32"]
        # Before Volta there are no tensor cores: fp16 saves memory, but no time.
        return ["fp16", "fp32"] if generation == 7 else ["fp32", "fp16"]
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        if features.get("amx_bf16") or features.get("avx512_bf16"):
            return ["bf16", "fp32"]
    return ["fp32"]
