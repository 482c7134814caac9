"""What lorakit does with each of peft's options. An option that is not listed here is refused by name."""

import json
from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any

from peft import LoraConfig

from lorakit.errors import UserError
from lorakit.model.files import ADAPTER_CONFIG
from lorakit.model.lora import rewrites_base


class Use(IntEnum):
    """An adapter that is fit for one use is fit for those before it."""

    LOAD = 1
    EVALUATE = 2
    MERGE = 3
    TRAIN = 4
    WEIGHT = 5


_HONOURED = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("trainable_token_indices", "ensure_weight_tying"),
    # These describe the file, or count only beside an option that is judged below.
    *("peft_version", "base_model_name_or_path", "revision", "auto_mapping", "inference_mode"),
    *("megatron_core", "qalora_group_size", "eva_config", "loftq_config"),
}
_HONOURED_VALUES: dict[str, tuple[object, ...]] = {
    "task_type": ("CAUSAL_LM",),
    "init_lora_weights": (False, "gaussian", "eva", "orthogonal", "nora"),
}
_MORE, _VARIANT = "holds more than LoRA", "is a variant of LoRA with a forward pass of its own"
_LIMITED = {
    "use_dora": (Use.TRAIN, "is DoRA, which also rescales the base's own weights"),
    "bias": (Use.MERGE, _MORE),
    "lora_bias": (Use.MERGE, _MORE),
    "modules_to_save": (Use.MERGE, _MORE),
    "target_parameters": (Use.MERGE, "adapts bare parameters"),
    "layer_replication": (Use.EVALUATE, "repeats layers of its base, which then share their weights"),
    "use_bdlora": (Use.MERGE, _VARIANT),
    "velora_config": (Use.MERGE, _VARIANT),
    "monteclora_config": (Use.MERGE, _VARIANT),
    "kasa_config": (Use.MERGE, _VARIANT),
    "alora_invocation_tokens": (Use.LOAD, "acts only after certain tokens"),
}
"""The last use that an option allows, and why."""
_DONE = {
    Use.EVALUATE: "evaluated",
    Use.MERGE: "merged",
    Use.TRAIN: "trained further",
    Use.WEIGHT: "scaled or mixed",
}


def check_options(settings: Mapping[str, Any], folder: Path, use: Use) -> None:
    """`settings` is adapter_config.json. An option that is empty, or at peft's default, asks for nothing."""
    defaults = LoraConfig().to_dict()
    for option, value in sorted(settings.items(), key=lambda item: item[0] != "peft_type"):
        if (
            not value
            or option in _HONOURED
            or value in (defaults.get(option), *_HONOURED_VALUES.get(option, ()))
        ):
            continue
        named = f"{option}: {json.dumps(value, default=str)[:60]}"
        limit = _limit_of_start(value) if option == "init_lora_weights" else _LIMITED.get(option)
        if limit is None:
            raise UserError(
                f"{folder / ADAPTER_CONFIG} has {named}, which lorakit does not support: it reads plain "
                "LoRA adapters for causal language models. Use peft for this one."
            )
        if use > limit[0]:
            raise refusal(folder, f"{limit[1]} ({named})", use, mergeable=limit[0] >= Use.MERGE)


def refusal(folder: Path, trait: str, use: Use, *, mergeable: bool = True) -> UserError:
    can_start_over = use == Use.TRAIN and mergeable
    remedy = (
        "Run `lorakit merge` on it, and start from the merged model."
        if can_start_over
        else "Use it as it is."
    )
    return UserError(f"{folder} {trait}, so it cannot be {_DONE[use]}. {remedy}")


def _limit_of_start(start: object) -> tuple[Use, str] | None:
    """The others, such as CorDA and LoftQ, changed the base in a way that loading cannot repeat."""
    if start == "mica":
        return Use.MERGE, "keeps B frozen"
    return (Use.MERGE, "rewrites its base when it loads") if rewrites_base(start) else None
