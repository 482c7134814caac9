"""The speed-ups. Each stands in for a part of one model, and only while lorakit runs it.

A patch is a function from a model to its replacements: none, if the model has no such part. To add one, write
that function and name it in one of the two tables. It is used wherever parity.py finds that it does no harm.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial

from transformers import PreTrainedModel

from lorakit.fast import attention, feed_forward, head, layers, prefixes
from lorakit.fast.head import INT8_HEAD, SPARSE_HEAD
from lorakit.fast.kernels.packed_attention import has_flash
from lorakit.fast.kernels.self_check import float_obstacle
from lorakit.model.layers import Replacement
from lorakit.model.load import Model
from lorakit.model.logprobs import softmax_head
from lorakit.model.speedups import (
    FUSED_HEAD,
    FUSED_INT8,
    FUSED_LORA,
    PACKING,
    SHARED_PREFIXES,
    Patches,
    base_of,
)
from lorakit.system.hardware import Hardware

Patch = Callable[[PreTrainedModel], list[Replacement]]

# Checkpoints store these names.
EXACT_PATCHES: dict[str, Patch] = {
    PACKING: attention.pack_attention,
    SHARED_PREFIXES: prefixes.share_prefixes,
    "last block on learned tokens": prefixes.skip_unlearned,
    FUSED_HEAD: head.skip_head,
    "fused rotary embedding": attention.fuse_rotary,
    "fused GELU": feed_forward.fuse_gelu,
    "fused SwiGLU": feed_forward.fuse_swiglu,
    "fused norms": layers.fuse_norms,
    FUSED_LORA: layers.fuse_lora,
    "fused LoRA on unpacked weights": layers.fuse_packed_lora,
    "direct token rows": layers.look_up_rows,
}
APPROXIMATE_PATCHES: dict[str, Patch] = {
    "attention kept in fp16": attention.narrow_attention,
    FUSED_INT8: feed_forward.fuse_int8,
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
    fused_head = head.FusedHead(base, hardware, allowed) if FUSED_HEAD in chosen else None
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


def fast_paths(hardware: Hardware) -> list[str]:
    """The main ones on this hardware, with the kernels that really run."""
    paths = [PACKING, SHARED_PREFIXES, FUSED_HEAD, FUSED_LORA]
    if hardware.device.type == "cuda":
        paths.append(
            "FlashAttention" if has_flash(hardware.device, hardware.dtype, 64) else "padded attention"
        )
    if hardware.device.type == "cpu" and not float_obstacle():
        from lorakit.fast.kernels.compiled.instructions import CPU

        paths += [f"compiled kernels for {CPU.name}", SPARSE_HEAD]
    return paths


def _settled(replacements: list[Replacement]) -> Iterator[Replacement]:
    """No weight changes while one text is written, so a patch may prepare its weights once for all tokens."""
    for owner, name, value in replacements:
        yield owner, name, value.settled() if hasattr(value, "settled") else value
