"""Any table with a column for the speaker and one for the text."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime

from lorakit.chats.export import Entry, Export, ExportFile, Said, from_epoch, from_iso, oldest_first, parsed
from lorakit.data.records import Row, plain
from lorakit.data.sources.json import json_keys, read_json
from lorakit.data.sources.tables import column_names, read_csv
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


def is_table(file: ExportFile, data: DataSection, surely_chat: bool = False) -> bool:
    return bool(find_columns(_names(file, data), data, surely_chat))


def read(file: ExportFile, export: Export) -> None:
    names = _names(file, export.data)
    columns = find_columns(names, export.data, surely_chat=True)
    assert columns, "only recognised files are read"
    _read_rows(read_table(file, export, columns[1]), names, columns, str(file.path), export)


def read_rows(rows: Iterator[Row], source: str, export: Export) -> None:
    """Of a sheet, a data set or rows from memory, whose cells may be numbers and dates."""
    texts = (
        Row({plain(name): "" if cell is None else str(cell) for name, cell in row.cells.items()}, row.origin)
        for row in rows
    )
    if (first := next(texts, None)) is None:
        return
    if not (columns := find_columns(first.cells, export.data, surely_chat=True)):
        raise UserError(
            f"{source}: a chat needs a speaker and a text, and the columns are {first.listed()}. "
            "Set data.speaker_column and data.text_column."
        )
    _read_rows(itertools.chain([first], texts), first.cells, columns, source, export)


def header_of(file: ExportFile, wanted: Iterable[str], delimiter: str | None = None) -> set[str]:
    """The plain names of a CSV file's columns, or of JSON's keys."""
    return set(map(plain, json_keys(file.head))) or column_names(file, frozenset(wanted), delimiter)


def read_table(file: ExportFile, export: Export, text_column: str | None = None) -> Iterator[Row]:
    """The rows, with plain names for their columns. `text_column` helps to find the header."""
    reader = read_json if json_keys(file.head) else read_csv
    data = DataSection(text_column=text_column, delimiter=export.data.delimiter, header=export.data.header)
    for row in reader(file, data, export.tally):
        yield Row({plain(name): cell for name, cell in row.cells.items()}, row.origin)


def _names(file: ExportFile, data: DataSection) -> set[str]:
    named = [plain(name) for name in (data.speaker_column, data.text_column) if name]
    if data.header is False:
        return set(named)
    return header_of(file, [*_SPEAKERS, *_TEXTS, *named], data.delimiter)


def _read_rows(
    rows: Iterable[Row], names: Collection[str], columns: tuple[str, str], source: str, export: Export
) -> None:
    (speaker, text), time, chat = columns, _first(_TIMES, names), _first(_CHATS, names)
    if not (export.data.speaker_column and export.data.text_column):
        export.tally.remark(f"The speaker is in the column {speaker!r}, and the text in {text!r}.")
    used = {speaker, text, time, chat, "time" if time == "date" else time}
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
