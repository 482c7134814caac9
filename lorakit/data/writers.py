"""Writing a table row by row, with each cell as it was read. Text stays text in a spreadsheet."""

import base64
import csv
import datetime
import hashlib
import itertools
import json
import logging
import math
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from lorakit.data.records import Number, SheetCell, map_strings
from lorakit.data.sources.kinds import kinds_by_suffix
from lorakit.data.sources.office import MAX_SHEET_ROWS
from lorakit.errors import UserError
from lorakit.system import disk
from lorakit.system.file_names import cache_folder

logger = logging.getLogger(__name__)

Column = tuple[str, int]
"""A name, and how many columns before it have the same."""
Cells = dict[Column, Any]

_SHEET_COLUMNS, _SHEET_CHARACTERS, _SHEET_DIGITS = 2**14, 2**15 - 1, 15
_PARQUET_ROWS = 4096
# What a spreadsheet would compute: all that starts with one of its four signs, but for a number or a dash.
_FORMULA = re.compile(r"[\t\r]*(?:[=@]|[+-](?![\d .,]*(?:(?<=\d)[eE][+-]?\d+|%)?\Z|-*\Z))")
# Of those, what it would really run: a formula, a call, or a reference to outside the sheet.
_HARMFUL = re.compile(r"[\t\r]*(?:=|[+@-].*[(|!])", re.DOTALL)
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Layout:
    """A table's columns. It sees every row before the first is written, and refuses what cannot be."""

    def __init__(self, path: Path | None) -> None:
        self.suffix, self.row_count = path.suffix.lower() if path else "", 0
        self.types: dict[Column, Any] = {}
        """For Parquet, each column's Arrow type. `str` where there is none that holds all its cells."""
        self.copied: set[Column] = set()
        """The user's own columns. A cell of theirs is changed only if it could do harm."""
        self._not_floats: set[Column] = set()

    def add(self, stored: Iterable[tuple[str, Any]]) -> Cells:
        self.row_count += 1
        for column, cell in (cells := by_column(stored)).items():
            self.add_column(column, cell)
            if self.suffix == ".xlsx" and len(as_text(cell)) > _SHEET_CHARACTERS:
                raise _beyond_excel(f"{_SHEET_CHARACTERS:,} characters in a cell ({column[0]!r})", self)
        if self.suffix == ".xlsx" and (self.row_count >= MAX_SHEET_ROWS or len(self.types) > _SHEET_COLUMNS):
            raise _beyond_excel(f"{MAX_SHEET_ROWS:,} rows and {_SHEET_COLUMNS:,} columns", self)
        return cells

    def add_column(self, column: Column, cell: Any) -> None:
        known = self.types.setdefault(column, None)
        if self.suffix != ".parquet" or known is str:
            return
        import pyarrow as pa

        try:
            value = cell if isinstance(cell, pa.Scalar) else as_python(cell)
            if value is None:
                return
            own = value.type if isinstance(value, pa.Scalar) else pa.scalar(value).type
            if isinstance(value, int) and abs(value) > 2**53:
                self._not_floats.add(column)
            if known not in (None, own):
                schemas = [pa.schema([("", kind)]) for kind in (known, own)]
                own = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            is_lossy = column in self._not_floats and pa.types.is_floating(own)
            is_empty_object = pa.types.is_nested(own) and "struct<>" in str(own)  # Parquet has none.
            self.types[column] = str if is_lossy or is_empty_object else own
        except (pa.ArrowException, OverflowError, UnicodeError):
            self.types[column] = str

    def keys(self) -> dict[Column, str]:
        """For where names must differ. A second `id` is `id.1`, as in pandas."""
        taken, keys = {name for name, _ in self.types}, dict[Column, str]()
        for name, repeat in self.types:
            free = (key for number in itertools.count(repeat) if (key := f"{name}.{number}") not in taken)
            taken.add(keys.setdefault((name, repeat), next(free) if repeat else name))
        return keys


def _beyond_excel(limit: str, layout: Layout) -> UserError:
    return UserError(f"Row {layout.row_count:,} passes Excel's limit of {limit}. Write .csv or .parquet.")


def by_column(stored: Iterable[tuple[str, Any]]) -> Cells:
    cells: Cells = {}
    for name, cell in stored:
        repeat = 0
        while (name, repeat) in cells:
            repeat += 1
        cells[str(name), repeat] = cell
    return cells


