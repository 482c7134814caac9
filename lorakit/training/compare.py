"""Finished runs, read back from their folders, and which of them is best if that can be told."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lorakit.adapter.manifest import Manifest, read_record
from lorakit.errors import UserError
from lorakit.model.files import reading
from lorakit.recipe import Recipe
from lorakit.results import Answer, ComparedRun, CompareResult, FitResult, short_names
from lorakit.system.file_names import ANSWERS, MANIFEST, METRICS, RUN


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
