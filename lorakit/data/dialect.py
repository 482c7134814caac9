"""What a chat template knows how to write. Whatever it would lose is spelled out in the messages instead."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from lorakit.data.records import Conversation, Message
from lorakit.data.tally import Tally
from lorakit.data.turns import decoded
from lorakit.errors import UserError

Turn = dict[str, Any]
Render = Callable[[list[Turn], Sequence[Any], bool], str]
"""Takes messages, tools, and whether to add the generation prompt."""

SYSTEM, QUESTION, ANSWER = (
    {"role": role, "content": f"\ue000{role[0]}"} for role in ("system", "user", "assistant")
)
_SIGN = "qzxjqzxjq"
_TOOL = {"name": "f", "description": _SIGN, "parameters": {"type": "object", "properties": {}}}


def call_turn(arguments: object) -> Turn:
    call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class Dialect:
    """Each trait is found by rendering a made-up conversation, when the data first needs it."""

    def __init__(self, render: Render) -> None:
        self._render = render

    def turns(self, conversation: Conversation, tally: Tally) -> tuple[list[Turn], list[Any]]:
        """The messages and tools to give the template. All but a spelled-out system prompt keep a turn."""
        turns = [self._turn(message, tally) for message in conversation.messages]
        tools = list(conversation.tools)
        if tools and not self._writes_tools:
            _count("Tool definitions", "the system prompt", tally)
            system = turns.pop(0)["content"] if turns[0]["role"] == "system" else ""
            listed = _tagged("tools", "\n".join(map(_json, tools)))
            turns, tools = [{"role": "system", "content": _joined(system, listed)}, *turns], []
        if turns[0]["role"] == "system" and len(turns) > 1 and not self._writes_system:
            _count("System prompts", "the first message", tally)
            system, first, *others = turns
            turns = [first | {"content": _joined(system["content"], first["content"])}, *others]
        return turns, tools

    @cached_property
    def writes_system_only_in_prompt(self) -> bool:
        return self._writes_system and SYSTEM["content"] not in self.tried([SYSTEM, QUESTION, ANSWER])

    def tried(self, turns: list[Turn], tools: Sequence[Any] = (), *, is_prompt: bool = False) -> str:
        with suppress(UserError):
            return self._render(turns, tools, is_prompt)
        return ""

    def _turn(self, message: Message, tally: Tally) -> Turn:
        turn: Turn = {"role": message.speaker, "content": message.text, **(message.extras or {})}
        if reasoning := turn.pop("reasoning_content", None):
            if self._reasoning_key:
                turn[self._reasoning_key] = reasoning
            else:
                _count("Turns with reasoning", "the answer", tally)
                turn["content"] = _joined(_tagged("think", reasoning), message.text)
        if calls := turn.pop("tool_calls", None):
            functions = [call["function"] for call in calls]
            parsed = [each | {"arguments": decoded(each.get("arguments") or {})} for each in functions]
            if self._writes_calls:
                given = functions if self._takes_json_arguments else parsed
                if not self._takes_objects:
                    given = [each | {"arguments": _json(each["arguments"])} for each in parsed]
                turn["tool_calls"] = [
                    call | {"function": each} for call, each in zip(calls, given, strict=True)
                ]
            else:
                _count("Turns with tool calls", "the answer", tally)
                turn["content"] = _joined(
                    turn["content"], *(_tagged("tool_call", _json(each)) for each in parsed)
                )
        if message.speaker == "tool" and not self._writes_results:
            _count("Tool results", "a turn of the user", tally)
            return {"role": "user", "content": _tagged("tool_response", message.text)}
        return turn

    @cached_property
    def _writes_system(self) -> bool:
        return SYSTEM["content"] in self.tried([SYSTEM, QUESTION], is_prompt=True)

    @cached_property
    def _reasoning_key(self) -> str | None:
        keys = ("reasoning_content", "thinking", "reasoning")
        return next((key for key in keys if _SIGN in self.tried([QUESTION, ANSWER | {key: _SIGN}])), None)

    @cached_property
    def _writes_tools(self) -> bool:
        return _SIGN in self.tried([QUESTION, ANSWER], [{"type": "function", "function": _TOOL}])

    @cached_property
    def _writes_calls(self) -> bool:
        return self._takes_json_arguments or self._takes_objects

    @cached_property
    def _takes_objects(self) -> bool:
        return _SIGN in self.tried([QUESTION, call_turn({"a": _SIGN})])

    @cached_property
    def _takes_json_arguments(self) -> bool:
        """OpenAI's files have them as a string, which most templates would put in quotes a second time."""
        arguments = _json({"a": _SIGN})
        return arguments in self.tried([QUESTION, call_turn(arguments)])

    @cached_property
    def _writes_results(self) -> bool:
        before = call_turn({} if self._takes_objects else "{}") if self._writes_calls else ANSWER
        result = {"role": "tool", "content": _SIGN, "name": "f", "tool_call_id": "a" * 9}
        return _SIGN in self.tried([QUESTION, before, result, ANSWER])


def _count(what: str, where: str, tally: Tally) -> None:
    tally.counted[f"{what} that were written into {where}, as the chat template has no place for them"] += 1


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
