"""Choosing a device, and the arithmetic that it really has."""

import os
import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from lorakit.errors import UserError
from lorakit.recipe import Device, Precision
from lorakit.system.cards import Card, nvidia_cards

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


def gpu_obstacle() -> str | None:
    """If there is a graphics card that torch cannot use: why, and what mends it."""
    torch_ = f"torch {torch.__version__}"
    if not torch.cuda.is_available():
        cards = [] if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else nvidia_cards()
        if not cards:
            return None
        needs = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
        return f"{torch_} cannot use the {cards[0].name}, as it {needs}. {cards[0].remedy}"

    card, built_for = torch.cuda.get_device_properties(_own_card()), torch.cuda.get_arch_list()
    if torch.version.hip:
        if _amd_name(card) in (each.partition(":")[0] for each in built_for):
            return None
        return (
            f"{torch_} has no code for the {card.name} ({_amd_name(card)}), only for {', '.join(built_for)}. "
            "HSA_OVERRIDE_GFX_VERSION lets a card pass for a near relative: 10.3.0 stands for gfx1030."
        )
    nvidia = Card(card.name, (card.major, card.minor))
    if nvidia.has_code_in(built_for):
        return None
    others = " Or choose another card with CUDA_VISIBLE_DEVICES." * (torch.cuda.device_count() > 1)
    return f"{torch_} has no code for the {card.name}. {nvidia.remedy}{others}"


def _choose_device(wanted: Device) -> torch.device:
    if wanted == "cuda" and (obstacle := gpu_obstacle()):
        raise UserError(f"The device cuda was asked for, but {obstacle}")
    has_cuda = wanted != "cpu" and torch.cuda.is_available() and not gpu_obstacle()
    found = {"cuda": has_cuda, "mps": torch.backends.mps.is_available(), "cpu": True}
    present = [name for name, is_present in found.items() if is_present]
    if wanted not in ("auto", *present):
        raise UserError(
            f"The device {wanted} was asked for, but torch {torch.__version__} finds none. "
            f"Use {' or '.join(present)}, or install a build of torch and a driver for {wanted}."
        )
    name = present[0] if wanted == "auto" else wanted
    return _own_card() if name == "cuda" else torch.device(name)


def _own_card() -> torch.device:
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def _amd_name(card: Any) -> str:
    return card.gcnArchName.partition(":")[0]


def _native_precisions(device: torch.device) -> list[str]:
    """Fastest first. torch's own is_bf16_supported counts emulation, so this asks the hardware."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        if torch.version.hip:  # bf16 came with the MI100 and with RDNA 3.
            has_bf16 = re.match(r"gfx(908|90a|9[4-9]|1[1-9])", _amd_name(card))
            return ["bf16", "fp16", "fp32"] if has_bf16 else ["fp16", "fp32"]
        if card.major >= 8:
            return ["bf16", "fp16", "fp32"]
        # Before Volta there are no tensor cores: fp16 saves memory, but no time.
        return ["fp16", "fp32"] if card.major == 7 else ["fp32", "fp16"]
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        if features.get("amx_bf16") or features.get("avx512_bf16"):
            return ["bf16", "fp32"]
    return ["fp32"]
