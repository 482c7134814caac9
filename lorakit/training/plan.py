"""How a run will go: its speed-ups and micro-batch size, the time that it will take, and saying so."""

import bisect
import itertools
import logging
import math
import time
from dataclasses import asdict, dataclass

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from lorakit.console import aligned, counted, duration, size
from lorakit.display.terminal import data_facts
from lorakit.model import FUSED_HEAD, PACKING, Speedups, describe_backend, has_int8_kernel
from lorakit.model.load import ModelSpec, choose_speedups, meta_model
from lorakit.model.logprobs import Patches
from lorakit.model.memory import MemoryPlan, plan_memory
from lorakit.recipe import LoraSection, TrainSection
from lorakit.results import DryRunResult
from lorakit.system import processes
from lorakit.system.hardware import peak_memory
from lorakit.training.collator import parity_sample
from lorakit.training.run import Run
from lorakit.training.trainer import LoraTrainer

logger = logging.getLogger(__name__)

_ENOUGH_STEPS = 50
_TRIALS, _ENOUGH_SECONDS = 4, 15
_FORWARD_SHARE = 0.5
"""Of a training pass: with frozen weights, the backward pass takes as many matmuls as the forward one."""


def make_plan(spec: ModelSpec, run: Run) -> tuple[Speedups, MemoryPlan]:
    """The run's state keeps it, so that a resumed run rounds as it began."""
    train, quantize, data, state = run.recipe.train, run.recipe.model.quantize, run.data, run.state
    lengths = data.train.padded_lengths
    # This refuses what cannot fit before any weights load.
    available = plan_memory(spec, train, lengths, quantize, None, state.micro_batch_tokens).available
    stored = state.speedups if state.step else None
    speedups = processes.on_first(
        lambda: choose_speedups(spec, parity_sample(data.train), train.precision, quantize, stored)
    )
    memory = plan_memory(spec, train, lengths, quantize, speedups, state.micro_batch_tokens, available)
    state.speedups, state.micro_batch_tokens = asdict(speedups), memory.tokens
    return speedups, memory


