"""Rows of CSV and JSON Lines, through the readers that all data goes through."""

import re
from collections.abc import Iterator

from lorakit.data.messengers.export import Export
from lorakit.data.messengers.files import ExportFile
from lorakit.data.messengers.json_chats import json_keys
from lorakit.data.records import Row, plain
from lorakit.data.sources.delimited import DELIMITERS, read_delimited
from lorakit.data.sources.grid import MAX_TITLE_ROWS
from lorakit.data.sources.json_rows import read_json
from lorakit.recipe import DataSection


def possible_headers(head: str, delimiter: str | None = None) -> list[set[str]]:
    """The plain names in each line that could be the header, or the keys of JSON."""
    if keys := json_keys(head):
        return [set(map(plain, keys))]
    delimiters = re.escape(DELIMITERS + (delimiter if delimiter and len(delimiter) == 1 else ""))
    lines = [line for line in head.split("\n") if line.strip()][:MAX_TITLE_ROWS]
    rows = ([plain(cell.strip(' "')) for cell in re.split(f"[{delimiters}]", line[:2000])] for line in lines)
    return [set(cells) for cells in rows if all(len(cell.split()) <= 5 for cell in cells)]


def read_table(file: ExportFile, export: Export, text_column: str | None = None) -> Iterator[Row]:
    """The rows, with plain names for their columns. `text_column` helps to find the header."""
    read = read_json if json_keys(file.head) else read_delimited
    data = DataSection(text_column=text_column, delimiter=export.data.delimiter, version=export.data.version)
    for row in read(file, data, export.tally):
        yield Row({plain(name): cell for name, cell in row.cells.items()}, row.origin)
