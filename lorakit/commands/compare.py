"""lorakit compare: finished runs side by side."""

import os
from collections.abc import Sequence
from pathlib import Path

from lorakit.commands import command
from lorakit.errors import UserError
from lorakit.results import CompareResult


@command
def compare(
    runs: Sequence[str | os.PathLike[str]],
    *,
    output: str | os.PathLike[str] | None = None,
) -> CompareResult:
    """Set finished runs side by side: the settings that differ, loss, scores, time and size.

    Args:
        runs: The output folders of two or more runs.
        output: Also write an HTML page to this file, with the curves overlaid and the samples side by side.
    """
    from lorakit.display.report import Curves, render_comparison
    from lorakit.inference.predictions import check_output, write_output
    from lorakit.training.compare import FinishedRun, compared

    names = [runs] if isinstance(runs, str) else [os.fspath(Path(run).expanduser()) for run in runs]
    finished = [FinishedRun.open(name) for name in {Path(name).resolve(): name for name in names}.values()]
    if len(finished) < 2:
        raise UserError("Name at least two different runs, as in `lorakit compare adapters/a adapters/b`.")
    result = compared(finished)
    if output:
        check_output(page := Path(output).expanduser())
        curves = [Curves(run.history, run.result.kept_step) for run in finished]
        write_output(page, render_comparison(result, curves, [run.answers() for run in finished]))
    return result
