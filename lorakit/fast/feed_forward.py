"""A block's feed-forward part, in GPT-2's shape or Llama's: its activation as one operation, or all of it."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import FastGELUActivation, NewGELUActivation

from lorakit.fast.kernels.self_check import is_compiled_for
from lorakit.fast.layers import int8_forward, is_fusable_int8
from lorakit.fast.precision import autocast_once
from lorakit.model.layers import Replacement

_GELUS = (NewGELUActivation, FastGELUActivation)
_GPT2, _LLAMA = ("c_fc", "c_proj"), ("gate_proj", "up_proj", "down_proj")


def fuse_gelu(model: PreTrainedModel) -> list[Replacement]:
    """GPT-2 spells its GELU as eight operations, most of which keep their input for the backward pass."""
    return [(each, "forward", _activation) for each in model.modules() if isinstance(each, _GELUS)]


def fuse_swiglu(model: PreTrainedModel) -> list[Replacement]:
    def forward(layers: list[nn.Module], x: Tensor) -> Tensor:
        (gate, up, down), x = layers, autocast_once(x)
        return down(_activation(gate(x), up(x)))

    parts = _parts(model)
    return [
        (part, "forward", partial(forward, layers)) for part, layers in parts if len(layers) == len(_LLAMA)
    ]


def fuse_int8(model: PreTrainedModel) -> list[Replacement]:
    """The activation becomes a part of the rounding, and its input is kept in fp16."""
    return [
        (part, "forward", int8_forward(layers))
        for part, layers in _parts(model)
        if all(map(is_fusable_int8, layers))
    ]


def _parts(model: PreTrainedModel) -> Iterator[tuple[nn.Module, list[nn.Module]]]:
    """Those that hold nothing but their layers and their activation. Their dropout is off."""
    for part in model.modules():
        children = {name: each for name, each in part.named_children() if not isinstance(each, nn.Dropout)}
        if children.keys() == {*_GPT2, "act"} and isinstance(children["act"], _GELUS):
            yield part, [children[name] for name in _GPT2]
        elif children.keys() == {*_LLAMA, "act_fn"} and "SiLU" in type(children["act_fn"]).__name__:
            yield part, [children[name] for name in _LLAMA]


def _activation(gate: Tensor, gated: Tensor | None = None) -> Tensor:
    if gate.dtype != torch.float16 and is_compiled_for(gate):
        from lorakit.fast.kernels.compiled.activations import activation

        return activation(gate, gated)
    return F.gelu(gate, approximate="tanh") if gated is None else F.silu(gate) * gated
