"""Results and runs as the terminal shows them. All of display works from results and plain values."""

import dataclasses
import io
import json
import logging
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lorakit.console import Progress, aligned, duration, harmless, size, write
from lorakit.results import (
    ChatResult,
    ComparedRun,
    CompareResult,
    GenerateResult,
    PreviewResult,
    Result,
    Scores,
    labelled,
    measures_in,
)

logger = logging.getLogger(__name__)

_SHARES = ("exact_match", "valid_json", "preference_accuracy", "chosen_likelier")
"""These count prompts, so they read best as percentages."""


def show_json(result: Any) -> None:
    write(json.dumps(_finite(dataclasses.asdict(result))) + "\n")


def _finite(value: Any) -> Any:
    """JSON has no NaN, and strict parsers refuse the word."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show_result(result: Result) -> None:
    match result:
        case ChatResult() | GenerateResult() | PreviewResult():
            pass  # These commands write as they go.
        case CompareResult():
            write(f"{_comparison_text(result.runs)}\n\n{result.verdict}\n")
        case _:
            write(aligned(_result_facts(result)) + "\n")


def _result_facts(result: Any) -> list[tuple[str, str]]:
    rows = []
    for name, value in dataclasses.asdict(result).items():
        if hasattr(Scores(), name):
            continue
        if isinstance(value, dict):
            rows += [(f"{name.replace('_', ' ')}: {key}", f"{each:.4g}") for key, each in value.items()]
        elif name == "problems" and value:
            rows += [("problem", each) for each in value]
        elif value is not None:
            rows.append(labelled(name, value))
    return rows + (score_facts(result) if isinstance(result, Scores) else [])


def score_label(name: str, result: Scores) -> str:
    return (
        "accuracy" if name == "exact_match" and result.majority_share is not None else name.replace("_", " ")
    )


def score_text(name: str, value: float) -> str:
    if name in _SHARES:
        return f"{value:.1%}".replace(".0%", "%")
    return f"{value:.{1 if abs(value) > 1 else 3}f}"


def interval_text(name: str, interval: Sequence[float] | None) -> str:
    return " to ".join(score_text(name, end) for end in interval or ())


def with_interval(
    name: str,
    scores: Mapping[str, float],
    intervals: Mapping[str, list[float]],
    label: str = "95% interval: ",
) -> str:
    doubt = f" ({label}{interval_text(name, intervals[name])})" if name in intervals else ""
    return score_text(name, scores[name]) + doubt


def score_facts(result: Scores) -> list[tuple[str, str]]:
    rows = [("scored prompts", f"{result.scored_prompts:,}")] if result.scored_prompts else []
    for name in result.scores:
        label = score_label(name, result)
        for whose, scores, intervals in (
            (label, result.scores, result.score_intervals),
            (f"base {label}", result.base_scores, result.base_score_intervals),
        ):
            if name in scores:
                rows.append((whose, with_interval(name, scores, intervals)))
        if name in result.score_settings:
            rows.append((f"{label} settings", result.score_settings[name]))
    if result.majority_share is not None:
        rows.append(("commonest label", f"{result.majority_share:.0%} of the prompts"))
    return rows


def short_names(outputs: Sequence[str]) -> list[str]:
    """Without the folders that all are in."""
    paths = [Path(output).absolute().parts for output in outputs]
    shared = len(os.path.commonprefix([parts[:-1] for parts in paths]))  # noqa: RUF071 (part by part)
    return ["/".join(parts[shared:]) for parts in paths]


def _comparison_text(runs: Sequence[ComparedRun]) -> str:
    rows = [["", *short_names([run.output for run in runs])]]
    rows += [[label, *cells] for label, cells in comparison_table(runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def comparison_table(runs: Sequence[ComparedRun]) -> list[tuple[str, list[str]]]:
    scores = dict.fromkeys(name for run in runs for name in run.scores)
    return [
        *((key, [_setting(run.settings[key]) for run in runs]) for key in runs[0].settings),
        ("held-out loss", ["" if run.eval_loss is None else f"{run.eval_loss:.4f}" for run in runs]),
        *((name.replace("_", " "), [_score(name, run) for run in runs]) for name in scores),
        ("steps", [f"{run.steps:,}" for run in runs]),
        ("time", [duration(run.train_seconds) for run in runs]),
        ("size", [size(run.size_bytes) for run in runs]),
    ]


def _score(name: str, run: ComparedRun) -> str:
    return with_interval(name, run.scores, run.score_intervals, label="") if name in run.scores else ""


def _setting(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return "not set" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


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
