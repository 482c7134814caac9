"""Training sets whose speakers are roles: OpenAI's messages, and ShareGPT."""

from collections.abc import Iterable
from typing import Any

from lorakit.chats.export import Drop, Entry, Export, Said, parsed
from lorakit.data.records import Row

ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
"""What chat templates call the speakers that these formats name otherwise."""

_TOOLS = ("tool", "function", "function_call", "observation")


def read_role_rows(rows: Iterable[Row], source: str, export: Export) -> None:
    """Each row is a chat. They may also come from Parquet or the Hub."""
    for number, row in enumerate(rows, 1):
        turns = row.cells.get("messages") or row.cells.get("conversations")
        entries = [parsed(_parse, turn) for turn in (turns if isinstance(turns, list) else [turns])]
        if isinstance(system := row.cells.get("system"), str) and system:
            entries.insert(0, Said("system", system, learned=False))
        numbered = ((row.origin.line, entry) for entry in entries)
        export.add(source, f"{row.origin.source}#{number}", numbered, row.origin.unit)


def _parse(turn: dict[str, Any]) -> Entry:
    role, content = (turn["role"], turn.get("content")) if "role" in turn else (turn["from"], turn["value"])
    if role in _TOOLS or (not content and (turn.get("tool_calls") or turn.get("function_call"))):
        return Drop.TOOL
    if isinstance(content, list) and content:
        content = "\n".join(part["text"] for part in content if "text" in part)
        if not content:
            return Drop.MEDIA
    # JSON can spell half of an emoji, which no tokenizer takes.
    text = (content or "").encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    is_assistant = ROLES.get(role.lower(), role.lower()) == "assistant"
    return Said(role, text, learned=is_assistant and turn.get("weight") not in (0, "0", "0.0"))
