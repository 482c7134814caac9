"""How a run will go: its speed-ups and micro-batch size, the time that it will take, and saying so."""

import bisect
import itertools
import logging
import math
from dataclasses import asdict, dataclass
from functools import partial

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from lorakit.console import aligned, counted, duration, size
from lorakit.display.terminal import data_facts
from lorakit.errors import UserError
from lorakit.model import FUSED_HEAD, PACKING, Speedups, describe_backend, has_int8_kernel
from lorakit.model.load import ModelSpec, choose_speedups, int8_is_faster
from lorakit.model.logprobs import Batch, Patches
from lorakit.model.lora import block_layers
from lorakit.model.memory import MemoryPlan, plan_memory
from lorakit.recipe import LoraSection, TrainSection
from lorakit.results import DryRunResult
from lorakit.system import processes
from lorakit.system.hardware import clock, peak_memory
from lorakit.training.collator import parity_sample
from lorakit.training.defaults import ENOUGH_STEPS, rate, shared_tokens
from lorakit.training.finish import rows_to_answer
from lorakit.training.run import Run
from lorakit.training.trainer import LoraTrainer

logger = logging.getLogger(__name__)

_FEWEST_STEPS = 10
_PLANNED_SHARE = 0.98
"""Of a budget. The rest is for saving, and for writing the report."""
_TRIALS, _ENOUGH_SECONDS = 6, 15
_EVAL_SHARE, _FEWEST_EVAL_TOKENS = 0.04, 2**13
_SAMPLE_COST = 30
"""A sampled token takes a pass of its own, which is as slow as so many tokens of a batch."""
_FORWARD_SHARE = 0.5
"""Of a training pass: with frozen weights, the backward pass takes as many matmuls as the forward one."""


def make_plan(spec: ModelSpec, run: Run) -> tuple[Speedups, MemoryPlan]:
    """The run's state keeps it, so that a resumed run rounds as it began."""
    train, data, state = run.recipe.train, run.data, run.state
    lengths, stored = data.train.padded_lengths, state.speedups if state.step else None
    quantize, is_auto = run.recipe.model.quantize, run.recipe.model.quantize == "auto"
    if is_auto:
        quantize = "int8" if train.precision == "auto" and int8_is_faster(spec) else "none"
    # This refuses what cannot fit before any weights load.
    fitting = partial(plan_memory, spec, train, lengths, shared=shared_tokens(data.train))
    available = fitting(quantize, None, state.micro_batch_tokens).available
    check = partial(choose_speedups, spec, parity_sample(data.train), train.precision)
    speedups = processes.on_first(
        lambda: check(quantize, stored, may_refuse=not is_auto or quantize == "none")
    )
    if speedups.refusal and not stored:
        logger.info(f"Training in floats, as {speedups.refusal.partition('. Use')[0]}.")
        quantize, speedups = "none", processes.on_first(lambda: check("none"))
    run.settle({"model.quantize": quantize})
    memory = fitting(quantize, speedups, state.micro_batch_tokens, available)
    state.speedups, state.micro_batch_tokens = asdict(speedups), memory.tokens
    return speedups, memory


def evaluations(trainer: LoraTrainer, steps: int) -> int:
    """One before the first step, and one after the last."""
    train = trainer.recipe.train
    due = [every for every in (train.save_steps, (train.save_epochs or 0) * len(trainer.loader)) if every]
    return 2 + (steps - 1) // (train.eval_steps or min(due, default=steps))


def eval_tokens(trainer: LoraTrainer, steps: int) -> int:
    """What each evaluation may measure: a power of two, so that runs of like length measure the same."""
    trained = steps * trainer.data.train.token_count / len(trainer.loader)
    allowed = _EVAL_SHARE * trained / _FORWARD_SHARE / evaluations(trainer, steps)
    return 2 ** int(math.log2(max(allowed, _FEWEST_EVAL_TOKENS)))


@dataclass(frozen=True)
class Forecast:
    trainer: LoraTrainer
    tokens_per_second: float

    def seconds(self, steps: int) -> float:
        """Evaluations and scores included."""
        trainer, tokens = self.trainer, self.trainer.data.train.token_count
        epochs = steps / len(trainer.loader)
        forward = (evaluations(trainer, steps) - 1) * self._evaluated(steps)
        if trainer.objective.scores_data_first:
            forward += min(epochs, 1) * tokens + self._evaluated(steps)
        return (epochs * tokens + _FORWARD_SHARE * forward) / self.tokens_per_second + self.closing(steps)

    def closing(self, steps: int) -> float:
        """The seconds after the last step. To answer a row takes about as long as to train on it."""
        train = self.trainer.data.train
        answered = rows_to_answer(self.trainer.run, steps) * train.token_count / len(train)
        return (_FORWARD_SHARE * self._evaluated(steps) + answered) / self.tokens_per_second

    def _evaluated(self, steps: int) -> float:
        trainer, held_out = self.trainer, self.trainer.data.validation
        measured = min(held_out.token_count, eval_tokens(trainer, steps)) if held_out else 0
        return measured + _SAMPLE_COST * trainer.recipe.report.sample_tokens

    def steps_within(self, seconds: float, most: int) -> int:
        return bisect.bisect(range(1, most + 1), _PLANNED_SHARE * seconds, key=self.seconds)


