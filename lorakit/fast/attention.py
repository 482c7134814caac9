"""Attention over a packed row, in which each example sees itself alone."""

import inspect
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from lorakit.fast.kernels import rotary
from lorakit.fast.kernels.packed_attention import packed_attention
from lorakit.fast.kernels.self_check import is_compiled_for
from lorakit.fast.precision import autocast_once
from lorakit.model.layers import Replacement
from lorakit.model.logprobs import PackedRow
from lorakit.model.quantize import has_int8_kernel

_LIKE_LLAMA = ("LlamaAttention", "MistralAttention", "Qwen2Attention")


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


def fuse_rotary(model: PreTrainedModel) -> list[Replacement]:
    """Llama's attention calls its rotary embedding as a function, so this stands in for the whole module."""
    if not pack_attention(model):
        return []
    rotate, step = rotary.rotate, 1
    if is_compiled_for(model.get_input_embeddings().weight):
        from lorakit.fast.kernels.compiled import rotary as compiled

        rotate, step = compiled.rotate, compiled.STEP

    def forward(part: Any, hidden_states: Tensor, position_embeddings: Any, **options: Any) -> Any:
        (cos, sin), x = (each[0] for each in position_embeddings), autocast_once(hidden_states)
        if "packed" not in options or cos.shape[-1] != part.head_dim:
            raise Unsupported
        layers = part.q_proj, part.k_proj, part.v_proj
        q, k, v = (layer(x).view(len(cos), -1, part.head_dim) for layer in layers)
        heads = (each.transpose(0, 1)[None] for each in (rotate(q, cos, sin), rotate(k, cos, sin), v))
        attend = AttentionInterface()[part.config._attn_implementation]
        attended, _ = attend(part, *heads, scaling=part.scaling, **options)
        return part.o_proj(attended.flatten(2)), None

    parts = (each for each in model.modules() if type(each).__name__ in _LIKE_LLAMA)
    return [(part, "forward", partial(forward, part)) for part in parts if part.head_dim % (2 * step) == 0]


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
        from lorakit.fast.kernels.compiled.attention import attention

        return attention(q, k, v, *layout, narrows=narrows)[None], None
    return packed_attention(q, k, v, *layout)[None], None
