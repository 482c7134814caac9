"""Saying what is about to be trained, and how."""

import math

from lorakit.display.console import facts, notice, size
from lorakit.display.preview import corpus_facts
from lorakit.model.base import quantization_in_use
from lorakit.model.fast_path import FUSED_HEAD, PACKING
from lorakit.training.learner import Learner


def show_plan(learner: Learner, total_steps: int) -> None:
    job, sizing = learner.job, learner.sizing
    recipe, train = job.recipe, job.recipe.train
    trainable = sum(parameter.numel() for parameter in learner.trainable)
    # Counted on the skeleton, because a quantized layer no longer shows its number of weights.
    total = job.skeleton.num_parameters() + trainable if job.lora else trainable
    processes = f", in each of {learner.processes.count} processes" if learner.processes.count > 1 else ""
    at_once = (
        f"{sizing.limit.examples} examples" if sizing.limit.examples else f"{sizing.limit.tokens:,} tokens"
    )
    checkpointing = ", with gradient checkpointing" if sizing.checkpointing else ""
    quantization = (
        "" if recipe.model.quantize == "none" else f"; base in {quantization_in_use(learner.model)}"
    )
    facts(
        [
            (
                "model",
                f"a new GPT-2 with the tokenizer of {recipe.model.name}"
                if train.method == "scratch"
                else recipe.model.name,
            ),
            ("device", job.hardware.describe() + processes),
            ("precision", job.hardware.precision + quantization),
            ("fast paths", _fast_paths(learner.path.in_use)),
            ("method", _method(learner)),
            ("parameters", f"{trainable:,} trainable of {total:,} ({trainable / total:.2%})"),
            *corpus_facts(job.corpus),
            (
                "steps",
                f"{total_steps:,} of {train.batch_size} examples ({total_steps / job.steps_per_epoch:.3g} epochs)",
            ),
            ("learning rate", f"{train.peak_lr:g}, {train.schedule}"),
            (
                "memory",
                f"about {size(sizing.estimate)} of {size(sizing.available)} free, for {at_once} at once{checkpointing}",
            ),
            ("output", recipe.output),
        ]
    )
    if recipe.report.parameters:
        notice("")
        facts(
            (
                name,
                f"{'×'.join(map(str, each.shape))} = {math.prod(each.shape):,}{'' if each.requires_grad else ' (frozen)'}",
            )
            for name, each in learner.model.named_parameters()
        )
    notice("")


def _method(learner: Learner) -> str:
    recipe, new_ids = learner.job.recipe, learner.job.new_ids
    tokens = f"; added tokens: {len(new_ids):,}" if new_ids else ""
    if learner.job.lora is None:
        return f"every weight{tokens}"
    targets = ", ".join(sorted(learner.job.lora.target_modules))
    return (
        f"{recipe.lora.variant}, rank {recipe.lora.rank}, alpha {recipe.lora.alpha:g}, on {targets}{tokens}"
    )


def _fast_paths(in_use: list[str]) -> str:
    plain = {PACKING: "padded rows", FUSED_HEAD: "its own head"}
    kept = [instead for name, instead in plain.items() if name not in in_use]
    return (", ".join(in_use) or "none") + (f"; this model needs {' and '.join(kept)}" if kept else "")
