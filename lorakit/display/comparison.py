"""Runs side by side: in the terminal, and as a page."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

from lorakit.display.console import console, duration, harmless, size, write
from lorakit.display.page import Curves, chart, render
from lorakit.display.report import varied
from lorakit.display.scores import with_interval
from lorakit.results import Answer, ComparedRun, CompareResult


def short_names(outputs: Sequence[str]) -> list[str]:
    """Without the folders that all are in."""
    paths = [Path(output).absolute().parts for output in outputs]
    shared = len(os.path.commonprefix([parts[:-1] for parts in paths]))  # noqa: RUF071 (part by part)
    return ["/".join(parts[shared:]) for parts in paths]


def show_comparison(result: CompareResult) -> None:
    table = Table(box=None, pad_edge=False)
    for name in ("", *short_names([run.output for run in result.runs])):
        table.add_column(harmless(name), overflow="fold")
    for label, cells in _table(result.runs):
        table.add_row(*map(harmless, (label, *cells)))
    screen = console(stderr=False)
    screen.width = screen.width if screen.is_terminal else 1000  # A file's lines need not be folded.
    screen.print(table, soft_wrap=False)
    write(f"\n{result.verdict}\n")


def render_comparison(
    result: CompareResult, curves: Sequence[Curves], answers: Sequence[list[Answer]]
) -> str:
    outputs = [run.output for run in result.runs]
    names = short_names(outputs)
    said = [{each["prompt"]: each["prediction"] for each in own} for own in answers]
    shared = [each for each in answers[0] if all(each["prompt"] in own for own in said)]
    disputed = [each for each in shared if len({own[each["prompt"]] for own in said}) > 1]
    shown = varied(disputed) or varied(shared)
    samples = [
        ("Prompt", [each["prompt"] for each in shown]),
        ("Expected", ["".join(each["references"][:1]) for each in shown]),
        *((name, [own[each["prompt"]] for each in shown]) for name, own in zip(names, said, strict=True)),
    ]
    return render(
        "comparison",
        names=names,
        best=outputs.index(result.best) if result.best else None,
        verdict=result.verdict,
        table=_table(result.runs),
        chart=chart(curves),
        samples=samples,
    )


def _table(runs: Sequence[ComparedRun]) -> list[tuple[str, list[str]]]:
    scores = dict.fromkeys(name for run in runs for name in run.scores)
    return [
        *((key, [_setting(run.settings[key]) for run in runs]) for key in runs[0].settings),
        ("held-out loss", ["" if run.eval_loss is None else f"{run.eval_loss:.4f}" for run in runs]),
        *((name.replace("_", " "), [_score(name, run) for run in runs]) for name in scores),
        ("steps", [f"{run.steps:,}" for run in runs]),
        ("time", [duration(run.train_seconds) for run in runs]),
        ("size", [size(run.size_bytes) for run in runs]),
    ]


def _score(name: str, run: ComparedRun) -> str:
    return with_interval(name, run.scores, run.score_intervals, label="") if name in run.scores else ""


def _setting(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return "not set" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
