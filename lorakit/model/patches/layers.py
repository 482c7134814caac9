"""Faster forward passes for the layers of a block, and for the embedding."""

from functools import partial

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import FastGELUActivation, NewGELUActivation

from lorakit.kernels.gelu import gelu
from lorakit.kernels.int8_linear import Int8Linear
from lorakit.kernels.lora_linear import lora_linear
from lorakit.model.layers import Replacement, is_plain_linear, linear_weight
from lorakit.model.quantize import has_int8_kernel
from lorakit.model.tokens import split_rows


def fuse_gelu(model: PreTrainedModel) -> list[Replacement]:
    """GPT-2 spells its GELU as eight operations, most of which keep their input for the backward pass."""
    chains = [each for each in model.modules() if isinstance(each, NewGELUActivation | FastGELUActivation)]
    # Beside products in 8 bits, a slope in 16 loses nothing.
    fused = partial(gelu, slope_dtype=torch.float16 if has_int8_kernel(model) else torch.float32)
    return [(chain, "forward", fused) for chain in chains]


def fuse_lora(model: PreTrainedModel) -> list[Replacement]:
    return [
        (layer, "forward", partial(_lora_forward, layer))
        for layer in model.modules()
        if type(layer) is lora.Linear
        and (is_plain_linear(layer.base_layer) or isinstance(layer.base_layer, Int8Linear))
        and not layer.lora_variant
        and isinstance(layer.lora_dropout["default"], nn.Identity)
        and layer.lora_B["default"].bias is None
    ]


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


def _lora_forward(layer: lora.Linear, x: Tensor) -> Tensor:
    base = layer.base_layer
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    if isinstance(base, Int8Linear):
        return base.with_lora(x, a, b, layer.scaling["default"])
    return lora_linear(x, linear_weight(base), base.bias, a, b, layer.scaling["default"])
