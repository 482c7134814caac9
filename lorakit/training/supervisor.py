"""The callback that keeps a run's record, and decides when to review, save and stop."""

import math
import time
from contextlib import suppress
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from lorakit.display.console import notice
from lorakit.display.progress import Progress
from lorakit.errors import RunError
from lorakit.system.signals import StopRequest
from lorakit.training.learner import Learner
from lorakit.training.run_folder import RunFolder
from lorakit.training.state import Row, RunState

_MAX_BAD_STEPS = 3
_MAX_BAD_STEPS_WITH_SCALER = 25
"""fp16's scaler finds its scale by overflowing, halving it from 65,536 each time."""


class Supervisor(TrainerCallback):
    def __init__(
        self,
        learner: Learner,
        run: RunState,
        folder: RunFolder,
        progress: Progress,
        stop: StopRequest,
        deadline: float,
    ) -> None:
        self._learner, self._run, self._folder = learner, run, folder
        self._progress, self._stop, self._deadline = progress, stop, deadline
        self._train = learner.job.recipe.train
        self._bad_steps = 0
        # On Windows, time.monotonic can tick so rarely that a short step takes no time at all.
        self._saved_at = self._step_began = time.perf_counter()

    def record(self, row: Row) -> None:
        self._run.history.append(row)
        if self._learner.processes.is_first:
            self._folder.log(row)
        # Ctrl-C also ends the `tee` that we may be writing to, and the step has yet to be saved.
        with suppress(OSError):
            self._progress.show(row)
        # A step's time is all since the last thing that was recorded or saved, fetching its data included.
        self._step_began = time.perf_counter()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **parts: Any) -> None:
        if state.global_step:
            # The checkpoint's rate is that of its own schedule: zero, if the run is being lengthened.
            parts["lr_scheduler"].last_epoch -= 1
            parts["lr_scheduler"].step()
        self._step_began = time.perf_counter()

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **parts: Any
    ) -> None:
        gradients = [parameter.grad for parameter in self._learner.trainable if parameter.grad is not None]
        if torch.nn.utils.get_total_norm(gradients).isfinite():
            self._bad_steps = 0
            return
        self._bad_steps += 1
        step = state.global_step + 1
        if args.fp16:
            limit = _MAX_BAD_STEPS_WITH_SCALER
        else:
            limit = _MAX_BAD_STEPS
            self._learner.model.zero_grad()  # AdamW passes over weights that have no gradient.
        if self._bad_steps in (limit, state.max_steps):
            raise self._diverged(f"The loss or its gradient was NaN or infinite up to step {step}")
        notice(f"Step {step} was skipped: its gradient is not finite.")

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        train, step, now = self._train, state.global_step, time.perf_counter()
        # Clocks and signals differ between processes, and all must decide alike.
        stopping, out_of_time, stale = self._learner.processes.any(
            self._stop.signal_number != 0,
            now > self._deadline,
            now - self._saved_at > 60 * (train.save_minutes or math.inf),
        )
        if out_of_time and step < self._run.total_steps:
            notice(f"The time is up after {step} of {self._run.total_steps} steps.")
            self._run.total_steps = step
        last = step == self._run.total_steps
        due = _falls_on(step, train.save_steps) or _falls_on(
            step / len(self._learner.steps), train.save_epochs
        )
        # Reviews never follow the clock: they choose the best checkpoint, which a restart must not change.
        control.should_evaluate = last or (_falls_on(step, train.eval_steps) if train.eval_steps else due)
        control.should_save = last or stopping or ((due or stale) and not self._bad_steps)
        control.should_training_stop = last or stopping

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: Any, logs: Row, **parts: Any) -> None:
        if "loss" in logs:
            self.record(
                {
                    "step": state.global_step,
                    "epoch": state.epoch,
                    "loss": None if self._bad_steps else logs["loss"],
                    "lr": logs["learning_rate"],
                    "tokens": self._learner.steps.token_count(state.global_step - 1),
                    "seconds": time.perf_counter() - self._step_began,
                }
            )
            epoch, rest = divmod(state.global_step, per_epoch := len(self._learner.steps))
            if rest == 0 and per_epoch > 1:
                self.record(
                    {"step": state.global_step, "epoch": epoch, "epoch_loss": self._run.mean_loss(per_epoch)}
                )

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: Row, **_: Any
    ) -> None:
        step = state.global_step
        if not math.isfinite(metrics.get("eval_loss", 0)):
            raise self._diverged(f"The held-out loss is NaN or infinite after step {step}")
        self.record({"step": step, **metrics})
        if not (ranking := self._run.ranking):
            return
        since_best = sum(evaluated > ranking[0] for evaluated in ranking)
        if since_best >= (self._train.patience or math.inf) and step < self._run.total_steps:
            notice(f"Stopping early: the held-out loss has not improved since step {ranking[0]}.")
            self._run.stopped_early = control.should_training_stop = True
        control.should_save |= since_best == 0 or self._run.stopped_early

    def on_save(self, *_: Any, **parts: Any) -> None:
        keep = self._train.keep_checkpoints
        self._learner.processes.on_first(lambda: self._folder.checkpoints.commit(self._run, keep=keep))
        self._saved_at = self._step_began = time.perf_counter()

    def _diverged(self, cause: str) -> RunError:
        checkpoints = self._folder.checkpoints
        kept = [f"The last good state is {checkpoints.path(step)}. " for step in checkpoints.steps()[:1]]
        return RunError(
            f"{cause}. {''.join(kept)}Start again with --overwrite and a lower --train.lr (it was "
            f"{self._train.peak_lr:g}), or with --train.precision fp32."
        )


def _falls_on(count: float, every: int | None) -> bool:
    return every is not None and count % every == 0
