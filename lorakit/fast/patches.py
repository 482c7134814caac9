"""The patches. Each stands in for a part of one model, and only while lorakit runs it.

A patch is a function from a model to its replacements: none, if the model has no such part. To add one, write
that function and name it in a table at the end. It is used wherever parity.py finds that it does no harm.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from peft.tuners import lora
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.activations import FastGELUActivation, NewGELUActivation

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
from lorakit.model.embeddings import split_rows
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
from lorakit.system.hardware import Hardware

Patch = Callable[[PreTrainedModel], list[Replacement]]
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
_LIKE_LLAMA = ("LlamaAttention", "MistralAttention", "Qwen2Attention")
_GELUS = (NewGELUActivation, FastGELUActivation)
_GPT2, _LLAMA = ("c_fc", "c_proj"), ("gate_proj", "up_proj", "down_proj")
_WORTH_SHARING = 0.02
"""Of the tokens. Blocks of a book may begin alike by chance, and a GPU has to spread the row out again."""


class Unsupported(Exception):
    """The model asks for something that a patch does not compute."""


# Packed rows


def pack_attention(model: PreTrainedModel, saves_fp16: bool = False) -> list[Replacement]:
    """Examples lie end to end in one row, and each sees itself alone."""
    config = model.config.get_text_config()
    # Windows and recurrent layers would only show on inputs longer than any quick check.
    windowed = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    picks_logits = "logits_to_keep" in inspect.signature(type(model).forward).parameters
    is_pluggable = model.is_backend_compatible() and hasattr(config, "_attn_implementation")
    if windowed or other_layers or not (is_pluggable and picks_logits):
        return []
    name = "lorakit_packed_fp16" if saves_fp16 else "lorakit_packed"
    AttentionInterface.register(name, partial(_attend, saves_fp16))
    return [(config, "_attn_implementation", name)]


def keep_attention_in_fp16(model: PreTrainedModel) -> list[Replacement]:
    """Beside int8 layers, queries, keys and values are the largest part of what the backward pass keeps."""
    return pack_attention(model, saves_fp16=True) if has_int8_kernel(model) else []


def _attend(
    saves_fp16: bool,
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
    q, k, v = (heads.squeeze(0).transpose(0, 1) for heads in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    return packed_attention(q, k, v, packed.lengths, packed.shared, scale, saves_fp16)[None], None


def share_prefixes(model: PreTrainedModel) -> list[Replacement]:
    """A token's state depends only on the tokens up to it, so equal beginnings are computed once:

        the examples   a b c d a b e f      all layers take   a b c d e f      lengths  4 4      shared  0 2

    Attention alone has to know that e and f follow a and b.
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

    return [(model, "forward", forward)] if pack_attention(model) else []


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
    stacks = [part for part in model.modules() if isinstance(part, nn.ModuleList) and len(part) == depth]
    if len(stacks) != 1 or not hasattr(stacks[0][-1], "mlp") or not pack_attention(model):
        return []
    block: Any = stacks[0][-1]
    plain = block.forward

    def forward(*inputs: Any, **options: Any) -> Any:
        if "packed" not in options:
            raise Unsupported
        row, whole = options["packed"], block.mlp.forward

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
        with replaced([(block.mlp, "forward", on_learned)]):
            return plain(*inputs, **options)

    return [(block, "forward", forward)]


def fuse_rotary(model: PreTrainedModel) -> list[Replacement]:
    """Llama's attention calls its rotary embedding as a function, so this stands in for the whole module."""

    def forward(part: Any, hidden_states: Tensor, position_embeddings: Any, **options: Any) -> Any:
        (cos, sin), x = (table[0] for table in position_embeddings), autocast_once(hidden_states)
        if "packed" not in options or cos.shape[-1] != part.head_dim:
            raise Unsupported
        layers = part.q_proj, part.k_proj, part.v_proj
        q, k, v = (layer(x).view(len(cos), -1, part.head_dim) for layer in layers)
        heads = (h.transpose(0, 1)[None] for h in (rotate(q, cos, sin), rotate(k, cos, sin), v))
        attend = AttentionInterface()[part.config._attn_implementation]
        attended, _ = attend(part, *heads, scaling=part.scaling, **options)
        return part.o_proj(attended.flatten(2)), None

    parts = [part for part in model.modules() if type(part).__name__ in _LIKE_LLAMA]
    return [(part, "forward", partial(forward, part)) for part in parts] if pack_attention(model) else []


