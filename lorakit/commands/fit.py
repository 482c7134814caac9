"""lorakit fit: from a recipe to an adapter."""

import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, overload

from lorakit.display.console import notice
from lorakit.recipe.keys import Recipe
from lorakit.recipe.load import load_recipe
from lorakit.results import DryRunResult, FitResult

Source = str | os.PathLike[str] | None


@overload
def fit(
    source: Source = None, *, overwrite: bool = False, dry_run: Literal[False] = False, **settings: Any
) -> FitResult: ...
@overload
def fit(
    source: Source = None, *, overwrite: bool = False, dry_run: Literal[True], **settings: Any
) -> DryRunResult: ...
def fit(
    source: Source = None, *, overwrite: bool = False, dry_run: bool = False, **settings: Any
) -> FitResult | DryRunResult:
    """Train an adapter. Run again, it goes on where it stopped.

    Args:
        source: A recipe, or a data file to train on with the defaults.
        overwrite: Replace a different run in the output folder, once the new one is whole.
        dry_run: Time a few steps, and report the expected time and memory. Writes no adapter.
        **settings: Recipe keys, which win over the recipe's, such as train={"epochs": 1}.
    """
    began = time.perf_counter()
    recipe = load_recipe(source, settings)
    return _rehearse(recipe) if dry_run else _fit(recipe, overwrite, began)


def _fit(recipe: Recipe, overwrite: bool, began: float) -> FitResult:
    from lorakit.adapter.output import check_writable, only_writer
    from lorakit.system.hardware import choose_hardware
    from lorakit.system.processes import joined
    from lorakit.training.finish import finish
    from lorakit.training.job import prepare_job
    from lorakit.training.learner import Learner, explaining_exhausted_memory
    from lorakit.training.plan import show_plan
    from lorakit.training.run import plan_length, train
    from lorakit.training.run_folder import find_start
    from lorakit.training.sizing import choose_sizing
    from lorakit.training.trainer import check_launcher, check_trackers

    output = Path(recipe.output)
    check_writable(output)
    check_trackers(recipe.report.to)
    check_launcher()
    job = prepare_job(recipe, choose_hardware(recipe.train.device, recipe.train.precision))
    wanted = job.fresh_state()

    with joined(job.hardware.device) as processes, ExitStack() as held, explaining_exhausted_memory():
        processes.on_first(lambda: held.enter_context(only_writer(output)))
        start = processes.on_first(
            lambda: find_start(
                output, wanted, overwrite=overwrite, keep_best=recipe.train.keep_best, notify=notice
            )
        )
        if start.result:
            length = "max_steps" if recipe.train.max_steps else "epochs"
            notice(f"{output} is finished already. Raise train.{length} to go on, or pass --overwrite.")
            return FitResult(**{**start.result, "output": str(output)})
        if not start.state.is_complete:
            learner = Learner(job, choose_sizing(job, start.state.micro_batch_tokens), processes)
            deadline = plan_length(learner, start, began)
            show_plan(learner, start.state.total_steps)
            train(learner, start, deadline)
        return processes.on_first(lambda: finish(job, start, output))


def _rehearse(recipe: Recipe) -> DryRunResult:
    from lorakit.system.hardware import choose_hardware
    from lorakit.system.processes import joined
    from lorakit.training.job import prepare_job
    from lorakit.training.learner import Learner, explaining_exhausted_memory
    from lorakit.training.plan import show_plan
    from lorakit.training.sizing import choose_sizing, peak_memory
    from lorakit.training.timing import forecast

    job = prepare_job(recipe, choose_hardware(recipe.train.device, recipe.train.precision))
    steps = job.fresh_state().total_steps
    with joined(job.hardware.device) as processes, explaining_exhausted_memory():
        learner = Learner(job, choose_sizing(job), processes)
        show_plan(learner, steps)
        expected = forecast(learner)
    if minutes := recipe.train.max_minutes:
        steps = min(steps, expected.steps_within(60 * minutes))
    return DryRunResult(
        steps=steps,
        expected_seconds=expected.seconds(steps),
        tokens_per_second=expected.tokens_per_second,
        estimated_memory_mb=round(learner.sizing.estimate / 2**20),
        peak_memory_mb=round(peak_memory(job.hardware) / 2**20),
    )
