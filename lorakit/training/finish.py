"""Turning a complete run's checkpoints into its result: the best weights, their scores, and a verdict."""

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from lorakit.adapter.open import open_named
from lorakit.adapter.write import describe, save_tokenizer, save_weights
from lorakit.console import counted
from lorakit.data.dataset import TokenizedData, held_out_digests
from lorakit.data.writers import write_predictions
from lorakit.display.report import Scored, render_report
from lorakit.display.terminal import show_before_and_after
from lorakit.errors import RunError, UserError
from lorakit.inference.confidence import calibrate
from lorakit.inference.task import Task, for_base, sample
from lorakit.model.load import ModelSpec, build_model, load_for_generation
from lorakit.model.logprobs import Model
from lorakit.results import (
    Answer,
    FitResult,
    Scores,
    Suspect,
    coverage_text,
    measures_in,
    score_text,
    with_interval,
)
from lorakit.system.allocator import close_gaps, let_go
from lorakit.system.file_names import REPORT, RUN, SUSPECTS
from lorakit.system.hardware import explaining_exhausted_memory, held_memory, peak_memory
from lorakit.training.dpo import with_preferences
from lorakit.training.run import Run

logger = logging.getLogger(__name__)

_NOTICEABLE = 0.01
"""In nats a token: one per cent of perplexity. A label's loss is small, so a twentieth of it counts too."""
_DIVERGED = 1.1
"""Times the held-out loss before training."""
_FEWEST_PROMPTS, _MOST_PROMPTS = 200, 1000
"""To score unasked. In between, it is a twentieth of the rows that were trained on."""
_FEWEST_CHECKED, _FEWEST_COUNTED = 100, 20_000
"""Rows that the model, and that naive Bayes, look through for wrong labels. A longer run affords more."""
_SMALLEST_CACHE = 2**26


class Assessment(NamedTuple):
    task: Task
    """With the prompts that were answered, and the calibration that they gave."""
    answers: list[Answer]
    suspects: list[Suspect] | None = None
    baseline: tuple[float, int] | None = None


def finish(run: Run, spec: ModelSpec, task: Task | None) -> FitResult:
    recipe, data, state, losses = run.recipe, run.data, run.state, run.state.eval_losses
    preferred = state.ranking if recipe.train.keep_best else []
    if not (step := run.checkpoints.first_whole([*preferred, state.step])):
        raise RunError(f"{run.checkpoint} changed under the run. Run the same command again.")
    weights = run.checkpoints.path(step)
    if losses and losses[step] >= losses[0] and recipe.train.keep_best and state.may_keep_start:
        step, weights = 0, run.checkpoints.staging / "start"
        save_weights(build_model(spec, quantize=recipe.model.quantize), weights)
        save_tokenizer(data.template, weights)
        describe(weights, run.record(), data.template)
        let_go()  # Before scoring loads it again.

    assessed = _assess(task, weights, spec, run) if task else None
    task, answers, suspects, baseline = assessed or (None, list[Answer](), None, None)
    scores = task.score(answers) if task else Scores()
    before, after = state.evaluation(0), state.evaluation(step)
    if run.validation and run.validation.has_rejected:
        scores = with_preferences(scores, measures_in(after), measures_in(before), len(run.validation))
    # Added tokens alone can lower the loss. DPO is not meant to lower the perplexity.
    judges = ("eval_loss", "eval_perplexity") if data.objective == "sft" else ("eval_loss",)
    result = FitResult(
        **vars(scores),
        output=recipe.output,
        steps=state.step,
        kept_step=step,
        helped=all(after[name] < before[name] for name in judges) if losses else None,
        tokens=sum(event["tokens"] for event in state.updates),
        train_loss=state.mean_loss(math.ceil(len(data.train) / recipe.train.examples_per_step)),
        eval_loss=losses.get(step),
        perplexity=after.get("eval_perplexity"),
        base_perplexity=before.get("eval_perplexity"),
        tokens_per_second=state.tokens_per_second(),
        peak_memory_mb=round(peak_memory(spec.device) / 2**20),
        suspects=None if suspects is None else len(suspects),
        baseline_accuracy=baseline[0] if baseline else None,
        baseline_rows=baseline[1] if baseline else None,
    )

    is_cut = state.total_steps < state.length["steps"]
    findings, advice = findings_of(result), advice_for(losses, result, is_cut)
    samples = before.get("samples", {}), after.get("samples", {})
    scored = Scored(answers, task.is_right, task.tallies(answers), suspects or []) if task else None
    report = render_report(
        recipe, data.overview(), result, findings, advice, state.history, _sampled(data, *samples), scored
    )
    figures = {key: value for key, value in asdict(result).items() if key != "output"}
    held_out = held_out_digests(run.validation) if run.validation else {}
    record = run.record(length=state.length, result=figures, held_out=held_out)
    run.publish(weights, replace(record, answers=task.asked) if task else record, report, answers)
    if suspects or (run.output / RUN / SUSPECTS).exists():
        write_predictions(run.output / RUN / SUSPECTS, suspects or [])
    show_before_and_after(*samples)
    logger.info("\n".join(["", *findings, " ".join(advice), f"The report is {run.output / RUN / REPORT}\n"]))
    return result


