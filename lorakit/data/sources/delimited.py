"""CSV and TSV as spreadsheets and scripts write them. Every cell stays the text that was typed."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from lorakit.data.columns import KNOWN_NAMES, named_columns
from lorakit.data.records import Origin, Row
from lorakit.data.sources.grid import MAX_TITLE_ROWS, Cells, filled, header_position, matches, named_rows
from lorakit.data.tally import Tally
from lorakit.errors import UserError
from lorakit.recipe import DataSection
from lorakit.system.text_file import MAX_RECORD_CHARACTERS, TextFile

DELIMITERS = ",\t;|"


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool = True
    spaced: bool = False
    """Whether a space follows each delimiter."""
    skipped_lines: int = 0

    def reader(self, lines: Iterable[str], *, strict: bool) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
        return csv.reader(
            itertools.islice(lines, self.skipped_lines, None),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )


def read_delimited(file: TextFile, data: DataSection, tally: Tally) -> Iterator[Row]:
    dialect = detect_dialect(file, data.delimiter, named_columns(data), tally)
    sample = dialect.reader(_head_lines(file.head), strict=False)
    top: list[Cells] = [cells if _has_content(cells) else [] for cells in sample]
    yield from named_rows(read_cells(file, dialect), top, file.name, data, tally)


def read_cells(file: TextFile, dialect: Dialect) -> Iterator[tuple[Cells, Origin]]:
    """Every row that is not empty, with the line on which it starts."""
    characters = 0

    def lines() -> Iterator[str]:
        nonlocal characters
        for line in file.lines():
            if (characters := characters + len(line)) > MAX_RECORD_CHARACTERS:
                raise UserError(
                    f"{origin}: a row passes the limit of {MAX_RECORD_CHARACTERS:,} characters. "
                    "Look for a quote that never closes, or split the row."
                )
            yield line

    reader = dialect.reader(lines(), strict=True)
    while True:
        origin, characters = Origin(str(file.path), dialect.skipped_lines + reader.line_num + 1), 0
        try:
            cells = next(reader, None)
        except csv.Error:
            raise UserError(
                f"{origin}: a quote does not close at the end of its cell. "
                'Inside a quoted cell, write a quote as "".'
            ) from None
        if cells is None:
            return
        if _has_content(cells):
            yield cells, origin


def detect_dialect(file: TextFile, delimiter: str | None, named: frozenset[str], tally: Tally) -> Dialect:
    lines = _head_lines(file.head)
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\n?', lines[0], re.IGNORECASE) if lines else None
    usual = "\t" if {".tsv", ".tab", ".txt"} & set(map(str.lower, file.path.suffixes)) else ","
    options = _checked(delimiter) if delimiter else declared[1] if declared else usual + DELIMITERS
    dialects = [Dialect(each, skipped_lines=bool(declared)) for each in options]
    dialect = max(dialects, key=lambda each: _fit(_sample(lines, each), named))
    if not (rows := _sample(lines, dialect)):
        return dialect
    if len(dialects) > 1 and dialect.delimiter != usual and max(map(len, rows)) > 1:
        tally.remark(f"{file.name}: cells are split at {dialect.delimiter!r}. data.delimiter overrides that.")
    header = rows[header_position(rows, named)]
    if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
        dialect = replace(dialect, spaced=True)
    if dialect.delimiter == "\t" and _has_bare_quotes(file, dialect, len(header)):
        tally.remark(f"{file.name}: its quotes do not enclose cells, so they were kept as text.")
        dialect = replace(dialect, quoted=False)
    return dialect


def starts_with_header(head: str, named: frozenset[str]) -> bool:
    """Whether a file that is not called a table begins like one, as Excel's "Unicode Text" does."""
    lines = _head_lines(head)[: MAX_TITLE_ROWS if named else 1]
    rows = [cells for delimiter in DELIMITERS for cells in _sample(lines, Dialect(delimiter))]
    if named and ("\t" in "".join(lines) or any(matches(cells, named) for cells in rows)):
        return True
    headers = [cells for cells in rows if all(re.fullmatch(r"\w*( \w+)?", cell) for cell in cells)]
    return any(len(cells) > 1 and matches(cells, KNOWN_NAMES) for cells in headers)


def _fit(rows: list[Cells], named: frozenset[str]) -> tuple[int, bool, float]:
    """How well a delimiter explains a sample: by names, then by columns, then by evenness."""
    if not rows:
        return 0, False, 0
    position = header_position(rows, named)
    header, body = rows[position], rows[position:]
    evenness = sum(len(cells) == len(header) for cells in body) / len(body)
    return matches(header, named or KNOWN_NAMES), len(header) > 1, evenness


def _has_bare_quotes(file: TextFile, dialect: Dialect, width: int) -> bool:
    """Scripts write TSV with no quoting at all, and spreadsheets quote it like CSV."""
    uneven = stray_quote = multiline = swallows_row = False
    for cells, _ in read_cells(file, replace(dialect, quoted=False)):
        uneven |= len(cells) not in (1, width)
        stray_quote |= any('"' in cell and not cell.lstrip().startswith('"') for cell in cells)
    try:
        for cells, _ in read_cells(file, dialect):
            multiline |= any("\n" in cell for cell in cells)
            swallows_row |= any("\n" in cell and cell.count("\t") >= width - 1 > 0 for cell in cells)
    except UserError:
        return True
    return not uneven and (swallows_row if multiline else stray_quote)


def _head_lines(head: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", head)[:500]


def _sample(lines: list[str], dialect: Dialect) -> list[Cells]:
    return [cells for cells in dialect.reader(lines, strict=False) if _has_content(cells)]


def _has_content(cells: Cells) -> bool:
    """Empty rows have none, nor has the code fence that comes with a chat model's answer."""
    return bool(filled(cells)) and cells not in (["```"], ["```csv"], ["```tsv"])


def _checked(delimiter: str) -> str:
    delimiter = "\t" if delimiter.lower() in ("tab", "\\t") else delimiter
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise UserError(f"data.delimiter: {delimiter!r} cannot split cells. Give one character, or tab.")
    return delimiter
