"""What an output folder already holds, and so where a run starts: afresh, in the middle, or not at all."""

import dataclasses
import hashlib
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lorakit.adapter.output import check_writable, damaged_file, holds_model, only_writer, published_manifest
from lorakit.console import notice
from lorakit.data.prepare import TokenizedData
from lorakit.errors import Interrupted, UserError
from lorakit.model.files import ModelFiles
from lorakit.recipe import Recipe, TrainSection
from lorakit.results import FitResult
from lorakit.system import processes
from lorakit.system.disk import explaining_full_disk
from lorakit.system.ledger import NEW_RUN, RUN
from lorakit.training.objectives import Objective
from lorakit.training.run_folder import RunFolder
from lorakit.training.schedule import lr_factor
from lorakit.training.state import Event, RunState

_DECISIVE = ("method", "batch_size", "schedule", "warmup", "weight_decay", "seed", "precision")
_BEFORE_THE_KEY = {"train.objective": "sft", "train.optimizer": "adamw", "data_collator": None}
"""What a run did that is older than these keys."""
_CHOICES = "Choose another --output, or pass --overwrite to replace it."
_FINGERPRINTS = {
    "data": "the data (its text, format, max_length, added tokens or held-out part) has changed",
    "model.name": "the model that it starts from has changed",
    "data_collator": "data_collator gives other ids or labels",
}


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    state: RunState
    is_planned: bool = False
    """Whether state.total_steps stands, because the same length was asked for before."""
    result: FitResult | None = None
    """Set if this very run has finished already."""

    @contextmanager
    def recording(self, train: TrainSection) -> Iterator[None]:
        """Around the steps: the folder is set back to the checkpoint that the run resumes from."""
        if self.state.step:
            notice(self._resuming(train))
        try:
            with explaining_full_disk(self.folder.path):
                processes.on_first(lambda: self.folder.begin(self.state.history))
                yield
        finally:
            if processes.rank() == 0:
                self.folder.checkpoints.clear_staging()

    def log(self, event: Event) -> None:
        if processes.rank() == 0:
            self.folder.log(event)

    def interrupted(self, signal_number: int) -> Interrupted:
        step = self.state.step
        return Interrupted(
            f"Stopped after step {step:,} of {self.state.total_steps:,}, and saved "
            f"{self.folder.checkpoints.path(step)}. Run the same command again to resume.",
            signal_number or signal.SIGTERM,  # It may have come to another process.
        )

    def _resuming(self, train: TrainSection) -> str:
        step, total = self.state.step, self.state.total_steps
        message = f"Resuming from step {step:,} of {total:,}, with the saved optimizer state."
        if self.is_planned:
            return message
        old, new = self.state.updates[-1]["lr"], train.peak_lr * lr_factor(train, total, step)
        return (
            f"{message} The {train.schedule} schedule is laid out afresh over {total:,} steps, "
            f"so the learning rate goes from {old:.2g} to {new:.2g}."
        )


def check_output(output: str, source: ModelFiles, *, writing: bool) -> None:
    """Writing the output replaces its files and checkpoints, so they cannot be what the run stands on."""
    if writing:
        check_writable(Path(output))
    path = Path(output).resolve()
    for folder in (source.folder, source.named_folder):
        if path == folder or folder.parent in (path / RUN, path / NEW_RUN):
            raise UserError(f"The output {path} holds the model to start from. Choose another --output.")


def new_state(
    recipe: Recipe,
    source: ModelFiles,
    data: TokenizedData,
    objective: Objective,
    collator: str | None,
    steps_per_epoch: int,
) -> RunState:
    train = recipe.train
    identity = {
        "data": f"{data.fingerprint}-{_digest(repr(data.template.config.tokens).encode())}",
        "data_collator": collator,
        "model.quantize": recipe.model.quantize,
        "train.objective": objective.name,
        **{f"{objective.name}.{key}": each for key, each in objective.settings.items()},
        "train.optimizer": train.optimizer,
        "train.lr": train.peak_lr,
        **{f"train.{key}": getattr(train, key) for key in _DECISIVE},
    }
    if train.method != "scratch":
        identity["model.name"] = source.identity
    if train.method != "full":
        identity |= {
            f"{train.method}.{key}": each for key, each in vars(getattr(recipe, train.method)).items()
        }
    steps = train.max_steps or train.epochs * steps_per_epoch
    return RunState(identity, {"steps": steps, "minutes": train.max_minutes}, total_steps=steps)