def forecast(trainer: LoraTrainer, seconds: float = 0) -> Forecast:
    """Times micro-batches forward and backward: one, or more if the run may not fit into `seconds`."""
    loader, model = trainer.loader, trainer.model.train()
    spare = loader.spare()
    batches = itertools.chain.from_iterable(loader.micro_batches(step) or spare for step in itertools.count())

    def trial(batch: Batch) -> tuple[int, float]:
        started = clock.now()
        with trainer.patches.applied():
            trainer.compute_loss(model, batch).sum().backward()
        gradient = next(param.grad for param in model.parameters() if param.grad is not None)
        gradient.sum().item()  # Waits for a GPU.
        tokens = batch["attention_mask"].sum() if "attention_mask" in batch else batch["input_ids"].numel()
        return int(tokens), clock.now() - started

    trial(spare[0])  # To warm up.
    trials = [trial(next(batches))]
    steps_seconds = trainer.args.max_steps * trials[0][1] * len(loader.micro_batches(0) or spare)
    while (
        3 * steps_seconds > seconds and len(trials) < _TRIALS and sum(s for _, s in trials) < _ENOUGH_SECONDS
    ):
        trials.append(trial(next(batches)))
    model.zero_grad()  # No weight has changed.
    # The first are slow, as the heap grows.
    tokens, spent = map(sum, zip(*trials[len(trials) // 2 :], strict=True))
    return Forecast(trainer, *processes.total(tokens / spent))


def fit_into_budget(
    trainer: LoraTrainer, layers: PreTrainedModel, began: float, *, dry_run: bool = False
) -> Forecast | None:
    """Shortens the run to train.max_minutes, if set, and suits its evaluations and rate to that."""
    run, state, expected = trainer.run, trainer.run.state, None
    seconds, steps = 60 * (trainer.recipe.train.max_minutes or math.inf), state.total_steps
    if dry_run or seconds < math.inf:
        expected = forecast(trainer, 0 if dry_run else seconds)
    if expected and not run.is_planned:
        spent = clock.now() - began
        fitting = processes.on_first(partial(expected.steps_within, seconds - spent, steps))
        if "train.max_minutes" in run.chosen:
            fitting = max(fitting, ENOUGH_STEPS)
        elif fitting < (fewest := min(_FEWEST_STEPS, steps - state.step)):
            needed = math.ceil((spent + expected.seconds(fewest) / _PLANNED_SHARE) / 60)
            raise UserError(
                f"train.max_minutes: only {counted(fitting, 'step')} would fit into {duration(seconds)}. "
                f"That teaches nothing. Give it {counted(needed, 'minute')} or more, or a smaller model."
            )
        if (fitting := state.step + fitting) < steps:
            logger.info(
                f"About {fitting:,} of {steps:,} steps fit into {duration(seconds)}. See train.max_minutes."
            )
            state.total_steps = fitting
            # Else the run may take more, if they are quicker than forecast.
            if "train.max_minutes" in run.chosen or trainer.objective.scores_data_first:
                trainer.args.max_steps = fitting
    if not state.step:
        state.eval_tokens = eval_tokens(trainer, state.total_steps)
        blocks = block_layers(layers).values()
        run.settle(rate(run.recipe, state.total_steps, sum(layer.weight.numel() for layer in blocks)))
        trainer.args.learning_rate = run.recipe.train.peak_lr
    return expected


def deadline(trainer: LoraTrainer, began: float, expected: Forecast | None) -> float:
    """The moment by which the steps must end. The default budget only plans the length."""
    run, minutes = trainer.run, trainer.recipe.train.max_minutes
    if not (expected and minutes) or "train.max_minutes" in run.chosen:
        return math.inf
    return began + _PLANNED_SHARE * 60 * minutes - expected.closing(run.state.total_steps)


def dry_run_result(trainer: LoraTrainer, expected: Forecast) -> DryRunResult:
    steps = trainer.run.state.total_steps
    return DryRunResult(
        steps=steps,
        expected_seconds=expected.seconds(steps),
        tokens_per_second=expected.tokens_per_second,
        estimated_memory_mb=round(trainer.memory.estimate / 2**20),
        peak_memory_mb=round(peak_memory(trainer.patches.hardware.device) / 2**20),
    )


def show_plan(
    trainer: LoraTrainer, spec: ModelSpec, layers: PreTrainedModel, expected: Forecast | None
) -> None:
    run, recipe, hardware, objective = (
        trainer.run,
        trainer.recipe,
        trainer.patches.hardware,
        trainer.objective,
    )
    train, quantize, count = recipe.train, recipe.model.quantize, processes.count()
    steps, precision, method = run.state.total_steps, hardware.precision, _method(trainer.model, recipe.lora)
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
        ("parameters", _parameters(trainer.model, layers)),
        *data_facts(trainer.data.overview()),
        ("steps", f"{steps:,}, of up to {counted(train.examples_per_step, 'example')} ({epochs})"),
        ("learning rate", f"{train.peak_lr:g}, {train.schedule}, with {train.optimizer}"),
        ("memory", _memory(trainer.memory)),
        ("chosen for you", ", ".join(f"{key}: {value}" for key, value in run.chosen.items() if value)),
        ("time", f"about {duration(expected.seconds(steps - run.state.step))}" if expected else ""),
        ("output", recipe.output),
    ]
    logger.info(aligned([fact for fact in facts if fact[1]]) + "\n")
    if run.validation and run.validation is not run.data.validation:
        measured = counted(len(run.validation), "held-out example")
        logger.info(f"To keep evaluations short, they measure {measured}. `lorakit eval` measures all.\n")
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
    steps = (train.epochs or 1) * math.ceil(examples / train.examples_per_step)
    if train.max_steps or steps >= ENOUGH_STEPS // 2:
        return None
    return (
        f"With {counted(examples, 'example')}, this run has only {counted(steps, 'optimizer step')}, and may "
        "learn little. Add data, or leave train.epochs and train.batch_size out."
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
