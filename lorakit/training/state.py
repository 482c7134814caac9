"""What a run remembers. Each checkpoint holds a copy, so any one of them is enough to resume."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from lorakit.results import measures_in, perplexity

Event = dict[str, Any]
"""A line of metrics.jsonl: a step's loss, or an evaluation's held-out loss and samples."""


@dataclass
class RunState:
    identity: dict[str, Any]
    """Whatever decides the result, by recipe key. A run resumes only under the same."""
    length: dict[str, Any]
    """The steps and minutes that were asked for. These may change."""
    total_steps: int
    micro_batch_tokens: int = 0
    arithmetic: dict[str, Any] = field(default_factory=dict)
    """The gate's verdict: the precision and the patches that the run began with."""
    stopped_early: bool = False
    history: list[Event] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.history[-1]["step"] if self.history else 0

    @property
    def is_complete(self) -> bool:
        return self.stopped_early or self.step >= self.total_steps

    @property
    def updates(self) -> list[Event]:
        return [row for row in self.history if "loss" in row]

    @property
    def eval_losses(self) -> dict[int, float]:
        """By step. Step 0 is the model before training."""
        return {row["step"]: row["eval_loss"] for row in self.history if "eval_loss" in row}

    @property
    def ranking(self) -> list[int]:
        """The evaluated steps after 0, best first."""
        losses = self.eval_losses
        return sorted(filter(None, losses), key=losses.__getitem__)

    def perplexity(self, step: int) -> float | None:
        event = self._evaluation(step)
        # In format version 1 the loss was always the cross-entropy, and stood alone.
        return event.get("eval_perplexity", perplexity(event["eval_loss"])) if event else None

    def measures(self, step: int) -> dict[str, float]:
        """What the objective measured at that step, beside the loss and the perplexity."""
        return measures_in(self._evaluation(step))

    def samples(self, step: int) -> dict[str, str]:
        return next((row["samples"] for row in self.history if row["step"] == step and "samples" in row), {})

    def mean_loss(self, last_steps: int) -> float | None:
        rows = [row for row in self.updates[-last_steps:] if row["loss"] is not None]
        return fmean([row["loss"] for row in rows], [row["tokens"] for row in rows]) if rows else None

    def tokens_per_second(self) -> float:
        """The first step also pays for warming up, so it is left out if there are others."""
        updates = self.updates[1:] or self.updates
        return sum(row["tokens"] for row in updates) / sum(row["seconds"] for row in updates)

    def _evaluation(self, step: int) -> Event:
        return next((row for row in self.history if row["step"] == step and "eval_loss" in row), {})
