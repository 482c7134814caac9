"""How a model should be asked: what kind of answers it was trained to give, and how long they are."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class AnswerConfig:
    """It is saved with the adapter. The defaults suit a model of which nothing is known."""

    kind: Literal["labels", "json", "text"] = "text"
    max_tokens: int = 100
    """How long an answer may be, with room to spare."""
    greedy: bool = False
    """Whether a prompt has a right answer. Else the text is sampled."""
    labels: tuple[str, ...] = ()
    schema: dict[str, Any] | None = field(default=None, hash=False)
    """The JSON Schema that answers meet."""
    calibration: tuple[float, float] | None = None
    """The slope and the intercept that turn an answer's log-odds into those of its being right."""

    def confidence(self, logprob: float) -> float:
        """The chance that an answer of this log-probability is right."""
        if not self.calibration or logprob == -math.inf:
            return math.exp(logprob)
        slope, intercept = self.calibration
        return (1 + math.tanh((slope * log_odds(logprob) + intercept) / 2)) / 2


def log_odds(logprob: float) -> float:
    """fp32 cannot tell a probability within a millionth of 1 from certainty."""
    return logprob - math.log(max(-math.expm1(logprob), 1e-6))
