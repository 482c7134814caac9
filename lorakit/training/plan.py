"""Saying what is about to be trained, and how."""

import math

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from lorakit.console import aligned, counted, notice, size
from lorakit.data.prepare import TokenizedData
from lorakit.display.preview import data_facts
from lorakit.model.memory import MemoryPlan
from lorakit.model.quantize import describe_backend, has_int8_kernel
from lorakit.model.speedups import FUSED_HEAD, PACKING, Patches
from lorakit.recipe import LoraSection, Recipe, TrainSection
from lorakit.system import processes
from lorakit.system.hardware import Hardware
from lorakit.training.trainer import LoraTrainer

_ENOUGH_STEPS = 50


def show_plan(
    recipe: Recipe,
    hardware: Hardware,
    data: TokenizedData,
    trainer: LoraTrainer,
    skeleton: PreTrainedModel,
    sizing: MemoryPlan,
    new_tokens: int,
) -> None:
    train, quantize, count = recipe.train, recipe.model.quantize, processes.count()
    new_model = "a new GPT-2, with the tokenizer of " if train.method == "scratch" else ""
    base = (
        ""
        if quantize == "none"
        else f"; base in {quantize}, {describe_backend(quantize, hardware.device, skeleton.config)}"
    )
    steps, objective = trainer.args.max_steps, trainer.objective
    epochs = "1 epoch" if steps == len(trainer.loader) else f"{steps / len(trainer.loader):.3g} epochs"
    notice(
        aligned(
            [
                ("model", new_model + recipe.model.name),
                ("device", hardware.describe() + (f", in each of {count} processes" if count > 1 else "")),
                ("precision", hardware.precision + base),
                ("fast paths", _fast_paths(trainer.patches.exact)),
                ("approximations", _approximations(trainer.patches)),
                (
                    "method",
                    _method(trainer.model, recipe.lora)
                    + (f"; added tokens: {new_tokens:,}" * bool(new_tokens)),
                ),
                (
                    "objective",
                    ", ".join(
                        [objective.name, *(f"{key} {each:g}" for key, each in objective.settings.items())]
                    ),
                ),
                ("parameters", _parameters(trainer.model, skeleton)),
                *data_facts(data.summary()),
                ("steps", f"{steps:,}, of up to {counted(train.batch_size, 'example')} ({epochs})"),
                ("learning rate", f"{train.peak_lr:g}, {train.schedule}, with {train.optimizer}"),
                ("memory", _memory(sizing)),
                ("output", recipe.output),
            ]
        )
    )
    notice("", *few_steps(train, len(data.train)))
    if recipe.report.parameters:
        rows = (
            (name, f"{tuple(each.shape)}, {each.numel():,} {'trainable' if each.requires_grad else 'frozen'}")
            for name, each in trainer.model.named_parameters()
        )
        notice(aligned(rows), "")


def few_steps(train: TrainSection, examples: int) -> list[str]:
    """Epochs over small data can come to a handful of steps. Whoever sets max_steps knows how many."""
    steps = train.epochs * math.ceil(examples / train.batch_size)
    if train.max_steps or steps >= _ENOUGH_STEPS:
        return []
    # Smaller batches come first: they take no longer, and repeat no example more often.
    batch_size = max(1, examples * train.epochs // _ENOUGH_STEPS)
    epochs = math.ceil(_ENOUGH_STEPS / examples)
    changes = [f"train.batch_size to {batch_size}"] * (batch_size < train.batch_size)
    changes += [f"train.epochs to {epochs}"] * (epochs > train.epochs)
    return [
        f"With {counted(examples, 'example')}, this run has only {counted(steps, 'optimizer step')}, "
        f"and may learn little. For {_ENOUGH_STEPS} or more, add data, or set {' and '.join(changes)}.",
        "",
    ]


def _fast_paths(in_use: list[str]) -> str:
    plain = {PACKING: "padded rows", FUSED_HEAD: "its own head"}
    kept = [instead for name, instead in plain.items() if name not in in_use]
    return (", ".join(in_use) or "none") + (f"; this model needs {' and '.join(kept)}" if kept else "")


def _approximations(patches: Patches) -> str:
    precision = patches.hardware.precision
    rounding = {
        f"{precision} products": precision != "fp32",
        "int8 layers and activations": has_int8_kernel(patches.model),
        "quantized layers": getattr(patches.model, "is_quantized", False),
    }
    names = [*(name for name, in_use in rounding.items() if in_use), *patches.approximate]
    return f"{', '.join(names)}; against fp32, that moves {patches.deviation}" if names else "none"


def _method(model: nn.Module, lora: LoraSection) -> str:
    if not isinstance(model, PeftModel):
        return "every weight"
    targets = ", ".join(sorted(lora.targets or model.active_peft_config.target_modules))
    return f"{lora.variant}, rank {lora.rank}, alpha {lora.alpha:g}, on {targets}"


def _parameters(model: nn.Module, skeleton: PreTrainedModel) -> str:
    trainable = sum(each.numel() for each in model.parameters() if each.requires_grad)
    # Counted on the skeleton, because a quantized layer no longer shows its number of weights.
    total = trainable + (skeleton.num_parameters() if isinstance(model, PeftModel) else 0)
    return f"{trainable:,} trainable of {total:,} ({trainable / total:.2%})"


def _memory(sizing: MemoryPlan) -> str:
    each = counted(sizing.examples, "example") if sizing.examples else f"up to {sizing.tokens:,} tokens"
    checkpointing = ", with gradient checkpointing" if sizing.gradient_checkpointing else ""
    needed = f"about {size(sizing.estimate)} of {size(sizing.available)} free"
    return f"{needed}, in micro-batches of {each}{checkpointing}"
