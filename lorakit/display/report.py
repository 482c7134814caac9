"""run/report.html: whether the run worked, and then the evidence."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lorakit.data.prepare import TokenizedData
from lorakit.data.sample_prompts import expected_answers
from lorakit.data.template import AnswerTemplate
from lorakit.display.console import counted, duration
from lorakit.display.page import Curves, History, chart, render
from lorakit.display.preview import data_facts
from lorakit.display.scores import interval_text, score_label, score_text
from lorakit.display.verdict import Verdict
from lorakit.recipe.keys import Recipe
from lorakit.recipe.load import dump_recipe
from lorakit.results import Answer, FitResult

SHOWN_ANSWERS = 6
OTHER = "(no label)"


def render_report(
    recipe: Recipe,
    data: TokenizedData,
    result: FitResult,
    verdict: Verdict,
    history: History,
    samples: tuple[Mapping[str, str], Mapping[str, str]],
    answers: Sequence[Answer],
) -> str:
    scored = [each for each in answers if "score" in each]
    wrong = [each for each in scored if each["prediction"] not in each["references"]]
    # Prompts that the user chose are worth seeing beside the scored ones.
    own = _sampled(data, *samples) if recipe.report.prompts or not answers else []
    return render(
        "report",
        name=Path(result.output).name,
        result=result,
        verdict=verdict,
        figures=_figures(result),
        summary=_summary(recipe, data, result),
        chart=chart([Curves(history, result.kept_step)]),
        samples=[*own, *varied(answers)],
        mistakes=varied(sorted(wrong, key=lambda each: each["score"])[: max(SHOWN_ANSWERS, len(wrong) // 4)]),
        wrong=len(wrong),
        confusion=confusion_matrix(answers) if result.majority_share is not None else None,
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
    labels = sorted({label for each in answers for label in each["references"]})
    counts = Counter[tuple[str, str | None]]()
    for each in answers:
        said, right = each["prediction"], each["references"]
        counts[said if said in right else right[0], said if said in labels else None] += 1
    given = [*labels, *[None] * any(said is None for _, said in counts)]
    return {
        "given": [label or OTHER for label in given],
        "rows": [(label, [counts[label, said] for said in given]) for label in labels],
    }


def _sampled(data: TokenizedData, before: Mapping[str, str], after: Mapping[str, str]) -> list[Answer]:
    expected = {}
    if after and isinstance(data.template, AnswerTemplate):
        expected = expected_answers(data.validation or data.train, data.template)
    return [
        Answer(
            prompt=prompt,
            prediction=text,
            references=[expected[prompt]] if prompt in expected else [],
            base_prediction=before.get(prompt, ""),
        )
        for prompt, text in after.items()
    ]


def _figures(result: FitResult) -> list[tuple[str, str, str, str]]:
    """A label, the figure before and after, and the latter's interval."""
    figures = [
        (
            score_label(name, result),
            score_text(name, result.base_scores[name]) if name in result.base_scores else "",
            score_text(name, score),
            interval_text(name, result.score_intervals.get(name)),
        )
        for name, score in result.scores.items()
    ]
    if result.perplexity is not None:
        figures.append(("perplexity", f"{result.base_perplexity:,.2f}", f"{result.perplexity:,.2f}", ""))
    return figures


def _summary(recipe: Recipe, data: TokenizedData, result: FitResult) -> list[tuple[str, str]]:
    train, lora, files = recipe.train, recipe.lora, recipe.data.train or []
    names = [Path(name).name for name in ([files] if isinstance(files, str) else files)]
    held_out = f"{len(data.validation):,}" if data.validation else "none"
    method = f"{lora.variant} of rank {lora.rank}" if train.method == "lora" else train.method
    more = f" and {len(names) - 3:,} more" * (len(names) > 3)
    return [
        ("Model", recipe.model.name + f", in {recipe.model.quantize}" * (recipe.model.quantize != "none")),
        (
            "Data",
            f"{', '.join(names[:3])}{more}: {counted(len(data.train), 'example')}, and {held_out} held out",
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
