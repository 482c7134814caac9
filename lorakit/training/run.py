"""A run's output folder: what it holds already, and so whether training starts, resumes or is done.

The adapter lies in the folder itself. run/ has all that is private: the tokens, the checkpoints, the
metrics and the report. A run that will replace another writes to run.new/ until it has finished.
"""

import hashlib
import json
import logging
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lorakit.adapter import write
from lorakit.adapter.manifest import Base, Manifest, read_record
from lorakit.adapter.open import SavedModel
from lorakit.data.dataset import Split, TokenizedData
from lorakit.errors import UserError
from lorakit.recipe import PREFERENCE_OBJECTIVES, Recipe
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
    natural_order,
)
from lorakit.training import defaults
from lorakit.training.checkpoints import Checkpoints, Event, RunState

logger = logging.getLogger(__name__)

_DECISIVE = ("method", "optimizer", "batch_size", "schedule", "warmup", "weight_decay", "seed", "precision")
_CHOICES = "Choose another --output, or pass --overwrite to replace it."
_FINGERPRINTS = {
    "data": "the data (its text, format, max_length, added tokens or held-out part) has changed",
    "model.name": "the model that it starts from has changed",
    "data_collator": "data_collator gives other ids or labels",
}
_PRIVATE = (f"/{RUN}/", f"/{NEW_RUN}/", "/*.bak", "/.lorakit-*")


