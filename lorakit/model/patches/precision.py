"""Mixed precision: products in 16 bits."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lorakit.model.layers import Replacement, convertible_layers, hold_in
from lorakit.system.allocator import discard
from lorakit.system.hardware import Hardware


def autocast(model: PreTrainedModel, hardware: Hardware) -> Replacement:
    """Around the forward pass alone, as torch advises."""
    plain = model.forward

    def forward(**inputs: Any) -> Any:
        with hardware.autocast():
            return plain(**inputs)

    return model, "forward", forward


def autocast_once(x: Tensor) -> Tensor:
    """For an input of several layers, each of which would make and keep a rounded copy of its own."""
    return x.to(product_type(x))


def product_type(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def store_frozen_as(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Rounds the frozen block layers for good, where autocast would round them anew for every product."""
    for name, layer in convertible_layers(model).items():
        if "lora_" in name:
            continue  # Frozen for now perhaps, but they are what gets saved.
        if layer.weight.dtype != dtype and not any(each.requires_grad for each in layer.parameters()):
            old = layer.weight.data
            hold_in(layer, dtype, old.device)
            discard(old)