# The layers of a block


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
    return [(layer, "forward", activation) for layer in model.modules() if isinstance(layer, _GELUS)]


def fuse_swiglu(model: PreTrainedModel) -> list[Replacement]:
    def forward(layers: list[nn.Module], x: Tensor) -> Tensor:
        (gate, up, down), x = layers, autocast_once(x)
        return down(activation(gate(x), up(x)))

    parts = _feed_forwards(model)
    return [
        (part, "forward", partial(forward, layers)) for part, layers in parts if len(layers) == len(_LLAMA)
    ]


def fuse_int8(model: PreTrainedModel) -> list[Replacement]:
    """The activation becomes a part of the rounding, and its input is kept in fp16."""
    return [
        (part, "forward", _int8_forward(layers))
        for part, layers in _feed_forwards(model)
        if all(is_int8(layer.base_layer if _is_plain_lora(layer) else layer) for layer in layers)
    ]


def _feed_forwards(model: PreTrainedModel) -> Iterator[tuple[nn.Module, list[Any]]]:
    """Feed-forward parts that hold nothing but their layers and their activation. Their dropout is off."""
    for part in model.modules():
        children = {name: child for name, child in part.named_children() if not isinstance(child, nn.Dropout)}
        if children.keys() == {*_GPT2, "act"} and isinstance(children["act"], _GELUS):
            yield part, [children[name] for name in _GPT2]
        elif children.keys() == {*_LLAMA, "act_fn"} and "SiLU" in type(children["act_fn"]).__name__:
            yield part, [children[name] for name in _LLAMA]


def _int8_forward(layers: Sequence[Any]) -> Callable[[Tensor], Tensor]:
    from lorakit.fast.int8_linear import Int8Layers, Lora

    return Int8Layers(
        [layer.bare if is_int8(layer) else Lora(layer.base_layer.matrix, *_update(layer)) for layer in layers]
    )


def fuse_norms(model: PreTrainedModel) -> list[Replacement]:
    """RMSNorm is six operations. LayerNorm is one, but beside int8 layers it can keep half as much."""
    norms: list[Any] = [layer for layer in model.modules() if type(layer).__name__ in _RMS_NORMS]
    if not is_compiled_for(model.get_input_embeddings().weight):
        return [(layer, "forward", partial(_rms_norm, layer)) for layer in norms]
    from lorakit.fast.kernels import NORM_STEP, norm

    kept = torch.float16 if has_int8_kernel(model) else torch.float32
    settings: list[tuple[Any, Tensor | None, float]] = [
        (layer, None, layer.variance_epsilon) for layer in norms
    ]
    for layer in model.modules() if kept == torch.float16 else ():
        if type(layer) is nn.LayerNorm and layer.bias is not None and layer.bias.dim() == 1:
            settings.append((layer, layer.bias, layer.eps))
    return [
        (layer, "forward", partial(norm, gain=layer.weight, shift=shift, epsilon=epsilon, kept=kept))
        for layer, shift, epsilon in settings
        if len(layer.weight) % NORM_STEP == 0 and not any(param.requires_grad for param in layer.parameters())
    ]


def _rms_norm(layer: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x.to(layer.weight.dtype), x.shape[-1:], layer.weight, layer.variance_epsilon)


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


# Checkpoints store these names.
EXACT_PATCHES: dict[str, Patch] = {
    PACKING: pack_attention,
    SHARED_PREFIXES: share_prefixes,
    "last block on learned tokens": skip_unlearned,
    FUSED_HEAD: skip_head,
    "fused rotary embedding": fuse_rotary,
    "fused GELU": fuse_gelu,
    "fused SwiGLU": fuse_swiglu,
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
