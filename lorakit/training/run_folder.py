"""Where a run keeps its checkpoints, metrics and report."""

import json
from dataclasses import dataclass
from pathlib import Path

from lorakit.errors import UserError
from lorakit.system import disk
from lorakit.system.file_names import ANSWERS, MANIFEST, METRICS, REPORT, RESULTS, RUN_MARKER
from lorakit.system.ledger import RUN, matching
from lorakit.training.checkpoints import Checkpoints
from lorakit.training.state import Event

TENSORBOARD = "tensorboard"


@dataclass(frozen=True)
class RunFolder:
    """output/run, or output/run.new while a run that will replace that one is unfinished."""

    path: Path

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path)

    def begin(self, history: list[Event]) -> None:
        """Forget whatever happened after the checkpoint that holds `history`."""
        self.path.mkdir(exist_ok=True)
        (self.path / RUN_MARKER).touch()
        self.checkpoints.clear_staging()
        (self.path / METRICS).write_text(
            "".join(json.dumps(event) + "\n" for event in history), encoding="utf-8"
        )

    def log(self, event: Event) -> None:
        with (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")

    def clear(self) -> None:
        """Remove what lorakit wrote here, and nothing else."""
        self.checkpoints.clear_staging()
        for step in self.checkpoints.steps():
            self.checkpoints.remove(step)
        self.checkpoints.clear_staging()
        written = (RESULTS, REPORT, METRICS, ANSWERS, f"{TENSORBOARD}/events.out.tfevents.*")
        disk.remove(self.path, matching(self.path, written))

    def gave(self, result: object) -> bool:
        """Whether this run ended with that result, of which no two are alike: it has the run's speed."""
        file = self.path / RESULTS
        return file.is_file() and file.read_text(encoding="utf-8") == json.dumps(result, indent=2)

    def take_over(self) -> Path:
        """Become output/run, now that the new result is published. If it is stopped, it can be repeated."""
        final = self.path.with_name(RUN)
        self.checkpoints.clear_staging()
        if self.path != final:
            RunFolder(final).clear()
            # What is left is someone else's. It comes over, and is back in its place after the rename.
            for folder in filter(Path.is_dir, (final / TENSORBOARD, final)):
                for entry in {*folder.iterdir()} - {folder / RUN_MARKER}:
                    disk.move(entry, disk.free_name(self.path / entry.relative_to(final)))
                (folder / RUN_MARKER).unlink(missing_ok=True)
                folder.resolve().rmdir()
            disk.move(self.path, final.resolve())
        return final

    def check_ours(self) -> None:
        ours = (self.path / RUN_MARKER).exists() or any(self.path.glob(f"checkpoint-*/{MANIFEST}"))
        if not ours and (self.path.is_file() or any(self.path.glob("[!.]*"))):
            raise UserError(f"{self.path} was not written by lorakit, which needs that name. Move it away.")
