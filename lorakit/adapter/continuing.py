"""Training an adapter further: its shape stays, and its weights are where training starts."""

from typing import Any

import torch
from peft import PeftModel, set_peft_model_state_dict
from safetensors.torch import load_file

from lorakit.adapter.saved import SavedModel
from lorakit.errors import UserError
from lorakit.model.source import ADAPTER_WEIGHTS
from lorakit.recipe.keys import LoraSection, Recipe


def adapter_shape(recipe: Recipe, saved: SavedModel) -> tuple[LoraSection, list[int]]:
    """The adapter's settings, in which only dropout may change, and the tokens whose rows it has."""
    old: Any = saved.lora
    if recipe.train.method == "full":
        raise UserError(
            f"model.name: {recipe.model.name} is an adapter, and train.method: full needs a whole model. "
            "Run `lorakit merge` on it first."
        )
    whole_layers = any(".lora_" not in name and "trainable_tokens" not in name for name in saved.tensor_names)
    if whole_layers or old.rank_pattern or old.alpha_pattern or isinstance(old.target_modules, str):
        raise UserError(
            "model.name: this adapter has whole layers or peft options that lorakit does not train. "
            "Run `lorakit merge` on it, and start from the merged model."
        )
    shape = LoraSection(
        rank=old.r,
        alpha=old.lora_alpha,
        dropout=recipe.lora.dropout,
        targets=sorted(old.target_modules),
        variant="dora" if old.use_dora else "rslora" if old.use_rslora else "lora",
    )
    for key, asked in (vars(recipe.lora) | {"targets": sorted(recipe.lora.targets)}).items():
        if asked not in (getattr(shape, key), getattr(LoraSection(), key)):
            raise UserError(
                f"lora.{key} is {asked}, but the adapter in model.name has {getattr(shape, key)}. "
                "Leave the key out, or run `lorakit merge` and start from the merged model."
            )
    token_ids = old.trainable_token_indices or []
    return shape, next(iter(token_ids.values())) if isinstance(token_ids, dict) else token_ids


def copy_weights(saved: SavedModel, model: PeftModel) -> None:
    saved.check_tensor_names(model)
    tensors = load_file(saved.folder / ADAPTER_WEIGHTS)
    for name, parameter in model.named_parameters():
        if ".trainable_tokens_delta." in name:
            # The old tokens come first and keep what they learned.
            key, rows = name.removesuffix(".default"), parameter.detach().cpu().clone()
            old = tensors.get(key, rows[:0])
            tensors[key] = torch.cat([old, rows[len(old) :]])
    try:
        set_peft_model_state_dict(model, tensors)
    except RuntimeError as error:
        raise saved.misfit("its tensors have other shapes") from error
