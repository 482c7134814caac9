"""OpenAI's API: what a request may say, and the shapes of answers and errors."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from pydantic_core import from_json

from lorakit.errors import UserError
from lorakit.serving.choice import Choice, Delta, Token

Json = dict[str, Any]

MAX_CHOICES = 128
_NEUTRAL: Json = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "modalities": ["text"],
}
"""What lorakit cannot do, with the value that asks for none of it."""
_BOOKKEEPING = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status, kind = status, _ERROR_TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except (UserError, ValueError) as error:
        raise ApiError(400, f"{param}: {error}", param) from None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel):
    definition: Json = Field({"type": "object"}, alias="schema")


class ResponseFormat(BaseModel, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class Turn(BaseModel, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    name: str | None = Field(None, max_length=200)


class Body(BaseModel, strict=True, extra="forbid"):
    """What both APIs take. A setting that is None is the model's own."""

    model: str
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Annotated[list[Annotated[str, Field(max_length=200)]], Field(max_length=16), _ONE_OR_MORE] = []
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def read(cls, data: bytes) -> Self:
        with blaming("body"):
            if not isinstance(fields := from_json(data, allow_inf_nan=False), dict):
                raise ValueError("it must be a JSON object.")
        fields = {
            name: value
            for name, value in fields.items()
            if value not in (None, _NEUTRAL.get(name)) and name not in _BOOKKEEPING
        }
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
        param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in problem["loc"][:3])[
            1:100
        ]
        if problem["type"] != "extra_forbidden":
            raise ApiError(400, f"{param}: {problem['msg']}.", param)
        message = f"lorakit does not support {param}. Check its spelling, or leave it out."
        raise ApiError(400, message, param, "unsupported_parameter")


class ChatBody(Body):
    messages: list[Turn] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True


class CompletionBody(Body):
    prompt: Annotated[list[str], Field(min_length=1), _ONE_OR_MORE]
    logprobs: int | None = Field(None, ge=0, le=20)


class Completion:
    """The answer to one request: whole, or as the chunks of a stream."""

    def __init__(self, body: ChatBody | CompletionBody, choices: Sequence[Choice]) -> None:
        self._body, self._choices, self._is_chat = body, choices, isinstance(body, ChatBody)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        prefix, kind = ("chatcmpl", chat_kind) if self._is_chat else ("cmpl", "text_completion")
        name = f"{prefix}-{secrets.token_hex(12)}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": body.model}

    def whole(self) -> Json:
        choices = [self._choice(index, choice.take()) for index, choice in enumerate(self._choices)]
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunks(self) -> Iterator[Json]:
        """What is new since the last call."""
        for index, choice in enumerate(self._choices):
            if (delta := choice.take()) != Delta():
                yield self._head | {"choices": [self._choice(index, delta)]}

    def usage_chunk(self) -> Json:
        return self._head | {"choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        read = sum(len(choice.request.prompt) for choice in self._choices[:: self._body.n])
        written = sum(choice.length for choice in self._choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _choice(self, index: int, delta: Delta) -> Json:
        choice = {"index": index, "finish_reason": delta.finish_reason, "confidence": delta.confidence}
        reasoning = {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        if not self._is_chat:
            logprobs = None if self._body.logprobs is None else _completion_logprobs(delta.tokens)
            return choice | {"text": delta.content, "logprobs": logprobs} | reasoning
        message: Json = {"role": "assistant"} if delta.is_first else {}
        message |= {"content": delta.content or (None if delta.calls else "")} | reasoning
        if delta.calls:
            calls = [*map(_tool_call, delta.calls)]
            numbered = [call | {"index": number} for number, call in enumerate(calls)]
            message["tool_calls"] = numbered if self._body.stream else calls
        logprobs = {"content": [*map(_chat_logprob, delta.tokens)]} if self._body.logprobs else None
        return choice | {"delta" if self._body.stream else "message": message, "logprobs": logprobs}


def _tool_call(call: Json) -> Json:
    """Mistral's template takes only ids of nine letters and digits."""
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


def _chat_logprob(token: Token) -> Json:
    def entry(piece: bytes, logprob: float) -> Json:
        return {"token": _spelled(piece), "logprob": logprob, "bytes": [*piece]}

    return entry(token.piece, token.logprob) | {"top_logprobs": [entry(*pair) for pair in token.likeliest]}


def _completion_logprobs(tokens: Sequence[Token]) -> Json:
    """Here the chosen token is always among the likeliest."""
    tops = [[*token.likeliest, (token.piece, token.logprob)] for token in tokens]
    return {
        "tokens": [_spelled(token.piece) for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [{_spelled(piece): logprob for piece, logprob in top} for top in tops],
        "text_offset": [token.offset for token in tokens],
    }


def _spelled(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")
