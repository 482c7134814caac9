"""Any table with a column for the speaker and one for the text."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime

from lorakit.data.columns import plain
from lorakit.data.messengers.export import Entry, Export, Said, from_epoch, from_iso, oldest_first, parsed
from lorakit.data.messengers.files import ExportFile
from lorakit.data.messengers.tables import possible_headers, read_table

# Each in order of preference.
_SPEAKERS = (
    "speaker",
    "sender",
    "sender name",
    "author",
    "from",
    "user",
    "username",
    "name",
    "role",
    "character",
)
_TEXTS = ("text", "message", "content", "body", "utterance", "line")
_TIMES = ("timestamp", "datetime", "date", "time", "created at")
_CHATS = (
    "chat",
    "chat id",
    "conversation",
    "conversation id",
    "dialogue id",
    "channel",
    "thread",
    "thread id",
)


@dataclass(frozen=True)
class Columns:
    speaker: str | None = None
    text: str | None = None
    delimiter: str | None = None
    surely_chat: bool = True
    """Otherwise an author beside a text is not enough: reviews and quotations have that too."""

    def find(self, names: Collection[str]) -> tuple[str, str] | None:
        speaker = _first([plain(self.speaker)] if self.speaker else _SPEAKERS, names)
        text = _first([plain(self.text)] if self.text else _TEXTS, names)
        if speaker and text and (self.surely_chat or speaker in _SPEAKERS[:3] or text == "message"):
            return speaker, text
        return None


def recognises(columns: Columns, head: str) -> bool:
    headers = possible_headers(head, columns.delimiter)
    return any(
        columns.find(names) and (columns.surely_chat or "completion" not in names) for names in headers
    )


def read(columns: Columns, file: ExportFile, export: Export) -> None:
    names = next(filter(columns.find, possible_headers(file.head, columns.delimiter)))
    speaker, text = columns.find(names) or ("", "")
    time, chat = _first(_TIMES, names), _first(_CHATS, names)
    if not (columns.speaker and columns.text):
        export.notify(f"The speaker is in the column {speaker!r}, and the text in {text!r}.")

    def parse(cells: dict[str, str]) -> Said:
        stamp = f"{cells['date']} {cells['time']}" if time == "date" and "time" in cells else cells.get(time)
        return Said(cells[speaker] or "", cells[text] or "", _time(stamp or ""))

    chats: defaultdict[str, list[tuple[int, Entry]]] = defaultdict(list)
    for row in read_table(file, export, text, columns.delimiter):
        chats[str(row.cells.get(chat))].append((row.origin.line, parsed(parse, row.cells)))
    for name, entries in chats.items():
        export.add(file, f"{file.path}#{name}", oldest_first(entries))


def _first(wanted: Iterable[str], names: Collection[str]) -> str:
    return next((name for name in wanted if name in names), "")


def _time(stamp: str) -> datetime | None:
    epoch = re.fullmatch(r"(\d{9,10})(\.\d+|\d{3})?", stamp)
    return from_epoch(int(epoch[1])) if epoch else from_iso(stamp)
