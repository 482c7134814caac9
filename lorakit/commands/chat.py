"""lorakit chat: talking to a model."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from lorakit.commands import command
from lorakit.commands.load import Asking, Model, asked_as, opened, weights
from lorakit.console import typed_lines
from lorakit.errors import UserError
from lorakit.recipe import Device, Quantize
from lorakit.results import ChatMessage, ChatResult
from lorakit.system.text_file import read_text

logger = logging.getLogger(__name__)

_MAX_LINES_FILE_BYTES = 2**24


@command
def chat(
    model: Model,
    *,
    user: str | None = None,
    assistant: str | None = None,
    watch: int | None = None,
    system: str | None = None,
    lines: str | os.PathLike[str] | Sequence[str] | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float = 0.95,
    seed: int | None = None,
    answers: Asking = "auto",
    quantize: Quantize = "auto",
    device: Device = "auto",
    trust_remote_code: bool = False,
) -> ChatResult:
    """Talk to a model, in the template that it was trained on.

    Args:
        model: An adapter's folder, a model's folder or a Hub id. In Python, also what `load` returns.
        user: The person whom you write as. Default: the second most talkative.
        assistant: The person who answers. Default: the most talkative.
        watch: Let the group write this many messages, and stop.
        system: The system prompt. Default: the one it was trained with. "" gives none.
        lines: What you would type: a file (in Python, also a list). Default: stdin.
        max_new_tokens: The most tokens in a message. Default: more than its longest trained answer, or 100.
        temperature: 0 always takes the likeliest token; higher is more varied. Default: 0 for a model
            whose prompts have a right answer, or else 0.8.
        top_p: Draw only from the likeliest tokens that make up this much probability.
        seed: Makes the conversation repeatable.
        answers: auto holds the model to the labels or the JSON of its training. text lets it write freely.
        quantize: none is exact. auto is int8 on a CPU and 16 bits on a GPU, where that is faster and close.
        device: auto takes cuda, or else the CPU; a Mac takes mps if that is faster.
        trust_remote_code: Let the model run its own code, or load from a pickle.
    """
    if isinstance(lines, str | os.PathLike):
        text = read_text(Path(lines), max_bytes=_MAX_LINES_FILE_BYTES)
        lines = text.removesuffix("\n").split("\n") if text else []

    from lorakit.data.template import template_for_talking
    from lorakit.inference.chat import Cast, Chat, with_system
    from lorakit.inference.generate import Answerer, generation_config

    saved = opened(model, trust_remote_code)
    kind = asked_as(saved, answers)
    config = generation_config(
        kind, max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, seed=seed
    )
    if not (template := template_for_talking(saved.template)):
        raise UserError(
            f"{saved.name} was not trained on chats or pairs, and has no chat "
            "template. Use `lorakit generate`, or train it with `lorakit fit` on a chat export."
        )
    template, cast = with_system(template, system, saved.name), Cast(template)
    cast.choose(user=user, assistant=assistant)
    if watch is not None:
        lines = [*(lines or ()), f"/watch {cast.check_watchable(str(watch))}"]
    conversation = Chat(Answerer(weights(model, saved, device, quantize), template, kind), cast, config)

    at_terminal = lines is None and sys.stdin.isatty()
    if at_terminal:
        logger.info(f"{cast if cast.names else ''} /help lists the commands, and /quit leaves.".strip())
    for line in map(str.strip, typed_lines(lambda: cast.user) if lines is None else lines):
        if line == "/quit":
            break
        try:
            conversation.handle(line)
        except (UserError, KeyboardInterrupt) as stop:
            if not at_terminal:  # There, a mistake or Ctrl-C during an answer costs that line only.
                raise
            logger.info(str(stop) or "Stopped.")
    opening = [ChatMessage(speaker="system", text=system)] if system else []
    return ChatResult(messages=opening + conversation.turns)