def as_python(cell: Any) -> Any:
    """Without the types of the readers, Arrow, pandas and numpy."""
    if isinstance(cell, SheetCell):
        return str(cell) or cell.value if isinstance(cell.value, str) else cell.value
    if isinstance(cell, str | list | dict):
        return map_strings(cell, lambda text: _number(text) if isinstance(text, Number) else text)
    if type(cell).__name__ in ("NAType", "NaTType"):
        return None
    return cell.as_py() if hasattr(cell, "as_py") else cell.tolist() if hasattr(cell, "tolist") else cell


def _number(text: str) -> object:
    return json.loads(text) if len(text) < 100 else str(text)


def as_text(cell: Any) -> str:
    if isinstance(cell, str):
        return str(cell or getattr(cell, "value", ""))
    value = cell if isinstance(cell, list | dict) else as_python(cell)
    if isinstance(value, list | tuple | dict | bool):
        return _as_json(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return "" if value is None or value != value else str(value)


def _as_json(cell: Any) -> str:
    """json.dumps would write 1.50 as 1.5."""
    if isinstance(cell, dict):
        return "{" + ", ".join(f"{_as_json(str(key))}: {_as_json(item)}" for key, item in cell.items()) + "}"
    if isinstance(cell, list | tuple):
        return f"[{', '.join(map(_as_json, cell))}]"
    if isinstance(cell, Number):
        return cell
    if isinstance(value := as_python(cell), dict | list | tuple):
        return _as_json(value)
    if isinstance(value, float | Decimal):
        return str(value) if math.isfinite(value) else "null" if math.isnan(value) else f'"{value}"'
    return json.dumps(value, ensure_ascii=False, default=as_text)


def _write_csv(file: Path, layout: Layout, rows: Iterable[Cells]) -> None:
    changed = Counter[bool]()

    def guarded(cell: Any, column: Column) -> str:
        pattern = _HARMFUL if column in layout.copied else _FORMULA
        changed[is_formula := bool(pattern.match(text := as_text(cell)))] += 1
        return f"'{text}" if is_formula else text

    # Without the byte-order mark, Excel reads the file in the computer's own code page.
    with file.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream:
        writer = csv.writer(stream, delimiter="\t" if layout.suffix == ".tsv" else ",")
        writer.writerow(guarded(column[0], column) for column in layout.types)
        writer.writerows([guarded(cells.get(column), column) for column in layout.types] for cells in rows)
    if changed[True]:
        logger.info(
            f"Cells that got a leading ' so that no spreadsheet runs them as a formula: {changed[True]:,}. "
            "In .xlsx, .jsonl and .parquet they need none."
        )


def _write_json_lines(file: Path, layout: Layout, rows: Iterable[Cells]) -> None:
    keys = layout.keys()
    # Half a character comes out as JSON spells it.
    with file.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        for cells in rows:
            stream.write(_as_json({keys[column]: cell for column, cell in cells.items()}) + "\n")


def _write_parquet(file: Path, layout: Layout, rows: Iterable[Cells]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def stored(cell: Any, kind: Any) -> Any:
        if (value := as_python(cell)) is None:
            return None
        if kind in (None, str) or pa.types.is_string(kind):
            return None if value != value else as_text(cell).encode(errors="backslashreplace")
        # Only a prediction can be a number that its column does not hold.
        if isinstance(value, int) and pa.types.is_int64(kind) and not -(2**63) <= value < 2**63:
            return None
        return float(value) if pa.types.is_floating(kind) else value

    keys, rows = layout.keys(), iter(rows)
    schema = pa.schema(
        (keys[column], pa.string() if kind in (None, str) else kind) for column, kind in layout.types.items()
    )
    with pq.ParquetWriter(file, schema) as writer:
        while batch := list(itertools.islice(rows, _PARQUET_ROWS)):
            columns = [
                [stored(cells.get(column), kind) for cells in batch] for column, kind in layout.types.items()
            ]
            writer.write(pa.record_batch(columns, schema=schema))


def _write_workbook(file: Path, layout: Layout, rows: Iterable[Cells]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.worksheet._writer import ALL_TEMP_FILES, WorksheetWriter

    def written(cell: Any) -> Any:
        if isinstance(cell, SheetCell):
            value = cell.value
        elif not _fits_sheet(value := as_python(cell)):
            # Excel spells what XML cannot hold as _x001B_, so text that looks like that is escaped too.
            value = re.sub("_(?=x[0-9A-Fa-f]{4}_)", "_x005F_", as_text(cell))
        if not isinstance(value, str):
            new = WriteOnlyCell(sheet, value)
        else:
            new = WriteOnlyCell(sheet, _NOT_IN_XML.sub(lambda sign: f"_x{ord(sign[0]):04X}_", value) or None)
            new.data_type = "s"  # openpyxl takes =1+1 for a formula.
        if isinstance(cell, SheetCell):
            new.number_format = cell.number_format
        return None if new.value is None else new

    book = Workbook(write_only=True)
    sheet = book.create_sheet("predictions")
    sheet.freeze_panes = "A2"
    # Left to itself, openpyxl keeps the rows in the system's temporary folder, where a kill would leave them.
    sheet._writer = WorksheetWriter(sheet, str(file.with_suffix(".xml")))
    ALL_TEMP_FILES.append(sheet._writer.out)
    sheet._writer.write_top()
    try:
        sheet.append([written(name) for name, _ in layout.types])
        for cells in rows:
            sheet.append([written(cells.get(column)) for column in layout.types])
    except BaseException:
        with suppress(Exception):  # It may have been stopped within a row.
            sheet.close()
        raise
    book.save(file)


def _fits_sheet(value: Any) -> bool:
    """As something else than text. Excel has no time zones, no years before 1900 and only 15 digits."""
    if isinstance(value, datetime.date | datetime.time):
        return getattr(value, "year", 1900) >= 1900 and not getattr(value, "tzinfo", None)
    if isinstance(value, int | Decimal):
        return len(Decimal(value).as_tuple().digits) <= _SHEET_DIGITS
    return isinstance(value, float) and math.isfinite(value)


WRITERS = {
    ".csv": _write_csv,
    ".tsv": _write_csv,
    ".xlsx": _write_workbook,
    ".jsonl": _write_json_lines,
    ".parquet": _write_parquet,
}


def check_writable(path: Path) -> None:
    folder = next(place for place in path.resolve().parents if place.exists())
    is_locked = path.exists() and not (path.is_file() and os.access(path, os.W_OK))
    if is_locked or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"{path} cannot be written. Choose another file.")
    if path.suffix.lower() in WRITERS and (missing := kinds_by_suffix()[path.suffix.lower()].missing):
        raise UserError(f"{path}: {missing}")


@contextmanager
def work_folder(path: Path) -> Iterator[Path]:
    """A private one beside the file, for one command at a time. It stays only while something is in it."""
    folder = path.resolve().with_name(f".{path.name}.lorakit")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(disk.locked(folder / "lock", wait=False))
        except TimeoutError:
            raise UserError(
                f"Another command is writing {path}. Wait for it, or name another file."
            ) from None
        try:
            yield folder
        finally:
            for staged in folder.glob("table.*"):
                staged.unlink()
            stack.close()
            with suppress(OSError):
                folder.rmdir()


def write_table(path: Path, layout: Layout, rows: Iterable[Cells], folder: Path) -> None:
    """The file gets all the rows, or stays as it was. With an unknown extension, it is JSON Lines."""
    staged = folder / "table.part"
    WRITERS.get(layout.suffix, _write_json_lines)(staged, layout, rows)
    disk.sync(staged)
    if path.exists():
        shutil.copymode(path, staged)
    disk.move(staged, path.resolve())


# The files of `generate`, `eval` and `compare`. People annotate predictions, so a file is replaced only if it
# is exactly what lorakit last wrote there.


def check_output(path: Path) -> None:
    """Before any work."""
    check_writable(path)
    if not _is_replaceable(path):
        raise UserError(
            f"{path} exists already, and is not as lorakit wrote it. Choose another file, or delete this one."
        )


def write_predictions(path: Path, lines: Sequence[Mapping[str, Any]]) -> None:
    """In the format of the extension, or else as JSON Lines."""
    layout = Layout(path)
    layout.copied = {("prompt", 0)}
    rows = [layout.add(line.items()) for line in lines]
    with _replacing(path) as target, work_folder(target) as folder:
        write_table(target, layout, rows, folder)


def write_output(path: Path, text: str) -> None:
    with _replacing(path) as target:
        disk.write_whole(target.resolve(), text, target.stat().st_mode & 0o777 if target.exists() else 0o666)


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    if not _is_replaceable(path):  # It was edited while the model answered.
        path = disk.free_name(path.with_suffix(f".new{path.suffix}"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        raise UserError(f"{path}: cannot be written ({error.strerror}). Choose another file.") from None
    with suppress(OSError):  # Without a cache, the file merely counts as the user's.
        _receipt(path).parent.mkdir(parents=True, exist_ok=True)
        _receipt(path).write_text(str(disk.checksum(path)))
    logger.info(f"Wrote {path}.")


def _is_replaceable(path: Path) -> bool:
    if not (path.is_file() and path.stat().st_size):
        return path.is_file() or not path.exists()
    with suppress(OSError):
        return _receipt(path).read_text() == str(disk.checksum(path))
    return False


def _receipt(path: Path) -> Path:
    return cache_folder() / "predictions" / hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]
