"""lorakit eval: held-out loss and task scores, beside the base model's."""

import gc
import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from lorakit.commands import command
from lorakit.console import Progress, notice
from lorakit.errors import UserError
from lorakit.inference.predictions import check_output, write_predictions
from lorakit.recipe import Device, DpoSection, FormatName, Quantize
from lorakit.results import EvalResult, Scores, perplexity
from lorakit.rows import Data

if TYPE_CHECKING:
    from torch import Tensor

    from lorakit.data.dataset import Split
    from lorakit.data.prepare import TokenizedData
    from lorakit.evaluation.task import Task
    from lorakit.model.load import ModelSpec


@command
def evaluate(
    model: str | os.PathLike[str],
    data: Data | None = None,
    *,
    format: FormatName | None = None,
    text_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    speaker_column: str | None = None,
    max_length: int | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    metrics: str | Sequence[str] | None = None,
    predictions: str | os.PathLike[str] | None = None,
    max_new_tokens: int | None = None,
    num_beams: int = 1,
    memorization: bool = False,
    quantize: Quantize = "none",
    device: Device = "auto",
    trust_remote_code: bool = False,
) -> EvalResult:
    """Measure the loss and task scores on held-out data, in exact fp32, beside the base model's.

    Args:
        model: An adapter's folder, a model's folder or a Hub id.
        data: The text to measure on. Default: what was held out in training.
        format: How to read the data. This and the next five default to what training used.
        text_column: The table column that holds the text.
        prompt_column: The table column that holds the prompts of pairs.
        completion_column: The table column that holds the completions of pairs.
        speaker_column: The table column that holds a chat's speakers.
        max_length: Tokens in an example; longer ones are split.
        encoding: The data's encoding. Default: detected.
        delimiter: What separates a table's cells. Default: detected.
        metrics: Answer each distinct prompt, and score the answers. Names with commas between them:
            exact_match, f1_macro, bleu, bleu_uncased, chrf, rouge_l, valid_json. Default: exact_match if the
            completions are a few labels. "" turns that off.
        predictions: Write each prompt, its prediction and its references to this file, as JSON Lines.
        max_new_tokens: The most tokens in an answer. Default: a quarter more than the longest reference.
        num_beams: Above 1, search for each answer with so many beams. 1 is greedy decoding.
        memorization: Also measure how much generated text is copied from the training data.
        quantize: Answer with the base in 8 or 4 bits. On a CPU, int8 is faster. The loss stays exact.
        device: auto takes cuda, then mps, then cpu.
        trust_remote_code: Let the model run its own code, or load from a pickle.
    """
    from lorakit.inference.metrics import checked_metrics

    metrics = None if metrics is None else checked_metrics(metrics)
    if predictions:
        check_output(Path(predictions))

    from lorakit.adapter.held_out import held_out_data, training_examples
    from lorakit.adapter.options import Use
    from lorakit.adapter.saved import open_named
    from lorakit.evaluation.loss import byte_count
    from lorakit.evaluation.preferences import dpo_reference, preference_scores
    from lorakit.evaluation.speakers import loss_by_speaker
    from lorakit.evaluation.task import task_for
    from lorakit.system.hardware import choose_hardware

    hardware = choose_hardware(device, "fp32")
    saved = open_named(model, trust_remote_code)
    saved.check_use(Use.EVALUATE)
    reading = {
        "format": format,
        "text_column": text_column,
        "prompt_column": prompt_column,
        "completion_column": completion_column,
        "speaker_column": speaker_column,
        "max_length": max_length,
        "encoding": encoding,
        "delimiter": delimiter,
    }
    prepared = held_out_data(
        saved, data, {key: value for key, value in reading.items() if value is not None}, notice
    )
    held_out, template = prepared.validation or prepared.train, prepared.template
    task = task_for(
        prepared, metrics, needs_answers=bool(predictions), max_new_tokens=max_new_tokens, num_beams=num_beams
    )
    train = training_examples(saved, notice) if memorization else None

    if quantize != "none" and not task:
        notice("No prompts are answered, so --quantize is not used. Name some --metrics.")
    measure = partial(_measure, prepared, quantize, task, train)

    own = measure(saved.spec(hardware.device), os.fspath(model))
    base = None if saved.manifest else own  # A model that lorakit knows nothing about is its own base.
    try:
        if original := saved.original_spec(hardware.device):
            base = measure(original, "the base model")
    except UserError as error:
        notice(f"The base model was not measured. {error}")
    scores, answers = task.score(own.texts, base and base.texts) if task else (Scores(), [])
    if held_out.has_rejected:
        start = dpo_reference(saved, notice)
        reference = (
            _measure(prepared, "none", None, None, start.spec(hardware.device), "the reference")
            if start
            else base
        )
        beta = (saved.manifest.section("dpo") if saved.manifest else {}).get("beta", DpoSection.beta)
        scores = preference_scores(
            scores, own.logprobs, base and base.logprobs, (reference or own).logprobs, beta
        )
    if predictions:
        write_predictions(Path(predictions), answers)
    loss = fmean(own.losses)
    total_bytes = sum(byte_count(each, template.tokenizer) for each in held_out.dataset)
    return EvalResult(
        **vars(scores),
        loss=loss,
        perplexity=perplexity(loss),
        bits_per_byte=loss * held_out.target_count / math.log(2) / max(1, total_bytes),
        base_perplexity=base and perplexity(fmean(base.losses)),
        tokens=held_out.target_count,
        memorization=own.copied,
        base_memorization=base and base.copied,
        speaker_loss=loss_by_speaker(own.losses, held_out.dataset, template),
    )


class _Measured(NamedTuple):
    logprobs: list["Tensor"]
    """Of each example's learned tokens, and after it those of its rejected answer."""
    losses: list[float]
    """Of each learned token, without the rejected answers."""
    texts: list[str]
    copied: float | None


def _measure(
    data: "TokenizedData",
    quantize: Quantize,
    task: "Task | None",
    train: "Split | None",
    spec: "ModelSpec",
    who: str,
) -> _Measured:
    from lorakit.evaluation.loss import scored
    from lorakit.evaluation.memorization import copied_share
    from lorakit.model.load import build_model
    from lorakit.model.speedups import choose_speedups, load_for_generation, patch
    from lorakit.training.batches import MicroBatchSize, collator_for, parity_sample
    from lorakit.training.dpo import PairCollator

    held_out, template = data.validation or data.train, data.template
    texts = []
    if task and quantize != "none":
        texts = task.answer(load_for_generation(spec, quantize), who)
        gc.collect()  # One model in memory at a time.
    speedups = choose_speedups(spec, parity_sample(held_out), "fp32")
    model = build_model(spec)
    if task and quantize == "none":
        texts = task.answer(model, who)
    copied = copied_share(model, train.dataset, template.end_id) if train else None
    patches = patch(model, speedups)
    collator = collator_for(template.tokenizer.pretrained, packs=patches.packs)
    batches = MicroBatchSize().collate(
        held_out.dataset, PairCollator(collator) if held_out.has_rejected else collator
    )
    logprobs: list[Tensor] = []
    with Progress(f"Measuring the loss of {who}: example", len(held_out)) as progress:
        for _, batch in scored(model, patches, batches):
            logprobs += (each.cpu() for each in batch)
            progress.update(len(logprobs) // (1 + held_out.has_rejected))
    losses = [-logprob for each in logprobs[:: 1 + held_out.has_rejected] for logprob in each.tolist()]
    return _Measured(logprobs, losses, texts, copied)
