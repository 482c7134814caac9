"""Finding a model's linear layers, and replacing a layer's forward pass for a while."""

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

Replacement = tuple[object, str, object]
"""An object, the name of one of its attributes, and what takes that attribute's place."""

_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
_READ_DIRECTLY = (".out_proj", ".dt_proj")
"""Mamba takes these layers' weights without calling them, so neither LoRA nor int8 can stand in."""


def block_layers(model: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """The linear layers that text goes through, but for the head, by name.

    GPT-2's are Conv1D: a Linear with its weight transposed.
    """
    is_nested = model.config.get_text_config() is not model.config
    body = set((model.get_decoder() if is_nested else model).modules())
    body -= set(model.get_output_embeddings().modules())
    bypassed = _READ_DIRECTLY if model.config.model_type in _MAMBAS else ()
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer in body and not name.endswith(bypassed)
    }


def outside_text(model: PreTrainedModel) -> str | None:
    """A pattern for all but the language model, whose layers may have namesakes in an image encoder."""
    if model.config.get_text_config() is model.config:
        return None
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    return rf"(?!{re.escape(decoder)}\.).*"


def convertible_layers(model: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """Those that can be held in fewer bits. A shared weight is still needed by its other owner."""
    owners = Counter(each.data_ptr() for _, each in model.named_parameters(remove_duplicate=False))
    return {
        name: layer
        for name, layer in block_layers(model).items()
        if is_plain_linear(layer) and owners[layer.weight.data_ptr()] == 1
    }


def is_plain_linear(layer: nn.Module) -> bool:
    """A subclass may compute anything. Falcon's only adds its bias in a step of its own."""
    return type(layer) in (nn.Linear, Conv1D) or type(layer).__name__ == "FalconLinear"


def linear_weight(layer: nn.Linear | Conv1D) -> Tensor:
    """As (outputs, inputs)."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def layer_kind(layer_name: str) -> str:
    """transformer.h.3.attn.c_proj -> attn.c_proj"""
    parts = layer_name.split(".")
    numbered = [index for index, part in enumerate(parts[:-1]) if part.isdigit()]
    return ".".join(parts[numbered[-1] + 1 :]) if numbered else layer_name


@contextmanager
def replaced(replacements: Iterable[Replacement]) -> Iterator[None]:
    """On these very objects: no class is changed, and so no other model."""
    with ExitStack() as undo:
        for owner, name, new in replacements:
            old = getattr(owner, name)
            if inspect.ismethod(old) and name not in vars(owner):
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, old)
            setattr(owner, name, new)
        yield
