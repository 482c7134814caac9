"""Faster forward passes for the layers of a block, and for the embedding."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel

from lorakit.fast.kernels.lora_linear import lora_linear
from lorakit.fast.kernels.self_check import is_compiled_for
from lorakit.fast.precision import product_type
from lorakit.model.embeddings import split_rows
from lorakit.model.layers import Replacement, is_plain_linear, linear_weight
from lorakit.model.quantize import has_int8_kernel, is_int8

_Update = tuple[Tensor, Tensor, float]
"""A, B and the scale."""

_RMS_NORMS = (
    "LlamaRMSNorm",
    "MistralRMSNorm",
    "Qwen2RMSNorm",
    "Qwen3RMSNorm",
    "Phi3RMSNorm",
    "SmolLM3RMSNorm",
)
_ON_BITSANDBYTES = ("Linear8bitLt", "Linear4bit")


def fuse_lora(model: PreTrainedModel) -> list[Replacement]:
    return [
        (
            layer,
            "forward",
            int8_forward([layer])
            if is_int8(layer.base_layer)
            else partial(_lora_forward, layer.base_layer, _update(layer)),
        )
        for layer in model.modules()
        if _is_plain_lora(layer) and (is_plain_linear(layer.base_layer) or is_int8(layer.base_layer))
    ]


def fuse_packed_lora(model: PreTrainedModel) -> list[Replacement]:
    """bitsandbytes' own int8 product looks for outliers, for which the host waits in every layer."""
    return [
        (layer, "forward", partial(_packed_lora_forward, layer.base_layer, _update(layer)))
        for layer in model.modules()
        if _is_plain_lora(layer, _ON_BITSANDBYTES)
    ]


def fuse_norms(model: PreTrainedModel) -> list[Replacement]:
    """RMSNorm is six operations. LayerNorm is one, but beside int8 layers it can keep half as much."""
    if not is_compiled_for(model.get_input_embeddings().weight):
        return [
            (layer, "forward", partial(_rms_norm, layer))
            for layer in model.modules()
            if type(layer).__name__ in _RMS_NORMS
        ]
    from lorakit.fast.kernels.compiled.norm import STEP, norm

    kept = torch.float16 if has_int8_kernel(model) else torch.float32
    found: list[Replacement] = []
    for layer in model.modules():
        if type(layer).__name__ in _RMS_NORMS:
            shift, epsilon = None, layer.variance_epsilon
        elif (
            kept == torch.float16
            and type(layer) is nn.LayerNorm
            and layer.bias is not None
            and layer.bias.dim() == 1
        ):
            shift, epsilon = layer.bias, layer.eps
        else:
            continue
        if len(layer.weight) % STEP == 0 and not any(each.requires_grad for each in layer.parameters()):
            found.append(
                (layer, "forward", partial(norm, gain=layer.weight, shift=shift, epsilon=epsilon, kept=kept))
            )
    return found


def look_up_rows(model: PreTrainedModel) -> list[Replacement]:
    """peft copies the whole embedding to put a few rows in, and takes a gradient for all of it."""
    embedding = model.get_input_embeddings()
    frozen, rows = split_rows(embedding)
    if rows is None:
        return []
    slot_of = torch.full((len(frozen.weight),), -1, device=rows.ids.device)
    slot_of[rows.ids] = torch.arange(len(rows.ids), device=rows.ids.device)
    scale = getattr(frozen, "embed_scale", 1)  # Gemma, XGLM and BioGPT scale each row as they look it up.

    def forward(ids: Tensor) -> Tensor:
        slots = slot_of[ids]
        added = F.embedding(slots.clamp(min=0), rows.values) * scale
        return torch.where(slots[..., None] >= 0, added, frozen(ids))

    return [(embedding, "forward", forward)]


def is_fusable_int8(layer: Any) -> bool:
    return is_int8(layer.base_layer if _is_plain_lora(layer) else layer)


def int8_forward(layers: Sequence[Any]) -> Callable[[Tensor], Tensor]:
    from lorakit.fast.kernels.compiled.int8_linear import Int8Layers, Lora

    return Int8Layers(
        [each.bare if is_int8(each) else Lora(each.base_layer.matrix, *_update(each)) for each in layers]
    )


def _is_plain_lora(layer: Any, classes: Sequence[str] = ("Linear",)) -> bool:
    return (
        isinstance(layer, lora.LoraLayer)
        and type(layer).__name__ in classes
        and not layer.lora_variant
        and isinstance(layer.lora_dropout["default"], nn.Identity)
        and layer.lora_B["default"].bias is None
    )


def _update(layer: Any) -> _Update:
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]


def _lora_forward(frozen: nn.Linear, update: _Update, x: Tensor) -> Tensor:
    return lora_linear(x, partial(linear_weight, frozen), frozen.bias, *update)


def _packed_lora_forward(frozen: nn.Linear, update: _Update, x: Tensor) -> Tensor:
    dtype = product_type(x)
    bias = None if frozen.bias is None else frozen.bias.to(dtype)
    return lora_linear(x, partial(unpacked, frozen, dtype), bias, *update)


def unpacked(layer: Any, dtype: torch.dtype) -> torch.Tensor:
    """The (outputs, inputs) weight of a layer of bitsandbytes."""
    from bitsandbytes.functional import dequantize_4bit

    packed = layer.weight.data
    if packed.dtype == torch.int8:
        return torch.mul(packed, layer.state.SCB[:, None] / 127, out=torch.empty_like(packed, dtype=dtype))
    state = copy.copy(layer.weight.quant_state)
    state.dtype = dtype
    return dequantize_4bit(packed, state)


def _rms_norm(layer: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x.to(layer.weight.dtype), x.shape[-1:], layer.weight, layer.variance_epsilon)
