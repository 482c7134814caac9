"""lorakit generate: continuing prompts."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorakit.commands import command
from lorakit.commands.load import Asking, Model, asked_as, check_weight, opened, weights
from lorakit.console import shows_results, write
from lorakit.errors import UserError
from lorakit.recipe import Data, Device, Quantize
from lorakit.results import GenerateResult
from lorakit.system.allocator import rare_collections

if TYPE_CHECKING:
    from lorakit.data.records import Prompt
    from lorakit.inference.generate import Reply


@command
@rare_collections()
def generate(
    model: Model,
    prompt: str | None = "",
    *,
    prompts: Data | Iterable[Any] | None = None,
    output: str | os.PathLike[str] | None = None,
    system: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float = 0.95,
    seed: int | None = None,
    num_beams: int = 1,
    length_penalty: float = 1.0,
    repetition_penalty: float = 1.0,
    no_repeat_ngram_size: int = 0,
    scale: float = 1.0,
    answers: Asking = "auto",
    quantize: Quantize = "auto",
    device: Device = "auto",
    trust_remote_code: bool = False,
) -> GenerateResult:
    """Continue a prompt, encoded as it was in training.

    Args:
        model: An adapter's folder, a model's folder or a Hub id. In Python, also what `load` returns.
        prompt: The text to continue. Without one, the model starts by itself.
        prompts: Many prompts, in whatever `predict` takes: a text file with one on each line, a table, a glob
            or a folder. In Python, also a list of strings, or rows in memory.
        output: Write each prompt and its prediction to this file: .csv, .tsv, .xlsx, .parquet, or else JSON
            Lines.
        system: The system prompt. Default: the one it was trained with. "" gives none.
        max_new_tokens: The most tokens to write. Default: more than its longest trained answer, or 100.
        temperature: 0 always takes the likeliest token; higher is more varied. Default: 0 for a model
            whose prompts have a right answer, or else 0.8.
        top_p: Draw only from the likeliest tokens that make up this much probability.
        seed: Makes the text repeatable. Default: new text each time.
        num_beams: Above 1, search for the likeliest text with so many beams, and draw nothing at random.
        length_penalty: A beam's score is divided by its length to this power. Higher favours longer text.
        repetition_penalty: Above 1, tokens that are in the prompt or were written already become less likely.
        no_repeat_ngram_size: No run of so many tokens comes twice in an answer. 0 allows all.
        scale: Turns an adapter down or up: 0 is the base model, and 1 the adapter as it was trained.
        answers: auto holds the model to the labels or the JSON of its training. text lets it write freely.
        quantize: none is exact. auto is int8 on a CPU and 16 bits on a GPU, where that is faster and close.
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

    from lorakit.data.writers import check_output, write_predictions
    from lorakit.inference.predict import Questions, locate, typed_prompts

    if output:
        check_output(Path(output))
    given = locate([prompt or ""] if prompts is None else prompts)
    typed = typed_prompts(given)

    from lorakit.data.template import template_for_talking
    from lorakit.inference.chat import with_system
    from lorakit.inference.generate import Answerer, generation_config

    saved = opened(model, trust_remote_code)
    kind = asked_as(saved, answers)
    config = generation_config(
        kind,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        num_beams=num_beams,
        length_penalty=length_penalty,
        repetition_penalty=repetition_penalty,
        no_repeat_ngram_size=no_repeat_ngram_size,
    )
    template = saved.template
    if system is not None:
        template = with_system(template_for_talking(template), system, saved.name)
    elif typed is None:
        template = saved.template_for_rows
    asked = Questions(given, template).prompts() if typed is None else template.prompts(typed)

    answerer = Answerer(weights(model, saved, device, quantize, scale), template, kind)
    usable = [question for question in asked if not isinstance(question, str)]
    streaming = shows_results() and len(asked) == len(usable) == 1
    replies: list[Reply] = []
    try:
        answerer.answer(usable, config, write if streaming else None, replies.append)
    finally:  # After Ctrl-C too, what was answered is kept.
        lines = list(_lines(asked, replies))
        if output and (replies or not usable):
            write_predictions(Path(output), lines)
        if not (streaming or output):
            write("".join("{prompt} » {prediction}\n".format(**line) for line in lines))
    return GenerateResult(texts=[line["prediction"] for line in lines])


def _lines(asked: Iterable["Prompt | str"], replies: Iterable["Reply"]) -> Iterator[dict[str, str]]:
    """As far as the replies go."""
    replies = iter(replies)
    for question in asked:
        if isinstance(question, str):
            yield {"prompt": "", "prediction": "", "prediction_problem": question}
        elif reply := next(replies, None):
            yield {"prompt": question.text, "prediction": reply.text}
        else:
            return
