"""Packing: sequences lie end to end in one row, in training and in the engine that answers.

That suits a model whose tokens meet only in attention and in short convolutions. lorakit stands in for both.
The model is called with `packed=`, which transformers hands on to its layers: it says what each token sees.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from lorakit.model.embeddings import rows_in_place
from lorakit.model.logprobs import NO_LIMIT, Replacement, replaced, to_device
from lorakit.model.parts import agree, attempt, tapped, text_parts

Attend = Callable[[Any, Tensor, Tensor, Tensor, float, int, float], Tensor]
"""Takes `packed`; queries, keys and values as (tokens, heads, head width); the scale, window and soft cap."""
LookBack = Callable[[Any, Tensor, int], Tensor]
"""Takes `packed`, (tokens, width) and a count. Gives so many rows that end with each token's own, as
(count, tokens, width), with zeros before a sequence's start."""
MaskCheck = Callable[[Any, int], bool]
"""Whether a layer's mask says no more than its window does."""

_KNOWN_LAYERS = {"full_attention", "sliding_attention", "conv"}
_PASSING_THROUGH = ("position_ids", "cache_position", "logits_to_keep")
"""Any other tensor for attention, such as sinks or a bias, would change the result."""
_PROBE = "lorakit_probe"
_TOKEN_BYTES: WeakKeyDictionary[PreTrainedModel, int] = WeakKeyDictionary()


class Unsupported(Exception):
    """The model asks for something that a stand-in does not compute."""


def packed_layers(
    model: PreTrainedModel,
    name: str,
    attend: Attend,
    look: LookBack,
    is_plain: MaskCheck = lambda mask, window: mask is None,
) -> list[Replacement]:
    """The stand-ins. transformers knows the attention by that name, and makes no mask for a new one."""
    AttentionInterface.register(name, partial(_attention, attend, is_plain))
    found: list[Replacement] = [(model.config.get_text_config(), "_attn_implementation", name)]
    return found + [(part, "forward", partial(_convolve, look, own)) for part, *own in _convolutions(model)]


def _attention(
    attend: Attend,
    is_plain: MaskCheck,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    packed: object = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers' interface: (rows, heads, tokens, head width) in, heads and tokens swapped out."""
    window, scale = sliding_window or NO_LIMIT, query.shape[-1] ** -0.5 if scaling is None else scaling
    extras = [name for name in options if isinstance(options[name], Tensor) and name not in _PASSING_THROUGH]
    if packed is None or extras or not is_plain(attention_mask, window):
        raise Unsupported
    q, k, v = (heads.transpose(1, 2).flatten(0, 1) for heads in (query, key, value))
    return attend(packed, q, k, v, scale, window, softcap or 0.0).unflatten(0, (len(query), -1)), None


def _convolutions(model: PreTrainedModel) -> Iterator[tuple[nn.Module, Any, Any, Any]]:
    """Each part that `_convolve` equals, as LFM2's do, with its three layers."""
    for part in text_parts(model):
        convs = [child for child in part.children() if type(child) is nn.Conv1d]
        if len(convs) == 1 and len(taps := tapped(part, convs[0].weight.device)) == 2:
            first, last = taps
            ours = partial(_convolve, rows_back, [first, *convs, nn.Identity()], first.gives, [(range(4), 4)])
            if agree(attempt(ours), last.took, tolerance=0.01):  # A GPU may convolve in TF32.
                yield part, getattr(part, first.name), convs[0], getattr(part, last.name)


def _convolve(look: LookBack, layers: Any, hidden_states: Tensor, packed: object = None, **_: Any) -> Tensor:
    """Each channel is a weighted sum over the last few tokens, with a gate before and one after."""
    if packed is None:
        raise Unsupported
    first, conv, last = layers
    before, after, x = first(hidden_states).flatten(0, 1).chunk(3, dim=1)
    weights = conv.weight.permute(2, 1, 0).clone(memory_format=torch.contiguous_format)  # (count, 1, width)
    mixed = (look(packed, before * x, len(weights)) * weights).sum(dim=0)
    mixed = mixed if conv.bias is None else mixed + conv.bias
    return last((after * mixed).unflatten(0, hidden_states.shape[:2]))


def rows_back(sequences: Iterable[tuple[Any, int]], rows: Tensor, count: int) -> Tensor:
    """Looks back in sequences, each given as its places in `rows`, and how many of the last are new."""
    columns = [
        np.append([-1] * count, own[-new - count :])[np.arange(-new, 0) + np.arange(1 - count, 1)[:, None]]
        for own, new in sequences
    ]
    places = to_device(np.concatenate(columns, axis=1).astype(np.int64), rows)
    return F.embedding(places.clamp(min=0), rows).where(places[..., None] >= 0, 0)


def token_bytes(model: PreTrainedModel) -> int:
    """What a token leaves for later ones, in fp32. 0 if the model cannot be packed."""
    if model not in _TOKEN_BYTES:
        kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
        is_known = model.is_backend_compatible() and kinds <= _KNOWN_LAYERS
        _TOKEN_BYTES[model] = (is_known and attempt(partial(_probe, model))) or 0
    return _TOKEN_BYTES[model]


def _probe(model: PreTrainedModel) -> int:
    """These stand-ins show each token itself alone. So it must not matter where four tokens' row is cut.

    Every number keeps its place in memory, and so its last bit, which rounding to int8 would blow up.
    """
    # In place of its mask, attention gets the function that the mask would be made from.
    AttentionMaskInterface.register(_PROBE, lambda mask_function, **_: mask_function)
    no_head = model.get_output_embeddings(), "forward", lambda hidden: hidden
    stand_ins = packed_layers(model, _PROBE, _note_heads, _note_row, _is_window)
    with rows_in_place(model), replaced([*stand_ins, no_head]):
        (out, layers), (cut_out, cut_layers) = _noted(model, rows=1), _noted(model, rows=2)
    pairs = [(out, cut_out), *((whole[0], cut[0]) for whole, cut in zip(layers, cut_layers, strict=True))]
    is_whole = len(out) == 1 and len(layers) >= model.config.get_text_config().num_hidden_layers
    is_alike = all(agree(one.float().flatten(1), other.float().flatten(1), 0.02) for one, other in pairs)
    return 4 * sum(x[0].numel() for noted in layers for x in noted[1:]) if is_whole and is_alike else 0


def _noted(model: PreTrainedModel, rows: int) -> tuple[Tensor, list[list[Tensor]]]:
    """What the third token gives the head, and what each layer has noted."""
    positions, layers = torch.arange(4, device=model.device).view(rows, -1), list[list[Tensor]]()
    third = positions.new_tensor([2 % positions.shape[1]])
    inputs = {"input_ids": 5 + positions, "position_ids": positions, "logits_to_keep": third}
    return model(**inputs, packed=layers, use_cache=False).logits[-1], layers


def _note_heads(layers: list[list[Tensor]], query: Tensor, key: Tensor, value: Tensor, *_: float) -> Tensor:
    """Notes what to compare, and then what the engine would keep."""
    layers.append([query, key, value])
    return value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)


def _note_row(layers: list[list[Tensor]], x: Tensor, count: int) -> Tensor:
    layers.append([x, x])
    return x.expand(count, -1, -1)


def _is_window(sees: Callable[..., Tensor], window: int) -> bool:
    """Whether a layer's own mask is that window, far into a text, where no check on a few tokens gets."""
    far = NO_LIMIT // 2
    backs = [back for back in (-1, 0, window - 1, window, far) if back <= far]
    return all(bool(sees(*torch.tensor([0, 0, far, far - back]))) == (0 <= back < window) for back in backs)
