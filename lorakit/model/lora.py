"""Putting LoRA on a base model, through peft."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lorakit.errors import UserError, did_you_mean
from lorakit.model.load import block_layers
from lorakit.model.tokens import trainable_rows
from lorakit.recipe.keys import LoraSection


def lora_config(section: LoraSection, float_base: PreTrainedModel, token_ids: Sequence[int]) -> LoraConfig:
    """The adapter's settings. A skeleton will do for `float_base`, so that mistakes surface early."""
    layers = block_layers(float_base)
    kinds = sorted({layer_kind(name) for name in layers})
    for target in section.targets:
        if not any(_is_named(name, target) for name in layers):
            raise UserError(
                f"lora.targets: {target} is no linear layer of the blocks.{did_you_mean(target, kinds)} "
                f"Choose among {', '.join(kinds)}. The head and the embeddings cannot be targets: they are "
                "often one tensor, so that merging into one would change the other."
            )
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=section.rank,
        lora_alpha=section.alpha,
        lora_dropout=section.dropout,
        target_modules=section.targets or kinds,
        use_rslora=section.variant == "rslora",
        use_dora=section.variant == "dora",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        trainable_token_indices=trainable_rows(float_base, token_ids),
    )


def continued_config(
    section: LoraSection,
    old: LoraConfig,
    tensor_names: Sequence[str],
    float_base: PreTrainedModel,
    new_ids: Sequence[int],
) -> tuple[LoraSection, LoraConfig]:
    """The settings for training an adapter further. Its shape stays; dropout and tokens may change."""
    whole_layers = any(".lora_" not in name and "trainable_tokens" not in name for name in tensor_names)
    if whole_layers or old.rank_pattern or old.alpha_pattern or isinstance(old.target_modules, str):
        raise UserError(
            "model.name: this adapter has whole layers or peft options that lorakit does not train. "
            "Run `lorakit merge` on it, and start from the merged model."
        )
    variant: Any = "dora" if old.use_dora else "rslora" if old.use_rslora else "lora"
    shape = LoraSection(
        rank=old.r,
        alpha=old.lora_alpha,
        dropout=section.dropout,
        targets=sorted(old.target_modules),
        variant=variant,
    )
    for key, asked in (vars(section) | {"targets": sorted(section.targets)}).items():
        if asked not in (getattr(shape, key), getattr(LoraSection(), key)):
            raise UserError(
                f"lora.{key} is {asked}, but the adapter in model.name has {getattr(shape, key)}. "
                "Leave the key out, or run `lorakit merge` and start from the merged model."
            )
    old_ids = old.trainable_token_indices or []
    if isinstance(old_ids, dict):
        old_ids = next(iter(old_ids.values()))
    return shape, lora_config(shape, float_base, [*old_ids, *new_ids])


def trainable_count(config: LoraConfig, float_base: PreTrainedModel) -> int:
    """The adapter's parameters, without the token rows, counted on a skeleton."""
    targeted: list[Any] = [
        layer.weight.shape
        for name, layer in block_layers(float_base).items()
        if any(_is_named(name, target) for target in config.target_modules)
    ]
    return sum(config.r * sum(shape) for shape in targeted)


def add_lora(base: PreTrainedModel, config: LoraConfig, revision: str | None = None) -> PeftModel:
    with keeping_layout_flag(config):
        return get_peft_model(base, config, revision=revision)


@contextmanager
def keeping_layout_flag(config: LoraConfig) -> Iterator[None]:
    """peft flips fan_in_fan_out to suit quantized layers, and warns. The saved flag is for the float base."""
    flag = config.fan_in_fan_out
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        yield
    config.fan_in_fan_out = flag


def _is_named(layer_name: str, target: str) -> bool:
    return f".{layer_name}".endswith(f".{target}")


def layer_kind(layer_name: str) -> str:
    """transformer.h.3.attn.c_proj -> attn.c_proj"""
    parts = layer_name.split(".")
    numbered = [index for index, part in enumerate(parts[:-1]) if part.isdigit()]
    return ".".join(parts[numbered[-1] + 1 :]) if numbered else layer_name
