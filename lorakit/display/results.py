"""A command's result on stdout, for people or as JSON."""

import dataclasses
import json
import math
from typing import Any

from lorakit.display.console import console, duration, facts, size


def show_json(result: Any) -> None:
    if not console().quiet:
        # JSON has no NaN, and strict parsers refuse the word.
        fields = dataclasses.asdict(result).items()
        print(
            json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields})
        )


def show_result(result: Any) -> None:
    fields = dataclasses.asdict(result).items()
    facts((_row(name, value) for name, value in fields if value is not None), stderr=False)


def _row(name: str, value: Any) -> tuple[str, str]:
    label = name.replace("_", " ")
    if name.endswith("_mb"):
        return label.removesuffix(" mb"), size(value * 2**20)
    if name.endswith("_seconds"):
        return label.replace("seconds", "time"), duration(value)
    if name.endswith("memorization"):
        return label, f"{value:.0%} of the generated text is copied from the training data"
    if isinstance(value, int | float):
        return label, f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return label, str(value)
