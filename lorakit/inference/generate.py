"""From prompts to answers as text, asked in the way that the model was trained to be."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import tee
from typing import Any, NamedTuple

from lorakit.console import Progress, counted
from lorakit.data.answers import AnswerConfig
from lorakit.data.records import Prompt
from lorakit.data.template import ChatTemplate
from lorakit.inference.engine import CACHE_BYTES, MOST_RUNNING, Engine
from lorakit.inference.request import Constraint, GenerationConfig, Request
from lorakit.model.logprobs import Model

logger = logging.getLogger(__name__)

_SECONDS_OF_SILENCE = 3
_NO_REASONING = re.compile(r"\A\s*<think>\s*</think>\s*")


class Reply(NamedTuple):
    text: str
    logprob: float
    """Of the whole answer, among the valid ones. Beam search gives none, and leaves it 0."""
    is_cut: bool
    """Whether it had not ended when its tokens ran out."""


def generation_config(answers: AnswerConfig, **asked: Any) -> GenerationConfig:
    """The model's own way of answering, but for the settings that are not None."""
    own: dict[str, Any] = {"max_new_tokens": answers.max_tokens, **answers.sampling}
    return GenerationConfig(**own | {name: value for name, value in asked.items() if value is not None})


class Answerer:
    """A model with its template and its kind of answers."""

    def __init__(
        self, model: Model, template: ChatTemplate, answers: AnswerConfig, cache_bytes: int = CACHE_BYTES
    ) -> None:
        self.engine, self.template, self.answers = Engine(model, cache_bytes), template, answers

    @cached_property
    def constraint_for(self) -> Callable[[Prompt], Constraint | None]:
        from lorakit.inference.constraints import constraints_for
        from lorakit.inference.tools import constraints_for_tools

        if self.answers.kind == "text":
            return constraints_for_tools(self.template)
        return constraints_for(self.answers, self.template)

    def request(self, prompt: Prompt, config: GenerationConfig, given: str | None = None) -> Request:
        """With `given`, it asks how likely that answer is."""
        ids = () if given is None else self.template.answer_ids([given])[0]
        return Request(prompt.ids, config, self.template.stop_ids, self.constraint_for(prompt), ids)

    def reply(self, prompt: Prompt, request: Request) -> Reply:
        """As far as the request has got. JSON that was cut is closed, and still counts as cut."""
        ids = request.ids
        if ids and request.constraint and request.finish_reason == "length":
            ids = [*ids, *request.constraint.ending()]
        text = self.template.decode_continuation(prompt.text, ids)
        if text.endswith("\ufffd"):
            # The last tokens hold only a part of a character, and SentencePiece garbles their whole run.
            shorter = (self.template.decode_continuation(prompt.text, ids[:-count]) for count in (1, 2, 3))
            text = max((own.rstrip("\ufffd") for own in (text, *shorter)), key=len)
        return Reply(_NO_REASONING.sub("", text), sum(request.logprobs), request.finish_reason == "length")

    def stream(self, prompts: Iterable[Prompt], config: GenerationConfig) -> Iterator[Reply]:
        """In order, in flat memory, and without a word. A prompt that fills the context gets a cut reply."""
        asked, kept = tee(prompts)
        return map(self.reply, kept, self.engine.run(self.request(prompt, config) for prompt in asked))

    def answer(
        self,
        prompts: Sequence[Prompt],
        config: GenerationConfig,
        on_text: Callable[[str], None] | None = None,
        on_reply: Callable[[Reply], None] | None = None,
    ) -> list[Reply]:
        """Shows its progress, and names what is cut. `on_text` gets a single answer piece by piece."""
        prompts, limit = self.fitted(prompts, config), self.engine.context_length
        requests = [self.request(prompt, config) for prompt in prompts]
        replies: list[Reply] = []
        if on_text:
            stream = TextStream(on_text)
            requests[0].on_tokens = lambda request: stream.show(self.reply(prompts[0], request).text)
        with Progress(
            "Answering: prompt",
            len(prompts),
            delay=math.inf if on_text else _SECONDS_OF_SILENCE,
            at_once=MOST_RUNNING,
        ) as bar:
            for reply in map(self.reply, prompts, self.engine.run(requests)):
                replies.append(reply)
                if on_reply:
                    on_reply(reply)
                bar.update(len(replies))
        if on_text:
            on_text("\n")

        unfinished = [request for request in requests if request.finish_reason == "length"]
        if at_limit := sum(request.budget < config.max_new_tokens for request in unfinished):
            logger.info(f"Answers that were cut at the model's limit of {limit:,} tokens: {at_limit:,}.")
        # Running text has no end to reach.
        if (cut := len(unfinished) - at_limit) and self.template.config.takes_messages:
            tokens = counted(config.max_new_tokens, "token")
            logger.info(
                f"Answers that had not ended after {tokens}, and were cut: {cut:,}. See max_new_tokens."
            )
        return replies

    def fitted(self, prompts: Sequence[Prompt], config: GenerationConfig) -> list[Prompt]:
        """Without the start of those that are too long."""
        limit, room = self.engine.context_length, self.prompt_room(config)
        # A question means something else without its start, so it goes in whole wherever it can.
        longest = limit - 1 if self.template.config.has_answers else room
        if cut := sum(len(prompt.ids) > longest for prompt in prompts):
            logger.info(
                f"The model sees {limit:,} tokens at most, so {cut} of the prompts kept only the last "
                f"{room:,}."
            )
        return [p._replace(ids=p.ids[-room:]) if len(p.ids) > longest else p for p in prompts]

    def prompt_room(self, config: GenerationConfig) -> int:
        """What the answer leaves for a prompt that must be cut, and at least half of what the model sees."""
        limit = self.engine.context_length
        return max(limit - config.max_new_tokens, limit // 2)


class TextStream:
    """Hands on a growing text piece by piece. A <think> block waits until it is known not to be empty."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text, self.shown = on_text, ""

    def show(self, text: str) -> None:
        if (new := text[len(self.shown) :]) and "".join(text.split()) != "<think>":
            self._on_text(new)
            self.shown = text
