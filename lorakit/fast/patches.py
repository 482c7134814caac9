"""The patches. Each stands in for a part of one model, and only while lorakit runs it.

A patch is a function from a model to its replacements: none, if the model has no such part. To add one, write
that function and name it in a table at the end. It is used wherever parity.py finds that it does no harm.
model/parts.py and model/packing.py find out what a model's parts compute.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import FunctionType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel

from lorakit.fast.head import INT8_HEAD, SPARSE_HEAD, FusedHead, skip_head
from lorakit.fast.ops import (
    activation,
    autocast_once,
    is_compiled_for,
    lora_linear,
    matmul_dtype,
    packed_attention,
    rotate,
    row_sources,
)
from lorakit.model import (
    FUSED_HEAD,
    FUSED_INT8,
    FUSED_LORA,
    PACKING,
    SHARED_PREFIXES,
    has_int8_kernel,
    is_int8,
)
from lorakit.model.embeddings import look_up, split_rows
from lorakit.model.logprobs import (
    Model,
    PackedRow,
    Patches,
    Replacement,
    base_of,
    common_length,
    replaced,
    softmax_head,
    to_device,
)
from lorakit.model.lora import is_plain_linear, linear_weight
from lorakit.model.packing import Unsupported, packed_layers, rows_back, token_bytes
from lorakit.model.parts import FeedForward, feed_forwards, is_gelu, rms_norm_of, text_parts, turns_halves
from lorakit.system.hardware import Hardware

Patch = Callable[[PreTrainedModel], list[Replacement]]
_Update = tuple[Tensor, Tensor, float]
"""A, B and the scale."""

_ON_BITSANDBYTES = ("Linear8bitLt", "Linear4bit")
_ROTARY = "apply_rotary_pos_emb"
_WORTH_SHARING = 0.02
"""Of the tokens. Blocks of a book may begin alike by chance, and a GPU has to spread the row out again."""


# Packed rows


def pack_attention(model: PreTrainedModel, saves_fp16: bool = False) -> list[Replacement]:
    """Examples lie end to end in one row, and each sees itself alone."""
    name = "lorakit_packed_fp16" if saves_fp16 else "lorakit_packed"
    return packed_layers(model, name, partial(_attend, saves_fp16), _look_back) if token_bytes(model) else []


def keep_attention_in_fp16(model: PreTrainedModel) -> list[Replacement]:
    """Beside int8 layers, queries, keys and values are the largest part of what the backward pass keeps."""
    return pack_attention(model, saves_fp16=True) if has_int8_kernel(model) else []


def _attend(
    saves_fp16: bool, row: PackedRow, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, cap: float
) -> Tensor:
    return packed_attention(q, k, v, row.lengths, row.shared, scale, window, cap, saves_fp16)


def _look_back(row: PackedRow, x: Tensor, count: int) -> Tensor:
    own = np.subtract(row.lengths, row.shared)
    return rows_back(zip(row_sources(row.lengths, row.shared), own, strict=True), x, count)


def share_prefixes(model: PreTrainedModel) -> list[Replacement]:
    """A token's state depends only on the tokens up to it, so equal beginnings are computed once:

        the examples   a b c d a b e f      all layers take   a b c d e f      lengths  4 4      shared  0 2

    Only attention and convolutions have to know that e and f follow a and b.
    """
    plain = model.forward

    def forward(packed: PackedRow | None = None, **inputs: Any) -> Any:
        if packed is None:
            raise Unsupported
        shorter, positions, places = _without_repeats(packed)
        if sum(shorter.shared) < _WORTH_SHARING * len(packed.ids):
            return plain(packed=packed, **inputs)
        changes = {
            "input_ids": shorter.ids[None],
            "position_ids": positions[None],
            "logits_to_keep": shorter.learned,
        }
        outputs = plain(
            packed=shorter, **inputs | {name: to_device(ids, model) for name, ids in changes.items()}
        )
        outputs.logits = outputs.logits.index_select(1, to_device(places, model))
        return outputs

    return [(model, "forward", forward)] if token_bytes(model) else []


def _without_repeats(row: PackedRow) -> tuple[PackedRow, NDArray[np.int64], NDArray[np.int64]]:
    """The shorter row, its position ids, and which of its outputs stands for each of the whole row's."""
    examples = np.split(row.ids, np.cumsum(row.lengths)[:-1])
    # In the order of a dictionary, an example shares the most with its neighbour.
    order = sorted(range(len(examples)), key=lambda n: examples[n].tolist())
    shared = [0, *(common_length(examples[a], examples[b]) for a, b in pairwise(order))]
    lengths = [row.lengths[n] for n in order]
    sources = row_sources(lengths, shared)
    in_given_order = np.concatenate([sources[place] for place in np.argsort(order)])
    learned, places = np.unique(in_given_order[row.learned], return_inverse=True)
    ids = np.concatenate([examples[n][skipped:] for n, skipped in zip(order, shared, strict=True)])
    positions = np.concatenate([np.arange(*span) for span in zip(shared, lengths, strict=True)])
    return replace(row, ids=ids, lengths=lengths, shared=shared, learned=learned), positions, places


