"""What happens around the steps. `Recording` comes first at each event, so `Pacing` sees what it recorded."""

import gc
import logging
import math
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import TensorBoardCallback

from lorakit.display.terminal import TrainingProgress
from lorakit.errors import Interrupted, RunError
from lorakit.system import processes
from lorakit.system.allocator import close_gaps
from lorakit.system.file_names import TENSORBOARD
from lorakit.system.hardware import clock
from lorakit.training.checkpoints import Event
from lorakit.training.run import Run
from lorakit.training.trainer import LoraTrainer
from lorakit.training.user_callbacks import UserCallbacks

logger = logging.getLogger(__name__)

_MAX_BAD_STEPS = 3
_MAX_BAD_STEPS_WITH_SCALER = 25
"""fp16's scaler finds its scale by overflowing, halving it from 65,536 each time."""


def train(trainer: LoraTrainer, deadline: float, users_callbacks: Sequence[TrainerCallback]) -> None:
    """Raises Interrupted if a signal comes first. The step that it came in is finished and saved."""
    run, checkpoint, stop_request = trainer.run, trainer.run.checkpoint, processes.StopRequest()
    with TrainingProgress(run.state.step, run.state.total_steps) as progress, ExitStack() as ending:
        if processes.rank() == 0:
            ending.callback(run.checkpoints.clear_staging)
        _set_up_trackers(trainer, ending)
        trainer.add_callback(Recording(trainer, progress))
        trainer.add_callback(Pacing(trainer, deadline, stop_request))
        if users_callbacks:
            trainer.add_callback(UserCallbacks(users_callbacks, trainer))
        first_epoch = range(min(run.state.total_steps, len(trainer.loader)))
        trainer.objective.begin(
            trainer.patches, trainer.loader, first_epoch, trainer.eval_batches(), checkpoint
        )
        if not checkpoint:
            trainer.evaluate()
        with stop_request.deferring_signals():
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if not run.state.is_complete:
        raise Interrupted(
            f"Stopped after step {run.state.step:,} of {run.state.total_steps:,}, and saved "
            f"{run.checkpoint}. Run the same command again to resume.",
            stop_request.signal_number or signal.SIGTERM,  # It may have come to another process.
        )


def _set_up_trackers(trainer: LoraTrainer, ending: ExitStack) -> None:
    for callback in trainer.callback_handler.callbacks:
        # It would write into output_dir, which is emptied when the run ends.
        if isinstance(callback, TensorBoardCallback) and callback.logging_dir is None:
            callback.logging_dir = str(trainer.run.folder / TENSORBOARD)
    # The Trainer leaves its W&B run open, and a second fit would log into that. The user's stays open.
    if "wandb" in trainer.args.report_to and (wandb := import_module("wandb")).run is None:
        ending.callback(wandb.finish)


class Recording(TrainerCallback):
    """What to record: an event for each step, epoch and evaluation, and whole checkpoints."""

    def __init__(self, trainer: LoraTrainer, progress: TrainingProgress) -> None:
        self.run, self.trainer, self.progress = trainer.run, trainer, progress

    def on_train_begin(self, *_: Any, **parts: Any) -> None:
        self._start_clock()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, *_: Any, logs: Event, **parts: Any
    ) -> None:
        if "loss" not in logs:
            return
        step, loader = state.global_step, self.trainer.loader
        if not math.isfinite(logs["grad_norm"]):
            logs["loss"] = math.nan
        self._log(
            step=step,
            epoch=state.epoch,
            loss=logs["loss"] if math.isfinite(logs["loss"]) else None,
            lr=logs["learning_rate"],
            tokens=loader.token_count(step - 1),
            seconds=time.perf_counter() - self._step_began,
        )
        epoch, rest = divmod(step, len(loader))
        if rest == 0 and len(loader) > 1:
            self._log(step=step, epoch=epoch, epoch_loss=self.run.state.mean_loss(len(loader)))

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, *_: Any, metrics: Event, **parts: Any
    ) -> None:
        step = state.global_step
        if step and not math.isfinite(metrics.get("eval_loss", 0)):
            raise _diverged(f"The held-out loss is NaN or infinite after step {step}", self.run, args)
        self._log(step=step, **metrics, samples=self.trainer.samples())

    def on_save(self, *_: Any, **parts: Any) -> None:
        processes.on_first(self.run.save_checkpoint)
        self._start_clock()

    def _log(self, **event: Any) -> None:
        self.run.log(event)
        self.progress.total = self.run.state.total_steps
        self.progress.show(event)
        self._start_clock()

    def _start_clock(self) -> None:
        """A step's time is all since the last event or save, fetching its data included."""
        self._step_began = time.perf_counter()  # On Windows, time.monotonic ticks too rarely.


