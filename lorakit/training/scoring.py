"""A finished run's task scores, before and after training.

Both models are loaded afresh. So scoring cannot touch the result, and a resumed run gets the same scores.
"""

import gc
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from lorakit.adapter.saved import open_saved
from lorakit.console import notice
from lorakit.errors import RunError, UserError
from lorakit.evaluation.task import Task
from lorakit.model.load import ModelSpec
from lorakit.model.speedups import load_for_generation
from lorakit.recipe import ModelSection
from lorakit.results import Answer, Scores
from lorakit.system.hardware import explaining_exhausted_memory


@dataclass(frozen=True)
class Scoring:
    task: Task | None
    model: ModelSection
    untrained: ModelSpec

    def of(self, checkpoint: Path, patches: Collection[str]) -> tuple[Scores, list[Answer]]:
        """`patches` are those that the parity check let the run use."""
        if not self.task:
            return Scores(), []

        def answers(task: Task, spec: ModelSpec, who: str) -> list[str]:
            gc.collect()  # One model in memory at a time.
            return task.answer(load_for_generation(spec, self.model.quantize, patches), who)

        try:
            with explaining_exhausted_memory():
                before = answers(self.task, self.untrained, "the model before training")
                saved = open_saved(replace(self.model, name=str(checkpoint), revision=None))
                after = answers(self.task, saved.spec(self.untrained.device), "the trained model")
        except (RunError, UserError) as error:
            cause = str(error).partition(". ")[0].rstrip(".")
            notice(f"{cause}. So the result is saved without scores: `lorakit eval` can measure them.")
            return Scores(), []
        return self.task.score(after, before)
