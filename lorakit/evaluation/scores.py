"""From answers to scores, each with an interval that says how much so few prompts can tell."""

import pkgutil
from collections.abc import Sequence

import numpy as np

from lorakit.errors import UserError, did_you_mean
from lorakit.evaluation.metrics import Predictions, References, Scorer
from lorakit.recipe import METRICS

RESAMPLES = 1000


def checked_metrics(metrics: str | Sequence[str]) -> list[str]:
    """Names, in a list or with commas between them. Each is tried, which shows a missing extra at once."""
    listed = metrics.strip("[]").split(",") if isinstance(metrics, str) else metrics
    if not isinstance(listed, list | tuple) or not all(isinstance(name, str) for name in listed):
        raise UserError(f"metrics must be a list of names. There are {', '.join(METRICS)}.")
    names = list(dict.fromkeys(filter(None, (name.strip(" \"'") for name in listed))))
    for name in names:
        if name not in METRICS:
            near = did_you_mean(name.lower(), METRICS)
            raise UserError(f"{name[:40]} is not a metric.{near} There are {', '.join(METRICS)}.")
        scorer_for(name, ["a"], [["a"]])
    return names


def scorer_for(name: str, predictions: Predictions, references: References) -> Scorer:
    return pkgutil.resolve_name(METRICS[name])(predictions, references)


def interval(scorer: Scorer, prompts: int) -> list[float]:
    """The bootstrap's 95%: the middle scores of many sets of as many prompts, drawn with replacement."""
    random = np.random.RandomState(0)
    scores = [scorer.score(random.randint(prompts, size=prompts)) for _ in range(RESAMPLES)]
    low, high = np.percentile(scores, [2.5, 97.5]).tolist()
    if not np.isclose(low, high):
        return [low, high]
    # Resampling finds no doubt in 24 of 24. Yet this share of all prompts could be different, and go unseen.
    unseen = 1 - 0.05 ** (1 / prompts)
    return [low * (1 - unseen), high + (scorer.perfect - high) * unseen]
