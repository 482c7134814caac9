"""Turning a complete run's checkpoints into its result."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path

from lorakit.adapter.manifest import Base, Manifest
from lorakit.adapter.output import publishing
from lorakit.adapter.save import copy_files, describe
from lorakit.console import notice
from lorakit.data.dataset import held_out_digests
from lorakit.data.prepare import TokenizedData
from lorakit.data.sample_prompts import expected_answers
from lorakit.data.template import AnswerTemplate
from lorakit.display import show_before_and_after
from lorakit.display.report import render_report
from lorakit.display.verdict import verdict
from lorakit.errors import RunError
from lorakit.evaluation.preferences import with_preferences
from lorakit.model.files import ModelFiles
from lorakit.recipe import Recipe
from lorakit.results import Answer, FitResult
from lorakit.system.disk import explaining_full_disk, write_whole
from lorakit.system.file_names import ANSWERS, REPORT, RESULTS
from lorakit.system.hardware import Hardware, peak_memory
from lorakit.system.ledger import Ledger
from lorakit.training.resume import Run
from lorakit.training.scoring import Scoring


def new_manifest(recipe: Recipe, source: ModelFiles, data: TokenizedData) -> Manifest:
    return Manifest(
        base=None if recipe.train.method == "scratch" else Base.of(source),
        template=data.template.config,
        max_length=data.max_length,
        data_fingerprint=data.fingerprint,
        cache_key=data.cache_key,
        recipe=dataclasses.asdict(recipe),
    )


def finish(
    run: Run,
    recipe: Recipe,
    hardware: Hardware,
    data: TokenizedData,
    manifest: Manifest,
    scoring: Scoring,
    has_new_tokens: bool,
) -> FitResult:
    state, checkpoints, output = run.state, run.folder.checkpoints, Path(recipe.output)
    preferred = state.ranking if recipe.train.keep_best else []
    step = next(checkpoints.whole([*preferred, state.step], notice), None)
    if step is None:
        raise RunError(f"{checkpoints.path(state.step)} changed under the run. Run the same command again.")
    peak_bytes = peak_memory(hardware)
    scores, answers = scoring.of(checkpoints.path(step), state.arithmetic.get("patches", ()))
    if data.validation and data.validation.has_rejected:
        scores = with_preferences(scores, state.measures(step), state.measures(0), len(data.validation))
    result = FitResult(
        **vars(scores),
        output=recipe.output,
        steps=state.step,
        kept_step=step,
        tokens=sum(event["tokens"] for event in state.updates),
        train_loss=state.mean_loss(math.ceil(len(data.train) / recipe.train.batch_size)),
        eval_loss=state.eval_losses.get(step),
        perplexity=state.perplexity(step),
        base_perplexity=state.perplexity(0),
        tokens_per_second=state.tokens_per_second(),
        peak_memory_mb=round(peak_bytes / 2**20),
    )
    sentences = verdict(state.eval_losses, result, has_new_tokens=has_new_tokens)
    samples = state.samples(0), state.samples(step)
    report = render_report(
        recipe, data.summary(), result, sentences, state.history, _sampled(data, *samples), answers
    )
    summary = {"identity": state.identity, "length": state.length, "result": dataclasses.asdict(result)}
    summary["held_out"] = held_out_digests(data.validation) if data.validation else {}
    with explaining_full_disk(output):
        (run.folder.path / REPORT).write_text(report, encoding="utf-8")
        (run.folder.path / ANSWERS).unlink(missing_ok=True)
        if answers:
            write_whole(run.folder.path / ANSWERS, "".join(json.dumps(each) + "\n" for each in answers))
        write_whole(run.folder.path / RESULTS, json.dumps(summary["result"], indent=2))
    with publishing(output) as staging:
        copy_files(checkpoints.path(step), Ledger.of(checkpoints.path(step)).files, staging)
        describe(staging, dataclasses.replace(manifest, run=summary), data.template)
    folder = run.folder.take_over()

    show_before_and_after(*samples)
    notice(f"\n{' '.join([*sentences.findings, *sentences.advice])}\nThe report is {folder / REPORT}\n")
    return result


def _sampled(data: TokenizedData, before: Mapping[str, str], after: Mapping[str, str]) -> list[Answer]:
    expected = {}
    if after and isinstance(data.template, AnswerTemplate):
        expected = expected_answers(data.validation or data.train, data.template)
    return [
        Answer(
            prompt=prompt,
            prediction=text,
            references=[expected[prompt]] if prompt in expected else [],
            base_prediction=before.get(prompt, ""),
        )
        for prompt, text in after.items()
    ]
