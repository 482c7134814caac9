"""Attention over a packed row, in which each example sees itself alone."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from lorakit.kernels.packed_attention import packed_attention
from lorakit.kernels.self_check import is_compiled_for
from lorakit.model.layers import Replacement
from lorakit.model.logprobs import PackedRow, to_device
from lorakit.model.quantize import has_int8_kernel


class Unsupported(Exception):
    """The model asks for something that a patch does not compute."""


def pack_attention(model: PreTrainedModel, narrows: bool = False) -> list[Replacement]:
    config = model.config.get_text_config()
    # Windows and recurrent layers would only show on inputs longer than any quick check.
    windowed = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    picks_logits = "logits_to_keep" in inspect.signature(type(model).forward).parameters
    if windowed or other_layers or not (model.is_backend_compatible() and picks_logits):
        return []
    name = "lorakit_narrow" if narrows else "lorakit_packed"
    AttentionInterface.register(name, partial(_attend, narrows))
    return [(config, "_attn_implementation", name)]


def narrow_attention(model: PreTrainedModel) -> list[Replacement]:
    """Beside int8 layers, queries, keys and values are the largest part of what the backward pass keeps."""
    return pack_attention(model, narrows=True) if has_int8_kernel(model) else []


def row_sources(lengths: Sequence[int], shared: Sequence[int]) -> list[NDArray[np.int64]]:
    """For each sequence, where its tokens lie in a row that holds a shared prefix once."""
    sources, first = [np.empty(0, np.int64)], 0
    for length, skipped in zip(lengths, shared, strict=True):
        sources.append(np.append(sources[-1][:skipped], np.arange(first, first + length - skipped)))
        first += length - skipped
    return sources[1:]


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
    heads, width = [each.squeeze(0).transpose(0, 1) for each in (query, key, value)], query.shape[-1]
    scale = width**-0.5 if scaling is None else scaling
    if is_compiled_for(query) and width % 8 == 0 and value.shape[-1] == width:
        from lorakit.kernels.compiled.attention import attention

        return attention(heads[0], heads[1], heads[2], packed.lengths, packed.shared, scale, narrows=narrows)[
            None
        ], None
    if not any(packed.shared):
        return packed_attention(heads[0], heads[1], heads[2], packed.lengths, scale)[None], None
    # torch's kernels need each sequence whole, so the row is spread out again.
    sources = np.concatenate(row_sources(packed.lengths, packed.shared))
    spread, firsts = (to_device(each, query) for each in (sources, np.unique(sources, return_index=True)[1]))
    query, key, value = (each.index_select(0, spread) for each in heads)
    return packed_attention(query, key, value, packed.lengths, scale).index_select(0, firsts)[None], None
