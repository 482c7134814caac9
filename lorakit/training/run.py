"""A run's output folder: what it holds already, and so whether training starts, resumes or is done.

The adapter lies in the folder itself. run/ has all that is private: the tokens, the checkpoints, the
metrics and the report. A run that will replace another writes to run.new/ until it has finished.
"""

import dataclasses
import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lorakit.adapter import write
from lorakit.adapter.manifest import Manifest, read_record, record_in, remember
from lorakit.adapter.open import SavedModel
from lorakit.data.dataset import TokenizedData
from lorakit.data.template import ChatTemplate
from lorakit.errors import UserError
from lorakit.recipe import Recipe
from lorakit.results import FitResult
from lorakit.system import disk, processes
from lorakit.system.file_names import (
    ANSWERS,
    KEPT,
    MANIFEST,
    METRICS,
    NEW_RUN,
    RECORD,
    REPORT,
    RESULTS,
    RUN,
    RUN_MARKER,
    TENSORBOARD,
    matching,
)
from lorakit.training.checkpoints import Checkpoints, Event, RunState

logger = logging.getLogger(__name__)

Identity = dict[str, Any]

_DECISIVE = ("method", "optimizer", "batch_size", "schedule", "warmup", "weight_decay", "seed", "precision")
_CHOICES = "Choose another --output, or pass --overwrite to replace it."
_FINGERPRINTS = {
    "data": "the data (its text, format, max_length, added tokens or held-out part) has changed",
    "model.name": "the model that it starts from has changed",
    "data_collator": "data_collator gives other ids or labels",
}
_INCOMING = ".incoming"


