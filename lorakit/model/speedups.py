"""Faster forms of a model's parts. Each changes one model instance, and can be taken back."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lorakit.kernels.gelu import gelu
from lorakit.kernels.head_loss import Rows
from lorakit.kernels.int8_linear import Int8Linear
from lorakit.kernels.lora_linear import lora_linear
from lorakit.kernels.packed_attention import packed_attention
from lorakit.model.load import has_int8_kernel, linear_weight

Speedup = Callable[[PreTrainedModel, ExitStack], bool]
"""Applies itself, leaves on the stack how to undo that, and says whether the model had such a part."""


class Unsupported(Exception):
    """The model asks for something that a speedup does not compute."""


def pack_attention(model: PreTrainedModel, undo: ExitStack) -> bool:
    config = model.config
    # Windows and recurrent layers would only show on inputs longer than any quick check.
    windowed = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    if windowed or other_layers or not model.is_backend_compatible():
        return False
    AttentionInterface.register("lorakit_packed", _attend)
    undo.callback(model.set_attn_implementation, config._attn_implementation)
    model.set_attn_implementation("lorakit_packed")
    return True


def fuse_gelu(model: PreTrainedModel, undo: ExitStack) -> bool:
    """GPT-2 spells its GELU as eight operations, most of which keep their input for the backward pass."""
    chains = [each for each in model.modules() if isinstance(each, NewGELUActivation | FastGELUActivation)]
    # Beside products in 8 bits, a slope in 16 loses nothing.
    fused = partial(gelu, slope_dtype=torch.float16 if has_int8_kernel(model) else torch.float32)
    for chain in chains:
        replace_forward(chain, fused, undo)
    return bool(chains)


def fuse_lora(model: PreTrainedModel, undo: ExitStack) -> bool:
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is lora.Linear
        and type(layer.base_layer) in (nn.Linear, Conv1D, Int8Linear)
        and not layer.lora_variant
        and isinstance(layer.lora_dropout["default"], nn.Identity)
        and layer.lora_B["default"].bias is None
    ]
    for layer in layers:
        replace_forward(layer, partial(_lora_forward, layer), undo)
    return bool(layers)


def look_up_rows(model: PreTrainedModel, undo: ExitStack) -> bool:
    """peft copies the whole embedding to put a few rows in, and takes a gradient for all of it."""
    embedding = model.get_input_embeddings()
    frozen, rows = split_rows(embedding)
    if rows is None:
        return False
    slot_of = torch.full((len(frozen.weight),), -1, device=rows.ids.device)
    slot_of[rows.ids] = torch.arange(len(rows.ids), device=rows.ids.device)

    def forward(ids: Tensor) -> Tensor:
        slots = slot_of[ids]
        return torch.where(slots[..., None] >= 0, F.embedding(slots.clamp(min=0), rows.values), frozen(ids))

    replace_forward(embedding, forward, undo)
    return True


@contextmanager
def rows_in_place(model: PreTrainedModel) -> Iterator[None]:
    """For generating, where peft would copy the whole embedding twice for every token."""
    with ExitStack() as undo:
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            frozen, rows = split_rows(layer)
            if rows:
                weight = frozen.weight.data
                undo.callback(weight.index_copy_, 0, rows.ids, weight[rows.ids])
                weight[rows.ids] = rows.values.detach().to(weight)
                replace_forward(layer, frozen.forward, undo)
        yield


def split_rows(layer: nn.Module) -> tuple[Any, Rows | None]:
    """An embedding or head as its frozen layer and the added tokens' rows, if it has any."""
    if not isinstance(layer, TrainableTokensWrapper):
        return layer, None
    tokens = layer.token_adapter
    values = tokens.trainable_tokens_delta["default"]
    return tokens.base_layer, Rows(
        torch.tensor(tokens.token_indices["default"], device=values.device), values
    )


def replace_forward(module: nn.Module, forward: Callable[..., Tensor], undo: ExitStack) -> None:
    module.forward = forward
    undo.callback(delattr, module, "forward")


def _lora_forward(layer: lora.Linear, x: Tensor) -> Tensor:
    base = layer.base_layer
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    if isinstance(base, Int8Linear):
        return base.with_lora(x, a, b, layer.scaling["default"])
    return lora_linear(x, linear_weight(base), base.bias, a, b, layer.scaling["default"])


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: (1, heads, tokens, head width) in, heads and tokens swapped out."""
    extras = (attention_mask, *map(options.get, ("softcap", "sliding_window", "s_aux", "position_bias")))
    if "sequence_lengths" not in options or any(extra is not None for extra in extras):
        raise Unsupported
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    attended = packed_attention(query, key, value, options["sequence_lengths"], options.get("scaling"))
    return attended[None], None
