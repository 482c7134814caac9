"""Any table with a column for the speaker and one for the text."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime

from lorakit.data.messengers.export import Entry, Export, Said, from_epoch, from_iso, oldest_first, parsed
from lorakit.data.messengers.files import ExportFile
from lorakit.data.messengers.tables import possible_headers, read_table
from lorakit.data.records import Row, plain
from lorakit.data.sources.source import Table
from lorakit.errors import UserError
from lorakit.recipe import DataSection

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


def find_columns(names: Collection[str], data: DataSection, surely_chat: bool) -> tuple[str, str] | None:
    """The speaker's and the text's. Unless it is `surely_chat`, an author beside a text is not enough."""
    speaker = _first([plain(data.speaker_column)] if data.speaker_column else _SPEAKERS, names)
    text = _first([plain(data.text_column)] if data.text_column else _TEXTS, names)
    is_likely = (speaker in _SPEAKERS[:3] or text == "message") and "completion" not in names
    return (speaker, text) if speaker and text and (surely_chat or is_likely) else None


def recognises(data: DataSection, surely_chat: bool, head: str) -> bool:
    return any(find_columns(names, data, surely_chat) for names in possible_headers(head, data.delimiter))


def read(file: ExportFile, export: Export) -> None:
    for names in possible_headers(file.head, export.data.delimiter):
        if columns := find_columns(names, export.data, surely_chat=True):
            _read_rows(read_table(file, export, columns[1]), names, columns, str(file.path), export)
            return


def read_opened(table: Table, export: Export) -> None:
    """A sheet, a data set or rows from memory, whose cells may be numbers and dates."""
    rows = (
        Row({plain(name): "" if cell is None else str(cell) for name, cell in row.cells.items()}, row.origin)
        for row in table.rows(export.tally)
    )
    names = list(map(plain, table.first_row.cells)) if table.first_row else []
    if not (columns := find_columns(names, export.data, surely_chat=True)):
        raise UserError(
            f"{table.name}: a chat needs a speaker and a text, and the columns are {', '.join(names[:30])}. "
            "Set data.speaker_column and data.text_column."
        )
    _read_rows(rows, names, columns, table.name, export)


def _read_rows(
    rows: Iterable[Row], names: Collection[str], columns: tuple[str, str], source: str, export: Export
) -> None:
    (speaker, text), time, chat = columns, _first(_TIMES, names), _first(_CHATS, names)
    if not (export.data.speaker_column and export.data.text_column):
        export.tally.remark(f"The speaker is in the column {speaker!r}, and the text in {text!r}.")
    used = {speaker, text, time, chat, *["time"] * (time == "date")}
    unused: dict[str, None] = {}

    def parse(cells: dict[str, str]) -> Said:
        stamp = f"{cells['date']} {cells['time']}" if time == "date" and "time" in cells else cells.get(time)
        return Said(cells[speaker] or "", cells[text] or "", _time(stamp or ""))

    chats: defaultdict[str, list[tuple[int, Entry]]] = defaultdict(list)
    unit = "line"
    for row in rows:
        chats[str(row.cells.get(chat))].append((row.origin.line, parsed(parse, row.cells)))
        unused |= dict.fromkeys(name for name in row.cells if name not in used)
        unit = row.origin.unit
    if unused:
        export.tally.remark(f"Columns that a chat does not use: {', '.join(map(repr, list(unused)[:30]))}.")
    for name, entries in chats.items():
        export.add(source, f"{source}#{name}", oldest_first(entries), unit)


def _first(wanted: Iterable[str], names: Collection[str]) -> str:
    return next((name for name in wanted if name in names), "")


def _time(stamp: str) -> datetime | None:
    epoch = re.fullmatch(r"(\d{9,10})(\.\d+|\d{3})?", stamp)
    return from_epoch(int(epoch[1])) if epoch else from_iso(stamp)
