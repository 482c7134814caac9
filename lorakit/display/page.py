"""What the HTML pages share. Each is one file that needs no other, no network and no script."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

import jinja2

from lorakit.display.console import harmless

_WIDTH, _HEIGHT = 680, 240
_MAX_POINTS = 300
_MAX_CHARACTERS = 600

Point = tuple[float, float]
History = Sequence[Mapping[str, Any]]


class Curves(NamedTuple):
    history: History
    kept_step: int


def render(page: str, **values: Any) -> str:
    return _environment().get_template(f"{page}.html.jinja").render(**values)


@cache
def _environment() -> jinja2.Environment:
    """Every value is escaped, and its control characters are spelled out."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: harmless(value) if type(value) is str else value,
    )
    environment.filters["short"] = _shortened
    return environment


def chart(runs: Sequence[Curves]) -> dict[str, Any]:
    """The training and held-out loss of each run, placed on shared axes."""
    lines = [(_thinned(_points(run.history, "loss")), _points(run.history, "eval_loss")) for run in runs]
    every = [point for both in lines for points in both for point in points] or [(1, 0)]
    steps, losses = max(1, *(math.ceil(step) for step, _ in every)), [loss for _, loss in every]
    stride = _round_stride(max(max(losses) - min(losses), 0.01))
    low, high = math.floor(min(losses) / stride), math.floor(max(losses) / stride) + 1

    def place(step: float, loss: float) -> Point:
        return round(step / steps * _WIDTH, 1), round((high - loss / stride) / (high - low) * _HEIGHT, 1)

    return {
        "width": _WIDTH,
        "height": _HEIGHT,
        "runs": [
            {
                "train": [place(*point) for point in train],
                "held_out": [(*place(step, loss), step == run.kept_step) for step, loss in held_out],
            }
            for run, (train, held_out) in zip(runs, lines, strict=True)
        ],
        "loss_ticks": [(place(0, n * stride)[1], f"{n * stride:g}") for n in range(low, high + 1)],
        "step_ticks": [(place(n, 0)[0], n) for n in range(0, steps + 1, math.ceil(_round_stride(steps)))],
    }


def _points(history: History, key: str) -> list[Point]:
    return [
        (row["step"], row[key]) for row in history if row.get(key) is not None and math.isfinite(row[key])
    ]


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Neighbours are averaged, so a long run gives a readable line and a small page."""
    size = math.ceil(len(points) / _MAX_POINTS) or 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def _round_stride(span: float) -> float:
    """1, 2 or 5 times a power of ten, such that `span` takes at most six."""
    power = 10 ** math.floor(math.log10(span / 6))
    return next(factor * power for factor in (1, 2, 5, 10) if span / (factor * power) <= 6)


def _shortened(text: str) -> str:
    text, half = text.strip(), _MAX_CHARACTERS // 2
    cut = len(text) - _MAX_CHARACTERS
    return f"{text[:half]} [{cut:,} more characters] {text[-half:]}" if cut > 50 else text
