"""What a run remembers, and checkpoints that are either whole or not there."""

import dataclasses
import json
import logging
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path
from statistics import fmean
from typing import Any

from lorakit.adapter import write
from lorakit.adapter.manifest import FORMAT_VERSION, Manifest
from lorakit.data.template import ChatTemplate
from lorakit.errors import RunError
from lorakit.model.files import reading
from lorakit.system import disk

logger = logging.getLogger(__name__)

Event = dict[str, Any]
"""A line of metrics.jsonl: a step's loss, or an evaluation's held-out loss and samples."""

_STATE = "run_state.json"


@dataclass
class RunState:
    """Each checkpoint holds a copy, so any one of them is enough to resume."""

    identity: dict[str, Any]
    """Whatever decides the result, by recipe key. A run resumes only under the same."""
    length: dict[str, Any]
    """The steps and minutes that were asked for. These may change."""
    total_steps: int
    micro_batch_tokens: int = 0
    rows_together: int = 1
    """So many rows that share a prompt follow one another."""
    eval_tokens: int | None = None
    """The size of the sample of the validation split that is measured. None is all of it."""
    speedups: dict[str, Any] = field(default_factory=dict)
    """The precision and the speed-ups that the run began with."""
    new_tokens: list[int] = field(default_factory=list)
    """The ids that the model had never learned. Their rows are trained."""
    may_keep_start: bool = True
    """Whether the model before the first step can be the result."""
    stopped_early: bool = False
    history: list[Event] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.history[-1]["step"] if self.history else 0

    @property
    def is_complete(self) -> bool:
        return self.stopped_early or self.step >= self.total_steps

    @property
    def is_evaluated(self) -> bool:
        return bool(self.history) and "samples" in self.history[-1]

    @property
    def updates(self) -> list[Event]:
        return [event for event in self.history if "loss" in event]

    @property
    def eval_losses(self) -> dict[int, float]:
        """By step. Step 0 is the model before training."""
        return {event["step"]: event["eval_loss"] for event in self.history if "eval_loss" in event}

    @property
    def ranking(self) -> list[int]:
        """The evaluated steps after 0, best first."""
        losses = self.eval_losses
        return sorted(filter(None, losses), key=losses.__getitem__)

    def evaluation(self, step: int) -> Event:
        return next((event for event in self.history if event["step"] == step and "samples" in event), {})

    def mean_loss(self, last_steps: int) -> float | None:
        events = [event for event in self.updates[-last_steps:] if event["loss"] is not None]
        losses, weights = [event["loss"] for event in events], [event["tokens"] for event in events]
        return fmean(losses, weights) if events else None

    def tokens_per_second(self) -> float:
        """The first step also pays for warming up, so it is left out if there are others."""
        updates = self.updates[1:] or self.updates
        return sum(event["tokens"] for event in updates) / sum(event["seconds"] for event in updates)


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoint-N folders of one run. Each is an adapter folder, plus what training needs to resume."""

    folder: Path

    @property
    def staging(self) -> Path:
        """Where the Trainer saves. Nothing in here is ever read back."""
        return self.folder / ".staging"

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def steps(self) -> list[int]:
        """Newest first."""
        names = (
            re.fullmatch(r"checkpoint-([1-9]\d*)", path.name) for path in self.folder.glob("checkpoint-*")
        )
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def first_whole(self, steps: list[int]) -> int | None:
        """The first of `steps` that is as it was written. The Trainer would resume from half a checkpoint."""
        for step in filter(lambda step: self.path(step).exists(), steps):
            written = write.Checksums.of(self.path(step))
            if not (damaged := next(filterfalse(written.is_intact, written.by_name), None)):
                return step
            logger.info(f"Skipping {self.path(step)}: {damaged} is missing or damaged.")
        return None

    def newest_state(self) -> RunState | None:
        if not (step := self.first_whole(self.steps())):
            return None
        with reading(file := self.path(step) / _STATE, "state"):
            content = json.loads(file.read_bytes())
            if content.pop("format_version", None) != FORMAT_VERSION:
                from lorakit.compat import upgrade_state

                content = upgrade_state(content)
            return RunState(**content)

    def commit(self, state: RunState, record: Manifest, template: ChatTemplate, *, keep: int) -> None:
        """Make what the Trainer has saved a whole adapter folder, rename it, and drop older ones."""
        staged = self.staging / self.path(state.step).name
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(state)}
        (staged / _STATE).write_text(json.dumps(content), encoding="utf-8")
        write.save_tokenizer(template, staged)
        write.describe(staged, record, template)
        write.sync_files(staged)
        self.remove(state.step)  # A damaged one that this run has now caught up with.
        disk.move(staged, self.path(state.step))
        older = [step for step in self.steps() if step <= state.step][keep:]
        for step in set(older) - set(state.ranking[:1]):
            with suppress(RunError):  # One that is in use is no reason to stop. The next save tries again.
                self.remove(step)

    def remove(self, step: int) -> None:
        """What someone has added to it or changed stays, in checkpoint-N.bak."""
        if not (checkpoint := self.path(step)).exists():
            return
        names = disk.files_in(checkpoint)
        ours = list(filter(write.Checksums.of(checkpoint).is_intact, names))
        # Renamed first, so that a crash in mid-removal leaves no damaged checkpoint.
        old = disk.free_name(self.staging / f"old-{step}" if ours == names else checkpoint)
        disk.move(checkpoint, old)
        disk.remove(old, ours)
        if ours != names:
            logger.info(f"{checkpoint} held files that were added or changed. They are now in {old.name}.")

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
