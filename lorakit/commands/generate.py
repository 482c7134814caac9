"""lorakit generate: continuing prompts."""

import os
from collections.abc import Sequence
from pathlib import Path

from lorakit.display.console import notice, write
from lorakit.errors import UserError
from lorakit.recipe.keys import Device
from lorakit.results import GenerateResult
from lorakit.system.text_file import read_text

_MAX_PROMPT_FILE_BYTES = 64 * 2**20


def generate(
    model: str | os.PathLike[str],
    prompt: str = "",
    *,
    prompts: str | os.PathLike[str] | Sequence[str] | None = None,
    max_new_tokens: int = 100,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int | None = None,
    num_beams: int = 1,
    scale: float = 1.0,
    device: Device = "auto",
    trust_remote_code: bool = False,
    show: bool = False,
) -> GenerateResult:
    """Continue a prompt, encoded as it was in training.

    Args:
        model: An adapter's folder, a model's folder or a Hub id.
        prompt: The text to continue. Without one, the model starts by itself.
        prompts: Many prompts: a file with one on each line (in Python, also a list).
        max_new_tokens: The most tokens to write. The model may stop sooner.
        temperature: 0 always takes the likeliest token; higher is more varied.
        top_p: Draw only from the likeliest tokens that make up this much probability.
        seed: Makes the text repeatable. Default: new text each time.
        num_beams: Above 1, search for the likeliest text with so many beams, and draw nothing at random.
        scale: Turns an adapter down or up: 0 is the base model, and 1 the adapter as it was trained.
        device: auto takes cuda, then mps, then cpu.
        trust_remote_code: Let the model run its own code, or load from a pickle.
        show: Write the text to stdout as it comes.
    """
    asked = _gather(prompt, prompts)

    from lorakit.adapter.saved import open_named
    from lorakit.export.update import check_weight, load_scaled
    from lorakit.generation.sampling import Sampling, continue_texts
    from lorakit.system.hardware import choose_hardware

    check_weight(scale, "scale")
    sampling = Sampling(max_new_tokens, temperature, top_p, seed, num_beams=num_beams)
    hardware = choose_hardware(device, "fp32")
    saved = open_named(model, trust_remote_code)
    loaded = load_scaled(saved, hardware, scale)
    streaming = show and len(asked) == 1
    texts = continue_texts(loaded, saved.template, asked, sampling, notice, write if streaming else None)
    if show:
        write(
            "\n"
            if streaming
            else "".join(f"{each} » {text}\n" for each, text in zip(asked, texts, strict=True))
        )
    return GenerateResult(texts=texts)


def _gather(prompt: str, prompts: str | os.PathLike[str] | Sequence[str] | None) -> list[str]:
    if prompts is None:
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise UserError(
                "The prompt is not valid text in this terminal's encoding. Use --prompts FILE."
            ) from None
        return [prompt]
    if prompt:
        raise UserError("Both prompt and prompts are given. Keep one.")
    if not isinstance(prompts, str | os.PathLike):
        return list(prompts)
    lines = (
        read_text(Path(prompts), max_bytes=_MAX_PROMPT_FILE_BYTES, notify=notice)
        .removesuffix("\n")
        .split("\n")
    )
    asked = [line for line in lines if line.strip()]
    if not asked:
        raise UserError(f"{prompts} holds no prompts. Write one on each line.")
    if len(asked) < len(lines):
        notice(f"{prompts}: empty lines that were passed over: {len(lines) - len(asked):,}")
    return asked