@contextmanager
def open_run(recipe: Recipe, wanted: RunState, *, overwrite: bool, dry_run: bool) -> Iterator[Run]:
    """Holds the output folder's lock. A dry run gets a folder that is thrown away."""
    with ExitStack() as held:
        output = Path(held.enter_context(TemporaryDirectory()) if dry_run else recipe.output)
        processes.on_first(lambda: held.enter_context(only_writer(output)))
        yield processes.on_first(lambda: _find_run(output, wanted, recipe, overwrite))


def _find_run(output: Path, wanted: RunState, recipe: Recipe, overwrite: bool) -> Run:
    train = recipe.train
    folder, replacement = RunFolder(output / RUN), RunFolder(output / NEW_RUN)
    folder.check_ours()
    is_taken, published = holds_model(output), published_manifest(output)
    if published and replacement.gave(published.run.get("result")):
        # It was stopped just after publishing. If this is the same command again, its work is done.
        replacement.take_over()
        overwrite &= (published.run["identity"], published.run["length"]) != (wanted.identity, wanted.length)
    damage = damaged_file(output) if is_taken and not overwrite else None
    if published and not overwrite:
        _refuse_other_run(output, published.run.get("identity"), wanted)
        same_choice = published.section("train").get("keep_best") == train.keep_best
        same_choice &= published.section("report").get("metrics") == recipe.report.metrics
        if published.run.get("length") == wanted.length and same_choice and not damage:
            length = "max_steps" if train.max_steps else "epochs"
            notice(f"{output} is finished already. Raise train.{length} to train on, or pass --overwrite.")
            return Run(folder, wanted, result=FitResult(**{**published.run["result"], "output": str(output)}))

    state = None if is_taken and overwrite else folder.checkpoints.newest_state(notice)
    if overwrite and (is_taken or (state and not _can_resume(state, wanted)) or replacement.path.exists()):
        replacement.check_ours()
        folder, state = replacement, replacement.checkpoints.newest_state(notice)
        if state and not _can_resume(state, wanted):
            folder.clear()
            state = None
    if state is None:
        if damage:
            raise UserError(
                f"{output / damage} is missing or damaged, and there is no whole checkpoint to rebuild it "
                "from. Pass --overwrite to train again."
            )
        if is_taken and not overwrite:
            raise UserError(
                f"{output} is finished, and has no whole checkpoint left to resume from. To train it further "
                f"with a fresh optimizer, use --model.name {output} and another --output."
            )
        return Run(folder, wanted)

    _refuse_other_run(output, state.identity, wanted)
    if not _can_resume(state, wanted):
        raise UserError(
            f"{output} has already had {state.step} steps, and can only go on to more. {_CHOICES}"
        )
    if damage:
        notice(f"{output / damage} is missing or damaged, so the result is rebuilt from the checkpoints.")
    if state.length == wanted.length:
        return Run(folder, state, is_planned=True)
    begun = {key: getattr(state, key) for key in ("history", "micro_batch_tokens", "arithmetic")}
    return Run(folder, dataclasses.replace(wanted, **begun))


def _can_resume(state: RunState, wanted: RunState) -> bool:
    # A run can end only on a step that was evaluated.
    earliest_end = state.step if "samples" in state.history[-1] else state.step + 1
    return not _differences(state.identity, wanted.identity) and earliest_end <= wanted.total_steps


def _refuse_other_run(output: Path, identity: object, wanted: RunState) -> None:
    if not isinstance(identity, dict):
        raise UserError(f"{output} already holds a model. {_CHOICES}")
    if differences := _differences(identity, wanted.identity):
        raise UserError(f"{output} holds another run: {'; '.join(differences)}. {_CHOICES}")


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    old = _BEFORE_THE_KEY | old
    # A key that only one side has belongs to another method or objective, and that difference is named.
    return [
        _FINGERPRINTS.get(key) or f"{key} was {old[key]} and is now {new[key]}"
        for key in new
        if key in old and old[key] != new[key]
    ]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
