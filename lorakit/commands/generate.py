"""lorakit generate: continuing prompts."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lorakit.commands import command
from lorakit.commands.load import Model, check_weight, opened, weights
from lorakit.console import shows_results, write
from lorakit.errors import UserError
from lorakit.recipe import Data, Device, Quantize
from lorakit.results import GenerateResult


@command
def generate(
    model: Model,
    prompt: str | None = "",
    *,
    prompts: Data | Iterable[Any] | None = None,
    output: str | os.PathLike[str] | None = None,
    system: str | None = None,
    max_new_tokens: int = 100,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int | None = None,
    num_beams: int = 1,
    repetition_penalty: float = 1.0,
    scale: float = 1.0,
    quantize: Quantize = "none",
    device: Device = "auto",
    trust_remote_code: bool = False,
) -> GenerateResult:
    """Continue a prompt, encoded as it was in training.

    Args:
        model: An adapter's folder, a model's folder or a Hub id. In Python, also what `load` returns.
        prompt: The text to continue. Without one, the model starts by itself.
        prompts: Many prompts: a text file with one on each line, or a table or JSON file, which is read as in
            training but without its answers. In Python, also a list of strings, or rows in memory.
        output: Write each prompt and its prediction to this file, as JSON Lines.
        system: The system prompt. Default: the one it was trained with. "" gives none.
        max_new_tokens: The most tokens to write. The model may stop sooner.
        temperature: 0 always takes the likeliest token; higher is more varied.
        top_p: Draw only from the likeliest tokens that make up this much probability.
        seed: Makes the text repeatable. Default: new text each time.
        num_beams: Above 1, search for the likeliest text with so many beams, and draw nothing at random.
        repetition_penalty: Above 1, tokens that are in the prompt or were written already become less likely.
        scale: Turns an adapter down or up: 0 is the base model, and 1 the adapter as it was trained.
        quantize: Keep the base's layers in 8 or 4 bits, to save memory. On a CPU, int8 is faster too.
        device: auto takes cuda, or else the CPU; a Mac takes mps if that is faster.
        trust_remote_code: Let the model run its own code, or load from a pickle.
    """
    if prompt and prompts is not None:
        raise UserError("Both prompt and prompts are given. Keep one.")
    try:
        f"{prompt}{system}".encode()
    except UnicodeEncodeError:
        raise UserError(
            "The prompt is not valid text in this terminal's encoding. Use --prompts FILE."
        ) from None
    check_weight(scale, "scale")

    from lorakit.inference import predictions

    if output:
        predictions.check_output(Path(output))
    given = predictions.texts_or_table([prompt or ""] if prompts is None else prompts)

    from lorakit.data.template import template_for_talking
    from lorakit.inference.chat import with_system
    from lorakit.inference.generate import GenerationConfig, generate_texts

    config = GenerationConfig(
        max_new_tokens, temperature, top_p, seed, num_beams=num_beams, repetition_penalty=repetition_penalty
    )
    saved = opened(model, trust_remote_code)
    template = saved.template
    if system is not None:
        template = with_system(template_for_talking(template), system, saved.name)
    elif not (saved.manifest or isinstance(given, list)):
        # Rows are questions, so a model that lorakit did not train gets them in its own chat template.
        template = template_for_talking(template) or template
    asked = template.prompts(given) if isinstance(given, list) else predictions.read_table(given, template)

    loaded = weights(model, saved, device, quantize, scale)
    streaming = shows_results() and len(asked) == 1
    texts = generate_texts(loaded, template, asked, config, write if streaming else None)
    lines = [
        {"prompt": question.text, "prediction": text} for question, text in zip(asked, texts, strict=True)
    ]
    if output:
        predictions.write_predictions(Path(output), lines)
    if streaming:
        write("\n")
    elif not output:
        write("".join("{prompt} » {prediction}\n".format(**line) for line in lines))
    return GenerateResult(texts=texts)
