"""Which of some models is best, if that can be told: by what their runs stored, or by their answers."""

import dataclasses
import json
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lorakit.adapter.manifest import Manifest, read_record
from lorakit.adapter.open import SavedModel
from lorakit.adapter.options import Use
from lorakit.adapter.trained_on import data_to_score, earlier_data, seen_examples
from lorakit.data.dataset import Question
from lorakit.errors import UserError
from lorakit.inference.metrics import chance_of
from lorakit.inference.task import Task, columns, task_for
from lorakit.model.files import reading
from lorakit.recipe import Data, Recipe
from lorakit.results import Answer, Change, ComparedRun, CompareResult, FitResult, Tally, short_names
from lorakit.system.file_names import ANSWERS, MANIFEST, METRICS, RUN

logger = logging.getLogger(__name__)

_SIGNIFICANT = 0.05


@dataclass(frozen=True)
class FinishedRun:
    output: str
    manifest: Manifest
    result: FitResult

    @classmethod
    def open(cls, output: str) -> "FinishedRun":
        manifest = read_record(folder := Path(output))
        if not (manifest and manifest.made_by == "fit" and "identity" in manifest.run):
            raise UserError(
                f"{output} is not the output of a finished `lorakit fit`. `lorakit eval` measures any model."
            )
        with reading(folder / MANIFEST, "result"):
            return cls(output, manifest, FitResult(**manifest.run["result"] | {"output": output}))

    @cached_property
    def settings(self) -> dict[str, Any]:
        """By recipe key. One that is newer than the run has its default."""
        sections = dataclasses.asdict(Recipe()).items()
        settings = {
            f"{name}.{key}": self.manifest.section(name).get(key, default)
            for name, section in sections
            if name not in ("output", "report")
            for key, default in section.items()
        }
        settled = ("train.lr", "train.optimizer", "train.objective")
        return settings | {key: self.manifest.run["identity"][key] for key in settled}

    @property
    def loss_kind(self) -> object:
        """Equal for runs whose held-out losses measure the same. DPO's is relative to where it began."""
        identity, objective = self.manifest.run["identity"], self.settings["train.objective"]
        own = {key: value for key, value in identity.items() if key.startswith(f"{objective}.")}
        return objective, own, own and identity.get("model.name")

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        return self._lines(METRICS)

    def answers(self) -> list[Answer]:
        """The scored ones, or else the samples of the step that was kept."""
        kept = (row for row in self.history if row["step"] == self.result.kept_step)
        samples = [sample for row in kept for sample in row.get("samples", {}).items()]
        return self._lines(ANSWERS) or [
            Answer(prompt=p, prediction=text, references=[]) for p, text in samples
        ]

    def _lines(self, name: str) -> list[Any]:
        file = Path(self.output, RUN, name)
        with reading(file, "lines"):
            return list(map(json.loads, file.read_bytes().splitlines())) if file.exists() else []


def compared(runs: Sequence[FinishedRun]) -> CompareResult:
    settings = [run.settings for run in runs]
    differing = [key for key in settings[0] if not _all_equal([own[key] for own in settings])]
    rows = [
        ComparedRun(
            output=run.output,
            settings={key: own[key] for key in differing},
            eval_loss=run.result.eval_loss,
            scores=run.result.scores,
            score_intervals=run.result.score_intervals,
            steps=run.result.steps,
            train_seconds=run.result.tokens / run.result.tokens_per_second,
            size_bytes=sum(file.stat().st_size for file in Path(run.output).glob("*.safetensors")),
        )
        for run, own in zip(runs, settings, strict=True)
    ]
    best, measure, verdict = _ranked(runs)
    return CompareResult(runs=rows, best=best.output if best else None, ranked_by=measure, verdict=verdict)


def _ranked(runs: Sequence[FinishedRun]) -> tuple[FinishedRun | None, str | None, str]:
    """By the loss where that is comparable: it tells apart runs that a score on a few prompts cannot."""
    names = dict(zip((run.output for run in runs), short_names([run.output for run in runs]), strict=True))
    if any(run.result.eval_loss is None for run in runs) or not _share_held_out(runs, "examples"):
        remedy = "Measure each on one file with `lorakit eval --data FILE`."
        return None, None, f"They were held out on different data, or on none, and cannot be ranked. {remedy}"
    shared = (name for name in runs[0].result.scores if all(name in run.result.scores for run in runs))
    ranked_by, best, verdict = None, None, []
    if score := next(shared, None):
        best, second, *_ = sorted(runs, key=lambda run: -run.result.scores[score])
        ranked_by, verdict = score, [f"{names[best.output]} has the highest {score}."]
        low, high = (run.result.score_intervals.get(score) for run in (best, second))
        if low and high and low[0] <= high[1]:
            verdict.append("The best scores' intervals overlap, so their order may be chance.")
    if _share_held_out(runs, "targets") and _all_equal([run.loss_kind for run in runs]):
        best = min(runs, key=lambda run: run.result.eval_loss or 0)
        return (
            best,
            "eval_loss",
            " ".join([f"{names[best.output]} is best: it has the lowest held-out loss.", *verdict]),
        )
    unlike = "Their losses are over other tokens or of other objectives, and do not compare."
    return (
        best,
        ranked_by,
        " ".join([unlike, *(verdict or ["`lorakit eval` gives bits per byte, which do."])]),
    )