class Run:
    recipe: Recipe
    data: TokenizedData
    state: RunState
    chosen: dict[str, Any]
    """The values of the keys that the user left unset."""
    is_planned = False
    """Whether state.total_steps stands, because the same length was asked for before."""
    result: FitResult | None = None
    """Set if this very run has finished already."""

    @classmethod
    @contextmanager
    def open(cls, output: str, start: SavedModel, *, overwrite: bool, dry_run: bool) -> Iterator["Run"]:
        """Holds the output folder's lock. A dry run gets a folder that is thrown away."""
        with ExitStack() as held:
            folder = Path(held.enter_context(TemporaryDirectory()) if dry_run else output)
            processes.on_first(lambda: held.enter_context(write.claim(folder, "fit", [start.source])))
            yield cls(folder, start, overwrite)

    def __init__(self, output: Path, start: SavedModel, overwrite: bool) -> None:
        self.output, self.start, self.overwrite = output, start, overwrite
        for folder in (output / RUN, output / NEW_RUN):
            is_ours = (folder / RUN_MARKER).exists() or any(folder.glob(f"checkpoint-*/{MANIFEST}"))
            if not is_ours and (folder.is_file() or any(folder.glob("[!.]*"))):
                raise UserError(f"{folder} was not written by lorakit, which needs that name. Move it away.")
        self.folder = _folder(output, overwrite)
        self._published = None if overwrite else write.published_record(output)
        self._stopped = processes.on_first(self.checkpoints.newest_state)
        newest = self._stopped and self.checkpoints.path(self._stopped.step)
        self._earlier = read_record(newest) if newest else self._published
        self._chosen_before = self._earlier.run.get("chosen", {}) if self._earlier else {}

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder)

    @property
    def checkpoint(self) -> Path | None:
        """The one to resume from."""
        return self.checkpoints.path(self.state.step) if self.state.step else None

    @cached_property
    def validation(self) -> Split | None:
        """The held-out examples that the loss is measured on."""
        split, tokens = self.data.validation, self.state.eval_tokens
        return split.sample(tokens) if split and tokens else split

    def record(self, **summary: Any) -> Manifest:
        """What goes with its weights."""
        start, is_new = self.start, self.recipe.train.method == "scratch"
        return Manifest(
            base=None if is_new else Base.of(start.source),
            template=self.data.template.config,
            answers=self.data.answers,
            max_length=self.data.max_length,
            data_fingerprint=self.data.fingerprint,
            recipe=asdict(self.recipe),
            run={
                "identity": self.state.identity,
                "chosen": self.chosen,
                "new_tokens": self.state.new_tokens,
                "answer_keys": self.data.summary.answer_keys,
                "scrubbed": bool(self.data.summary.scrubbed),
                **summary,
            },
            parts=[start.manifest] if start.manifest and not is_new else [],
            run_folder=str(self.output / RUN),
        )

    def earlier(self, recipe: Recipe) -> Manifest | None:
        """The record of the run that is here, if it may be this one: all but its data is the same."""
        old = self._stopped.identity if self._stopped else self._earlier and self._earlier.run.get("identity")
        new = _identity(defaults.settled(recipe, self._chosen_before), self.start)
        if old and recipe.train.objective == "auto" and old["train.objective"] in ("sft", "dpo"):
            del new["train.objective"]  # The data decided.
        return self._earlier if old and not _differences(old, new) else None

    def begin(self, recipe: Recipe, data: TokenizedData, collator: str | None) -> None:
        """Sets `state`, and `result` if there is nothing to do. Refuses if that would cost another run."""
        earlier = self.earlier(recipe)
        may_go_on = not self.overwrite or (earlier and earlier.data_fingerprint == data.fingerprint)
        before = self._chosen_before if may_go_on else {}
        self.chosen = defaults.unset(recipe, defaults.choose(recipe, data, processes.count()) | before)
        self.recipe = recipe = defaults.settled(recipe, self.chosen)
        self.data = data
        tokens = hashlib.sha256(repr(data.template.config.tokens).encode()).hexdigest()[:16]
        identity = _identity(recipe, self.start)
        identity |= {"data": f"{data.fingerprint}-{tokens}", "data_collator": collator}
        train = recipe.train
        steps = train.max_steps or (train.epochs or 1) * math.ceil(len(data.train) / train.examples_per_step)
        self.state = RunState(identity, {"steps": steps, "minutes": train.max_minutes}, steps)
        self.state.rows_together = defaults.rows_together(data)

        if (self.output / MANIFEST).exists() and not self.overwrite:
            self.result = self._finished()
        if self.result or not (stopped := self._stopped):
            return
        if not (obstacle := self._obstacle(stopped)):
            self._resume(stopped)
        elif self.overwrite:
            self.folder = self.output / NEW_RUN
        else:
            raise UserError(f"{self.output} {obstacle}. {_CHOICES}")

    def settle(self, chosen: dict[str, Any]) -> None:
        """For the keys that `begin` had to leave open."""
        chosen = defaults.unset(self.recipe, chosen)
        self.chosen |= chosen
        self.state.identity |= chosen
        self.recipe = defaults.settled(self.recipe, chosen)

    def _finished(self) -> FitResult | None:
        """The published result, or None if the checkpoints can give the one that is asked for."""
        output, published, damaged = self.output, self._published, write.damaged_file(self.output)
        if published:
            if "identity" not in published.run:
                raise UserError(f"{output} already holds a model. {_CHOICES}")
            if differences := _differences(published.run["identity"], self.state.identity):
                raise UserError(f"{output} holds another run: {differences}. {_CHOICES}")
            if not damaged and self._ends_as(published):
                key = "max_steps" if self.recipe.train.max_steps else "epochs"
                key = "max_minutes" if self._ran_out(published) and self.recipe.train.max_minutes else key
                logger.info(
                    f"{output} is finished already. Raise train.{key} to train on, or pass --overwrite."
                )
                return FitResult(**published.run["result"] | {"output": str(output)})
        if not self._stopped:
            problem = f"{output / damaged} is missing or damaged" if damaged else f"{output} is finished"
            raise UserError(
                f"{problem}, and no whole checkpoint is left. Pass --overwrite to train again. To train a "
                "model further with a fresh optimizer, give it as --model.name, with another --output."
            )
        if damaged:
            logger.info(f"{output / damaged} is missing or damaged, so it is rebuilt from the checkpoints.")
        return None

    def _ends_as(self, published: Manifest) -> bool:
        """Whether the same settings end the run, choose among its checkpoints, and ask and score it."""
        return (
            published.run["length"] == self.state.length
            and published.section("train").get("keep_best") == self.recipe.train.keep_best
            and published.section("report").get("metrics") == self.recipe.report.metrics
            and published.run.get("answer_keys", []) == self.data.summary.answer_keys
            and not (self._ran_out(published) and self._is_more_patient(published))
        )

    def _ran_out(self, published: Manifest) -> bool:
        """Of time, or of patience."""
        return published.run["result"]["steps"] < published.run["length"]["steps"]

    def _is_more_patient(self, earlier: Manifest | None) -> bool:
        before = earlier and earlier.section("train").get("patience")
        return (self.recipe.train.patience or math.inf) > (before or math.inf)

    def _obstacle(self, stopped: RunState) -> str | None:
        differences = _differences(stopped.identity, self.state.identity)
        if differences == _FINGERPRINTS["data"] and not (self.output / RUN / KEPT).exists():
            return (
                "holds a run that kept no tokens, and the data now gives others. If neither the data nor its "
                "settings have changed, this release reads it otherwise: finish the run with the release "
                "that began it"
            )
        if differences:
            return f"holds another run: {differences}"
        # A run can end only on a step that was evaluated.
        if self.state.total_steps < (stopped.step if stopped.is_evaluated else stopped.step + 1):
            return f"has already had {stopped.step} steps, and can only go on to more"
        return None

    def _resume(self, stopped: RunState) -> None:
        self.is_planned = stopped.length == self.state.length
        if not self.is_planned:
            stopped.length, stopped.total_steps = self.state.length, self.state.total_steps
        stopped.stopped_early &= self.is_planned and not self._is_more_patient(self._earlier)
        self.state = stopped

    def prepare_folder(self, learned: Sequence[TokenizedData]) -> None:
        """Before the steps. Whatever happened after the checkpoint that the run resumes from is forgotten."""
        for folder in {self.output / RUN, self.folder}:
            folder.mkdir(exist_ok=True)
            (folder / RUN_MARKER).touch()
        _ignore_private_files(self.output)
        if self.folder.name == NEW_RUN and not self.checkpoint:
            _clear(self.folder)
        self.checkpoints.clear_staging()
        (self.folder / METRICS).write_text(_json_lines(self.state.history), encoding="utf-8")

        # What later commands need, whatever becomes of the cache, the sources and DPO's reference.
        kept, start = self.output / RUN / KEPT, self.start
        for data in (*learned, self.data):
            data.keep(kept / data.fingerprint)
        if start.lora and self.data.objective in PREFERENCE_OBJECTIVES:
            write.copy_files(
                start.folder, matching(start.folder, write.ALLOWED), kept / start.source.identity
            )

    def log(self, event: Event) -> None:
        self.state.history.append(event)
        if processes.rank() == 0:
            with (self.folder / METRICS).open("a", encoding="utf-8") as file:
                file.write(_json_lines([event]))

    def save_checkpoint(self) -> None:
        keep = self.recipe.train.keep_checkpoints
        self.checkpoints.commit(self.state, self.record(), self.data.template, keep=keep)

    def publish(self, weights: Path, record: Manifest, report: str, answers: Sequence[Any]) -> None:
        """Make the checkpoint `weights` the adapter, and this run the one in run/."""
        in_use = json.dumps(record.to_json(), indent=2)
        result = json.dumps({"output": str(self.output)} | record.run["result"], indent=2)
        self.data.keep(self.output / RUN / KEPT / self.data.fingerprint)  # Its answers may have changed.
        (self.folder / ANSWERS).unlink(missing_ok=True)
        for name, text in {
            REPORT: report,
            ANSWERS: _json_lines(answers),
            RESULTS: result,
            RECORD: in_use,
        }.items():
            if text:
                disk.write_whole(self.folder / name, text)
        with write.publishing(self.output) as staging:
            write.copy_files(weights, write.Checksums.of(weights).files, staging)
            write.make_public(staging, record, self.data.template)
        self.checkpoints.clear_staging()
        if self.folder.name == NEW_RUN:
            _take_over(self.folder, self.output / RUN)
        for kept in (self.output / RUN).glob(f"{KEPT}/*"):
            if kept.name not in in_use:
                shutil.rmtree(kept, ignore_errors=True)