def _scored_rows(trained_rows: int) -> int:
    return min(max(_FEWEST_PROMPTS, trained_rows // 20), _MOST_PROMPTS)


def _checked_rows(trained_rows: int) -> int:
    return max(_FEWEST_CHECKED, trained_rows // 10)


def rows_to_answer(run: Run, steps: int) -> int:
    """About how many `finish` will put to the model and its base after so many steps."""
    data, metrics, trained_rows = (
        run.data,
        run.recipe.report.metrics,
        steps * run.recipe.train.examples_per_step,
    )
    if not data.validation or not (metrics or (metrics is None and data.answers.kind != "text")):
        return 0
    scored = len(data.validation) if metrics else min(len(data.validation), _scored_rows(trained_rows))
    checked = _checked_rows(min(len(data.train), trained_rows)) if data.answers.labels else 0
    return scored + len(for_base(range(scored))) + checked


def _assess(task: Task, weights: Path, untrained: ModelSpec, run: Run) -> Assessment | None:
    """With the model as `predict` loads it. If memory runs out, what was measured so far is kept."""
    section, trained_rows = run.recipe.model, run.state.step * run.recipe.train.examples_per_step
    count = _scored_rows(trained_rows)
    if run.recipe.report.metrics is None and count < len(task.questions):
        logger.info(
            f"Scores are measured on {count:,} of the {len(task.questions):,} held-out prompts. "
            "`lorakit eval` scores them all."
        )
        task = replace(task, questions=sample(task.questions, count))

    def load(spec: ModelSpec) -> Model:
        if section.quantize in ("int8", "nf4"):
            return load_for_generation(spec, section.quantize, run.state.speedups.get("patches", []))
        return load_for_generation(spec)

    assessed = None
    try:
        with explaining_exhausted_memory():
            model = load(open_named(weights, section.trust_remote_code).spec(untrained.device))
            # Scoring stays within what training took. Half of that is for a pass's own tensors.
            spare = peak_memory(untrained.device) - held_memory(untrained.device)
            task = replace(task, cache_bytes=min(task.cache_bytes, max(_SMALLEST_CACHE, spare // 2)))
            assessed = Assessment(task, answers := task.ask(model))
            if task.has_confidence:
                assessed = Assessment(task := _calibrated(task, answers), answers)
            if has_labels := len(task.asked.labels) > 1 and task.metrics:
                from lorakit.inference.baseline import baseline_accuracy
                from lorakit.inference.suspects import find_suspects, labelled_rows

                rows = labelled_rows(run.data, max(_FEWEST_COUNTED, trained_rows))
                checked = _checked_rows(min(len(rows), trained_rows))
                close_gaps()  # The first cache has left large ones.
                assessed = Assessment(task, answers, find_suspects(rows, task.answerer(model), checked))
            del model
            let_go()  # One model in memory at a time.
            start = replace(untrained, train=False, lora=None if untrained.scratch else run.start.lora)
            task.ask_base(load(start), answers, for_base(range(len(answers))))
            let_go()
            if has_labels:
                assessed = assessed._replace(baseline=baseline_accuracy(rows, task))
    except (RunError, UserError) as error:
        cause, lacking = str(error).partition(". ")[0].rstrip("."), "some scores" if assessed else "scores"
        logger.info(f"{cause}. So the result is saved without {lacking}: `lorakit eval` can measure them.")
    return assessed


def _calibrated(task: Task, answers: list[Answer]) -> Task:
    """The answers get their calibrated confidence."""
    asked = replace(task.asked, calibration=calibrate(*task.outcomes(answers)))
    for answer in answers:
        if answer["confidence"]:
            answer["confidence"] = asked.confidence(math.log(answer["confidence"]))
    return replace(task, asked=asked)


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
        label, score = result.score_label(name), with_interval(name, result.scores, result.score_intervals)
        before = score_text(name, result.base_scores[name]) if name in result.base_scores else None
        went = f"went from {before} to" if before and not result.sample_scores else "is"
        findings.append(f"On {result.scored_prompts:,} held-out prompts, {label} {went} {score}.")
        if name in result.sample_scores:
            after = score_text(name, result.sample_scores[name])
            findings.append(f"It was {before} on a sample of {result.base_prompts}, where it is now {after}.")
    findings.append(
        f"Held-out perplexity went from {result.base_perplexity:,.2f} to {result.perplexity:,.2f}."
    )
    for level in result.coverage:
        if level["threshold"] is not None:
            findings.append(f"At {level['accuracy']:.0%} right, it can answer {coverage_text(level)}.")
    if result.coverage and result.coverage[0]["threshold"] is None:
        least = f"{result.coverage[0]['accuracy']:.0%}"
        findings.append(f"These answers cannot vouch for {least} right at any threshold of confidence.")
    if result.baseline_accuracy is not None:
        findings.append(_against_baseline(result, result.baseline_accuracy))
    if result.suspects:
        findings.append(f"{counted(result.suspects, 'row')} may be mislabelled: see {RUN}/{SUSPECTS}.")
    return findings


def _against_baseline(result: FitResult, accuracy: float) -> str:
    low, high = result.score_intervals.get("exact_match", (math.inf, math.inf))
    verdict = ": it beats this model" if accuracy > high else ": it does as well" if accuracy >= low else ""
    rival = f"TF-IDF with a linear classifier, trained in seconds on {result.baseline_rows:,} rows"
    return f"{rival}, gets {score_text('exact_match', accuracy)}{verdict}."


def advice_for(losses: Mapping[int, float], result: FitResult, is_cut: bool = False) -> list[str]:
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
    return [*advice, _on_the_curve(losses, result, is_cut)]


def _on_the_curve(losses: Mapping[int, float], result: FitResult, is_cut: bool) -> str:
    """A run `is_cut` if its time ended it."""
    steps = sorted(losses)
    best = min(steps, key=losses.__getitem__)
    first, (previous, last) = losses[0], (losses[step] for step in steps[-2:])
    # Overfitting also raises the held-out loss, but lowers the training loss.
    if last > _DIVERGED * first and (result.train_loss or last) > first:
        return "It diverged: both losses ended above where they began. Try a fifth of train.lr."
    if best == 0:
        return "Try a lower train.lr, and check the data with `lorakit preview`."
    noticeable = min(_NOTICEABLE, max(last / 20, _NOTICEABLE / 10))
    if last > losses[best] + noticeable:
        return (
            f"It overfits after step {best}; the weights of step {result.kept_step} were kept. "
            "Try more data, fewer epochs or lora.dropout."
        )
    train_on = "To train on, run it again with {}, and no --overwrite."
    if is_cut and previous - last > noticeable:
        return f"The time ended it early. {train_on.format('a larger train.max_minutes')}"
    if len(steps) == 2:
        return "It was evaluated only at the end. Set train.eval_steps to see whether more steps would help."
    if previous - last > noticeable:
        return f"It was still improving. {train_on.format('more epochs or steps')}"
    return "It has levelled off. More data or a larger model will gain more than more steps."
