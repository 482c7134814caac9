"""Timing a little of a run to foresee the rest: for a dry run, and for a time budget."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from lorakit.console import duration, notice
from lorakit.data.prepare import TokenizedData
from lorakit.model.memory import MemoryPlan
from lorakit.recipe import TrainSection
from lorakit.results import DryRunResult
from lorakit.system import processes
from lorakit.system.hardware import Hardware, peak_memory
from lorakit.training.resume import Run
from lorakit.training.state import RunState
from lorakit.training.trainer import LoraTrainer

_TRIALS = 4
_ENOUGH_SECONDS = 15
_FORWARD_SHARE = 0.5
"""Of a training pass: with frozen weights, the backward pass takes as many products as the forward one."""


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

    def steps_within(self, seconds: float) -> int:
        # A tenth is kept back for saving, and for a machine that slows as it warms.
        per_step = self.step_seconds + self.eval_seconds / self.steps_per_eval
        room, scoring = 0.9 * seconds - 2 * self.eval_seconds, self.scoring_seconds
        return int(max(1, room / (per_step + scoring), (room - self.steps_per_epoch * scoring) / per_step))


def forecast(trainer: LoraTrainer, data: TokenizedData, write_samples: Callable[[], object]) -> Forecast:
    """Runs a few micro-batches forward and backward. No weight changes."""
    loader, model, train = trainer.loader, trainer.model.train(), trainer.schedule
    spare = loader.spare()
    batches = itertools.chain.from_iterable(loader.micro_batches(step) or spare for step in itertools.count())
    trials: list[tuple[int, float]] = []
    while len(trials) < 2 or (len(trials) < _TRIALS and sum(s for _, s in trials) < _ENOUGH_SECONDS):
        batch, started = next(batches), time.perf_counter()
        with trainer.patches.applied():
            trainer.compute_loss(model, batch).sum().backward()
        next(
            each.grad for each in model.parameters() if each.grad is not None
        ).sum().item()  # Waits for a GPU.
        tokens = batch["attention_mask"].sum() if "attention_mask" in batch else batch["input_ids"].numel()
        trials.append((int(tokens), time.perf_counter() - started))
    model.zero_grad()
    tokens, seconds = map(sum, zip(*trials[1:], strict=True))

    started = time.perf_counter()
    write_samples()
    rate, sampling_seconds = processes.total(tokens / seconds, time.perf_counter() - started)
    held_out_tokens = data.validation.token_count if data.validation else 0
    scored_tokens = (data.train.token_count + held_out_tokens) * trainer.objective.scores_data_first
    due = [every for every in (train.save_steps, (train.save_epochs or 0) * len(loader)) if every]
    return Forecast(
        tokens_per_second=rate,
        step_seconds=data.train.token_count / len(loader) / rate,
        eval_seconds=held_out_tokens * _FORWARD_SHARE / rate + sampling_seconds,
        steps_per_eval=train.eval_steps or min(due, default=math.inf),
        steps_per_epoch=len(loader),
        scoring_seconds=scored_tokens / len(loader) * _FORWARD_SHARE / rate,
    )


def fit_into_budget(
    trainer: LoraTrainer, run: Run, forecast: Callable[[], Forecast], began: float, *, enforced: bool
) -> float:
    """Shorten the run to train.max_minutes, if set. Returns the moment after which no step may begin."""
    state, minutes = run.state, trainer.schedule.max_minutes
    if minutes is None or not enforced:
        return math.inf
    end = began + 60 * minutes
    if run.is_planned:
        return end
    expected = forecast()
    fitting = state.step + processes.on_first(lambda: expected.steps_within(end - time.perf_counter()))
    if fitting < state.total_steps:
        notice(f"{fitting:,} of the {state.total_steps:,} steps fit into {duration(60 * minutes)}.")
        trainer.args.max_steps = state.total_steps = fitting
    return end - expected.eval_seconds - expected.step_seconds


def dry_run_result(
    expected: Forecast, train: TrainSection, state: RunState, sizing: MemoryPlan, hardware: Hardware
) -> DryRunResult:
    steps = state.total_steps
    if train.max_minutes:
        steps = min(steps, expected.steps_within(60 * train.max_minutes))
    return DryRunResult(
        steps=steps,
        expected_seconds=expected.seconds(steps),
        tokens_per_second=expected.tokens_per_second,
        estimated_memory_mb=round(sizing.estimate / 2**20),
        peak_memory_mb=round(peak_memory(hardware) / 2**20),
    )