def _folder(output: Path, overwrite: bool) -> Path:
    replaces = overwrite and ((output / MANIFEST).exists() or (output / NEW_RUN).exists())
    return output / (NEW_RUN if replaces else RUN)


def earlier_base(recipe: Recipe, overwrite: bool) -> str | None:
    """That of the run which this one may go on with. It is needed before that run can be opened."""
    checkpoints = Checkpoints(_folder(output := Path(recipe.output), overwrite))
    folders = [*map(checkpoints.path, checkpoints.steps()), *([] if overwrite else [output])]
    record = next(filter(None, map(write.published_record, folders)), None)
    if not record or (overwrite and record.section("data").get("train") != recipe.data.train):
        return None
    return record.section("model").get("name") or (record.base.name if record.base else None)


def _identity(recipe: Recipe, start: SavedModel) -> dict[str, Any]:
    """The settings that decide the result."""
    train = recipe.train
    identity = {f"train.{key}": getattr(train, key) for key in (*_DECISIVE, "objective")}
    identity |= {"train.lr": train.peak_lr, "model.quantize": recipe.model.quantize}
    if train.method != "scratch":
        identity["model.name"] = start.source.identity
    for name in (train.method, train.objective):  # Each may have a section of its own.
        identity |= {f"{name}.{key}": value for key, value in asdict(recipe).get(name, {}).items()}
    return identity


def _differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    # A key that only one side has belongs to another method or objective, and that difference is named.
    changed = (key for key in new if key in old and old[key] != new[key])
    return "; ".join(
        _FINGERPRINTS.get(key) or f"{key} was {old[key]} and is now {new[key]}" for key in changed
    )


def _clear(folder: Path) -> None:
    """Remove what a run wrote there, and nothing else. Its tokens may be the next run's too."""
    checkpoints = Checkpoints(folder)
    for step in checkpoints.steps():
        checkpoints.remove(step)
    checkpoints.clear_staging()
    written = (RECORD, RESULTS, REPORT, METRICS, ANSWERS, f"{TENSORBOARD}/events.out.tfevents.*")
    disk.remove(folder, matching(folder, written))


def _take_over(new: Path, old: Path) -> None:
    """The newest checkpoint goes first. So if this is stopped, the same command resumes from what is left."""
    _clear(old)
    old.mkdir(exist_ok=True)
    (old / RUN_MARKER).touch()
    for entry in sorted(new.iterdir(), key=lambda path: natural_order(path.name), reverse=True):
        for path in list(entry.iterdir()) if entry.name == TENSORBOARD else [entry]:
            if path.name not in (RUN_MARKER, ".gitignore"):
                disk.move(path, disk.free_name(old / path.relative_to(new)))
    shutil.rmtree(new)


def _ignore_private_files(folder: Path) -> None:
    """git and uploads to the Hub both obey this file. What someone else wrote in it stays."""
    file = folder / ".gitignore"
    listed = file.read_bytes() if file.exists() else b""
    if missing := [line for line in map(str.encode, _PRIVATE) if line not in listed.splitlines()]:
        with file.open("ab") as ignored:
            ignored.write(b"\n".join([b"", b"# These quote the training data.", *missing, b""]))


def _json_lines(records: Sequence[Any]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
