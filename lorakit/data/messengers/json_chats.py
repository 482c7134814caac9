"""Streams the lists of messages inside a JSON document, which may be gigabytes long."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ijson

from lorakit.data.messengers.export import Entry, parsed
from lorakit.data.messengers.files import ExportFile
from lorakit.errors import UserError

Parse = Callable[[Any], Entry]

_SLICE_CHARACTERS = 2048
_KEY = re.compile(r'"([\w ]+)"\s*:')
# Sound escapes are matched too, so that none of them is mistaken for the start of a broken one.
_FLAW = re.compile(
    r"(?P<sound>\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)|\\x(?P<control>[0-9a-fA-F]{2})"
    r'|(?P<half>\\u[dD][89a-fA-F]\w\w)|(?P<key>^\s*"document_id": ?)(?P<bare>[^"\s].*?)(?=,?$)'
)


@dataclass
class JsonChat:
    fields: dict[str, Any] = field(default_factory=dict)
    """The plain values beside the list, by dotted path."""
    entries: list[tuple[int, Entry]] = field(default_factory=list)


def json_keys(head: str) -> set[str]:
    """The keys at any depth, if `head` is the start of JSON."""
    return set(_KEY.findall(head)) if re.match(r'\s*(\[\s*)?\{\s*"', head) else set()


def read_json_chats(file: ExportFile, lists: Collection[str], parse: Parse) -> list[JsonChat]:
    """`lists` are ijson prefixes, such as "messages", or "" for a document that is itself the list."""
    try:
        return list(_chats(file.text(), lists, parse))
    except (ijson.JSONError, UnicodeDecodeError):
        pass
    try:
        return list(_chats((_FLAW.sub(_mend, line) for line in file.lines()), lists, parse))
    except (ijson.JSONError, UnicodeDecodeError) as error:
        detail = " ".join(" ".join(str(error).splitlines()[:2]).split())
        raise UserError(
            f"{file.path}: not valid JSON ({detail}). If it was cut short or edited, export the chat again."
        ) from None


def _chats(text: Iterable[str], lists: Collection[str], parse: Parse) -> Iterator[JsonChat]:
    owners = {prefix.rpartition(".")[0] for prefix in lists}
    events = ijson.parse(ijson.from_iter(_slices(text)))
    chat, owner = JsonChat(), ""
    for prefix, event, value in events:
        if event == "start_array" and prefix in lists:
            inside = itertools.takewhile((prefix, "end_array", None).__ne__, events)
            rows = ijson.items(inside, f"{prefix}.item".lstrip("."))
            chat.entries += enumerate((parsed(parse, row) for row in rows), 1)
        elif event == "start_map" and prefix in owners:
            chat, owner = JsonChat(), prefix
        elif event == "end_map" and prefix in owners:
            yield chat
            chat = JsonChat()
        elif event in ("string", "number"):
            chat.fields[prefix.removeprefix(f"{owner}.")] = value
    if chat.entries:
        yield chat


def _slices(text: Iterable[str]) -> Iterator[bytes]:
    """Events that pile up keep the garbage collector busy, so the parser gets a little at a time."""
    for chunk in text:
        for start in range(0, len(chunk), _SLICE_CHARACTERS):
            yield chunk[start : start + _SLICE_CHARACTERS].encode()


def _mend(flaw: re.Match[str]) -> str:
    """Some Telegram versions write \\xNN and unquoted values. Cutting a text can leave half an emoji."""
    if flaw["control"]:
        return f"\\u00{flaw['control']}"
    if flaw["half"]:
        return "\\ufffd"
    return flaw["sound"] or f"{flaw['key']}null"
