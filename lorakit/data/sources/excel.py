"""Excel workbooks: one sheet is a table, and each cell is the text that it shows."""

import datetime
import itertools
import re
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import Any, NamedTuple

from lorakit.data.columns import KNOWN_NAMES, named_columns
from lorakit.data.records import Origin, Row
from lorakit.data.sources.files import parsing, refuse_huge_zip
from lorakit.data.sources.tables import TITLE_ROWS, Cells, filled, matches, named_rows
from lorakit.data.tally import Tally
from lorakit.errors import UserError, did_you_mean
from lorakit.recipe import DataSection
from lorakit.system.text_file import TextFile, open_bytes

SAMPLE_ROWS = 100

# Such as 0.00, #,##0 "kg", 00000, 0% and $0.00. Fractions and exponents do not match.
_NUMBER_FORMAT = re.compile(r'((?:"[^"]*"|[^#0?"])*)([#,]*)(0+)(?:\.(0*)(#*))?((?:"[^"]*"|[^#0?",])*)')
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


class SheetRow(NamedTuple):
    number: int
    cells: Cells
    is_hidden: bool
    """By hand or by a filter."""


def read_workbook(file: TextFile, data: DataSection, tally: Tally) -> Iterator[Row]:
    import openpyxl

    with open_bytes(file.path) as binary:
        with parsing(file.path, "Excel file"):
            refuse_huge_zip(file.path, binary)
            book = openpyxl.load_workbook(binary, read_only=True, data_only=True)

        def rows_of(name: str, tally: Tally) -> Iterator[SheetRow]:
            rows = _sheet_rows(book[name], tally)
            while True:
                with parsing(file.path, "Excel file"):
                    if not (batch := list(itertools.islice(rows, SAMPLE_ROWS))):
                        return
                yield from batch

        tops = {sheet.title: _sample(rows_of(sheet.title, Tally())) for sheet in book.worksheets}
        if not (samples := {name: top for name, top in tops.items() if top}):
            return
        name = _chosen_sheet(file, book, samples, data)
        if others := [repr(other) for other in samples if other != name]:
            tally.remark(
                f"{file.name}: the sheet {name!r} is read, and not {', '.join(others)}. "
                "data.sheet names another."
            )
            tally.dropped["sheets that were not read"] += len(others)

        width, source, hidden = max(map(len, samples[name])), f"{file.path}, sheet {name}", set()

        def cells() -> Iterator[tuple[Cells, Origin]]:
            for row in rows_of(name, tally):
                if row.is_hidden:  # It may still be the header.
                    hidden.add(row.number)
                yield _padded(row.cells, width), Origin(source, row.number, "row")

        sample = [row and _padded(row, width) for row in samples[name]]
        for row in named_rows(cells(), sample, file.name, data, tally):
            if row.origin.line in hidden:
                tally.dropped["rows that are hidden or filtered out"] += 1
            else:
                yield row


def _sample(rows: Iterator[SheetRow]) -> list[Cells]:
    """The top of a sheet, with [] wherever rows are empty."""
    sample: list[Cells] = []
    last = 0
    for row in itertools.islice(rows, SAMPLE_ROWS):
        sample += [row.cells] if row.number == last + 1 else [[], row.cells]
        last = row.number
    return sample


def _chosen_sheet(file: TextFile, book: Any, samples: dict[str, list[Cells]], data: DataSection) -> str:
    """Without data.sheet: the first that is in view and has the wanted columns, or else the fullest."""
    if data.sheet and len(samples) > 1:
        if data.sheet not in samples:
            raise UserError(
                f"{file.path}: no sheet {data.sheet!r} has data."
                f"{did_you_mean(data.sheet, samples)} "
                f"Set data.sheet to one of {', '.join(map(repr, samples))}."
            )
        return data.sheet

    def promise(name: str) -> tuple[bool, int, int]:
        found = max(
            matches(cells, named_columns(data) or KNOWN_NAMES) for cells in samples[name][:TITLE_ROWS]
        )
        return book[name].sheet_state == "visible", found, 0 if found else sum(map(filled, samples[name]))

    return max(samples, key=promise)


