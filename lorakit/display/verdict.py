"""Whether a run worked, in a few sentences."""

from collections.abc import Mapping
from typing import NamedTuple

from lorakit.display import score_label, score_text, with_interval
from lorakit.results import FitResult

_NOTICEABLE = 0.01
"""In nats a token: one per cent of perplexity."""
_DIVERGED = 1.1
"""Times the held-out loss before training."""


class Verdict(NamedTuple):
    findings: list[str]
    advice: list[str]


def verdict(eval_losses: Mapping[int, float], result: FitResult, *, has_new_tokens: bool) -> Verdict:
    """`eval_losses` is by step, with the model before training at 0."""
    if not eval_losses:
        return Verdict(
            ["Nothing was held out, so there is no telling learning from copying."],
            ["Set data.eval or data.eval_fraction to find out."],
        )
    findings = [_change(name, result) for name in list(result.scores)[:1]]
    findings.append(
        f"Held-out perplexity went from {result.base_perplexity:,.2f} to {result.perplexity:,.2f}."
    )
    if has_new_tokens:
        findings.append("Added tokens in that text raise the first figure: the model had never seen them.")
    return Verdict(findings, [*_on_the_scores(result), _on_the_curve(eval_losses, result)])


def _change(name: str, result: FitResult) -> str:
    before = result.base_scores.get(name)
    went = "is" if before is None else f"went from {score_text(name, before)} to"
    score = f"{score_label(name, result)} {went} {with_interval(name, result.scores, result.score_intervals)}"
    return f"On {result.scored_prompts:,} held-out prompts, {score}."


def _on_the_scores(result: FitResult) -> list[str]:
    advice = []
    for name in list(result.score_intervals)[:1]:
        low, high = result.score_intervals[name]
        if name == "exact_match" and result.majority_share and low <= result.majority_share:
            share = f"{result.majority_share:.0%}"
            advice.append(f"That is not clearly better than always giving the commonest label ({share}).")
        elif name in result.base_scores and low <= result.base_scores[name] <= high:
            advice.append("With so few prompts, that change in the score may be chance.")
    if "preference_accuracy" in result.scores and (result.perplexity or 0) > 2 * (
        result.base_perplexity or 0
    ):
        advice.append("The chosen answers have become much less likely too. dpo.sft_weight counters that.")
    return advice


def _on_the_curve(eval_losses: Mapping[int, float], result: FitResult) -> str:
    steps = sorted(eval_losses)
    best = min(steps, key=eval_losses.__getitem__)
    first, (previous, last) = eval_losses[steps[0]], (eval_losses[step] for step in steps[-2:])
    # Overfitting also raises the held-out loss, but lowers the training loss.
    if last > _DIVERGED * first and (result.train_loss or last) > first:
        return "It diverged: both losses ended above where they began. Try a fifth of train.lr."
    if best == 0:
        return "Training did not help. Try a lower train.lr, and check the data with `lorakit preview`."
    if last > eval_losses[best] + _NOTICEABLE:
        return (
            f"It overfits after step {best}; the weights of step {result.kept_step} were kept. "
            "Try more data, fewer epochs or lora.dropout."
        )
    if len(steps) == 2:
        return "It was evaluated only at the end. Set train.eval_steps to see whether more steps would help."
    if previous - last > _NOTICEABLE:
        return (
            "It was still improving. To train on, run it again with more epochs or steps, and no --overwrite."
        )
    return "It has levelled off. More data or a larger model will gain more than more steps."
