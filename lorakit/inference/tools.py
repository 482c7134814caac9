"""Tool calls: only to the tools that were offered, with arguments that meet their parameters.

How a template writes calls is found by letting it write two made-up ones.
"""

import json
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lorakit.data.answers import AnswerConfig
from lorakit.data.grammar import Grammar, Schema, check_schema, moved, quoted
from lorakit.data.jinja_template import THINK_TAGS
from lorakit.data.records import Conversation, Message, Prompt
from lorakit.data.template import ChatTemplate
from lorakit.errors import UserError
from lorakit.inference.constraints import json_constraints
from lorakit.inference.guided import Guided, vocabulary_of
from lorakit.inference.request import Constraint

logger = logging.getLogger(__name__)

Call = dict[str, Any]
"""A name, and arguments as a dict."""

_NAME = "qzxjqzxjq"
_ONE_CALL = rf'{_NAME}(.*?)\{{\s*"a":\s*1\s*\}}'
_NO_REASONING = re.compile(r"\s*(<think>\s*</think>\s*)?")
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


class _Layout(NamedTuple):
    """lead opening before NAME middle ARGUMENTS between NAME middle ARGUMENTS after"""

    lead: str
    opening: str
    """A tag, which may follow text. Or else all that is before the name, which starts an answer."""
    before: str
    middle: str
    between: str | None
    """None if the template writes one call at most."""
    after: str


@lru_cache(4)
def _layout(template: ChatTemplate) -> _Layout:
    def written(count: int) -> str:
        function = {"name": _NAME, "arguments": '{"a": 1}'}
        calls = [{"id": "a" * 9, "type": "function", "function": function}] * count
        turns = [Message("user", "?", False), Message("assistant", "", extras={"tool_calls": calls})]
        with suppress(UserError):
            [row] = template.encode([Conversation(turns)])
            ids = row["input_ids"][np.flatnonzero(row["loss_mask"])[:-1]]
            return template.tokenizer.decode(ids, continues=True)
        return ""

    if template.config.turns != "rendered":
        raise UserError(
            "This model was not trained on chats or calls, so it cannot use tools. Leave them out."
        )
    if not (one := re.fullmatch(f"(.+?){_ONE_CALL}(.*)", written(1), re.DOTALL)):
        raise UserError("This model's chat template does not write tool calls as JSON. Leave the tools out.")
    two = re.fullmatch(f"(.+?){_ONE_CALL}(.*?){_ONE_CALL}(.*)", written(2), re.DOTALL)
    start = _NO_REASONING.sub("", one[1], 1)
    opening = tag[0] if (tag := _TAG.match(start)) else start
    return _Layout(one[1].removesuffix(start), opening, start[len(opening) :], one[2], two and two[3], one[3])


