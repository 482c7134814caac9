"""A finished run's task scores, before and after training.

Both models are loaded afresh. So scoring cannot touch the result, and a resumed run gets the same scores.
"""

import gc
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from lorakit.adapter.saved import open_saved
from lorakit.console import notice
from lorakit.errors import RunError, UserError
from lorakit.evaluation.task import Task
from lorakit.model.load import Storage
from lorakit.model.patches import GENERATION_PATCHES, make_patches
from lorakit.recipe import ModelSection
from lorakit.results import Answer, Scores
from lorakit.system.hardware import Hardware
from lorakit.system.memory import explaining_exhausted_memory


@dataclass(frozen=True)
class Scoring:
    task: Task | None
    model: ModelSection
    load_untrained: Callable[[Hardware, Storage], nn.Module]

    def of(
        self, checkpoint: Path, hardware: Hardware, patches: Collection[str]
    ) -> tuple[Scores, list[Answer]]:
        """`patches` are those that the gate let the run use."""
        if not self.task:
            return Scores(), []
        exact, quantize = Hardware(hardware.device, "fp32"), self.model.quantize
        allowed = [name for name in GENERATION_PATCHES if name in patches and quantize != "none"]

        def answers(task: Task, model: nn.Module, who: str) -> list[str]:
            return task.answer(make_patches(model, exact, allowed).model, who)

        try:
            with explaining_exhausted_memory():
                gc.collect()  # One model in memory at a time.
                before = answers(self.task, self.load_untrained(exact, quantize), "the model before training")
                gc.collect()
                saved = open_saved(
                    replace(self.model, name=str(checkpoint), revision=None), allow_pickle=True
                )
                after = answers(self.task, saved.load(exact, quantize), "the trained model")
        except (RunError, UserError) as error:
            cause = str(error).partition(". ")[0].rstrip(".")
            notice(f"{cause}. So the result is saved without scores: `lorakit eval` can measure them.")
            return Scores(), []
        return self.task.score(after, before)