def _share_held_out(runs: Sequence[FinishedRun], part: str) -> bool:
    digests = [run.manifest.run.get("held_out", {}).get(part, run.output) for run in runs]
    return _all_equal(digests) or _all_equal([run.manifest.data_fingerprint for run in runs])


def _all_equal(values: Sequence[object]) -> bool:
    return all(value == values[0] for value in values)


def tasks_for(models: Sequence[SavedModel], data: Data, metrics: list[str]) -> list[Task]:
    """Each model reads the data in its own way. They get the prompts that all have, and none has seen."""
    tasks, seen = list[Task](), list[set[int]]()
    for saved in models:
        saved.check_use(Use.EVALUATE)
        learned = earlier_data(saved)
        tokens = data_to_score(saved, learned, data, {}, metrics)
        tasks += filter(
            None, [task_for(tokens, saved.answers, metrics or None, learned=learned, needs_answers=True)]
        )
        seen.append(set(tokens.train.groups[seen_examples(tokens, learned)].tolist()))
    is_aligned = _all_equal([[question.references for question in task.questions] for task in tasks])
    keyed: list[dict[object, Question]] = [
        {n if is_aligned else (q.prompt.text, *q.references): q for n, q in enumerate(task.questions)}
        for task in tasks
    ]
    if not (shared := [key for key in keyed[0] if all(key in own for own in keyed)]):
        raise UserError("These models read the data as different rows. Measure each with `lorakit eval`.")
    new = [
        key for key in shared if all(own[key].group not in old for own, old in zip(keyed, seen, strict=True))
    ]
    if not new:
        logger.info("Every prompt was trained on, so this compares what the models have memorised.")
    elif left_out := max(map(len, keyed)) - len(new):
        logger.info(
            f"Prompts that are left out, as a model was trained on them or cannot take them: {left_out:,}"
        )
    # One standard for all, or a model that writes freely would be scored otherwise than one that cannot.
    first = next((task for task in tasks if task.expected.kind != "text"), tasks[0])
    return [
        replace(
            task,
            questions=[own[key] for key in new or shared],
            metrics=first.metrics,
            expected=first.expected,
        )
        for task, own in zip(tasks, keyed, strict=True)
    ]


def compared_on(task: Task, runs: Sequence[ComparedRun], answers: Sequence[list[Answer]]) -> CompareResult:
    """By answers to the same prompts. One is best only if it leads the next by more than chance."""
    metric, names = task.metrics[0], short_names([run.output for run in runs])
    scores = list(map(task.score, answers))
    best, second, *_ = sorted(range(len(runs)), key=lambda n: -scores[n].scores[metric])
    (before, references), (after, _) = columns(answers[second]), columns(answers[best])
    chance = chance_of(metric, before, after, references)
    on = f"{scores[0].score_label(metric)} on {len(references):,} prompts"
    if chance < _SIGNIFICANT:
        verdict = f"{names[best]} is best: it leads {names[second]} in {on} by more than chance"
    else:
        verdict = f"{names[best]} and {names[second]} differ in {on} by no more than chance would"
    changes = [
        change
        for run, own in zip(runs[1:], answers[1:], strict=True)
        for change in _changes(task, run.output, answers[0], own)
    ]
    return CompareResult(
        runs=[
            replace(run, eval_loss=None, scores=own.scores, score_intervals=own.score_intervals)
            for run, own in zip(runs, scores, strict=True)
        ],
        best=runs[best].output if chance < _SIGNIFICANT else None,
        ranked_by=metric,
        verdict=f"{verdict} (paired test, p = {chance:.3f}).",
        changes=sorted(changes, key=lambda change: change.gained - change.lost),
    )


def _changes(task: Task, output: str, before: list[Answer], after: list[Answer]) -> Iterator[Change]:
    def faults(answer: Answer) -> set[str]:
        expected, given = task.pairs(answer)
        return {name for name, _ in (expected - given) + (given - expected)}

    gained, lost = Counter[str](), Counter[str]()
    for old_faults, new_faults in zip(map(faults, before), map(faults, after), strict=True):
        gained.update(old_faults - new_faults)
        lost.update(new_faults - old_faults)
    old, new, changed = task.tallies(before), task.tallies(after), sorted(gained | lost)
    for name in (name for name in changed if gained[name] != lost[name]):
        # A sign test. Among 77 labels, four would pass it by chance, so the bar rises with their number.
        count, fewer = gained[name] + lost[name], min(gained[name], lost[name])
        chance = 2 * sum(math.comb(count, k) for k in range(fewer + 1)) / 2**count
        yield Change(
            output=output,
            name=name,
            f1_before=old.get(name, Tally()).f1,
            f1_after=new.get(name, Tally()).f1,
            gained=gained[name],
            lost=lost[name],
            is_clear=chance * len(changed) < _SIGNIFICANT,
        )
