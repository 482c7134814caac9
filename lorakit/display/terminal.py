"""The terminal while a command is at work: training as it happens, and the lines that are typed."""

import io
import logging
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from lorakit.console import Progress, aligned, harmless
from lorakit.results import measures_in

logger = logging.getLogger(__name__)


class TrainingProgress(Progress):
    """Training as it happens: the bar, with evaluations and samples above it."""

    def __init__(self, step: int, total_steps: int) -> None:
        super().__init__("step", total_steps, done=step, delay=0)
        self._steps: deque[dict[str, Any]] = deque(maxlen=20)

    def show(self, event: dict[str, Any]) -> None:
        """Take in an event of the run's history."""
        # Ctrl-C also ends the `tee` that we may be writing to, and the step has yet to be saved.
        with suppress(OSError):
            self._show(event)

    def _show(self, event: dict[str, Any]) -> None:
        if "loss" in event:
            self._show_step(event)
        if event.get("epoch_loss") is not None:
            logger.info(f"Mean training loss in epoch {event['epoch']}: {event['epoch_loss']:.4f}")
        if "eval_loss" in event:
            when = f"after step {event['step']}" if event["step"] else "before training"
            figures = [f"perplexity {event['eval_perplexity']:,.2f}"]
            figures += [f"{name.replace('_', ' ')} {value:.3f}" for name, value in measures_in(event).items()]
            logger.info(f"Held-out loss {when}: {event['eval_loss']:.4f} ({', '.join(figures)})")
        # The first and the last samples are shown side by side at the end.
        if 0 < event["step"] < self._total:
            for prompt, text in event.get("samples", {}).items():
                logger.info(f"  {_one_line(prompt)} » {_one_line(text)}")

    def _show_step(self, event: dict[str, Any]) -> None:
        self._steps.append(event)
        loss = math.nan if event["loss"] is None else event["loss"]
        speed = sum(step["tokens"] for step in self._steps) / sum(step["seconds"] for step in self._steps)
        self.update(event["step"], f"loss {loss:.3f}", f"{speed:,.0f} tokens/s")


def show_before_and_after(before: Mapping[str, str], after: Mapping[str, str]) -> None:
    for prompt, text in after.items():
        earlier = [("before", _one_line(before[prompt]))] if prompt in before else []
        logger.info("\n" + aligned([("prompt", _one_line(prompt)), *earlier, ("after", _one_line(text))]))


def _one_line(text: str) -> str:
    return text.strip(" ").replace("\n", " ↵ ")


def typed_lines(label: Callable[[], str]) -> Iterator[str]:
    """The lines of stdin until its end. At a terminal, each is asked for with the label."""
    at_terminal = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        with suppress(io.UnsupportedOperation):  # It has been read from already.
            sys.stdin.reconfigure(encoding=None if at_terminal else "utf-8-sig", errors="replace")
    if not at_terminal:
        yield from iter(sys.stdin.readline, "")  # Given the file itself, leaving early would close it.
        return
    with suppress(ImportError):  # Windows has no such module. Its console edits lines itself.
        import readline  # noqa: F401 (importing it gives input() its editing and history)
    with suppress(EOFError):
        while True:
            prompt = f"{harmless(label())}> "
            if not sys.stdout.isatty():
                print(prompt, end="", file=sys.stderr, flush=True)
            yield input(prompt if sys.stdout.isatty() else "")
    logger.info("")
