"""Checkpoints that are either whole or not there."""

import dataclasses
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lorakit.adapter.manifest import read_manifest
from lorakit.adapter.output import seal
from lorakit.console import notice
from lorakit.errors import RunError, UserError
from lorakit.system import disk
from lorakit.training.state import RunState

_STATE = "run_state.json"
_CHECKSUMS = "checksums.json"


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

    def whole(self, steps: list[int], notify: Callable[[str], None]) -> Iterator[int]:
        """Those of `steps` that are as they were written. The Trainer would resume from half a checkpoint."""
        for step in filter(lambda step: self.path(step).exists(), steps):
            if damage := _damage(self.path(step)):
                notify(f"Skipping {self.path(step)}: {damage} is missing or damaged.")
            else:
                yield step

    def newest_state(self, notify: Callable[[str], None]) -> RunState | None:
        for step in self.whole(self.steps(), notify):
            read_manifest(self.path(step))  # Refuses a newer format.
            try:
                return RunState(**json.loads((self.path(step) / _STATE).read_bytes()))
            except (OSError, TypeError, ValueError) as error:
                raise UserError(f"{self.path(step)} is not a lorakit checkpoint. Move it away.") from error
        return None

    def commit(self, state: RunState, describe: Callable[[Path], None], *, keep: int) -> None:
        """Seal what the Trainer has just staged, give it its name in one rename, and drop older ones."""
        staged = self.staging / self.path(state.step).name
        describe(staged)
        (staged / _STATE).write_text(json.dumps(dataclasses.asdict(state)), encoding="utf-8")
        checksums = {name: disk.checksum(staged / name) for name in disk.files_in(staged)}
        (staged / _CHECKSUMS).write_text(json.dumps(checksums), encoding="utf-8")
        seal(staged)
        self.remove(state.step)  # A damaged one that this run has now caught up with.
        disk.move(staged, self.path(state.step))
        older = [step for step in self.steps() if step <= state.step][keep:]
        for step in set(older) - set(state.ranking[:1]):
            with suppress(RunError):  # One that is in use is no reason to stop. The next save tries again.
                self.remove(step)

    def remove(self, step: int) -> None:
        """What someone has added to it or changed stays, in checkpoint-N.bak."""
        checkpoint = self.path(step)
        if not checkpoint.exists():
            return
        ours = [
            name for name, expected in _checksums(checkpoint).items() if _has(checkpoint / name, expected)
        ]
        theirs = {*disk.files_in(checkpoint)} - {*ours, _CHECKSUMS}
        # Renamed first, so that a crash in mid-removal leaves no damaged checkpoint.
        old = disk.free_name(checkpoint if theirs else self.staging / f"old-{step}")
        disk.move(checkpoint, old)
        if theirs:
            disk.remove(old, {*disk.files_in(old)} - theirs)
            notice(f"{checkpoint} held files that were added or changed. They are now in {old.name}.")
        else:
            shutil.rmtree(old, ignore_errors=True)

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)


def _damage(checkpoint: Path) -> str | None:
    """The name of a file that is not as it was written."""
    if not (checksums := _checksums(checkpoint)):
        return _CHECKSUMS
    return next((name for name, expected in checksums.items() if not _has(checkpoint / name, expected)), None)


def _checksums(checkpoint: Path) -> dict[str, int]:
    try:
        return dict(json.loads((checkpoint / _CHECKSUMS).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


def _has(file: Path, checksum: int) -> bool:
    return file.is_file() and disk.checksum(file) == checksum
