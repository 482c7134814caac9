"""Task scores in words."""

from collections.abc import Mapping, Sequence

from lorakit.results import Scores

_SHARES = ("exact_match", "valid_json", "preference_accuracy", "chosen_likelier")
"""These count prompts, so they read best as percentages."""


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