def skip_unlearned(model: PreTrainedModel) -> list[Replacement]:
    """No later token reads what the last feed-forward part gives, so it runs on learned positions alone."""
    depth = model.config.get_text_config().num_hidden_layers
    stacks = [part for part in text_parts(model) if isinstance(part, nn.ModuleList) and len(part) == depth]
    if len(stacks) != 1 or not token_bytes(model):
        return []
    block: Any = stacks[0][-1]
    # Experts have no formula here, but go by that name.
    mlp: Any = next((found.part for found in feed_forwards(block.children())), getattr(block, "mlp", None))
    plain = block.forward

    def forward(*inputs: Any, **options: Any) -> Any:
        if "packed" not in options:
            raise Unsupported
        row, whole = options["packed"], mlp.forward

        def on_learned(x: Tensor) -> Tensor:
            places = to_device(row.learned, model)
            some = whole(x.index_select(1, places))
            if not isinstance(some, Tensor):
                raise Unsupported
            return some.new_zeros(x.shape).index_copy_(1, places, some)

        # Gradient checkpointing runs the block again later, and may not come through here.
        is_run_again = getattr(block, "gradient_checkpointing", True)
        if is_run_again or not 0 < len(row.learned) < len(row.ids):
            return plain(*inputs, **options)
        with replaced([(mlp, "forward", on_learned)]):
            return plain(*inputs, **options)

    return [(block, "forward", forward)] if mlp else []


# The layers of a block


def fuse_rotary(model: PreTrainedModel) -> list[Replacement]:
    """Attention calls it as a function of its file. So the same code runs with ours under that name."""
    parts, forwards = [*text_parts(model)], {}
    for kind in {part.__class__ for part in parts}:
        plain = inspect.unwrap(kind.forward)
        calls_it = inspect.isfunction(plain) and _ROTARY in plain.__code__.co_names
        if calls_it and turns_halves(rotary := plain.__globals__.get(_ROTARY)):
            names = plain.__globals__ | {_ROTARY: partial(_rotary, rotary)}
            forwards[kind] = FunctionType(plain.__code__, names, None, plain.__defaults__, plain.__closure__)

    def forward(part: nn.Module, hidden_states: Tensor, *inputs: Any, **options: Any) -> Any:
        return forwards[type(part)](part, autocast_once(hidden_states), *inputs, **options)

    return [(part, "forward", partial(forward, part)) for part in parts if type(part) in forwards]


def _rotary(plain: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any) -> Any:
    """Takes and gives (rows, heads, tokens, head width). Channels that have no angle stay as they are."""
    if more or options or q.dim() != 4 or cos.dim() != 3:
        return plain(q, k, cos, sin, *more, **options)
    (cos, sin), width = (table.expand(len(q), -1, -1).flatten(0, 1) for table in (cos, sin)), cos.shape[2]
    rows = [heads.transpose(1, 2).flatten(0, 1) for heads in (q, k)]
    if q.shape[3] == width:
        rows = [rotate(x, cos, sin) for x in rows]
    else:
        rows = [torch.cat([rotate(x[..., :width], cos, sin), x[..., width:]], dim=2) for x in rows]
    return [x.unflatten(0, (len(q), -1)).transpose(1, 2) for x in rows]


