"""lorakit compare: finished runs side by side."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from lorakit.commands import command
from lorakit.errors import UserError
from lorakit.results import CompareResult

logger = logging.getLogger(__name__)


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
    from lorakit.training.compare import FinishedRun, compared

    names = [runs] if isinstance(runs, str) else [os.fspath(Path(run).expanduser()) for run in runs]
    finished = [FinishedRun.open(name) for name in {Path(name).resolve(): name for name in names}.values()]
    if len(finished) < 2:
        raise UserError("Name at least two different runs, as in `lorakit compare adapters/a adapters/b`.")
    result = compared(finished)
    if output:
        curves = [Curves(run.history, run.result.kept_step) for run in finished]
        _write_page(
            Path(output).expanduser(), render_comparison(result, curves, [run.answers() for run in finished])
        )
        logger.info(f"Wrote {output}.")
    return result


def _write_page(file: Path, page: str) -> None:
    """An earlier comparison is replaced, and nothing else is."""
    from lorakit.system.disk import write_whole

    try:
        if file.is_file() and file.stat().st_size:
            with file.open("rb") as earlier:
                if b": lorakit comparison</title>" not in earlier.read(2**16):
                    raise UserError(f"{file} exists already, and is no comparison. Choose another --output.")
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, page)
    except OSError as error:
        raise UserError(f"{file}: cannot be written ({error.strerror}). Choose another --output.") from None
