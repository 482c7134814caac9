"""LoRA, through peft.

A linear layer's weight W is frozen, and two thin matrices beside it are trained: the layer computes
x @ W.T + (alpha / rank) * x @ A.T @ B.T. A starts random and B as zeros, so training starts from the base
model itself. The adapter is every A and B, and the embedding rows of any added tokens.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lorakit.errors import UserError, did_you_mean
from lorakit.model.layers import block_layers, layer_kind, outside_text
from lorakit.model.support import offline
from lorakit.model.tokens import trainable_rows
from lorakit.recipe import LoraSection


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
        exclude_modules=outside_text(float_base),
        use_rslora=section.variant == "rslora",
        use_dora=section.variant == "dora",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        trainable_token_indices=trainable_rows(float_base, token_ids),
    )


def add_lora(base: PreTrainedModel, config: LoraConfig, revision: str | None = None) -> PeftModel:
    """Freezes the base, and wraps each targeted layer in one that has A and B."""
    with offline(), keeping_layout_flag(config):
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
