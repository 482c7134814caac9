"""Finding a model's linear layers, and replacing a layer's forward pass for a while."""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

Replacement = tuple[object, str, object]
"""An object, the name of one of its attributes, and what takes that attribute's place."""


def block_layers(model: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """Every linear layer but the head, by name. GPT-2's are Conv1D: a Linear with its weight transposed."""
    head = set(model.get_output_embeddings().modules())
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer not in head
    }


def convertible_layers(model: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """A subclass may compute anything, and a shared weight is still needed by its other owner."""
    owners = Counter(each.data_ptr() for _, each in model.named_parameters(remove_duplicate=False))
    return {
        name: layer
        for name, layer in block_layers(model).items()
        if type(layer) in (nn.Linear, Conv1D) and owners[layer.weight.data_ptr()] == 1
    }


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
