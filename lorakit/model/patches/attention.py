"""Attention over a packed row, in which each example sees itself alone."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from lorakit.kernels.packed_attention import packed_attention
from lorakit.model.layers import Replacement


class Unsupported(Exception):
    """The model asks for something that a patch does not compute."""


def pack_attention(model: PreTrainedModel) -> list[Replacement]:
    config = model.config.get_text_config()
    # Windows and recurrent layers would only show on inputs longer than any quick check.
    windowed = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    if windowed or other_layers or not model.is_backend_compatible():
        return []
    AttentionInterface.register("lorakit_packed", _attend)
    return [(config, "_attn_implementation", "lorakit_packed")]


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
    if sharing := options.get("sharing"):  # See prefixes.py.
        query, key, value = (each.index_select(0, sharing.sources) for each in (query, key, value))
    attended = packed_attention(query, key, value, options["sequence_lengths"], options.get("scaling"))
    return (attended.index_select(0, sharing.kept) if sharing else attended)[None], None
