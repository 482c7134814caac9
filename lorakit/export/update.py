"""An adapter as what it adds to its base: a low-rank term for each layer, and rows for its tokens."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor

from lorakit.adapter.options import Use
from lorakit.adapter.saved import SavedModel
from lorakit.errors import UserError
from lorakit.model.embeddings import rows_in_place, split_rows
from lorakit.model.load import ModelSpec, build_model

MAX_WEIGHT = 1000


class Factors(NamedTuple):
    """A layer's weight changes by b @ a. The adapter's scale is inside b."""

    a: Tensor
    b: Tensor


@dataclass(frozen=True)
class Update:
    layers: dict[str, Factors]
    rows: dict[str, Tensor]
    """By the token's text: its row in the input and its row in the head, stacked."""


def check_weight(weight: float, what: str) -> None:
    if not abs(weight) <= MAX_WEIGHT:
        raise UserError(f"{what} must be a number from -{MAX_WEIGHT} to {MAX_WEIGHT}, not {weight}.")


def check_additive(saved: SavedModel) -> None:
    """Only a sum of low-rank terms can be weighted. Anything else would come out wrong without a sign."""
    if saved.lora is None:
        raise UserError(f"{saved.folder} is a whole model, so there is no update to weight. Name an adapter.")
    saved.check_use(Use.WEIGHT)


def scaled_spec(saved: SavedModel, device: torch.device, scale: float) -> ModelSpec:
    """Added tokens keep their rows, or the model would no longer know them. At 0, nothing trained is left."""
    if scale != 1:
        check_additive(saved)
    if scale == 0 and (original := saved.original_spec(device)):
        return original
    return replace(saved.spec(device), scale=scale)


@torch.no_grad()
def read_update(saved: SavedModel) -> Update:
    """Through peft, which knows each layer's scale: rsLoRA, and ranks and alphas that vary by layer."""
    model = build_model(saved.spec())
    layers = {
        name: Factors(layer.lora_A["default"].weight.data, layer.lora_B["default"].weight * scale)
        for name, layer in _lora_layers(model).items()
        for scale in layer.scaling.values()
    }
    ends = [split_rows(end) for end in (model.get_input_embeddings(), model.get_output_embeddings())]
    ids = {*saved.added_ids}
    ids |= {id_ for _, rows in ends if rows for id_ in rows.ids.tolist() if id_ < len(saved.tokenizer)}
    with rows_in_place(model):
        rows = {
            saved.tokenizer.convert_ids_to_tokens(id_): torch.stack([end.weight[id_] for end, _ in ends])
            for id_ in sorted(ids)
        }
    return Update(layers, rows)


def _lora_layers(model: PeftModel) -> dict[str, LoraLayer]:
    modules = model.get_base_model().named_modules()
    return {name: layer for name, layer in modules if isinstance(layer, LoraLayer)}
