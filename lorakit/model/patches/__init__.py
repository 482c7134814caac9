"""Speed-ups for training. Each stands in for a part of one model, and only while lorakit runs it.

A patch is a function from a model to its replacements: none, if the model has no such part. To add one, write
that function and name it in one of the two tables. It is used wherever gate.py finds that it does no harm.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from peft import PeftModel
from transformers import PreTrainedModel

from lorakit.model.layers import Replacement, replaced
from lorakit.model.logprobs import Head, softmax_head
from lorakit.model.patches import attention, feed_forward, head, layers, precision, prefixes
from lorakit.model.quantize import has_int8_kernel
from lorakit.system.hardware import Hardware

Patch = Callable[[PreTrainedModel], list[Replacement]]

PACKING = "packing"
SHARED_PREFIXES = "shared prefixes"
FUSED_HEAD = "fused head and loss"
FUSED_GELU = "fused GELU"
FUSED_SWIGLU = "fused SwiGLU"
FUSED_NORMS = "fused norms"
FUSED_LORA = "fused LoRA"
UNPACKED_LORA = "fused LoRA on unpacked weights"
FUSED_INT8 = "fused int8 feed-forward"
NARROW_ATTENTION = "attention kept in fp16"
EXACT_PATCHES: dict[str, Patch] = {
    PACKING: attention.pack_attention,
    SHARED_PREFIXES: prefixes.share_prefixes,
    "last block on learned tokens": prefixes.skip_unlearned,
    FUSED_HEAD: head.skip_head,
    "fused rotary embedding": attention.fuse_rotary,
    FUSED_GELU: feed_forward.fuse_gelu,
    FUSED_SWIGLU: feed_forward.fuse_swiglu,
    FUSED_NORMS: layers.fuse_norms,
    FUSED_LORA: layers.fuse_lora,
    UNPACKED_LORA: layers.fuse_packed_lora,
    "direct token rows": layers.look_up_rows,
}
APPROXIMATE_PATCHES: dict[str, Patch] = {
    NARROW_ATTENTION: attention.narrow_attention,
    FUSED_INT8: feed_forward.fuse_int8,
}
LAYER_PATCHES = (FUSED_GELU, FUSED_SWIGLU, FUSED_NORMS, FUSED_LORA, FUSED_INT8)
"""These need no packed row and no labels, so lorakit also generates with them."""
GENERATION_PATCHES = (*LAYER_PATCHES, FUSED_HEAD, head.INT8_HEAD)
"""The int8 head takes the place of the model's own for good."""


def patch_names() -> list[str]:
    return [*EXACT_PATCHES, *APPROXIMATE_PATCHES, head.INT8_HEAD, head.SPARSE_HEAD]


@dataclass(frozen=True)
class Patches:
    """Those that one model gets."""

    model: PeftModel | PreTrainedModel
    hardware: Hardware
    chosen: dict[str, list[Replacement]]
    fused_head: head.FusedHead | None
    deviation: str = ""
    """How far the gate found all this from the plain model, in words."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Around the forward and the backward pass. Outside, it is a stock model."""
        replacements = (each for patch in self.chosen.values() for each in patch)
        with replaced(replacements), replaced([precision.autocast(_base(self.model), self.hardware)]):
            yield

    @property
    def head(self) -> Head:
        """What turns the patched model's outputs into log-probabilities."""
        return self.fused_head or softmax_head

    @property
    def packs(self) -> bool:
        """Whether the model keeps examples apart that lie end to end in one row."""
        return PACKING in self.chosen

    @property
    def exact(self) -> list[str]:
        return [name for name in self.chosen if name in EXACT_PATCHES]

    @property
    def approximate(self) -> list[str]:
        in_head = self.fused_head.approximations if self.fused_head else []
        return [name for name in self.chosen if name in APPROXIMATE_PATCHES] + in_head

    @property
    def names(self) -> list[str]:
        return self.exact + self.approximate


def make_patches(model: PeftModel | PreTrainedModel, hardware: Hardware, allowed: Collection[str]) -> Patches:
    """Those of `allowed` that suit the model. 16 bits and the int8 head round frozen weights for good."""
    base = _base(model.eval())
    if base is not model and hardware.precision != "fp32":
        precision.store_frozen_as(base, hardware.dtype)
    may_round = hardware.approximate or has_int8_kernel(base)
    table = EXACT_PATCHES | (APPROXIMATE_PATCHES if may_round else {})
    chosen = {name: found for name, patch in table.items() if name in allowed and (found := patch(base))}
    fused_head = head.FusedHead(base, hardware, allowed) if FUSED_HEAD in chosen else None
    in_layers = [each for name in LAYER_PATCHES for each in chosen.get(name, ())]
    base.generation_patches = partial(_settled, in_layers)
    return Patches(model, hardware, chosen, fused_head)


def _settled(replacements: list[Replacement]) -> Iterator[Replacement]:
    """No weight changes while one text is written, so a patch may prepare its weights once for all tokens."""
    for owner, name, value in replacements:
        yield owner, name, value.settled() if hasattr(value, "settled") else value


def _base(model: PeftModel | PreTrainedModel) -> PreTrainedModel:
    return model.get_base_model() if isinstance(model, PeftModel) else model
