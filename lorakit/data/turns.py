"""A list of turns, as training sets write it: OpenAI's and TRL's messages, ShareGPT, Gemini and Anthropic."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lorakit.data.records import Message, Origin, Stats, with_numbers

ROLES = {
    name: role
    for role, names in {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt gpt4 bot chatbot model ai bing bard",
        "tool": "tool function observation ipython tool_response function_response",
    }.items()
    for name in names.split()
}
"""What chat templates call the roles that training sets name otherwise."""
CONTEXT_ROLES = ("system", "user", "tool")

_ROLE_KEYS = ("role", "from", "speaker", "author")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train", "training")
_CALL_KEYS = ("tool_calls", "function_call")
_KNOWN_KEYS = {*_ROLE_KEYS, *_CONTENT_KEYS, *_REASONING_KEYS, *_WEIGHT_KEYS, *_CALL_KEYS, "masked"}
_OFF = ("0", "0.0", "false")
_PYTHON_LITERAL = re.compile(r"""\s*(\[?\{'|\[[\[(]['"])""")


def decoded(cell: object) -> Any:
    """A table keeps a list or an object as a string: of JSON, or as pandas prints it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell, strict=False)
        with suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError):
            if _PYTHON_LITERAL.match(cell):
                # An array has a line break between its items, and no comma.
                return json.loads(json.dumps(ast.literal_eval(cell.strip().replace("}\n {", "}, {"))))
    return with_numbers(cell)


def is_turn(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    if "role" in value or "from" in value:
        return any(key in value for key in (*_CONTENT_KEYS, *_CALL_KEYS))
    by_roles = {"user", "assistant"} <= set(map(ROLES.get, value))
    return by_roles or str(_first(value, _ROLE_KEYS)).lower() in ROLES


def turns_in(cell: object) -> list[Any] | None:
    """The turns that a cell holds, or None if it holds something else, such as text."""
    value = decoded(cell)
    if isinstance(value, dict):
        value = value.get("messages", [value])
    return value if isinstance(value, list) and any(map(is_turn, value[:2])) else None


def read_turns(turns: list[Any], origin: Origin, stats: Stats) -> list[Message]:
    """Raises ValueError for a turn that cannot be understood."""
    try:
        return [message for turn in turns for message in _messages(turn, origin, stats)]
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError("a turn has no role, or content of an unknown kind") from error


def text_of(content: object) -> str:
    """Of a system prompt, which Gemini and Anthropic give in parts."""
    if isinstance(content, dict):
        return text_of(_first(content, _CONTENT_KEYS))
    return "\n".join(map(text_of, content)) if isinstance(content, list) else str(content or "")


def read_tools(cell: object) -> list[dict[str, Any]]:
    """Tool definitions in OpenAI's shape, which is the one that chat templates take."""
    tools = decoded(cell) or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("the tools are not a list of objects")
    declared = (_first(tool, ("functionDeclarations", "function_declarations")) or [tool] for tool in tools)
    return [
        tool if "function" in tool else {"type": "function", "function": tool}
        for group in declared
        for tool in group
    ]


def _messages(turn: dict[str, Any], origin: Origin, stats: Stats) -> Iterator[Message]:
    """One, as a rule. Gemini and Anthropic put a tool's results into the user's turn."""
    if (name := _first(turn, _ROLE_KEYS)) is None:
        if not is_turn(turn):
            raise KeyError("role")
        for key, content in turn.items():
            if key in ROLES:
                yield from _messages({"role": key, "content": content}, origin, stats)
            else:
                stats.counted[f"Turns with the field {key[:60]!r}, which is not used"] += 1
        return
    alias, name, content = name.strip(), name.strip().lower(), _first(turn, _CONTENT_KEYS)
    calls = decoded(_first(turn, _CALL_KEYS)) or []
    if name in ("function_call", "tool_call"):
        name, content, calls = "assistant", None, decoded(content)
    role, reasoning = ROLES.get(name, name), [str(_first(turn, _REASONING_KEYS) or "")]
    calls, texts, has_media = [_call(call) for call in _listed(calls)], [], False
    if role == "tool" and not _is_parts(content):
        content = _as_text(content)

    for part in _listed(content):
        kind = part.get("type") if isinstance(part, dict) else "text"
        if not isinstance(part, dict):
            texts.append(_as_text(part))
        elif kind in ("thinking", "reasoning") or part.get("thought"):
            reasoning.append(_first(part, (*_REASONING_KEYS, *_CONTENT_KEYS)))
        elif call := part if kind == "tool_use" else _first(part, ("functionCall", "function_call")):
            calls.append(_call(call))
        elif kind == "tool_result":
            yield Message("tool", text_of(part.get("content")), False, origin)
        elif result := _first(part, ("functionResponse", "function_response")):
            yield Message("tool", _as_text(result.get("response")), False, origin)
        elif kind in (None, "text", "input_text", "output_text") and _first(part, _CONTENT_KEYS) is not None:
            texts.append(text_of(part))
        else:
            stats.dropped["images and other media in messages"] += 1
            has_media = True
    text = "\n".join(texts)
    if has_media and not text.strip():
        raise ValueError("a turn holds media and no text")
    if content and isinstance(content, list) and not (texts or calls or any(reasoning)):
        return

    passed_on = ("name", "tool_call_id") if role == "tool" else ()
    extras = {key: turn.get(key) for key in passed_on}
    extras |= {"reasoning_content": "\n".join(filter(None, reasoning)), "tool_calls": calls}
    for key in turn.keys() - _KNOWN_KEYS - {*passed_on}:
        stats.counted[f"Turns with the field {key[:60]!r}, which is not used"] += turn[key] not in (
            None,
            "",
            [],
        )
    # A role that is not known may yet be renamed to the assistant.
    train = role not in CONTEXT_ROLES and _is_switched_on(turn, stats)
    extras = {key: value for key, value in extras.items() if value}
    yield Message(role, text, train, origin, extras=extras or None, alias=alias)


def _is_switched_on(turn: dict[str, Any], stats: Stats) -> bool:
    weight = str(_first(turn, _WEIGHT_KEYS)).lower()
    if weight not in (*_OFF, "none", "1", "1.0", "true"):
        stats.counted["Turns with a weight other than 0 or 1, which are learned like any other"] += 1
    return weight not in _OFF and turn.get("masked") is not True


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """In OpenAI's shape. The arguments stay as they were given: an object, or a string of JSON."""
    if isinstance(call.get("function"), dict) and "name" in call["function"]:
        return call
    arguments = _first(call, ("arguments", "args", "input", "parameters")) or {}
    named = {"id": call["id"]} if call.get("id") else {}
    return {**named, "type": "function", "function": {"name": call["name"], "arguments": arguments}}


def _is_parts(content: object) -> bool:
    keys = {"text", "functionResponse", "function_response"}
    return isinstance(content, list) and all(
        isinstance(part, dict) and (part.keys() & keys or part.get("type") == "text") for part in content
    )


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Parquet gives every turn every field, and fills the absent ones with null."""
    return next((fields[key] for key in keys if fields.get(key) is not None), None)
