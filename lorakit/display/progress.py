"""Training as it happens: a live bar in a terminal or a notebook, plain lines anywhere else."""

import math
import time
from collections import deque
from contextlib import suppress
from typing import Any, Self

import rich.progress

from lorakit.display.console import console, duration, in_notebook, notice
from lorakit.display.notebook import NotebookBar
from lorakit.display.samples import show_samples
from lorakit.results import measures_in

_SECONDS_BETWEEN_LINES = 15


class Progress:
    def __init__(self, step: int, total_steps: int) -> None:
        self._total = total_steps
        self._recent: deque[dict[str, Any]] = deque(maxlen=20)
        self._printed_at = -math.inf
        screen = console()
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=screen,
            disable=not screen.is_interactive,
            auto_refresh=False,  # A drawing thread would take time from the two or four cores we have.
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(f"step {step}/{total_steps}", total=total_steps, completed=step)
        self._in_cell = NotebookBar(total_steps) if in_notebook() and not screen.quiet else None

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.stop()
        if self._in_cell and self._recent:
            self._in_cell.draw()

    def show(self, event: dict[str, Any]) -> None:
        """Take in an event of the run's history."""
        # Ctrl-C also ends the `tee` that we may be writing to, and the step has yet to be saved.
        with suppress(OSError):
            self._show(event)

    def _show(self, event: dict[str, Any]) -> None:
        if "loss" in event:
            self._show_step(event)
        if event.get("epoch_loss") is not None:
            notice(f"Mean training loss in epoch {event['epoch']}: {event['epoch_loss']:.4f}")
        if "eval_loss" in event:
            when = f"after step {event['step']}" if event["step"] else "before training"
            figures = [f"perplexity {event['eval_perplexity']:,.2f}"]
            figures += [f"{name.replace('_', ' ')} {each:.3f}" for name, each in measures_in(event).items()]
            notice(f"Held-out loss {when}: {event['eval_loss']:.4f} ({', '.join(figures)})")
        # The first and the last samples are shown side by side at the end.
        if 0 < event["step"] < self._total:
            show_samples(event.get("samples", {}))

    def _show_step(self, event: dict[str, Any]) -> None:
        self._recent.append(event)
        step, loss = event["step"], math.nan if event["loss"] is None else event["loss"]
        seconds = sum(each["seconds"] for each in self._recent)
        speed = sum(each["tokens"] for each in self._recent) / seconds
        left = (self._total - step) * seconds / len(self._recent)
        line = f"step {step}/{self._total}  loss {loss:.3f}  {speed:,.0f} tokens/s  {duration(left)} left"
        self._bar.update(self._task, completed=step, description=line, refresh=True)
        overdue = time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES
        if self._in_cell:
            self._in_cell.update(step, line)
        elif self._bar.disable and (overdue or step == self._total):
            notice(line)
            self._printed_at = time.monotonic()
