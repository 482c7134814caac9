"""Mixed precision: products in 16 bits, and what the backward pass keeps in fewer."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lorakit.model.layers import Replacement, convertible_layers
from lorakit.model.quantize import has_int8_kernel
from lorakit.system.allocator import discard
from lorakit.system.hardware import Hardware

_LARGEST_NARROWED = 32
"""Rounding a query or key moves its scores in proportion, and the backward pass takes their exponential.
GPT-2's stay below this. Pythia's give scores of 163,000, which fp16 would move by dozens."""


def autocast(model: PreTrainedModel, hardware: Hardware) -> Replacement:
    """Around the forward pass alone, as torch advises."""
    plain = model.forward

    def forward(**inputs: Any) -> Any:
        with hardware.autocast():
            return plain(**inputs)

    return model, "forward", forward


@torch.no_grad()
def store_frozen_as(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Rounds the frozen block layers for good, where autocast would round them anew for every product."""
    for name, layer in convertible_layers(model).items():
        if "lora_" in name:
            continue  # Frozen for now perhaps, but they are what gets saved.
        if layer.weight.dtype != dtype and not any(each.requires_grad for each in layer.parameters()):
            old = layer.weight.data
            for parameter in layer.parameters():
                parameter.data = parameter.to(dtype)
            discard(old)
            # So that the layer also works outside autocast.
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
            layer.register_forward_hook(_widen_outside_autocast)


def _widen_outside_autocast(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output if torch.is_autocast_enabled(output.device.type) else output.float()


def narrow_attention(model: PreTrainedModel) -> list[Replacement]:
    """Beside int8 layers, queries, keys and values are the largest part of what the backward pass keeps."""
    plain = model.forward

    def narrow(kept: Tensor) -> tuple[Tensor, torch.dtype]:
        has_heads = kept.dim() == 4 and kept.dtype == torch.float32 and kept.requires_grad
        kept = kept.detach()
        is_small = has_heads and max(kept.amax(), -kept.amin()) < _LARGEST_NARROWED
        return kept.half() if is_small else kept, kept.dtype

    def forward(**inputs: Any) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(narrow, lambda kept: kept[0].to(kept[1])):
            return plain(**inputs)

    return [(model, "forward", forward)] if has_int8_kernel(model) else []
