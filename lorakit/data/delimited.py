"""CSV and TSV as spreadsheets and scripts write them. Every cell stays the text that was typed."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from lorakit.data.columns import KNOWN_NAMES, named_columns, plain
from lorakit.data.records import Origin, Row
from lorakit.data.tally import Tally
from lorakit.errors import UserError
from lorakit.recipe import DataSection
from lorakit.text_file import MAX_RECORD_CHARACTERS, stream_lines, stream_text

DELIMITERS = ",\t;|"
MAX_TITLE_ROWS = 20

Cells = list[str]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool = True
    spaced: bool = False
    """Whether a space follows each delimiter."""
    skipped_lines: int = 0

    def reader(self, lines: Iterable[str], *, strict: bool) -> "csv._reader":  # type: ignore[name-defined]
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
        return csv.reader(
            itertools.islice(lines, self.skipped_lines, None),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )


def read_delimited(path: Path, encoding: str, data: DataSection, tally: Tally) -> Iterator[Row]:
    named = named_columns(data)
    dialect = detect_dialect(path, encoding, data.delimiter, named, tally)
    rows = read_cells(path, encoding, dialect)
    head = list(itertools.islice(rows, 5 * MAX_TITLE_ROWS))
    if not head:
        return
    position = header_position([cells for cells, _ in head], named)
    header, origin = head[position]
    names = [name.strip() for name in header]
    _refuse_twins(names, named or KNOWN_NAMES, origin)
    body = head[position + 1 :]
    if position:
        tally.remark(f"{path.name}: the header is on line {origin.line}. What is above it was skipped.")
    if len(names) == 1 and not named and plain(names[0]) not in KNOWN_NAMES:
        tally.remark(
            f"{path.name} has no header, it seems. If {names[0][:40]!r} is one, set data.text_column."
        )
        names, body = ["text"], head[position:]

    for cells, origin in itertools.chain(body, rows):
        if cells == header and len(names) > 1:
            tally.dropped["repeated header rows"] += 1
            continue
        if _filled(cells[len(names) :]):
            raise UserError(
                f"{origin}: {len(cells)} cells, but the header has {len(names)}. "
                f"Put quotes around a cell that holds {dialect.delimiter!r}, or set data.delimiter."
            )
        if len(cells) < len(names):
            tally.counted["Rows with fewer cells than the header, whose last cells were taken as empty"] += 1
        yield Row(dict(zip(names, itertools.chain(cells, itertools.repeat("")), strict=False)), origin)


def read_cells(path: Path, encoding: str, dialect: Dialect) -> Iterator[tuple[Cells, Origin]]:
    """Every row that is not empty, with the line on which it starts."""
    reader = dialect.reader(stream_lines(path, encoding), strict=True)
    while True:
        origin = Origin(str(path), dialect.skipped_lines + reader.line_num + 1)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = "a quote does not close at the end of its cell"
            if "field limit" in str(error):
                cause = f"a cell passes the limit of {MAX_RECORD_CHARACTERS:,} characters, or {cause}"
            raise UserError(f'{origin}: {cause}. Inside a quoted cell, write a quote as "".') from None
        if cells is None:
            return
        if _filled(cells):
            yield cells, origin


def detect_dialect(
    path: Path, encoding: str, delimiter: str | None, named: frozenset[str], tally: Tally
) -> Dialect:
    lines = _head_lines(path, encoding)
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\n?', lines[0], re.IGNORECASE) if lines else None
    usual = "\t" if {".tsv", ".tab", ".txt"} & set(map(str.lower, path.suffixes)) else ","
    options = _checked(delimiter) if delimiter else declared[1] if declared else usual + DELIMITERS
    dialects = [Dialect(each, skipped_lines=bool(declared)) for each in options]
    dialect = max(dialects, key=lambda each: _fit(_sample(lines, each), named))
    if len(dialects) > 1 and dialect.delimiter != usual and max(map(len, _sample(lines, dialect))) > 1:
        tally.remark(f"{path.name}: cells are split at {dialect.delimiter!r}. data.delimiter overrides that.")

    if rows := _sample(lines, dialect):
        header = rows[header_position(rows, named)]
        if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
            dialect = replace(dialect, spaced=True)
        if dialect.delimiter == "\t" and _has_bare_quotes(path, encoding, dialect, len(header)):
            tally.remark(f"{path.name}: its quotes do not enclose cells, so they were kept as text.")
            dialect = replace(dialect, quoted=False)
    return dialect


def starts_with_header(path: Path, encoding: str) -> bool:
    """Whether a file that is not called a table begins like one, as Excel's "Unicode Text" does."""
    line = _head_lines(path, encoding)[:1]
    rows = [cells for delimiter in DELIMITERS for cells in _sample(line, Dialect(delimiter))]
    return any(
        len(cells) > 1 and _matches(cells, KNOWN_NAMES) and all(re.fullmatch(r"\w*( \w+)?", c) for c in cells)
        for cells in rows
    )


