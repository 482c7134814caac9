"""Excel workbooks: one sheet is a table, and each cell is the text that it shows."""

import datetime
import itertools
import re
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import Any

from lorakit.data.columns import KNOWN_NAMES, named_columns
from lorakit.data.records import Origin, Row
from lorakit.data.sources import grid
from lorakit.data.sources.grid import Cells
from lorakit.data.sources.packed import parsing, refuse_huge
from lorakit.data.tally import Tally
from lorakit.errors import UserError, did_you_mean
from lorakit.recipe import DataSection
from lorakit.system.text_file import TextFile

SAMPLE_ROWS = 100
MAX_MERGED_CELLS = 1_000_000

# Such as 0.00, #,##0 "kg", 00000, 0% and $0.00. Fractions and exponents do not match.
_NUMBER_FORMAT = re.compile(r'((?:"[^"]*"|[^#0?"])*)([#,]*)(0+)(?:\.(0*)(#*))?((?:"[^"]*"|[^#0?",])*)')
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


def read_workbook(file: TextFile, data: DataSection, tally: Tally) -> Iterator[Row]:
    import openpyxl

    with file.path.open("rb") as raw:
        with parsing(file.path, "Excel file"):
            refuse_huge(file.path)
            # It gives a formula or its last result. Only both tell an empty cell from one never computed.
            book, formulas = (
                openpyxl.load_workbook(raw, read_only=True, data_only=only) for only in (True, False)
            )

        def cells_of(name: str, tally: Tally) -> Iterator[Cells]:
            rows = _cells(book[name], formulas[name], tally)
            while True:
                with parsing(file.path, "Excel file"):
                    if not (batch := list(itertools.islice(rows, SAMPLE_ROWS))):
                        return
                yield from batch

        names = [sheet.title for sheet in book.worksheets]
        tops = {name: list(itertools.islice(cells_of(name, Tally()), SAMPLE_ROWS)) for name in names}
        if not (samples := {name: top for name, top in tops.items() if any(map(grid.filled, top))}):
            return
        name = _chosen_sheet(file, book, samples, data)
        if others := [repr(other) for other in samples if other != name]:
            tally.remark(
                f"{file.name}: the sheet {name!r} is read, and not {', '.join(others)}. "
                "data.sheet names another."
            )
            tally.dropped["sheets that were not read"] += len(others)
        width, source = max(map(len, samples[name])), f"{file.path}, sheet {name}"
        rows = (
            (_padded(cells, width), Origin(source, number, "row"))
            for number, cells in enumerate(cells_of(name, tally), 1)
            if grid.filled(cells)
        )
        yield from grid.named_rows(
            rows, [_padded(cells, width) for cells in samples[name]], file.name, data, tally
        )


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
        top, wanted = samples[name][: grid.MAX_TITLE_ROWS], named_columns(data) or KNOWN_NAMES
        matches = max(grid.matches(cells, wanted) for cells in top)
        return (
            book[name].sheet_state == "visible",
            matches,
            0 if matches else sum(map(grid.filled, samples[name])),
        )

    return max(samples, key=promise)


def _cells(sheet: Any, formulas: Any, tally: Tally) -> Iterator[Cells]:
    """Every row, up to its last cell with content."""
    merged, above = _merged_with_the_cell_above(sheet), list[str]()
    sheet.reset_dimensions()  # Some programs write a false size.
    formulas.reset_dimensions()
    for number, (row, typed) in enumerate(zip(sheet.rows, formulas.rows, strict=True), 1):
        cells = []
        for cell, formula in zip(row, typed, strict=True):
            failed = cell.data_type == "e" or (formula.data_type, cell.data_type, cell.value) == (
                "f",
                "n",
                None,
            )
            if failed:
                tally.counted["Cells with an error or a formula never computed, taken as empty"] += 1
            cells.append("" if failed or cell.value is None else _shown(cell.value, cell.number_format))
        for column in merged.get(number, ()):
            cells = _padded(cells, column + 1)
            cells[column] = _padded(above, column + 1)[column]
        while cells and not cells[-1]:
            cells.pop()
        yield (above := cells)


def _merged_with_the_cell_above(sheet: Any) -> dict[int, list[int]]:
    """Row to columns. A label that spans several rows belongs to each, but is stored in the first."""
    from openpyxl.utils import range_boundaries

    merged: dict[int, list[int]] = {}
    with sheet._get_source() as xml:  # When it streams, openpyxl has no other way to the merged cells.
        ranges = _MERGED.findall(xml.read())
    spans = [range_boundaries(each.decode()) for each in ranges]
    if sum(last - first for _, first, _, last in spans) > MAX_MERGED_CELLS:
        raise ValueError(f"more than the limit of {MAX_MERGED_CELLS:,} cells are merged")
    for column, first, _, last in spans:
        for number in range(first + 1, last + 1):
            merged.setdefault(number, []).append(column - 1)
    return merged


def _padded(cells: Cells, width: int) -> Cells:
    return cells + [""] * (width - len(cells))


def _shown(value: object, number_format: str) -> str:
    """Dates are ISO 8601, as their look in Excel depends on the computer's region."""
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
        digits = (
            f"{abs(value) * (100 if percent else 1):{',' * (',' in grouping)}.{len(decimals + optional)}f}"
        )
    left, _, right = digits.partition(".")
    digits = f"{left.zfill(len(whole))}.{right.rstrip('0').ljust(len(decimals), '0')}".removesuffix(".")
    return re.sub(r'["\\]', "", f"{'-' * (value < 0)}{before}{digits}{after}").strip()
