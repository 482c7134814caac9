"""What an output folder already holds, and so where a run starts: afresh, in the middle, or not at all."""

import dataclasses
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorakit.adapter.manifest import read_manifest
from lorakit.adapter.output import NEW_RUN, RUN, is_half_published, move
from lorakit.errors import UserError
from lorakit.system.file_names import MANIFEST, RUN_MARKER
from lorakit.training.checkpoints import Checkpoints
from lorakit.training.state import Row, RunState

METRICS, RESULTS, REPORT, TENSORBOARD = "metrics.jsonl", "results.json", "report.html", "tensorboard"
_CHOICES = "Choose another --output, or pass --overwrite to replace it."
_FINGERPRINTS = {
    "data": "the data (its text, format, max_length, added tokens or held-out part) has changed",
    "model.name": "the model that it starts from has changed",
}


@dataclass(frozen=True)
class RunFolder:
    """output/run, or output/run.new while a run that will replace that one is unfinished."""

    path: Path

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path)

    def begin(self, history: list[Row]) -> None:
        """Forget whatever happened after the checkpoint that holds `history`."""
        self.path.mkdir(exist_ok=True)
        (self.path / RUN_MARKER).touch()
        self.checkpoints.clear_staging()
        (self.path / METRICS).write_text("".join(json.dumps(row) + "\n" for row in history), encoding="utf-8")

    def log(self, row: Row) -> None:
        with (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def clear(self) -> None:
        """Remove what lorakit wrote here, and nothing else."""
        self.checkpoints.clear_staging()
        for step in self.checkpoints.steps():
            self.checkpoints.remove(step)
        self.checkpoints.clear_staging()
        shutil.rmtree(self.path / TENSORBOARD, ignore_errors=True)
        for name in (RESULTS, REPORT):
            (self.path / name).unlink(missing_ok=True)

    def take_over(self) -> Path:
        """Become output/run, now that the new result is whole."""
        final = RunFolder(self.path.with_name(RUN))
        self.checkpoints.clear_staging()
        if self != final:
            final.clear()
            final.path.mkdir(exist_ok=True)
            # The marker goes last, or what a crash leaves here would look like someone else's folder.
            for entry in sorted(self.path.iterdir(), key=lambda entry: entry.name == RUN_MARKER):
                move(entry, final.path / entry.name)
            shutil.rmtree(self.path)
        return final.path

    def check_ours(self) -> None:
        ours = (self.path / RUN_MARKER).exists() or any(self.path.glob(f"checkpoint-*/{MANIFEST}"))
        if not ours and (self.path.is_file() or any(self.path.glob("[!.]*"))):
            raise UserError(f"{self.path} was not written by lorakit, which needs that name. Move it away.")


@dataclass(frozen=True)
class Start:
    folder: RunFolder
    state: RunState
    is_planned: bool = False
    """Whether state.total_steps stands, because the same length was asked for before."""
    result: dict[str, Any] | None = None
    """Set if this very run has finished already."""


def find_start(
    output: Path, wanted: RunState, *, overwrite: bool, keep_best: bool, notify: Callable[[str], None]
) -> Start:
    folder, replacement = RunFolder(output / RUN), RunFolder(output / NEW_RUN)
    folder.check_ours()
    published = None if is_half_published(output) else read_manifest(output)
    if published and not overwrite:
        _refuse_other_run(output, published.run.get("identity"), wanted)
        same_choice = published.section("train").get("keep_best") == keep_best
        if published.run.get("length") == wanted.length and same_choice:
            return Start(folder, wanted, result=published.run["result"])

    state = None if published and overwrite else folder.checkpoints.newest_state(notify)
    if overwrite and (published or (state and not _can_continue(state, wanted)) or replacement.path.exists()):
        replacement.check_ours()
        folder, state = replacement, replacement.checkpoints.newest_state(notify)
        if state and not _can_continue(state, wanted):
            folder.clear()
            state = None
    if state is None:
        if published and not overwrite:
            raise UserError(
                f"{output} is finished, and has no whole checkpoint left to go on from. To train it further "
                f"with a fresh optimizer, use --model.name {output} and another --output."
            )
        return Start(folder, wanted)

    _refuse_other_run(output, state.identity, wanted)
    if not _can_continue(state, wanted):
        raise UserError(
            f"{output} has already had {state.step} steps, and can only go on to more. {_CHOICES}"
        )
    if state.length == wanted.length:
        return Start(folder, state, is_planned=True)
    return Start(
        folder,
        dataclasses.replace(wanted, history=state.history, micro_batch_tokens=state.micro_batch_tokens),
    )


def _can_continue(state: RunState, wanted: RunState) -> bool:
    # A run can end only on a step that was reviewed.
    earliest_end = state.step if "samples" in state.history[-1] else state.step + 1
    return not _differences(state.identity, wanted.identity) and earliest_end <= wanted.total_steps


def _refuse_other_run(output: Path, identity: object, wanted: RunState) -> None:
    if not isinstance(identity, dict):
        raise UserError(f"{output} already holds a model. {_CHOICES}")
    if differences := _differences(identity, wanted.identity):
        raise UserError(f"{output} holds another run: {'; '.join(differences)}. {_CHOICES}")


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    # A key that only one side has belongs to another train.method, or to a later release.
    return [
        _FINGERPRINTS.get(key) or f"{key} was {old[key]} and is now {new[key]}"
        for key in new
        if key in old and old[key] != new[key]
    ]