def _sheet_rows(sheet: Any, tally: Tally) -> Iterator[SheetRow]:
    """The rows with content, each up to its last cell with content."""
    merges = _vertical_merges(sheet)
    spanning: dict[int, tuple[int, str]] = {}  # By column: the last row of a merge, and its text.
    last = 0
    for number, texts, is_hidden in _stored_rows(sheet, tally):
        if number <= last:
            raise ValueError(f"row {number} of the sheet {sheet.title} is stored after row {last}")
        last = number
        # A label that spans several rows belongs to each, but is stored in the first.
        spanning = {column: span for column, span in spanning.items() if span[0] >= number}
        spanning |= {column: (end, texts.get(column, "")) for column, end in merges.get(number, ())}
        texts |= {column: text for column, (_, text) in spanning.items() if text}
        cells = [texts.get(column, "") for column in range(1, max(texts, default=0) + 1)]
        if filled(cells):
            yield SheetRow(number, cells, is_hidden)


def _stored_rows(sheet: Any, tally: Tally) -> Iterator[tuple[int, dict[int, str], bool]]:
    """Each row's number, its texts by column, and whether it is hidden.

    openpyxl's public way to stream fills in every missing row and cell, and does not say what is hidden.
    """
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> tuple[int, str]:
            cell = ReadOnlyCell(sheet, **super().parse_cell(element))
            is_missing = cell.data_type == "n" and cell.value is None
            if cell.data_type == "e" or (is_missing and element.find(FORMULA_TAG) is not None):
                tally.counted["Cells with an error or a formula never computed, taken as empty"] += 1
                return cell.column, ""
            has_style = cell._style_id in range(
                len(book._cell_styles)
            )  # Some programs name one that they lack.
            return cell.column, _shown(cell.value, cell.number_format if has_style else "General")

    book = sheet.parent
    with sheet._get_source() as xml:
        parser = Parser(
            xml, sheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats
        )
        for number, cells in parser.parse():
            is_hidden = parser.row_dimensions.pop(str(number), {}).get("hidden") in ("1", "true")
            yield number, {column: text for column, text in cells if text}, is_hidden


def _vertical_merges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By first row: the column and the last row. They are stored below the rows, too late for streaming."""
    from openpyxl.utils import range_boundaries

    merges: dict[int, list[tuple[int, int]]] = {}
    with sheet._get_source() as xml:
        for cell_range in _MERGED.findall(xml.read()):
            column, first, _, last = range_boundaries(cell_range.decode())
            merges.setdefault(first, []).append((column, last))
    return merges


def _padded(cells: Cells, width: int) -> Cells:
    return cells + [""] * (width - len(cells))


def _shown(value: object, number_format: str) -> str:
    """Dates are ISO 8601, as their look in Excel depends on the computer's region."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(
            Decimal(f"{value:.15g}") if isinstance(value, float) else Decimal(value), number_format
        )
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, datetime.datetime | datetime.time):
        text = str(value.replace(microsecond=0))
        if isinstance(value, datetime.datetime) and "h" not in number_format.lower():
            return text.removesuffix(" 00:00:00")
        return text if "s" in number_format.lower() else text[:-3]
    # A line end is stored with its carriage return spelled out.
    return re.sub(r"(_x000D_|\r)\n?", "\n", str(value))


def _number(value: Decimal, number_format: str) -> str:
    # Left out: the format of negative numbers, colours, regions, and the marks for alignment.
    pattern = re.sub(r"\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].", r"\1", number_format.partition(";")[0])
    if not (parts := _NUMBER_FORMAT.fullmatch(pattern)):
        return f"{value:f}"
    before, grouping, whole, decimals, optional, after = parts.groups("")
    percent = "%" in re.sub(r'"[^"]*"|\\.', "", before + after)
    with localcontext(rounding=ROUND_HALF_UP):
        thousands = "," if "," in grouping else ""
        digits = f"{abs(value) * (100 if percent else 1):{thousands}.{len(decimals + optional)}f}"
    left, _, right = digits.partition(".")
    digits = f"{left.zfill(len(whole))}.{right.rstrip('0').ljust(len(decimals), '0')}".removesuffix(".")
    return re.sub(r'["\\]', "", f"{'-' if value < 0 else ''}{before}{digits}{after}").strip()