class Run:
    state: RunState
    is_planned = False
    """Whether state.total_steps stands, because the same length was asked for before."""
    result: FitResult | None = None
    """Set if this very run has finished already."""

    @classmethod
    @contextmanager
    def open(cls, recipe: Recipe, start: SavedModel, *, overwrite: bool, dry_run: bool) -> Iterator["Run"]:
        """Holds the output folder's lock. A dry run gets a folder that is thrown away."""
        _check_output(Path(recipe.output), start, writing=not dry_run)
        with ExitStack() as held:
            output = Path(held.enter_context(TemporaryDirectory()) if dry_run else recipe.output)
            processes.on_first(lambda: held.enter_context(write.only_writer(output)))
            held.enter_context(disk.explaining_full_disk(output))
            yield processes.on_first(lambda: cls(output, overwrite))

    def __init__(self, output: Path, overwrite: bool) -> None:
        self.output, self.overwrite = output, overwrite
        _check_ours(output / RUN)
        self.is_taken, self.published = write.holds_model(output), write.published_record(output)
        self._was_just_published = bool(self.published and record_in(output / NEW_RUN, self.published))
        self._settle(replaced=self._was_just_published)
        replaces = overwrite and (self.is_taken or (output / NEW_RUN).exists())
        self.folder = output / (NEW_RUN if replaces else RUN)
        _check_ours(self.folder)
        self._stopped = self.checkpoints.newest_state()

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder)

    @property
    def checkpoint(self) -> Path | None:
        """The one to resume from."""
        return self.checkpoints.path(self.state.step) if self.state.step else None

    def earlier(self, recipe: Recipe, start: SavedModel) -> Manifest | None:
        """The record of the run that is here, if it may be this one: all but its data is the same."""
        if self._stopped:
            record, old = read_record(self.checkpoints.path(self._stopped.step)), self._stopped.identity
        elif self.published and (self._was_just_published or not self.overwrite):
            record, old = self.published, self.published.run.get("identity")
        else:
            return None
        if not isinstance(old, dict):
            return None
        if recipe.train.objective == "auto" and old["train.objective"] in ("sft", "dpo"):  # The data decided.
            train = dataclasses.replace(recipe.train, objective=old["train.objective"])
            recipe = dataclasses.replace(recipe, train=train)
        return None if _differences(old, identity_of(recipe, start)) else record

    def start(self, recipe: Recipe, start: SavedModel, data: TokenizedData, collator: str | None) -> None:
        """Sets `state`, or else `result`. Refuses if that would cost another run."""
        train, tokens = recipe.train, repr(data.template.config.tokens).encode()
        identity = identity_of(recipe, start) | {"data_collator": collator}
        identity["data"] = f"{data.fingerprint}-{hashlib.sha256(tokens).hexdigest()[:16]}"
        steps = train.max_steps or train.epochs * -(-len(data.train) // train.batch_size)
        self.state = RunState(identity, {"steps": steps, "minutes": train.max_minutes}, steps)
        vars(self).update(processes.on_first(lambda: vars(self._decide(recipe))))

    def _decide(self, recipe: Recipe) -> "Run":
        output, wanted, published, stopped = self.output, self.state, self.published, self._stopped
        if published and self._was_just_published and published.run["identity"] == wanted.identity:
            # The same command again, after one that was stopped with only tidying left to do.
            self.overwrite &= published.run["length"] != wanted.length
        damage = write.damaged_file(output) if self.is_taken and not self.overwrite else None
        if published and not self.overwrite:
            _refuse_other_run(output, published.run.get("identity"), wanted)
            if published.run["length"] == wanted.length and _ends_alike(published, recipe) and not damage:
                length = "max_steps" if recipe.train.max_steps else "epochs"
                logger.info(
                    f"{output} is finished already. Raise train.{length} to train on, or pass --overwrite."
                )
                self.result = FitResult(**published.run["result"] | {"output": str(output)})
                return self

        if stopped and self.overwrite and not _can_resume(stopped, wanted):
            self.folder, stopped = output / NEW_RUN, None
            _check_ours(self.folder)
            _clear(self.folder)
        if stopped:
            self._resume(stopped, recipe)
            if damage:
                logger.info(
                    f"{output / damage} is missing or damaged, so it is rebuilt from the checkpoints."
                )
        elif damage:
            raise UserError(
                f"{output / damage} is missing or damaged, and there is no whole checkpoint to rebuild it "
                "from. Pass --overwrite to train again."
            )
        elif self.is_taken and not self.overwrite:
            raise UserError(
                f"{output} is finished, and has no whole checkpoint left to resume from. To train it further "
                f"with a fresh optimizer, use --model.name {output} and another --output."
            )
        return self

    def _resume(self, stopped: RunState, recipe: Recipe) -> None:
        _refuse_other_run(self.output, stopped.identity, self.state)
        if not _can_resume(stopped, self.state):
            raise UserError(
                f"{self.output} has already had {stopped.step} steps, and can only go on to more. {_CHOICES}"
            )
        self.is_planned = stopped.length == self.state.length
        if not self.is_planned:
            stopped.length, stopped.total_steps = self.state.length, self.state.total_steps
        record = read_record(self.checkpoints.path(stopped.step))
        patience, more = record and record.section("train").get("patience"), recipe.train.patience
        if not self.is_planned or (patience and (more is None or more > patience)):
            stopped.stopped_early = False
        self.state = stopped

    def keep(self, data: Sequence[TokenizedData], reference: SavedModel | None) -> None:
        """What later commands need, whatever becomes of the cache, the sources and the first adapter."""
        _make(self.output / RUN)
        write.ignore_private_files(self.output)
        for tokenized in data:
            tokenized.keep(self.output / RUN / KEPT / tokenized.fingerprint)
        if reference:
            copy = self.output / RUN / KEPT / reference.source.identity
            write.copy_files(reference.folder, matching(reference.folder, write.ALLOWED), copy)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around the steps. Whatever happened after the checkpoint that the run resumes from is forgotten."""
        if processes.rank() == 0:
            _make(self.folder)
            self.checkpoints.clear_staging()
            (self.folder / METRICS).write_text(_json_lines(self.state.history), encoding="utf-8")
        try:
            processes.on_first(lambda: None)
            yield
        finally:
            if processes.rank() == 0:
                self.checkpoints.clear_staging()

    def log(self, event: Event) -> None:
        self.state.history.append(event)
        if processes.rank() == 0:
            with (self.folder / METRICS).open("a", encoding="utf-8") as file:
                file.write(_json_lines([event]))

    def publish(
        self, weights: Path, record: Manifest, template: ChatTemplate, report: str, answers: Sequence[Any]
    ) -> None:
        """Make the checkpoint `weights` the adapter, and this run the one in run/."""
        (self.folder / REPORT).write_text(report, encoding="utf-8")
        (self.folder / ANSWERS).unlink(missing_ok=True)
        if answers:
            disk.write_whole(self.folder / ANSWERS, _json_lines(answers))
        result = {"output": str(self.output)} | record.run["result"]
        disk.write_whole(self.folder / RESULTS, json.dumps(result, indent=2))
        disk.write_whole(self.folder / RECORD, json.dumps(record.to_json(), indent=2))
        with write.publishing(self.output) as staging:
            write.copy_files(weights, write.Checksums.of(weights).files, staging)
            write.make_public(staging, record, template)
        remember(self.output, record)
        self.checkpoints.clear_staging()
        self._settle(replaced=self.folder.name == NEW_RUN)
        in_use = json.dumps(record.to_json())
        for kept in (self.output / RUN).glob(f"{KEPT}/*"):
            if kept.name not in in_use:
                shutil.rmtree(kept, ignore_errors=True)

    def _settle(self, *, replaced: bool) -> None:
        """Move the run that has `replaced` another into run/. If stopped, the next run finishes this."""
        final = self.output / RUN
        if replaced:
            _make(final)
            _clear(final)
            disk.move(self.output / NEW_RUN, final / _INCOMING)
        if (incoming := final / _INCOMING).exists():
            disk.remove(incoming, [RUN_MARKER, ".gitignore"])
            for entry in list(incoming.iterdir()):
                for path in list(entry.iterdir()) if entry.name == TENSORBOARD else [entry]:
                    disk.move(path, disk.free_name(final / path.relative_to(incoming)))
            shutil.rmtree(incoming)


def identity_of(recipe: Recipe, start: SavedModel) -> Identity:
    """The settings that decide the result."""
    train = recipe.train
    identity = {f"train.{key}": getattr(train, key) for key in (*_DECISIVE, "objective")}
    identity |= {"train.lr": train.peak_lr, "model.quantize": recipe.model.quantize}
    if train.method != "scratch":
        identity["model.name"] = start.source.identity
    for name in (train.method, train.objective):  # Each may have a section of its own.
        identity |= {
            f"{name}.{key}": value for key, value in dataclasses.asdict(recipe).get(name, {}).items()
        }
    return identity


def _check_output(output: Path, start: SavedModel, *, writing: bool) -> None:
    """Writing the output replaces its files and checkpoints, so they cannot be what the run stands on."""
    if writing:
        write.check_writable(output)
    path = output.resolve()
    for folder in (start.source.folder, start.folder):
        if path == folder or folder.parent in (path / RUN, path / NEW_RUN):
            raise UserError(f"The output {path} holds the model to start from. Choose another --output.")


def _check_ours(folder: Path) -> None:
    ours = (folder / RUN_MARKER).exists() or any(folder.glob(f"checkpoint-*/{MANIFEST}"))
    if not ours and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise UserError(f"{folder} was not written by lorakit, which needs that name. Move it away.")


def _make(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / RUN_MARKER).touch()


def _clear(folder: Path) -> None:
    """Remove what a run wrote there, and nothing else. Its tokens may be the next run's too."""
    checkpoints = Checkpoints(folder)
    for step in checkpoints.steps():
        checkpoints.remove(step)
    checkpoints.clear_staging()
    written = (RECORD, RESULTS, REPORT, METRICS, ANSWERS, f"{TENSORBOARD}/events.out.tfevents.*")
    disk.remove(folder, matching(folder, written))


def _ends_alike(published: Manifest, recipe: Recipe) -> bool:
    """Whether the settings are the same that choose the result among the checkpoints, and score it."""
    train, ran_out = (
        published.section("train"),
        published.run["result"]["steps"] < published.run["length"]["steps"],
    )
    is_more_patient = train.get("patience") and (recipe.train.patience or float("inf")) > train["patience"]
    same_metrics = published.section("report").get("metrics") == recipe.report.metrics
    return (
        train.get("keep_best") == recipe.train.keep_best
        and same_metrics
        and not (ran_out and is_more_patient)
    )


def _can_resume(state: RunState, wanted: RunState) -> bool:
    # A run can end only on a step that was evaluated.
    earliest_end = state.step if state.is_evaluated else state.step + 1
    return not _differences(state.identity, wanted.identity) and earliest_end <= wanted.total_steps


def _refuse_other_run(output: Path, identity: object, wanted: RunState) -> None:
    if not isinstance(identity, dict):
        raise UserError(f"{output} already holds a model. {_CHOICES}")
    if differences := _differences(identity, wanted.identity):
        raise UserError(f"{output} holds another run: {'; '.join(differences)}. {_CHOICES}")


def _differences(old: Identity, new: Identity) -> list[str]:
    # A key that only one side has belongs to another method or objective, and that difference is named.
    return [
        _FINGERPRINTS.get(key) or f"{key} was {old[key]} and is now {new[key]}"
        for key in new
        if key in old and old[key] != new[key]
    ]


def _json_lines(records: Sequence[Any]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