class ToolCalls:
    """For one request. `tools` and `choice` are in OpenAI's form, or `choice` is a function's name."""

    def __init__(
        self,
        template: ChatTemplate,
        tools: Sequence[dict[str, Any]],
        choice: str | dict[str, Any] = "auto",
        answers: AnswerConfig | None = None,
        *,
        parallel: bool = True,
    ) -> None:
        """If the model's own `answers` are a name and arguments in JSON, then those are the call."""
        self._template, self._parallel = template, parallel
        self._choice = choice if isinstance(choice, str) else _function(choice)["name"]
        self._tools = {function["name"]: _parameters(function) for function in map(_function, tools)}
        if self._choice not in ("auto", "required", "none"):
            if self._choice not in self._tools:
                raise UserError(f"tool_choice names {self._choice!r}, which is not among the tools.")
            self._tools, self._parallel = {self._choice: self._tools[self._choice]}, False
        self._is_off = self._choice == "none" or not self._tools
        self._trained = answers.schema if answers and _is_call(answers.schema or {}) else None
        self._layout = None if self._is_off or self._trained else _layout(template)

    def constraint(self, prompt: Prompt | None = None) -> Constraint | None:
        """With the prompt, arguments that training always copied from it are spans of it."""
        if self._is_off:
            return None
        parameters = {f"f{n}": moved(part, f"#/$defs/f{n}") for n, part in enumerate(self._tools.values())}
        if not self._layout:
            return json_constraints(self._as_trained(parameters), self._template)(prompt or Prompt("", []))
        grammar, vocabulary = Grammar({"$defs": parameters}), vocabulary_of(self._template)
        lead, opening, before, middle, between, after = (vocabulary.literal(p or "") for p in self._layout)
        call = " | ".join(
            f"{quoted(name)} {middle} {grammar.rule(part)}"
            for name, part in zip(self._tools, parameters.values(), strict=True)
        )
        more = f"({between} call)*" if self._parallel and self._layout.between is not None else ""
        rules = f"\ncalls: {before} call {more} {after}\ncall: {call}\nTEXT: /(?s:.*)/"
        # Text has no special tokens, but those that the template puts into an answer.
        usual = vocabulary.written("?") + "".join(THINK_TAGS)
        tags = [tag for tag in vocabulary.special if tag in usual and tag != self._layout.opening]
        thought = f"(TEXT {vocabulary.one_of(tags)})*" if tags else ""
        if self._choice != "auto":
            start = f"{lead} {opening} calls"
        elif self._layout.opening in vocabulary.special:
            start = f"{thought} TEXT ({opening} calls)?"
        else:
            text = "TEXT" if self._is_tagged else r"/\s*(<think>(?s:.*)<\/think>\s*)?/"
            start, rules = f"{thought} (TEXT | opened calls)", f"{rules}\nopened[lazy]: {text} {opening}"
        if (guided := Guided(vocabulary, grammar.lark(start + rules))).error:
            raise UserError(f"Calls to these tools cannot be enforced ({guided.error}). Offer fewer.")
        return guided

    def parse(self, text: str) -> tuple[str, list[Call]]:
        """An answer's text and its calls. One that is not whole is left out."""
        calls: list[Call] = []
        with suppress(ValueError):
            if self._trained and not self._is_off:
                calls.append(json.loads(text))
            elif layout := self._layout:
                rest = text[len(self.content(text)) :].lstrip().removeprefix(layout.opening + layout.before)
                while name := next((n for n in self._tools if rest.startswith(n + layout.middle)), None):
                    rest = rest[len(name + layout.middle) :]
                    arguments, end = json.JSONDecoder().raw_decode(rest)
                    calls.append({"name": name, "arguments": arguments})
                    rest = rest[end:].removeprefix(layout.between or "")
        return self.content(text, is_whole=True), calls

    def content(self, text: str, *, is_whole: bool = False) -> str:
        """The part of an unfinished answer that surely is no call. It only grows as the answer does."""
        if not self._layout:
            return text if self._is_off else ""
        opening = self._layout.opening
        if not self._is_tagged:
            start = text.lstrip()
            return "" if start.startswith(opening) or (opening.startswith(start) and not is_whole) else text
        content, found, _ = text.partition(opening)
        if is_whole and not found:
            return text
        return (content if found else without_start_of([opening], text)).rstrip()

    @property
    def are_answers(self) -> bool:
        """Whether the model learned calls as its plain answers, and so without tools in its prompt."""
        return bool(self._trained)

    @property
    def _is_tagged(self) -> bool:
        return bool(self._layout and _TAG.fullmatch(self._layout.opening))

    def _as_trained(self, parameters: dict[str, Schema]) -> Schema:
        """The tools as a schema for the model's own answers, with what training showed about those."""
        trained, calls = self._trained or {}, []
        shapes = {
            shape["properties"]["name"].get("const"): shape for shape in trained.get("anyOf", [trained])
        }
        for name, arguments in zip(self._tools, parameters.values(), strict=True):
            shape = shapes.get(name) or shapes.get(None) or {"properties": {"arguments": {}}}
            known = shape["properties"]["arguments"].get("properties", {})
            for key, part in arguments.get("properties", {}).items():
                if isinstance(part, dict) and isinstance(known.get(key), dict):
                    part |= {note: value for note, value in known[key].items() if note.startswith("x-")}
            properties = {"name": {"const": name}, "arguments": arguments}
            call = {"type": "object", "properties": properties, "required": [*properties]}
            calls.append(call | {"x-order": shape.get("x-order", [])})
        return {"anyOf": calls, "$defs": parameters, "x-spelling": trained.get("x-spelling", {})}


def constraints_for_tools(template: ChatTemplate) -> Callable[[Prompt], Constraint | None]:
    """For prompts from a file, where one row's odd tool must not stop the others."""
    warned = False

    def constraint(prompt: Prompt) -> Constraint | None:
        nonlocal warned
        try:
            return ToolCalls(template, prompt.tools).constraint() if prompt.tools else None
        except UserError as error:
            if not warned:
                logger.warning(f"The calls of some rows are not held to their tools. The first: {error}")
            warned = True
            return None

    return constraint


def without_start_of(marks: Sequence[str], text: str) -> str:
    """The text, less the longest ending that one of the marks starts with."""
    first = max(0, len(text) - max(map(len, marks), default=0))
    places = (n for n in range(first, len(text)) if any(mark.startswith(text[n:]) for mark in marks))
    return text[: next(places, None)]


def _is_call(schema: Schema) -> bool:
    return all(
        set(shape.get("properties", ())) == {"name", "arguments"} for shape in schema.get("anyOf", [schema])
    )


def _function(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not function or not isinstance(name, str) or not re.fullmatch(r'[^"\\\x00-\x1f]+', name):
        raise UserError('A tool must look like {"type": "function", "function": {"name": "get_time", ...}}.')
    return function


def _parameters(function: dict[str, Any]) -> Schema:
    parameters = function.get("parameters") or {"properties": {}}
    try:
        check_schema(parameters)
    except UserError as error:
        raise UserError(f"The parameters of the tool {function['name']!r}: {error}") from error
    if parameters.get("properties") == {}:
        parameters = {"additionalProperties": False} | parameters
    return parameters if parameters.keys() & {"$ref", "anyOf", "oneOf"} else parameters | {"type": "object"}