class Pacing(TrainerCallback):
    """When to act: to skip a step, to evaluate, to save and to stop."""

    def __init__(self, trainer: LoraTrainer, deadline: float, stop_request: processes.StopRequest) -> None:
        self.run, self.deadline, self.stop_request = trainer.run, deadline, stop_request
        self.train, self.steps_per_epoch = trainer.recipe.train, len(trainer.loader)
        self._saved_at, self._bad_steps = time.perf_counter(), 0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **parts: Any) -> None:
        self._began, self._first_step = clock.now(), state.global_step
        # A checkpoint's rate is that of its own schedule: zero, if a finished run is being lengthened.
        if state.global_step:
            parts["lr_scheduler"].last_epoch -= 1
            parts["lr_scheduler"].step()

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **parts: Any) -> None:
        if state.global_step:
            gc.collect(1)  # Collections are rare in a run, and a step's cycles may hold tensors.
        # Micro-batches of ever new sizes leave gaps in the heap, which would add up over a long run.
        if state.global_step % 20 == 19:
            close_gaps()

    def on_pre_optimizer_step(self, args: TrainingArguments, *_: Any, optimizer: Any, **parts: Any) -> None:
        """Skips a step whose gradient is not finite: by a tensor, as fp16's scaler does, so no GPU waits."""
        if not args.fp16:
            params = (param for group in optimizer.param_groups for param in group["params"])
            gradients = [param.grad for param in params if param.grad is not None]
            optimizer.optimizer.found_inf = (~torch.nn.utils.get_total_norm(gradients).isfinite()).float()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        run, train, step, now = self.run.state, self.train, state.global_step, time.perf_counter()
        is_stale = now - self._saved_at > 60 * (train.save_minutes or math.inf)
        # Clocks and signals differ between processes, and all must decide alike.
        signalled, fitting, stale = processes.total(
            self.stop_request.signal_number, self._fitting_steps(step), is_stale
        )
        # The schedule follows, so the rate comes down just as the time runs out.
        run.total_steps = min(int(fitting / processes.count()), state.max_steps)
        if step == run.total_steps < state.max_steps:
            logger.info(f"The time is up after {step} of {state.max_steps} steps.")
        control.should_training_stop = bool(signalled) or step == run.total_steps

        due = _falls_on(step, train.save_steps) or _falls_on(step / self.steps_per_epoch, train.save_epochs)
        control.should_save = due or bool(stale) or control.should_training_stop
        # Evaluation never follows the clock: it chooses the best checkpoint, which a restart must not change.
        due = _falls_on(step, train.eval_steps) if train.eval_steps else due
        control.should_evaluate = due or step == run.total_steps

    def _fitting_steps(self, step: int) -> int:
        """All that end in time at the pace so far. For the first fifth of it, the forecast stands."""
        spent, left = clock.now() - self._began, max(0, self.deadline - clock.now())
        if 4 * spent < left:
            return self.run.state.total_steps
        return step + int(left / spent * (step - self._first_step))

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Event, **_: Any
    ) -> None:
        """Ends the run if step after step is skipped."""
        if "grad_norm" not in logs:
            return
        self._bad_steps = 0 if math.isfinite(logs["grad_norm"]) else self._bad_steps + 1
        if not self._bad_steps:
            return
        step = state.global_step
        if self._bad_steps in (
            _MAX_BAD_STEPS_WITH_SCALER if args.fp16 else _MAX_BAD_STEPS,
            self.run.state.total_steps,
        ):
            raise _diverged(f"The loss or its gradient was NaN or infinite up to step {step}", self.run, args)
        logger.info(f"Step {step} was skipped: its gradient is not finite.")
        control.should_save &= control.should_training_stop

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Saves whenever the held-out loss is the lowest yet, and stops early if the patience runs out."""
        run = self.run.state
        if not (ranking := run.ranking):
            return
        since_best = sum(evaluated > ranking[0] for evaluated in ranking)
        if since_best >= (self.train.patience or math.inf) and state.global_step < run.total_steps:
            logger.info(f"Stopping early: the held-out loss has not improved since step {ranking[0]}.")
            run.stopped_early = control.should_training_stop = True
        control.should_save |= since_best == 0 or run.stopped_early

    def on_save(self, *_: Any, **parts: Any) -> None:
        self._saved_at = time.perf_counter()


def _diverged(cause: str, run: Run, args: TrainingArguments) -> RunError:
    steps = run.checkpoints.steps()
    kept = f"The last good state is {run.checkpoints.path(steps[0])}. " if steps else ""
    return RunError(
        f"{cause}. {kept}Start again with --overwrite and a lower --train.lr (it was "
        f"{args.learning_rate:g}), or with --train.precision fp32."
    )


def _falls_on(count: float, every: int | None) -> bool:
    return every is not None and count % every == 0