@dataclass(frozen=True)
class Forecast:
    tokens_per_second: float
    step_seconds: float
    eval_seconds: float
    steps_per_eval: float
    steps_per_epoch: int
    scoring_seconds: float
    """What each step of the first epoch costs on top, if the objective scores its data beforehand."""

    def seconds(self, steps: int) -> float:
        """Evaluations included: one before the first step, and one after the last."""
        evaluating = (2 + (steps - 1) // self.steps_per_eval) * self.eval_seconds
        return (
            steps * self.step_seconds + evaluating + min(steps, self.steps_per_epoch) * self.scoring_seconds
        )

    def steps_within(self, seconds: float, most: int) -> int:
        # A tenth is kept back for saving, and for a machine that slows as it warms.
        return max(1, bisect.bisect(range(1, most + 1), 0.9 * seconds, key=self.seconds))


def forecast(trainer: LoraTrainer) -> Forecast:
    """Times a few micro-batches, forward and backward. No weight changes."""
    loader, model, train, data = trainer.loader, trainer.model.train(), trainer.recipe.train, trainer.data
    spare = loader.spare()
    batches = itertools.chain.from_iterable(loader.micro_batches(step) or spare for step in itertools.count())
    trials: list[tuple[int, float]] = []
    while len(trials) < 2 or (len(trials) < _TRIALS and sum(s for _, s in trials) < _ENOUGH_SECONDS):
        batch, started = next(batches), time.perf_counter()
        with trainer.patches.applied():
            trainer.compute_loss(model, batch).sum().backward()
        gradient = next(param.grad for param in model.parameters() if param.grad is not None)
        gradient.sum().item()  # Waits for a GPU.
        tokens = batch["attention_mask"].sum() if "attention_mask" in batch else batch["input_ids"].numel()
        trials.append((int(tokens), time.perf_counter() - started))
    model.zero_grad()
    tokens, seconds = map(sum, zip(*trials[1:], strict=True))

    started = time.perf_counter()
    trainer.samples()
    rate, sampling_seconds = processes.total(tokens / seconds, time.perf_counter() - started)
    held_out_tokens = data.validation.token_count if data.validation else 0
    scored_tokens = data.train.token_count + held_out_tokens if trainer.objective.scores_data_first else 0
    due = [every for every in (train.save_steps, (train.save_epochs or 0) * len(loader)) if every]
    return Forecast(
        tokens_per_second=rate,
        step_seconds=data.train.token_count / len(loader) / rate,
        eval_seconds=held_out_tokens * _FORWARD_SHARE / rate + sampling_seconds,
        steps_per_eval=train.eval_steps or min(due, default=math.inf),
        steps_per_epoch=len(loader),
        scoring_seconds=scored_tokens / len(loader) * _FORWARD_SHARE / rate,
    )


def fit_into_budget(trainer: LoraTrainer, began: float) -> float:
    """Shorten the run to train.max_minutes, if set. Returns the moment after which no step may begin."""
    state, seconds = trainer.run.state, 60 * (trainer.recipe.train.max_minutes or math.inf)
    end = began + seconds
    if seconds == math.inf or trainer.run.is_planned:
        return end
    expected, steps = forecast(trainer), state.total_steps
    fitting = state.step + processes.on_first(lambda: expected.steps_within(end - time.perf_counter(), steps))
    if fitting < steps:
        logger.info(f"{fitting:,} of the {steps:,} steps fit into {duration(seconds)}.")
        trainer.args.max_steps = state.total_steps = fitting
    return end - expected.eval_seconds - expected.step_seconds


def dry_run_result(trainer: LoraTrainer, spec: ModelSpec) -> DryRunResult:
    show_plan(trainer, spec)
    expected = forecast(trainer)
    steps = expected.steps_within(60 * (trainer.recipe.train.max_minutes or math.inf), trainer.args.max_steps)
    return DryRunResult(
        steps=steps,
        expected_seconds=expected.seconds(steps),
        tokens_per_second=expected.tokens_per_second,
        estimated_memory_mb=round(trainer.memory.estimate / 2**20),
        peak_memory_mb=round(peak_memory(trainer.patches.hardware) / 2**20),
    )


def show_plan(trainer: LoraTrainer, spec: ModelSpec) -> None:
    run, recipe, hardware, objective = (
        trainer.run,
        trainer.recipe,
        trainer.patches.hardware,
        trainer.objective,
    )
    train, quantize, count = recipe.train, recipe.model.quantize, processes.count()
    steps, precision, method = trainer.args.max_steps, hardware.precision, _method(trainer.model, recipe.lora)
    if quantize != "none":
        precision += f"; base in {quantize}, {describe_backend(quantize, hardware.device, spec.config)}"
    if spec.new_tokens:
        method += f"; added tokens: {len(spec.new_tokens):,}"
    if unlearned := [id_ for id_ in run.state.new_tokens if id_ not in spec.new_tokens]:
        spelled = trainer.data.template.tokenizer.decode(unlearned)
        method += f"; also the row of {spelled}, which the base never learned"
    epochs = "1 epoch" if steps == len(trainer.loader) else f"{steps / len(trainer.loader):.3g} epochs"
    settings = [f"{key} {value:g}" for key, value in objective.settings.items()]
    facts = [
        ("model", ("a new GPT-2, with the tokenizer of " if spec.scratch else "") + recipe.model.name),
        ("device", hardware.describe() + (f", in each of {count} processes" if count > 1 else "")),
        ("precision", precision),
        ("fast paths", _fast_paths(trainer.patches.exact)),
        ("approximations", _approximations(trainer.patches)),
        ("method", method),
        ("objective", ", ".join([objective.name, *settings])),
        ("parameters", _parameters(trainer.model, meta_model(spec))),
        *data_facts(trainer.data.overview()),
        ("steps", f"{steps:,}, of up to {counted(train.batch_size, 'example')} ({epochs})"),
        ("learning rate", f"{train.peak_lr:g}, {train.schedule}, with {train.optimizer}"),
        ("memory", _memory(trainer.memory)),
        ("output", recipe.output),
    ]
    logger.info(aligned(facts) + "\n")
    if advice := few_steps(train, len(trainer.data.train)):
        logger.info(advice + "\n")
    if recipe.report.parameters:
        params = [(name, _shape(param)) for name, param in trainer.model.named_parameters()]
        logger.info(aligned(params) + "\n")
    if run.checkpoint:
        afresh = "" if run.is_planned else f" The schedule is laid out afresh over {steps:,} steps."
        logger.info(
            f"Resuming from step {run.state.step:,} of {steps:,}, with the saved optimizer state.{afresh}"
        )


def few_steps(train: TrainSection, examples: int) -> str | None:
    """Epochs over small data can come to a handful of steps. Whoever sets max_steps knows how many."""
    steps = train.epochs * math.ceil(examples / train.batch_size)
    if train.max_steps or steps >= _ENOUGH_STEPS:
        return None
    # Smaller batches come first: they take no longer, and repeat no example more often.
    changes = []
    if (batch_size := max(1, examples * train.epochs // _ENOUGH_STEPS)) < train.batch_size:
        changes.append(f"train.batch_size to {batch_size}")
    if (epochs := math.ceil(_ENOUGH_STEPS / examples)) > train.epochs:
        changes.append(f"train.epochs to {epochs}")
    return (
        f"With {counted(examples, 'example')}, this run has only {counted(steps, 'optimizer step')}, "
        f"and may learn little. For {_ENOUGH_STEPS} or more, add data, or set {' and '.join(changes)}."
    )


def _fast_paths(in_use: list[str]) -> str:
    plain = {PACKING: "padded rows", FUSED_HEAD: "its own head"}
    kept = [instead for name, instead in plain.items() if name not in in_use]
    return (", ".join(in_use) or "none") + (f"; this model needs {' and '.join(kept)}" if kept else "")


def _approximations(patches: Patches) -> str:
    precision = patches.hardware.precision
    rounding = {
        f"{precision} matmuls": precision != "fp32",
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


def _parameters(model: nn.Module, base: PreTrainedModel) -> str:
    trainable = sum(param.numel() for param in model.parameters() if param.requires_grad)
    # Counted on the meta model, because a quantized layer no longer shows its number of weights.
    total = trainable + (base.num_parameters() if isinstance(model, PeftModel) else 0)
    return f"{trainable:,} trainable of {total:,} ({trainable / total:.2%})"


def _shape(param: nn.Parameter) -> str:
    return f"{tuple(param.shape)}, {param.numel():,} {'trainable' if param.requires_grad else 'frozen'}"


def _memory(memory: MemoryPlan) -> str:
    batch = counted(memory.examples, "example") if memory.examples else f"up to {memory.tokens:,} tokens"
    checkpointing = ", with gradient checkpointing" if memory.gradient_checkpointing else ""
    needed = f"about {size(memory.estimate)} of {size(memory.available)} free"
    return f"{needed}, in micro-batches of {batch}{checkpointing}"
