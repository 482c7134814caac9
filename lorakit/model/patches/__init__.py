"""Speed-ups for training. Each stands in for a part of one model, and only while a loss is being computed.

A patch is a function from a model to its replacements: none, if the model has no such part. To add one, write
that function and name it in PATCHES. It is used wherever `choose_patches` finds that it changes no loss.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from transformers import PreTrainedModel

from lorakit.model.layers import Replacement, replaced
from lorakit.model.logprobs import Head, softmax_head
from lorakit.model.patches import attention, head, layers

PACKING = "packing"
FUSED_HEAD = "fused head and loss"
PATCHES: dict[str, Callable[[PreTrainedModel], list[Replacement]]] = {
    PACKING: attention.pack_attention,
    FUSED_HEAD: head.skip_head,
    "fused GELU": layers.fuse_gelu,
    "fused LoRA": layers.fuse_lora,
    "direct token rows": layers.look_up_rows,
}


@dataclass(frozen=True)
class Patches:
    """Those that one model gets."""

    chosen: dict[str, list[Replacement]]
    autocast: Replacement
    fused_head: head.FusedHead

    def applied(self) -> AbstractContextManager[None]:
        """Around the forward and the backward pass. Outside, it is a stock model."""
        return replaced([self.autocast, *(each for patch in self.chosen.values() for each in patch)])

    @property
    def head(self) -> Head:
        """What turns the patched model's outputs into log-probabilities."""
        return self.fused_head if FUSED_HEAD in self.chosen else softmax_head

    @property
    def packs(self) -> bool:
        """Whether the model keeps examples apart that lie end to end in one row."""
        return PACKING in self.chosen

    @property
    def names(self) -> list[str]:
        return [*self.chosen, *(self.fused_head.approximations if FUSED_HEAD in self.chosen else [])]
