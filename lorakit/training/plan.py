"""Saying what is about to be trained, and how."""

from lorakit.display.console import counted, facts, notice, size
from lorakit.display.preview import corpus_facts
from lorakit.model.fast_path import FUSED_HEAD, PACKING
from lorakit.model.load import quantization_in_use
from lorakit.training.learner import Learner


def show_plan(learner: Learner, total_steps: int) -> None:
    job, count = learner.job, learner.processes.count
    recipe, train = job.recipe, job.recipe.train
    new_model = "a new GPT-2, with the tokenizer of " if train.method == "scratch" else ""
    base = "" if recipe.model.quantize == "none" else f"; base in {quantization_in_use(learner.model)}"
    epochs = total_steps / job.steps_per_epoch
    in_epochs = "1 epoch" if epochs == 1 else f"{epochs:.3g} epochs"
    facts(
        [
            ("model", new_model + recipe.model.name),
            ("device", job.hardware.describe() + (f", in each of {count} processes" if count > 1 else "")),
            ("precision", job.hardware.precision + base),
            ("fast paths", _fast_paths(learner.path.in_use)),
            ("method", _method(learner)),
            ("parameters", _parameters(learner)),
            *corpus_facts(job.corpus),
            ("steps", f"{total_steps:,}, of up to {counted(train.batch_size, 'example')} ({in_epochs})"),
            ("learning rate", f"{train.peak_lr:g}, {train.schedule}"),
            ("memory", _memory(learner)),
            ("output", recipe.output),
        ]
    )
    notice("")
    if recipe.report.parameters:
        facts(
            (name, f"{tuple(each.shape)}, {each.numel():,} {'trainable' if each.requires_grad else 'frozen'}")
            for name, each in learner.model.named_parameters()
        )
        notice("")


def _fast_paths(in_use: list[str]) -> str:
    plain = {PACKING: "padded rows", FUSED_HEAD: "its own head"}
    kept = [instead for name, instead in plain.items() if name not in in_use]
    return (", ".join(in_use) or "none") + (f"; this model needs {' and '.join(kept)}" if kept else "")


def _method(learner: Learner) -> str:
    job, lora = learner.job, learner.job.recipe.lora
    tokens = f"; added tokens: {len(job.new_ids):,}" if job.new_ids else ""
    if job.lora is None:
        return f"every weight{tokens}"
    targets = ", ".join(sorted(job.lora.target_modules))
    return f"{lora.variant}, rank {lora.rank}, alpha {lora.alpha:g}, on {targets}{tokens}"


def _parameters(learner: Learner) -> str:
    trainable = sum(parameter.numel() for parameter in learner.trainable)
    # Counted on the skeleton, because a quantized layer no longer shows its number of weights.
    total = trainable + (learner.job.skeleton.num_parameters() if learner.job.lora else 0)
    return f"{trainable:,} trainable of {total:,} ({trainable / total:.2%})"


def _memory(learner: Learner) -> str:
    sizing, limit = learner.sizing, learner.sizing.limit
    at_once = f"micro-batches of {limit.examples}" if limit.examples else f"{limit.tokens:,} tokens at once"
    checkpointing = ", with gradient checkpointing" if sizing.checkpointing else ""
    return f"about {size(sizing.estimate)} of {size(sizing.available)} free, {at_once}{checkpointing}"
