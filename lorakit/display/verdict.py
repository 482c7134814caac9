"""Whether a run worked, in a few sentences."""

from collections.abc import Mapping

from lorakit.results import FitResult

_NOTICEABLE = 0.01
"""In nats a token: one per cent of perplexity."""


def verdict(eval_losses: Mapping[int, float], result: FitResult, *, has_new_tokens: bool) -> list[str]:
    """`eval_losses` is by step, with the model before training at 0."""
    if not eval_losses:
        return [
            "Nothing was held out, so there is no telling learning from copying.",
            "Set data.eval or data.eval_fraction to find out.",
        ]
    steps = sorted(eval_losses)
    sentences = [f"Held-out perplexity went from {result.base_perplexity:,.2f} to {result.perplexity:,.2f}."]
    if has_new_tokens:
        sentences.append("Added tokens in that text raise the first figure: the model had never seen them.")
    for name, score in result.scores.items():
        before = f"went from {result.base_scores[name]:.3g} to" if name in result.base_scores else "is"
        sentences.append(f"{name} {before} {score:.3g}.")
    best = min(steps, key=eval_losses.__getitem__)
    previous, last = (eval_losses[step] for step in steps[-2:])
    if best == 0:
        advice = "Training did not help. Try a lower train.lr, and check the data with `lorakit preview`."
    elif last > eval_losses[best] + _NOTICEABLE:
        advice = (
            f"It overfits after step {best}; the weights of step {result.kept_step} were kept. "
            "Try more data, fewer epochs or lora.dropout."
        )
    elif len(steps) == 2:
        advice = (
            "It was evaluated only at the end. Set train.eval_steps to see whether more steps would help."
        )
    elif previous - last > _NOTICEABLE:
        advice = (
            "It was still improving. To train on, run it again with more epochs or steps, and no --overwrite."
        )
    else:
        advice = "It has levelled off. More data or a larger model will gain more than more steps."
    return [*sentences, advice]
