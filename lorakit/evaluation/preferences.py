"""How well a model tells chosen answers from rejected ones."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from lorakit.adapter.saved import SavedModel, open_named
from lorakit.errors import UserError
from lorakit.inference.metrics import interval, mean_of
from lorakit.results import Scores

_SHARES = ("preference_accuracy", "chosen_likelier")


def answer_logprobs(logprobs: Iterable[Tensor]) -> Tensor:
    """From the tokens of chosen and rejected answers in turn, to a row for each pair: (chosen, rejected)."""
    return torch.stack([each.sum() for each in logprobs]).view(-1, 2)


def margins(answers: Tensor, reference: Tensor, beta: float) -> Tensor:
    """By how much each chosen answer's reward exceeds the rejected one's."""
    chosen, rejected = (beta * (answers - reference)).unbind(1)
    return chosen - rejected


def preference_measures(answers: Tensor, reference: Tensor, beta: float) -> dict[str, Tensor]:
    """A value for each pair. The first two say how the model has moved, and the last where it stands."""
    margin = margins(answers, reference, beta)
    return {
        "preference_accuracy": _wins(margin),
        "preference_margin": margin,
        "chosen_likelier": _wins(answers[:, 0] - answers[:, 1]),
    }


def dpo_reference(saved: SavedModel, notify: Callable[[str], None]) -> SavedModel | None:
    """The adapter from which DPO trained this one. None if the reference is the base."""
    manifest = saved.manifest
    if not (manifest and manifest.base and manifest.section("train").get("objective") == "dpo"):
        return None
    began_as = manifest.run.get("identity", {}).get("model.name")
    if began_as in (None, manifest.base.fingerprint):
        return None
    name = str(manifest.section("model").get("name"))
    with suppress(UserError):
        start = open_named(name, saved.source.trust_remote_code) if Path(name).is_dir() else None
        if start and start.source.identity == began_as and len(start.tokenizer) == len(saved.tokenizer):
            return start
    notify(f"DPO began from {name}, which is gone or has changed. So the reference is the base model.")
    return None


def preference_scores(
    scores: Scores,
    own: Sequence[Tensor],
    base: Sequence[Tensor] | None,
    reference: Sequence[Tensor],
    beta: float,
) -> Scores:
    """`scores`, with the measures of two models. Each is given as its answers' token log-probabilities."""

    def means(logprobs: Sequence[Tensor]) -> dict[str, float]:
        measures = preference_measures(answer_logprobs(logprobs), answer_logprobs(reference), beta)
        return {name: values.mean().item() for name, values in measures.items()}

    return with_preferences(scores, means(own), means(base) if base else {}, len(own) // 2)


def with_preferences(
    scores: Scores, means: Mapping[str, float], base_means: Mapping[str, float], pairs: int
) -> Scores:
    """`scores`, with the means of those measures over so many held-out pairs."""
    wins = {name: round(means[name] * pairs) for name in _SHARES}
    intervals = {name: interval(mean_of([1] * n + [0] * (pairs - n), ""), pairs) for name, n in wins.items()}
    return replace(
        scores,
        scores={**means, **scores.scores},
        base_scores={**base_means, **scores.base_scores},
        score_intervals=intervals | scores.score_intervals,
        scored_prompts=scores.scored_prompts or pairs,
    )


def _wins(lead: Tensor) -> Tensor:
    """A tie counts half, so the reference itself scores what guessing would. Rounding breaks no tie."""
    return (lead.round(decimals=5).sign() + 1) / 2
