"""lorakit eval: held-out loss and task scores, beside the base model's."""

import os
from collections.abc import Sequence
from pathlib import Path

from lorakit.commands import command
from lorakit.commands.load import Asking, asked_as
from lorakit.errors import UserError
from lorakit.recipe import Data, Device, FormatName, Quantize
from lorakit.results import EvalResult
from lorakit.system.allocator import rare_collections


@command
@rare_collections()
def evaluate(
    model: str | os.PathLike[str],
    data: Data | None = None,
    *,
    split: str | None = None,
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
    length_penalty: float = 1.0,
    no_repeat_ngram_size: int = 0,
    answers: Asking = "auto",
    base: bool | None = None,
    memorization: bool = False,
    quantize: Quantize = "auto",
    device: Device = "auto",
    trust_remote_code: bool = False,
) -> EvalResult:
    """Measure the loss and task scores on held-out data, beside the base model's.

    Args:
        model: An adapter's folder, a model's folder or a Hub id.
        data: The text to measure on. Default: what was held out in training.
        split: The split to measure, if the data has several. Default: test, or else validation.
        format: How to read the data. This and the next five default to what training used.
        text_column: The table column that holds the text.
        prompt_column: The table column that holds the prompts of pairs.
        completion_column: The table column that holds the completions of pairs.
        speaker_column: The table column that holds a chat's speakers.
        max_length: Tokens in an example; longer ones are split.
        encoding: The data's encoding. Default: detected.
        delimiter: What separates a table's cells. Default: detected.
        metrics: Answer each distinct prompt, and score the answers. Names with commas between them:
            exact_match, f1_macro, json_match, field_f1, valid_json, bleu, bleu_uncased, chrf, rouge_l.
            Default: exact_match for labels, json_match and field_f1 for JSON. "" turns that off.
        predictions: Write each prompt, its prediction, confidence and references to this file.
        max_new_tokens: The most tokens in an answer. Default: more than the longest reference has.
        num_beams: Above 1, search for each answer with so many beams. 1 is greedy decoding.
        length_penalty: A beam's score is divided by its length to this power. Higher favours longer text.
        no_repeat_ngram_size: No run of so many tokens comes twice in an answer. 0 allows all.
        answers: auto holds the model to the labels or the JSON of its training. text lets it write freely.
        base: true measures the base model on every row, and false on none. Default: it answers 50 prompts
            if there are over 200.
        memorization: Also measure how much generated text is copied from the training data.
        quantize: auto answers as `predict` does, and measures the loss in exact fp32. Any other choice holds
            for both. On a CPU, int8 is the fastest.
        device: auto takes cuda, or else the CPU; a Mac takes mps if that is faster.
        trust_remote_code: Let the model run its own code, or load from a pickle.
    """
    from lorakit.data.writers import check_output, write_predictions
    from lorakit.inference.metrics import checked_metrics

    metrics = None if metrics is None else checked_metrics(metrics)
    if predictions:
        check_output(Path(predictions))
    reading = {
        "split": split,
        "format": format,
        "text_column": text_column,
        "prompt_column": prompt_column,
        "completion_column": completion_column,
        "speaker_column": speaker_column,
        "max_length": max_length,
        "encoding": encoding,
        "delimiter": delimiter,
    }
    reading = {key: value for key, value in reading.items() if value is not None}
    if reading and data is None:
        raise UserError(f"{next(iter(reading))} says how to read the data. Name the data too: --data FILE.")

    from lorakit.adapter.open import open_named
    from lorakit.adapter.options import Use
    from lorakit.adapter.trained_on import data_to_score, earlier_data, held_out_data
    from lorakit.inference.task import task_for
    from lorakit.system.hardware import choose_hardware
    from lorakit.training.evaluate import evaluate

    hardware = choose_hardware(device, "fp32")
    saved = open_named(model, trust_remote_code)
    saved.check_use(Use.EVALUATE)
    learned = earlier_data(saved)
    if data is None:
        tokens = held_out_data(saved, learned)
    else:
        tokens = data_to_score(saved, learned, data, reading, metrics or ())
    task = task_for(
        tokens,
        saved.answers,
        metrics,
        asked=asked_as(saved, answers),
        learned=learned,
        needs_answers=bool(predictions),
        max_new_tokens=max_new_tokens,
        num_beams=num_beams,
        length_penalty=length_penalty,
        no_repeat_ngram_size=no_repeat_ngram_size,
    )
    result, lines = evaluate(saved, tokens, learned, task, hardware.device, quantize, base, memorization)
    if predictions:
        write_predictions(Path(predictions), lines)
    return result
