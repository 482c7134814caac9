"""One answer as it grows: from tokens to reasoning, content and tool calls that are safe to send."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from lorakit.data.answers import AnswerConfig
from lorakit.data.jinja_template import THINK_TAGS
from lorakit.data.records import Prompt
from lorakit.inference.guided import Vocabulary
from lorakit.inference.request import Request
from lorakit.inference.tools import Call, ToolCalls, without_start_of

_THINK, _END_THINK = THINK_TAGS


class Token(NamedTuple):
    piece: bytes
    logprob: float
    likeliest: list[tuple[bytes, float]]
    offset: int
    """Where it starts in the text."""


class Delta(NamedTuple):
    """A part of an answer, or all of it."""

    reasoning: str = ""
    content: str = ""
    tokens: tuple[Token, ...] = ()
    calls: Sequence[Call] = ()
    finish_reason: str | None = None
    confidence: float | None = None
    is_first: bool = False


class Choice:
    """The engine's thread calls `advance`, and another calls `take`. A slow reader only gets larger parts."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Prompt,
        request: Request,
        stop: Sequence[str],
        tools: ToolCalls | None,
        scored: AnswerConfig | None,
    ) -> None:
        """`scored` is given where prompts have a right answer, and this one is asked as in `eval`."""
        template = vocabulary.template
        self.request, self._vocabulary, self._prompt = request, vocabulary, prompt
        self._stop, self._tools, self._scored = stop, tools, scored
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # It holds back half a character.
        self._text, self._tokens = "", list[Token]()
        self._may_reason = template.config.has_answers
        is_open = self._may_reason and template.tokenizer.decode(prompt.ids[-8:]).rstrip().endswith(_THINK)
        # Labels and JSON leave no room to reason, even where the prompt has opened the block.
        self._opening = _THINK if is_open and (tools or not request.constraint) else ""
        self._ready = Delta()
        self._taken: Delta | None = None

    @property
    def is_finished(self) -> bool:
        return bool(self._ready.finish_reason)

    @property
    def length(self) -> int:
        return len(self._tokens)

    def advance(self) -> None:
        """Token by token, so that a stop string ends it at the same place however many a step brings."""
        request = self.request
        while self.length < len(request.ids) and not self.is_finished:
            self._add_token()
            self._settle(None)
        if self.is_finished:
            request.cancel()
        elif request.finish_reason in ("stop", "length"):
            if self._scored and request.constraint and request.finish_reason == "length" and request.ids:
                ending = map(self._vocabulary.bytes_of, request.constraint.ending())
                self._text += self._utf8.decode(b"".join(ending))
            self._settle(request.finish_reason)

    def take(self) -> Delta:
        """What is ready, and was not taken before."""
        ready, taken = self._ready, self._taken or Delta()
        is_first, self._taken = self._taken is None, ready
        if taken.finish_reason:
            return Delta()
        parts = {
            name: getattr(ready, name)[len(getattr(taken, name)) :]
            for name in ("reasoning", "content", "tokens")
        }
        return ready._replace(**parts, is_first=is_first)

    def _add_token(self) -> None:
        request, place = self.request, self.length
        template, bytes_of = self._vocabulary.template, self._vocabulary.bytes_of
        piece = bytes_of(token := request.ids[place])
        if not place:  # The layout may put a space before an answer.
            alone = template.decode_continuation(self._prompt.text, [token])
            piece = piece[len(template.tokenizer.decode([token], continues=True)) - len(alone) :]
        others = request.alternatives[place] if request.top_logprobs else {}
        likeliest = [(piece if id_ == token else bytes_of(id_), score) for id_, score in others.items()]
        self._tokens.append(Token(piece, request.logprobs[place], likeliest, len(self._text)))
        self._text += self._utf8.decode(piece)

    def _settle(self, finish_reason: str | None) -> None:
        """Until the end, whatever may yet become a tag, a stop string or a call is held back."""
        reasoning, content = self._apart(bool(finish_reason))
        scored = self._scored if finish_reason == "stop" else None
        confidence = scored.confidence(sum(self.request.logprobs)) if scored else None
        end, calls = len(self._text) - len(content), list[Call]()
        if stops := [place for stop in self._stop if (place := content.find(stop)) >= 0]:
            content, finish_reason = content[: min(stops)], "stop"
        elif not finish_reason:
            content = without_start_of(self._stop, content)
        end += len(content)
        tokens = tuple(token for token in self._tokens if token.offset < end or (finish_reason and not stops))
        if self._tools and finish_reason:
            content, calls = self._tools.parse(content)
            finish_reason = "tool_calls" if calls and finish_reason == "stop" else finish_reason
        elif self._tools:
            content = self._tools.content(content)
        self._ready = Delta(reasoning, content, tokens, tuple(calls), finish_reason, confidence)

    def _apart(self, has_ended: bool) -> tuple[str, str]:
        """The reasoning and the content."""
        text = (self._opening + self._text).lstrip()
        if self._may_reason and text.startswith(_THINK):
            reasoning, closed, content = text.removeprefix(_THINK).partition(_END_THINK)
            reasoning = reasoning if closed or has_ended else without_start_of([_END_THINK], reasoning)
            return reasoning.strip(), content.lstrip()
        return "", "" if self._may_reason and _THINK.startswith(text) and not has_ended else self._text