def header_position(rows: list[Cells], named: frozenset[str]) -> int:
    """The row with the wanted names, or else the first that is as full as the table's body."""
    top = range(min(len(rows), MAX_TITLE_ROWS))
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    full = next((i for i in top if _filled(rows[i]) > 1 and len(rows[i]) >= width > 1), None)
    # Below a full row, a lone known name is more likely a cell that says "text".
    needed = [1 if named or full is None or i <= full else 2 for i in top]
    matches = [_matches(rows[i], named or KNOWN_NAMES) for i in top]
    candidates = [i for i in top if matches[i] >= needed[i]]
    return max(candidates, key=lambda i: (matches[i], _filled(rows[i])), default=full or 0)


def _fit(rows: list[Cells], named: frozenset[str]) -> tuple[int, bool, float]:
    """How well a delimiter explains a sample: by names, then by columns, then by evenness."""
    if not rows:
        return 0, False, 0
    position = header_position(rows, named)
    header, body = rows[position], rows[position:]
    evenness = sum(len(cells) == len(header) for cells in body) / len(body)
    return _matches(header, named or KNOWN_NAMES), len(header) > 1, evenness


def _has_bare_quotes(path: Path, encoding: str, dialect: Dialect, width: int) -> bool:
    """Scripts write TSV with no quoting at all, and spreadsheets quote it like CSV."""
    try:
        one_row_a_line = all(
            len(cells) == width
            for cells, _ in read_cells(path, encoding, replace(dialect, quoted=False))
            if len(cells) > 1
        )
        joins_lines = False
        for cells, _ in read_cells(path, encoding, dialect):
            joins_lines = joins_lines or any(
                cell.count("\t") >= width - 1 > 0 and "\n" in cell for cell in cells
            )
    except UserError:
        return True
    return one_row_a_line and joins_lines


def _head_lines(path: Path, encoding: str) -> list[str]:
    head = next(stream_text(path, encoding), "")[:200_000]
    return re.findall(r"[^\n]*\n|[^\n]+", head)[:500]


def _sample(lines: list[str], dialect: Dialect) -> list[Cells]:
    return [cells for cells in dialect.reader(lines, strict=False) if _filled(cells)]


def _filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _matches(cells: Cells, names: frozenset[str]) -> int:
    return len(names.intersection(plain(cell.strip(' "')) for cell in cells if len(cell) < 200))


def _checked(delimiter: str) -> str:
    delimiter = "\t" if delimiter.lower() in ("tab", "\\t") else delimiter
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise UserError(f"data.delimiter: {delimiter!r} cannot split cells. Give one character, or tab.")
    return delimiter


def _refuse_twins(names: list[str], wanted: frozenset[str], origin: Origin) -> None:
    for name, count in Counter(map(plain, names)).items():
        if count > 1 and name in wanted:
            raise UserError(f"{origin}: {count} columns are called {name!r}. Rename all but one.")