def fuse_lora(model: PreTrainedModel) -> list[Replacement]:
    found: list[Replacement] = []
    layers: list[Any] = [layer for layer in model.modules() if _is_plain_lora(layer)]
    for layer in layers:
        if is_int8(layer.base_layer):
            found.append((layer, "forward", _int8_forward([layer])))
        elif is_plain_linear(layer.base_layer):
            found.append((layer, "forward", partial(_lora_forward, layer.base_layer, _update(layer))))
    return found


def fuse_packed_lora(model: PreTrainedModel) -> list[Replacement]:
    """bitsandbytes' own int8 matmul looks for outliers, for which the host waits in every layer."""
    return [
        (layer, "forward", partial(_packed_lora_forward, layer.base_layer, _update(layer)))
        for layer in model.modules()
        if _is_plain_lora(layer, _ON_BITSANDBYTES)
    ]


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
    dtype = matmul_dtype(x)
    bias = None if frozen.bias is None else frozen.bias.to(dtype)
    return lora_linear(x, partial(_unpacked, frozen, dtype), bias, *update)


def _unpacked(layer: Any, dtype: torch.dtype) -> torch.Tensor:
    """The (outputs, inputs) weight of a layer of bitsandbytes."""
    from bitsandbytes.functional import dequantize_4bit

    packed = layer.weight.data
    if packed.dtype == torch.int8:
        return torch.mul(packed, layer.state.SCB[:, None] / 127, out=torch.empty_like(packed, dtype=dtype))
    state = copy.copy(layer.weight.quant_state)
    state.dtype = dtype
    return dequantize_4bit(packed, state)


def fuse_gelu(model: PreTrainedModel) -> list[Replacement]:
    """GPT-2 spells its GELU as eight operations, most of which keep their input for the backward pass."""
    alone: list[Replacement] = [(part, "forward", activation) for part in text_parts(model) if is_gelu(part)]
    return alone + fuse_gated(model, "gelu")


