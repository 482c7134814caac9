"""Training an adapter further: its settings stay, and its weights are where training starts."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor
from transformers import PreTrainedModel

from lorakit.adapter.options import Use, refusal
from lorakit.adapter.saved import SavedModel
from lorakit.errors import UserError
from lorakit.model.embeddings import trainable_rows
from lorakit.model.load import ModelSpec, build_model
from lorakit.recipe import LoraSection, Recipe
from lorakit.system.hardware import CPU

_RELATIVE_TOLERANCE = 1e-4


def continued(
    recipe: Recipe, saved: SavedModel, float_base: PreTrainedModel, new_ids: Sequence[int]
) -> tuple[Recipe, LoraConfig]:
    """The recipe with the adapter's shape, and its peft settings. Only dropout and tokens may change."""
    if recipe.train.method == "full":
        raise UserError(
            f"model.name: {recipe.model.name} is an adapter, and train.method: full needs a whole model. "
            "Run `lorakit merge` on it first."
        )
    saved.check_use(Use.TRAIN)
    config: Any = copy.deepcopy(saved.lora)
    config.task_type, config.inference_mode, config.lora_dropout = "CAUSAL_LM", False, recipe.lora.dropout
    config.base_model_name_or_path = config.revision = None  # peft fills them in from the base.
    config.trainable_token_indices = trainable_rows(float_base, [*_token_ids(saved), *new_ids])
    return dataclasses.replace(recipe, lora=_shape(recipe.lora, config)), config


def check_start(saved: SavedModel, known_tokens: int, ours: ModelSpec) -> None:
    """Whether training starts from the very model that stock peft loads: in fp32, and in little memory."""
    ids = [*range(0, known_tokens, known_tokens // 4), *_token_ids(saved)[-12:]]
    expected, got = (_logits(spec, ids)[:, :known_tokens] for spec in (saved.spec(), ours))
    difference = float((got - expected).abs().max())
    if not difference <= _RELATIVE_TOLERANCE * max(1.0, float(expected.abs().max())):
        trait = f"would not start as the model that peft loads (logits differ by {difference:.3g})"
        raise refusal(saved.folder, trait, Use.TRAIN)


def _shape(asked: LoraSection, config: Any) -> LoraSection:
    targets = config.target_modules
    shape = LoraSection(
        rank=config.r,
        alpha=config.lora_alpha,
        dropout=asked.dropout,
        targets=[targets] if isinstance(targets, str) else sorted(targets or ()),
        variant="dora" if config.use_dora else "rslora" if config.use_rslora else "lora",
    )
    for key, value in (vars(asked) | {"targets": sorted(asked.targets)}).items():
        if value not in (getattr(shape, key), getattr(LoraSection(), key)):
            raise UserError(
                f"lora.{key} is {value}, but the adapter in model.name has {getattr(shape, key)}. "
                "Leave the key out, or run `lorakit merge` and start from the merged model."
            )
    return shape


def _token_ids(saved: SavedModel) -> list[int]:
    """The tokens whose rows the adapter has."""
    ids = getattr(saved.lora, "trainable_token_indices", None) or []
    first, *others = ids.values() if isinstance(ids, dict) else [ids]
    if any(other != first for other in others):
        raise refusal(saved.folder, "trains other rows in each layer (trainable_token_indices)", Use.TRAIN)
    return first


@torch.no_grad()
def _logits(spec: ModelSpec, ids: list[int]) -> Tensor:
    model = build_model(dataclasses.replace(spec, device=CPU), quantize="streamed")
    return model.eval()(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
