"""A run from its start, fresh or resumed, to its last checkpoint."""

import math
import signal
import time

from lorakit.adapter.output import explaining_full_disk
from lorakit.display.console import duration, notice
from lorakit.display.progress import Progress
from lorakit.errors import Interrupted
from lorakit.system.signals import deferring_signals
from lorakit.training.learner import Learner
from lorakit.training.run_folder import RunFolder, Start
from lorakit.training.schedule import lr_factor
from lorakit.training.state import RunState
from lorakit.training.supervisor import Supervisor
from lorakit.training.timing import forecast
from lorakit.training.trainer import LoraTrainer


def plan_length(learner: Learner, start: Start, began: float) -> float:
    """Shorten the run to its time budget, if it has one. Returns the moment after which no step may begin."""
    run, minutes = start.state, learner.job.recipe.train.max_minutes
    if minutes is None:
        return math.inf
    if start.is_planned:
        return began + 60 * minutes
    expected = forecast(learner)
    left = began + 60 * minutes - time.perf_counter()
    fitting = run.step + learner.processes.on_first(lambda: expected.steps_within(left))
    if fitting < run.total_steps:
        notice(f"{fitting:,} of the {run.total_steps:,} steps fit into {duration(60 * minutes)}.")
        run.total_steps = fitting
    return began + 60 * minutes - expected.review_seconds - expected.step_seconds


def train(learner: Learner, start: Start, deadline: float) -> None:
    run, folder, processes = start.state, start.folder, learner.processes
    run.micro_batch_tokens = learner.sizing.limit.tokens
    if run.step:
        notice(_resuming(learner, start))
    resume_from = str(folder.checkpoints.path(run.step)) if run.step else None
    try:
        with explaining_full_disk(folder.path):
            processes.on_first(lambda: folder.begin(run.history))
            before = None if run.step else learner.review()
            with (
                Progress(run.step, run.total_steps) as progress,
                deferring_signals(announce=processes.is_first) as stop,
            ):
                supervisor = Supervisor(learner, run, folder, progress, stop, deadline)
                if before:
                    supervisor.record({"step": 0, **before})
                trainer = LoraTrainer(learner, run.total_steps, folder, [supervisor])
                trainer.train(resume_from_checkpoint=resume_from)
    finally:
        if processes.is_first:
            folder.checkpoints.clear_staging()
    if not run.is_complete:
        raise Interrupted(_how_to_go_on(run, folder), stop.signal_number or signal.SIGTERM)


def _resuming(learner: Learner, start: Start) -> str:
    run, train = start.state, learner.job.recipe.train
    message = f"Going on from step {run.step:,} of {run.total_steps:,}, with the saved optimizer state."
    if start.is_planned:
        return message
    rate = train.peak_lr * lr_factor(train, run.total_steps, run.step)
    return (
        f"{message} The {train.schedule} schedule is laid out afresh over {run.total_steps:,} steps, "
        f"so the learning rate goes from {run.updates[-1]['lr']:.2g} to {rate:.2g}."
    )


def _how_to_go_on(run: RunState, folder: RunFolder) -> str:
    return (
        f"Stopped after step {run.step:,} of {run.total_steps:,}, and saved "
        f"{folder.checkpoints.path(run.step)}. Run the same command again to go on."
    )