def fuse_gated(model: PreTrainedModel, curve: str) -> list[Replacement]:
    def forward(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
        (*firsts, last), x = layers, autocast_once(x)
        gate, up = (layer(x) for layer in firsts) if firsts[1:] else firsts[0](x).chunk(2, dim=-1)
        return last(activation(gate, up, curve))

    gated = (found for found in feed_forwards(text_parts(model)) if found.is_gated and found.curve == curve)
    return [(found.part, "forward", partial(forward, found.layers)) for found in gated]


def fuse_int8(model: PreTrainedModel) -> list[Replacement]:
    """The activation becomes a part of the rounding, and its input is kept in fp16."""
    parts = filter(_suits_int8, feed_forwards(text_parts(model))) if has_int8_kernel(model) else ()
    return [(found.part, "forward", _int8_forward(found.layers, found.curve)) for found in parts]


def _suits_int8(found: FeedForward) -> bool:
    from lorakit.fast.int8 import PANEL

    layers = [layer.base_layer if _is_plain_lora(layer) else layer for layer in found.layers]
    is_joined = found.is_gated and len(layers) == 2  # The kernel reads each half in whole panels.
    return all(map(is_int8, layers)) and not (is_joined and layers[1].in_features % PANEL)


def _int8_forward(layers: Sequence[Any], curve: str = "gelu") -> Callable[[Tensor], Tensor]:
    from lorakit.fast.int8_linear import Int8Layers, Lora

    own = [each.bare if is_int8(each) else Lora(each.base_layer.matrix, *_update(each)) for each in layers]
    return Int8Layers(own, curve)


def fuse_norms(model: PreTrainedModel) -> list[Replacement]:
    """RMSNorm is six operations. LayerNorm is one, but beside int8 layers it can keep half as much."""
    norms = [(layer, *found) for layer in text_parts(model) if (found := rms_norm_of(layer))]
    if not is_compiled_for(model.get_input_embeddings().weight):
        return [(layer, "forward", partial(_rms_norm, layer, offset, eps)) for layer, offset, eps in norms]
    from lorakit.fast.kernels import NORM_STEP, norm

    kept = torch.float16 if has_int8_kernel(model) else torch.float32
    settings: list[Any] = [(layer, layer.weight + offset, None, eps) for layer, offset, eps in norms]
    for layer in text_parts(model) if kept == torch.float16 else ():
        if type(layer) is nn.LayerNorm and layer.bias is not None and layer.bias.dim() == 1:
            settings.append((layer, layer.weight, layer.bias, layer.eps))
    return [
        (layer, "forward", partial(norm, gain=gain, shift=shift, epsilon=epsilon, kept=kept))
        for layer, gain, shift, epsilon in settings
        if len(gain) % NORM_STEP == 0 and not any(param.requires_grad for param in layer.parameters())
    ]


def _rms_norm(layer: Any, offset: int, epsilon: float, x: Tensor) -> Tensor:
    gain = layer.weight + offset if offset else layer.weight
    return F.rms_norm(x.to(gain.dtype), gain.shape, gain, epsilon)


def look_up_rows(model: PreTrainedModel) -> list[Replacement]:
    """peft copies the whole embedding to put a few rows in, and takes a gradient for all of it."""
    embedding = model.get_input_embeddings()
    frozen, rows = split_rows(embedding)
    return [(embedding, "forward", partial(look_up, frozen, rows))] if rows else []


# Checkpoints store these names.
EXACT_PATCHES: dict[str, Patch] = {
    PACKING: pack_attention,
    SHARED_PREFIXES: share_prefixes,
    "last block on learned tokens": skip_unlearned,
    FUSED_HEAD: skip_head,
    "fused rotary embedding": fuse_rotary,
    "fused GELU": fuse_gelu,
    "fused SwiGLU": partial(fuse_gated, curve="silu"),
    "fused norms": fuse_norms,
    FUSED_LORA: fuse_lora,
    "fused LoRA on unpacked weights": fuse_packed_lora,
    "direct token rows": look_up_rows,
}
APPROXIMATE_PATCHES: dict[str, Patch] = {
    "attention kept in fp16": keep_attention_in_fp16,
    FUSED_INT8: fuse_int8,
}
_LAYER_PATCHES = ("fused GELU", "fused SwiGLU", "fused norms", FUSED_LORA, FUSED_INT8)
"""These need no packed row and no labels, so lorakit also generates with them."""
GENERATION_PATCHES = (*_LAYER_PATCHES, FUSED_HEAD, INT8_HEAD)
"""The int8 head takes the place of the model's own for good."""


def patch_names() -> list[str]:
    return [*EXACT_PATCHES, *APPROXIMATE_PATCHES, INT8_HEAD, SPARSE_HEAD]


def patch(model: Model, hardware: Hardware, allowed: Collection[str], generating: bool = False) -> Patches:
    """Those of `allowed` that suit the model. The int8 head rounds frozen weights for good."""
    base = base_of(model.eval())
    allowed = [name for name in allowed if name in GENERATION_PATCHES or not generating]
    table = EXACT_PATCHES | APPROXIMATE_PATCHES
    chosen = {name: found for name, find in table.items() if name in allowed and (found := find(base))}
    fused_head = FusedHead(base, hardware, allowed) if FUSED_HEAD in chosen else None
    in_layers = [replacement for name in _LAYER_PATCHES for replacement in chosen.get(name, ())]
    base.generation_patches = partial(_settled, in_layers)
    approximate = [name for name in chosen if name in APPROXIMATE_PATCHES]
    return Patches(
        model,
        hardware,
        replacements=[replacement for found in chosen.values() for replacement in found],
        head=fused_head or softmax_head,
        exact=[name for name in chosen if name in EXACT_PATCHES],
        approximate=approximate + (fused_head.approximations if fused_head else []),
    )


def _settled(replacements: list[Replacement]) -> Iterator[Replacement]:
    """No weight changes while one text is written, so a patch may prepare its weights once for all tokens."""
    for owner, name, value in replacements:
        yield owner, name, value.settled() if hasattr(value, "settled") else value
