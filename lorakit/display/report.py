"""run/report.html: one page that needs no other file, no network and no script."""

import math
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from lorakit.display.console import harmless
from lorakit.results import FitResult

_WIDTH, _HEIGHT = 680, 240
_MAX_POINTS = 300

Point = tuple[float, float]


def render_report(
    *,
    result: FitResult,
    verdict: Sequence[str],
    history: Sequence[Mapping[str, Any]],
    samples: tuple[Mapping[str, str], Mapping[str, str]],
    data: Sequence[tuple[str, str]],
    notices: Sequence[str],
    recipe: str,
) -> str:
    """Every value is escaped, and its control characters are spelled out."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: harmless(value) if isinstance(value, str) else value,
    )
    page = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text("utf-8"))
    return page.render(
        name=Path(result.output).name,
        result=result,
        verdict=verdict,
        chart=_chart(history, result.steps),
        before=samples[0],
        after=samples[1],
        data=data,
        notices=notices,
        recipe=recipe,
    )


def _chart(history: Sequence[Mapping[str, Any]], steps: int) -> dict[str, Any]:
    train = _thinned([(row["step"], row["loss"]) for row in history if row.get("loss") is not None])
    held_out = [(row["step"], row["eval_loss"]) for row in history if "eval_loss" in row]
    losses = [loss for _, loss in (*train, *held_out)] or [0]
    stride = _round_stride(max(max(losses) - min(losses), 0.01))
    low, high = math.floor(min(losses) / stride), math.floor(max(losses) / stride) + 1

    def place(step: float, loss: float) -> Point:
        return round(step / steps * _WIDTH, 1), round((high - loss / stride) / (high - low) * _HEIGHT, 1)

    return {
        "width": _WIDTH,
        "height": _HEIGHT,
        "train": [place(*point) for point in train],
        "held_out": [(*place(step, loss), step) for step, loss in held_out],
        "loss_ticks": [(place(0, n * stride)[1], f"{n * stride:g}") for n in range(low, high + 1)],
        "step_ticks": [(place(n, 0)[0], n) for n in range(0, steps + 1, math.ceil(_round_stride(steps)))],
    }


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Neighbours are averaged, so a long run gives a readable line and a small page."""
    size = math.ceil(len(points) / _MAX_POINTS) or 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def _round_stride(span: float) -> float:
    """1, 2 or 5 times a power of ten, such that `span` takes at most six."""
    power = 10 ** math.floor(math.log10(span / 6))
    return next(factor * power for factor in (1, 2, 5, 10) if span / (factor * power) <= 6)
