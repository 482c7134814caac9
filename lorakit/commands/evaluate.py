"""lorakit eval: held-out loss, beside the base model's."""

import math
import os
from typing import Literal

from lorakit.display.console import notice
from lorakit.errors import UserError
from lorakit.recipe.keys import Device
from lorakit.results import EvalResult, perplexity


def evaluate(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    *,
    format: Literal["auto", "text", "lines", "pairs", "chat"] | None = None,
    text_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    speaker_column: str | None = None,
    max_length: int | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    memorization: bool = False,
    device: Device = "auto",
    trust_remote_code: bool = False,
) -> EvalResult:
    """Measure the loss on held-out text, in exact fp32, beside that of the base model.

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
        memorization: Also measure how much generated text is copied from the training data.
        device: auto takes cuda, then mps, then cpu.
        trust_remote_code: Let the model run its own code, or load from a pickle.
    """
    from lorakit.adapter.held_out import held_out_examples, training_examples
    from lorakit.adapter.saved import open_named
    from lorakit.data.framing import NamedFraming
    from lorakit.evaluation.loss import byte_count, mean_loss
    from lorakit.evaluation.memorization import copied_share
    from lorakit.evaluation.speakers import loss_by_speaker
    from lorakit.system.hardware import choose_hardware

    hardware = choose_hardware(device, "fp32")
    stored = open_named(model, trust_remote_code)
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
    held_out, template = held_out_examples(
        stored, data, {key: value for key, value in reading.items() if value is not None}, notice
    )
    train = training_examples(stored, notice) if memorization else None
    codec = stored.template.codec

    def measure(loaded: object) -> tuple[float, dict[str, float] | None, float | None]:
        copied = copied_share(loaded, train, codec.end_id) if train else None
        if template.layout.format == "chat" and isinstance(template.framing, NamedFraming):
            return *loss_by_speaker(loaded, hardware, held_out, template.framing), copied
        return mean_loss(loaded, hardware, held_out), None, copied

    loss, speaker_loss, copied = measure(stored.load(hardware))
    # A model that lorakit knows nothing about is its own base.
    base_loss, base_copied = (None, None) if stored.manifest else (loss, copied)
    try:
        if base := stored.load_original(hardware):
            base_loss, _, base_copied = measure(base)
    except UserError as error:
        notice(f"The base model was not measured. {error}")
    total_bytes = sum(byte_count(example, codec) for example in held_out)
    return EvalResult(
        loss=loss,
        perplexity=perplexity(loss),
        bits_per_byte=loss * held_out.target_count / math.log(2) / max(1, total_bytes),
        base_perplexity=None if base_loss is None else perplexity(base_loss),
        tokens=held_out.target_count,
        memorization=copied,
        base_memorization=base_copied,
        speaker_loss=speaker_loss,
    )
