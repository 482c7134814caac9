"""Turning a complete run's checkpoints into its result: the best weights, their scores, and a verdict."""

import gc
import logging
import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from lorakit.adapter.open import open_named
from lorakit.adapter.write import describe, save_tokenizer, save_weights
from lorakit.data.dataset import TokenizedData, held_out_digests
from lorakit.display.report import render_report
from lorakit.display.terminal import show_before_and_after
from lorakit.errors import RunError, UserError
from lorakit.inference.task import Task
from lorakit.model.load import ModelSpec, build_model
from lorakit.results import Answer, FitResult, Scores, measures_in, score_text, with_interval
from lorakit.system.file_names import REPORT, RUN
from lorakit.system.hardware import Hardware, explaining_exhausted_memory, peak_memory
from lorakit.training.dpo import with_preferences
from lorakit.training.run import Run

logger = logging.getLogger(__name__)

_NOTICEABLE = 0.01
"""In nats a token: one per cent of perplexity."""
_DIVERGED = 1.1
"""Times the held-out loss before training."""


def finish(run: Run, spec: ModelSpec, task: Task | None) -> FitResult:
    recipe, data, state, losses = run.recipe, run.data, run.state, run.state.eval_losses
    peak_bytes = peak_memory(Hardware(spec.device, "fp32"))
    preferred = state.ranking if recipe.train.keep_best else []
    if not (step := run.checkpoints.first_whole([*preferred, state.step])):
        raise RunError(f"{run.checkpoint} changed under the run. Run the same command again.")
    weights = run.checkpoints.path(step)
    if losses and losses[step] >= losses[0] and recipe.train.keep_best and state.may_keep_start:
        step, weights = 0, run.checkpoints.staging / "start"
        gc.collect()
        save_weights(build_model(spec, quantize=recipe.model.quantize), weights)
        save_tokenizer(data.template, weights)
        describe(weights, run.record(), data.template)

    answers = _answers(task, weights, spec, run) if task else []
    scores = task.score(answers) if task else Scores()
    before, after = state.evaluation(0), state.evaluation(step)
    if data.validation and data.validation.has_rejected:
        scores = with_preferences(scores, measures_in(after), measures_in(before), len(data.validation))
    # Added tokens alone can lower the loss. DPO is not meant to lower the perplexity.
    judges = ("eval_loss", "eval_perplexity") if data.objective == "sft" else ("eval_loss",)
    result = FitResult(
        **vars(scores),
        output=recipe.output,
        steps=state.step,
        kept_step=step,
        helped=all(after[name] < before[name] for name in judges) if losses else None,
        tokens=sum(event["tokens"] for event in state.updates),
        train_loss=state.mean_loss(math.ceil(len(data.train) / recipe.train.batch_size)),
        eval_loss=losses.get(step),
        perplexity=after.get("eval_perplexity"),
        base_perplexity=before.get("eval_perplexity"),
        tokens_per_second=state.tokens_per_second(),
        peak_memory_mb=round(peak_bytes / 2**20),
    )

    findings, advice = findings_of(result), advice_for(losses, result)
    samples = before.get("samples", {}), after.get("samples", {})
    report = render_report(
        recipe, data.overview(), result, findings, advice, state.history, _sampled(data, *samples), answers
    )
    figures = {key: value for key, value in asdict(result).items() if key != "output"}
    held_out = held_out_digests(data.validation) if data.validation else {}
    run.publish(weights, run.record(length=state.length, result=figures, held_out=held_out), report, answers)
    show_before_and_after(*samples)
    logger.info(f"\n{' '.join([*findings, *advice])}\nThe report is {run.output / RUN / REPORT}\n")
    return result


def _answers(task: Task, weights: Path, untrained: ModelSpec, run: Run) -> list[Answer]:
    section, patches = run.recipe.model, run.state.speedups.get("patches", [])
    try:
        with explaining_exhausted_memory():
            trained = open_named(weights, section.trust_remote_code).spec(untrained.device)
            return task.answers(trained, untrained, section.quantize, patches)
    except (RunError, UserError) as error:
        cause = str(error).partition(". ")[0].rstrip(".")
        logger.info(f"{cause}. So the result is saved without scores: `lorakit eval` can measure them.")
        return []


def _sampled(data: TokenizedData, before: Mapping[str, str], after: Mapping[str, str]) -> list[Answer]:
    return [
        Answer(
            prompt=prompt,
            prediction=text,
            references=data.samples[prompt][1] if prompt in data.samples else [],
            base_prediction=before.get(prompt, ""),
        )
        for prompt, text in after.items()
    ]


def findings_of(result: FitResult) -> list[str]:
    if result.helped is None:
        return ["Nothing was held out, so there is no telling learning from copying."]
    if not result.kept_step:
        return ["Training did not help, so the model is saved as it was before the first step."]
    findings = [] if result.helped else ["Training did not help."]
    if name := next(iter(result.scores), None):
        went = (
            f"went from {score_text(name, result.base_scores[name])} to"
            if name in result.base_scores
            else "is"
        )
        score = with_interval(name, result.scores, result.score_intervals)
        findings.append(
            f"On {result.scored_prompts:,} held-out prompts, {result.score_label(name)} {went} {score}."
        )
    return [
        *findings,
        f"Held-out perplexity went from {result.base_perplexity:,.2f} to {result.perplexity:,.2f}.",
    ]


def advice_for(losses: Mapping[int, float], result: FitResult) -> list[str]:
    """`losses` is the held-out loss by step, with the model before training at 0."""
    if not losses:
        return ["Set data.eval or data.eval_fraction to find out."]
    advice = []
    if result.kept_step and (name := next(iter(result.score_intervals), None)):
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
    return [*advice, _on_the_curve(losses, result)]


def _on_the_curve(losses: Mapping[int, float], result: FitResult) -> str:
    steps = sorted(losses)
    best = min(steps, key=losses.__getitem__)
    first, (previous, last) = losses[0], (losses[step] for step in steps[-2:])
    # Overfitting also raises the held-out loss, but lowers the training loss.
    if last > _DIVERGED * first and (result.train_loss or last) > first:
        return "It diverged: both losses ended above where they began. Try a fifth of train.lr."
    if best == 0:
        return "Try a lower train.lr, and check the data with `lorakit preview`."
    if last > losses[best] + _NOTICEABLE:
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
