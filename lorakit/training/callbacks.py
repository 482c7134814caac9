"""What happens around the steps, a callback for each job. fit.py lists them in their order."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from lorakit.console import notice
from lorakit.errors import RunError
from lorakit.recipe import TrainSection
from lorakit.system import processes
from lorakit.system.allocator import close_gaps
from lorakit.system.signals import StopRequest
from lorakit.training.batches import StepLoader
from lorakit.training.checkpoints import Checkpoints
from lorakit.training.state import Event, RunState

_MAX_BAD_STEPS = 3
_MAX_BAD_STEPS_WITH_SCALER = 25
"""fp16's scaler finds its scale by overflowing, halving it from 65,536 each time."""


@dataclass
class Stop(TrainerCallback):
    """Ends the run after the step in which a signal came or the time ran out."""

    run: RunState
    request: StopRequest
    deadline: float

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # Clocks and signals differ between processes, and all must decide alike.
        signalled, late = processes.total(self.request.signal_number, time.perf_counter() > self.deadline)
        if late and state.global_step < self.run.total_steps:
            notice(f"The time is up after {state.global_step} of {self.run.total_steps} steps.")
            self.run.total_steps = state.global_step
        control.should_training_stop = bool(signalled) or state.global_step == self.run.total_steps


@dataclass
class Intervals(TrainerCallback):
    """Decides when to evaluate and when to save."""

    run: RunState
    train: TrainSection
    steps_per_epoch: int
    _saved_at: float = field(default_factory=time.perf_counter)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        train, step = self.train, state.global_step
        [stale] = processes.total(
            time.perf_counter() - self._saved_at > 60 * (train.save_minutes or math.inf)
        )
        due = _falls_on(step, train.save_steps) or _falls_on(step / self.steps_per_epoch, train.save_epochs)
        control.should_save = due or bool(stale) or control.should_training_stop
        # Evaluation never follows the clock: it chooses the best checkpoint, which a restart must not change.
        due = _falls_on(step, train.eval_steps) if train.eval_steps else due
        control.should_evaluate = due or step == self.run.total_steps

    def on_save(self, *_: Any, **parts: Any) -> None:
        self._saved_at = time.perf_counter()


@dataclass
class Divergence(TrainerCallback):
    """Skips a step whose gradient is not finite, and stops the run if that goes on.

    The optimizer is told as fp16's scaler tells it, by a tensor. So the host waits only for the step's log.
    """

    checkpoints: Checkpoints
    _bad_steps: int = 0

    def on_pre_optimizer_step(self, args: TrainingArguments, *_: Any, optimizer: Any, **parts: Any) -> None:
        if not args.fp16:
            trained = (each for group in optimizer.param_groups for each in group["params"])
            gradients = [each.grad for each in trained if each.grad is not None]
            optimizer.optimizer.found_inf = (~torch.nn.utils.get_total_norm(gradients).isfinite()).float()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Event, **_: Any
    ) -> None:
        if "grad_norm" not in logs:
            return
        self._bad_steps = 0 if math.isfinite(logs["grad_norm"]) else self._bad_steps + 1
        if not self._bad_steps:
            return
        step = state.global_step
        if self._bad_steps in (_MAX_BAD_STEPS_WITH_SCALER if args.fp16 else _MAX_BAD_STEPS, state.max_steps):
            raise self._error(f"The loss or its gradient was NaN or infinite up to step {step}", args)
        notice(f"Step {step} was skipped: its gradient is not finite.")
        logs["loss"] = math.nan
        control.should_save &= control.should_training_stop

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, *_: Any, metrics: Event, **parts: Any
    ) -> None:
        if state.global_step and not math.isfinite(metrics.get("eval_loss", 0)):
            raise self._error(f"The held-out loss is NaN or infinite after step {state.global_step}", args)

    def _error(self, cause: str, args: TrainingArguments) -> RunError:
        kept = [f"The last good state is {self.checkpoints.path(n)}. " for n in self.checkpoints.steps()[:1]]
        return RunError(
            f"{cause}. {''.join(kept)}Start again with --overwrite and a lower --train.lr (it was "
            f"{args.learning_rate:g}), or with --train.precision fp32."
        )


@dataclass
class History(TrainerCallback):
    """Keeps an event for each step, epoch and evaluation, and hands it to whoever shows or logs it."""

    run: RunState
    loader: StepLoader
    listeners: Sequence[Callable[[Event], None]]
    _step_began: float = 0

    def on_log(
        self, args: TrainingArguments, state: TrainerState, *_: Any, logs: Event, **parts: Any
    ) -> None:
        if "loss" not in logs:
            return
        step = state.global_step
        self._record(
            step=step,
            epoch=state.epoch,
            loss=logs["loss"] if math.isfinite(logs["loss"]) else None,
            lr=logs["learning_rate"],
            tokens=self.loader.token_count(step - 1),
            seconds=time.perf_counter() - self._step_began,
        )
        epoch, rest = divmod(step, len(self.loader))
        if rest == 0 and len(self.loader) > 1:
            self._record(step=step, epoch=epoch, epoch_loss=self.run.mean_loss(len(self.loader)))

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, *_: Any, metrics: Event, **parts: Any
    ) -> None:
        self._record(step=state.global_step, **metrics)

    def _start_clock(self, *_: Any, **parts: Any) -> None:
        """A step's time is all since the last event or save, fetching its data included."""
        self._step_began = time.perf_counter()  # On Windows, time.monotonic ticks too rarely.

    on_train_begin = on_save = _start_clock

    def _record(self, **event: Any) -> None:
        self.run.history.append(event)
        for listener in self.listeners:
            listener(event)
        self._start_clock()


@dataclass
class BestCheckpoint(TrainerCallback):
    """Saves whenever the held-out loss is the lowest yet, and stops early if `patience` runs out."""

    run: RunState
    patience: int | None

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if not (ranking := self.run.ranking):
            return
        since_best = sum(evaluated > ranking[0] for evaluated in ranking)
        if since_best >= (self.patience or math.inf) and state.global_step < self.run.total_steps:
            notice(f"Stopping early: the held-out loss has not improved since step {ranking[0]}.")
            self.run.stopped_early = control.should_training_stop = True
        control.should_save |= since_best == 0 or self.run.stopped_early


@dataclass
class SealCheckpoint(TrainerCallback):
    """Makes what the Trainer has saved a whole adapter folder, and only then gives it its name."""

    run: RunState
    checkpoints: Checkpoints
    describe: Callable[[Path], None]
    keep: int

    def on_save(self, *_: Any, **parts: Any) -> None:
        processes.on_first(lambda: self.checkpoints.commit(self.run, self.describe, keep=self.keep))


class TrimMemory(TrainerCallback):
    """Micro-batches of ever new sizes leave gaps in the heap, which would add up over a long run."""

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **parts: Any) -> None:
        if state.global_step % 20 == 19:
            close_gaps()


def _falls_on(count: float, every: int | None) -> bool:
    return every is not None and count % every == 0
