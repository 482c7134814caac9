"""lorakit eval: held-out loss and task scores, beside the base model's."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from lorakit.commands.entry import command
from lorakit.display.console import counted, notice
from lorakit.errors import UserError
from lorakit.generation.predictions import check_output, write_predictions
from lorakit.recipe.keys import Device, FormatName
from lorakit.recipe.rows import Data
from lorakit.results import EvalResult, Scores, perplexity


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
        device: auto takes cuda, then mps, then cpu.
        trust_remote_code: Let the model run its own code, or load from a pickle.
    """
    from lorakit.evaluation.scores import checked_metrics

    metrics = None if metrics is None else checked_metrics(metrics)
    if predictions:
        check_output(Path(predictions))

    from lorakit.adapter.held_out import held_out_data, training_examples
    from lorakit.adapter.options import Use
    from lorakit.adapter.saved import open_named
    from lorakit.data.chat_template import SpeakerTemplate
    from lorakit.evaluation.loss import byte_count, scored
    from lorakit.evaluation.memorization import copied_share
    from lorakit.evaluation.speakers import loss_by_speaker
    from lorakit.evaluation.task import task_for
    from lorakit.model.patches.gate import choose_patches
    from lorakit.system.hardware import choose_hardware
    from lorakit.training.arithmetic import rows_from
    from lorakit.training.batches import MicroBatchSize, collator_for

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

    def measure(loaded: Any, who: str) -> tuple[list[float], float | None, list[str]]:
        """Each learned token's loss, the share of generated text that is copied, and the answers."""
        texts = task.answer(loaded, who) if task else []
        copied = copied_share(loaded, train.dataset, template.end_id) if train else None
        patches = choose_patches(loaded, hardware, rows_from(held_out))
        batches = MicroBatchSize().collate(
            held_out.dataset, collator_for(saved.tokenizer, packs=patches.packs)
        )
        examples = (each for _, logprobs in scored(loaded, patches, batches) for each in logprobs)
        return [-logprob for each in examples for logprob in each.tolist()], copied, texts

    losses, copied, texts = measure(saved.load(hardware), os.fspath(model))
    # A model that lorakit knows nothing about is its own base.
    base_losses, base_copied, base_texts = (None, None, None) if saved.manifest else (losses, copied, texts)
    try:
        if base := saved.load_original(hardware):
            base_losses, base_copied, base_texts = measure(base, "the base model")
    except UserError as error:
        notice(f"The base model was not measured. {error}")
    scores, answers = task.score(texts, base_texts) if task else (Scores(), [])
    if predictions:
        write_predictions(Path(predictions), answers)
        notice(f"Wrote {counted(len(answers), 'answer')} to {predictions}.")
    loss, total_bytes = fmean(losses), sum(byte_count(each, template.tokenizer) for each in held_out.dataset)
    return EvalResult(
        **vars(scores),
        loss=loss,
        perplexity=perplexity(loss),
        bits_per_byte=loss * held_out.target_count / math.log(2) / max(1, total_bytes),
        base_perplexity=perplexity(fmean(base_losses)) if base_losses else None,
        tokens=held_out.target_count,
        memorization=copied,
        base_memorization=base_copied,
        speaker_loss=loss_by_speaker(losses, held_out.dataset, template)
        if isinstance(template, SpeakerTemplate)
        else None,
    )
