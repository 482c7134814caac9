"""A command's result on stdout, for people or as JSON."""

import dataclasses
import json
import math
from typing import Any

from lorakit.display.console import console, duration, facts, size
from lorakit.display.scores import score_facts
from lorakit.results import Scores


def show_json(result: Any) -> None:
    if not console().quiet:
        print(json.dumps(_finite(dataclasses.asdict(result))))


def show_result(result: Any) -> None:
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
    facts(rows + (score_facts(result) if isinstance(result, Scores) else []), stderr=False)


def _finite(value: Any) -> Any:
    """JSON has no NaN, and strict parsers refuse the word."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def labelled(name: str, value: Any) -> tuple[str, str]:
    label = name.replace("_", " ")
    if name.endswith("_mb"):
        return label.removesuffix(" mb"), size(value * 2**20)
    if name.endswith("_seconds"):
        return label.replace("seconds", "time"), duration(value)
    if name.endswith("memorization"):
        return label, f"{value:.0%} of the generated text is copied from the training data"
    if isinstance(value, int | float):
        return label, f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, list):
        return label, ", ".join(value) or "none"
    return label, str(value)
