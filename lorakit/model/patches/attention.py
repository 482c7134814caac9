"""Attention over a packed row, in which each example sees itself alone."""

import inspect
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from lorakit.kernels.packed_attention import packed_attention
from lorakit.kernels.self_check import is_compiled_for
from lorakit.model.layers import Replacement
from lorakit.model.logprobs import PackedRow
from lorakit.model.quantize import has_int8_kernel


class Unsupported(Exception):
    """The model asks for something that a patch does not compute."""


def pack_attention(model: PreTrainedModel, narrows: bool = False) -> list[Replacement]:
    config = model.config.get_text_config()
    # Windows and recurrent layers would only show on inputs longer than any quick check.
    windowed = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    picks_logits = "logits_to_keep" in inspect.signature(type(model).forward).parameters
    is_pluggable = model.is_backend_compatible() and hasattr(config, "_attn_implementation")
    if windowed or other_layers or not (is_pluggable and picks_logits):
        return []
    name = "lorakit_narrow" if narrows else "lorakit_packed"
    AttentionInterface.register(name, partial(_attend, narrows))
    return [(config, "_attn_implementation", name)]


def narrow_attention(model: PreTrainedModel) -> list[Replacement]:
    """Beside int8 layers, queries, keys and values are the largest part of what the backward pass keeps."""
    return pack_attention(model, narrows=True) if has_int8_kernel(model) else []


def _attend(
    narrows: bool,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packed: PackedRow | None = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: (1, heads, tokens, head width) in, heads and tokens swapped out."""
    extras = (attention_mask, *map(options.get, ("softcap", "sliding_window", "s_aux", "position_bias")))
    if packed is None or any(extra is not None for extra in extras):
        raise Unsupported
    q, k, v = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    width = q.shape[-1]
    layout = packed.lengths, packed.shared, width**-0.5 if scaling is None else scaling
    if is_compiled_for(q) and width % 8 == 0 and v.shape[-1] == width:
        from lorakit.kernels.compiled.attention import attention

        return attention(q, k, v, *layout, narrows=narrows)[None], None
    return packed_attention(q, k, v, *layout)[None], None
