"""lorakit compare: finished runs side by side, or any models on the same rows."""

import os
from collections.abc import Sequence
from pathlib import Path

from lorakit.commands import command
from lorakit.errors import UserError
from lorakit.recipe import Data, Device, Quantize
from lorakit.results import Answer, ComparedRun, CompareResult, short_names
from lorakit.system.allocator import let_go


@command
def compare(
    runs: Sequence[str | os.PathLike[str]],
    *,
    data: Data | None = None,
    metrics: str | Sequence[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    quantize: Quantize = "auto",
    device: Device = "auto",
    trust_remote_code: bool = False,
) -> CompareResult:
    """Set finished runs side by side: the settings that differ, loss, scores, time and size.

    Args:
        runs: The output folders of two or more runs. With data, any models, the old one first.
        data: Answer these rows with each, and list the labels or keys that got better and worse.
        metrics: What to score those answers by, as in `eval`. The first decides.
        output: Also write an HTML page to this file, with the curves overlaid and the samples side by side.
        quantize: none is exact. auto is int8 on a CPU and 16 bits on a GPU, where that is faster and close.
        device: auto takes cuda, or else the CPU; a Mac takes mps if that is faster.
        trust_remote_code: Let the models run their own code, or load from a pickle.
    """
    from lorakit.data.writers import check_output, write_output
    from lorakit.display.report import Curves, render_comparison
    from lorakit.training.compare import FinishedRun, compared, compared_on

    names = [runs] if isinstance(runs, str) else [os.fspath(Path(run).expanduser()) for run in runs]
    names = [*{Path(name).resolve(): name for name in names}.values()]
    if len(names) < 2:
        raise UserError("Name at least two different runs, as in `lorakit compare adapters/a adapters/b`.")
    if data is None and metrics is not None:
        raise UserError("metrics scores new answers. Name the rows to answer too: --data FILE.")
    if output:
        check_output(Path(output).expanduser())
    try:
        finished = list(map(FinishedRun.open, names))
    except UserError:
        if data is None:
            raise
        finished = []

    if data is None:
        result, answers = compared(finished), [run.answers() for run in finished]
    else:
        from lorakit.adapter.open import open_named
        from lorakit.inference.metrics import checked_metrics
        from lorakit.model.load import choose_device, load_for_generation
        from lorakit.training.compare import tasks_for

        models, where = (
            [open_named(name, trust_remote_code) for name in names],
            choose_device(device, quantize),
        )
        tasks, answers = tasks_for(models, data, checked_metrics(metrics or ())), list[list[Answer]]()
        for saved, task, name in zip(models, tasks, short_names(names), strict=True):
            let_go()  # One model in memory at a time.
            answers.append(task.ask(load_for_generation(saved.spec(where), quantize), name))
        rows = compared(finished).runs if finished else [ComparedRun(output=name) for name in names]
        result = compared_on(tasks[0], rows, answers)
    if output:
        curves = [Curves(run.history, run.result.kept_step) for run in finished]
        write_output(Path(output).expanduser(), render_comparison(result, curves, answers))
    return result
