"""Putting LoRA on a base model, through peft."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lorakit.errors import UserError, did_you_mean
from lorakit.model.base import block_layers
from lorakit.model.tokens import trainable_rows
from lorakit.recipe import LoraSection


def lora_config(section: LoraSection, float_base: PreTrainedModel, token_ids: Sequence[int]) -> LoraConfig:
    """The adapter's settings. A skeleton will do for `float_base`, so that mistakes surface early."""
    layers = block_layers(float_base)
    kinds = sorted({_kind(name) for name in layers})
    for target in section.targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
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


def _kind(layer_name: str) -> str:
    """transformer.h.3.attn.c_proj -> attn.c_proj"""
    parts = layer_name.split(".")
    numbered = [index for index, part in enumerate(parts[:-1]) if part.isdigit()]
    return ".".join(parts[numbered[-1] + 1 :]) if numbered else layer_name
