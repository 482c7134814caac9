"""Turning a complete run's checkpoints into its result."""

import dataclasses
import json
import shutil
from pathlib import Path

from lorakit.adapter.manifest import read_manifest
from lorakit.adapter.output import explaining_full_disk, publishing
from lorakit.adapter.save import describe
from lorakit.display.console import notice
from lorakit.display.preview import corpus_facts
from lorakit.display.report import render_report
from lorakit.display.samples import show_before_and_after
from lorakit.display.verdict import verdict
from lorakit.errors import RunError
from lorakit.recipe.load import dump_recipe
from lorakit.results import FitResult, perplexity
from lorakit.training.job import Job
from lorakit.training.run_folder import REPORT, RESULTS, Start
from lorakit.training.sizing import peak_memory
from lorakit.training.state import RunState


def finish(job: Job, start: Start, output: Path) -> FitResult:
    run, checkpoints = start.state, start.folder.checkpoints
    preferred = run.ranking if job.recipe.train.keep_best else []
    step = next(checkpoints.whole([*preferred, run.step], notice), None)
    if step is None or not (saved := read_manifest(checkpoints.path(step))):
        raise RunError(f"{checkpoints.path(run.step)} changed under the run. Run the same command again.")
    result = _result(job, run, step, output)
    sentences = verdict(run.eval_losses, step, has_new_tokens=bool(job.new_ids))
    report = render_report(
        result=result,
        verdict=sentences,
        history=run.history,
        samples=(run.samples(0), run.samples(step)),
        data=corpus_facts(job.corpus),
        notices=job.corpus.notices,
        recipe=dump_recipe(job.recipe),
    )
    summary = {"identity": run.identity, "length": run.length, "result": dataclasses.asdict(result)}
    with explaining_full_disk(output):
        (start.folder.path / REPORT).write_text(report, encoding="utf-8")
        (start.folder.path / RESULTS).write_text(json.dumps(summary["result"], indent=2), encoding="utf-8")
    with publishing(output) as staging:
        for name in saved.files:
            shutil.copyfile(checkpoints.path(step) / Path(name).name, staging / Path(name).name)
        describe(staging, dataclasses.replace(job.manifest(), run=summary), job.corpus.template)
    folder = start.folder.take_over()

    show_before_and_after(run.samples(0), run.samples(step))
    notice(f"\n{' '.join(sentences)}\nThe report is {folder / REPORT}\n")
    return result


def _result(job: Job, run: RunState, kept_step: int, output: Path) -> FitResult:
    before, after = run.eval_losses.get(0), run.eval_losses.get(kept_step)
    return FitResult(
        output=str(output),
        steps=run.step,
        kept_step=kept_step,
        tokens=sum(row["tokens"] for row in run.updates),
        train_loss=run.mean_loss(job.steps_per_epoch),
        eval_loss=after,
        perplexity=None if after is None else perplexity(after),
        base_perplexity=None if before is None else perplexity(before),
        tokens_per_second=run.tokens_per_second(),
        peak_memory_mb=round(peak_memory(job.hardware) / 2**20),
    )
