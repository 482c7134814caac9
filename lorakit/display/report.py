"""The HTML pages: a run's report, and runs side by side. Each is one file, with no script and no network."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jinja2

from lorakit.console import counted, duration, harmless
from lorakit.display.terminal import data_facts, shortened
from lorakit.recipe import Recipe
from lorakit.recipe_file import dump_recipe
from lorakit.results import (
    Answer,
    CompareResult,
    FitResult,
    PreviewResult,
    Suspect,
    Tally,
    coverage_text,
    interval_text,
    score_text,
)

SHOWN_ANSWERS = 6
OTHER = "(no label)"
_MATRIX_LABELS = 8
"""With more, a matrix is too wide and nearly empty."""
_SHOWN_ROWS, _FOLDED_ROWS = 10, 200
_WIDTH, _HEIGHT = 680, 240
_MAX_POINTS = 300
_MAX_CHARACTERS = 600

Point = tuple[float, float]
History = Sequence[Mapping[str, Any]]


class Curves(NamedTuple):
    history: History
    kept_step: int


class Scored(NamedTuple):
    answers: Sequence[Answer]
    is_right: Callable[[Answer], bool]
    tallies: Mapping[str, Tally]
    suspects: Sequence[Suspect]


def render_report(
    recipe: Recipe,
    data: PreviewResult,
    result: FitResult,
    findings: Sequence[str],
    advice: Sequence[str],
    history: History,
    samples: Sequence[Answer],
    scored: Scored | None,
) -> str:
    """`samples` are the answers to the sample prompts."""
    answers, is_right, tallies, suspects = scored or Scored([], bool, {}, [])
    wrong = [answer for answer in answers if "score" in answer and not is_right(answer)]
    wrong.sort(key=lambda answer: (answer["score"], -answer.get("confidence", 0)))
    has_labels = result.majority_share is not None
    confusions = Counter((answer["references"][0], answer["prediction"]) for answer in wrong if has_labels)
    # Prompts that the user chose are worth seeing beside the scored ones.
    own = samples if recipe.report.prompts or not answers else []
    return render(
        "report",
        name=Path(result.output).name,
        result=result,
        findings=findings,
        advice=advice,
        figures=_figures(result),
        summary=_summary(recipe, data, result),
        chart=chart([Curves(history, result.kept_step)]),
        samples=[*own, *varied([answer for answer in answers if "base_prediction" in answer] or answers)],
        mistakes=varied(wrong[: max(SHOWN_ANSWERS, len(wrong) // 4)]),
        wrong=len(wrong),
        has_labels=has_labels,
        coverage=[(f"{level['accuracy']:.0%} right", coverage_text(level)) for level in result.coverage],
        matrix=confusion_matrix(answers) if has_labels and len(tallies) <= _MATRIX_LABELS else None,
        confusions=confusions.most_common(_SHOWN_ROWS),
        tallies=[*tallies.items()],
        suspects=suspects[:_SHOWN_ROWS],
        limits=(_SHOWN_ROWS, _FOLDED_ROWS),
        data=data_facts(data),
        notices=data.notices,
        recipe=dump_recipe(recipe),
    )


def varied(answers: Sequence[Answer]) -> list[Answer]:
    """A few, with as many different expected answers as there are, from across the list."""
    alike = defaultdict(list)
    for answer in answers:
        alike["".join(answer["references"][:1])].append(answer)
    groups = list(alike.values())[:: max(1, len(alike) // SHOWN_ANSWERS)]
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*groups))
    return list(itertools.islice(filter(None, in_turn), SHOWN_ANSWERS))


def confusion_matrix(answers: Sequence[Answer]) -> dict[str, Any]:
    """For each expected label, how often each was given."""
    labels = sorted({label for answer in answers for label in answer["references"]})
    counts = Counter[tuple[str, str | None]]()
    for answer in answers:
        predicted, right = answer["prediction"], answer["references"]
        counts[predicted if predicted in right else right[0], predicted if predicted in labels else None] += 1
    given = [*labels, *{predicted for _, predicted in counts if predicted is None}]
    return {
        "given": [label or OTHER for label in given],
        "rows": [(label, [counts[label, predicted] for predicted in given]) for label in labels],
    }


def _figures(result: FitResult) -> list[tuple[str, str, str, str]]:
    """A label, the figure before and after, and the latter's interval."""
    before = result.base_scores.keys() - result.sample_scores.keys()  # A sample's score is in the findings.
    figures = [
        (
            result.score_label(name),
            score_text(name, result.base_scores[name]) if name in before else "",
            score_text(name, score),
            interval_text(name, result.score_intervals.get(name)),
        )
        for name, score in result.scores.items()
    ]
    if result.baseline_accuracy is not None:
        figures.append(("accuracy of TF-IDF", "", score_text("exact_match", result.baseline_accuracy), ""))
    if result.perplexity is not None:
        figures.append(("perplexity", f"{result.base_perplexity:,.2f}", f"{result.perplexity:,.2f}", ""))
    return figures


def _summary(recipe: Recipe, data: PreviewResult, result: FitResult) -> list[tuple[str, str]]:
    train, lora, files = recipe.train, recipe.lora, recipe.data.train or []
    names = [Path(name).name for name in ([files] if isinstance(files, str) else files)]
    held_out = f"{data.eval_examples:,}" if data.eval_examples else "none"
    method = f"{lora.variant} of rank {lora.rank}" if train.method == "lora" else train.method
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    quantized = "" if recipe.model.quantize == "none" else f", in {recipe.model.quantize}"
    return [
        ("Model", recipe.model.name + quantized),
        (
            "Data",
            f"{', '.join(names[:3])}{more}: {counted(data.examples, 'example')}, and {held_out} held out",
        ),
        (
            "Settings",
            f"{train.objective}, {method}, {train.optimizer} at a learning rate of {train.peak_lr:g}, "
            f"batches of {train.batch_size}",
        ),
        (
            "Training",
            f"{counted(result.steps, 'step')} in {duration(result.tokens / result.tokens_per_second)}",
        ),
    ]


def render_comparison(
    result: CompareResult, curves: Sequence[Curves], answers: Sequence[list[Answer]]
) -> str:
    outputs = [run.output for run in result.runs]
    (_, *names), *table = result.by_run()
    by_prompt = [{answer["prompt"]: answer["prediction"] for answer in own} for own in answers]
    shared = [answer for answer in answers[0] if all(answer["prompt"] in own for own in by_prompt)]
    disputed = [answer for answer in shared if len({own[answer["prompt"]] for own in by_prompt}) > 1]
    shown = varied(disputed) or varied(shared)
    samples = [
        ("Prompt", [answer["prompt"] for answer in shown]),
        ("Expected", ["".join(answer["references"][:1]) for answer in shown]),
        *(
            (name, [own[answer["prompt"]] for answer in shown])
            for name, own in zip(names, by_prompt, strict=True)
        ),
    ]
    return render(
        "comparison",
        names=names,
        best=outputs.index(result.best) if result.best else None,
        verdict=result.verdict,
        table=[(label, cells) for label, *cells in table],
        changes=result.by_change(),
        chart=chart(curves) if any(run.history for run in curves) else None,
        samples=samples,
    )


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
    environment.filters["short"] = lambda text: shortened(text.strip(), _MAX_CHARACTERS)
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
