"""Where a run keeps its checkpoints, metrics and report."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from lorakit.adapter.output import RUN, move
from lorakit.errors import UserError
from lorakit.system.file_names import MANIFEST, RUN_MARKER
from lorakit.training.checkpoints import Checkpoints
from lorakit.training.state import Event

METRICS, RESULTS, REPORT, TENSORBOARD = "metrics.jsonl", "results.json", "report.html", "tensorboard"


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
