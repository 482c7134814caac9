"""Rows that a Python program hands over. No message here may show one."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from lorakit.data.records import LosslessStats, Origin, Row, Stats
from lorakit.data.sources.arrow import read_dataset
from lorakit.data.sources.json import as_row
from lorakit.data.sources.kinds import Table
from lorakit.errors import UserError

_ACCEPTED = "Give a list of dicts or strings, a pandas DataFrame or a datasets.Dataset."


def open_rows(rows: Any, name: str) -> Table:
    if rows is None:
        raise UserError("The data was rows in memory, which are not saved.")
    digest = hashlib.sha256()
    for row in _rows(rows, name, Stats()):
        digest.update(ascii(row.cells).encode())
    return Table(name, (), lambda stats: _rows(rows, name, stats), digest.hexdigest())


def _rows(data: Any, name: str, stats: Stats) -> Iterator[Row]:
    if hasattr(data, "cache_files") and not isinstance(data, Mapping):
        # A transform runs only as the rows are read, so then Arrow's own would be the wrong ones.
        if data.format["type"] != "custom":
            yield from read_dataset(data, name, stats)
            return
        data = list(data)
    for number, record in enumerate(_records(data, name), 1):
        origin = Origin(name, number, "row")
        value = _as_in_a_file(record)
        if not isinstance(value, str | dict | list | None):
            raise UserError(f"{origin}: this is of the type {type(record).__name__}, not text. {_ACCEPTED}")
        row = as_row(value or "", origin)
        if isinstance(stats, LosslessStats) and isinstance(record, Mapping):
            row = row._replace(stored=[(str(key), cell) for key, cell in record.items()])
        yield row


def _records(data: Any, name: str) -> Iterable[object]:
    if hasattr(data, "itertuples"):
        if not data.columns.is_unique:
            raise UserError(f"{name}: two columns have the same name. Rename one.")
        frame = data.reset_index() if all(level and level not in data for level in data.index.names) else data
        return (
            dict(zip(frame.columns, row, strict=True)) for row in frame.itertuples(index=False, name=None)
        )
    if isinstance(data, Mapping):
        if hasattr(data, "cache_files"):
            raise UserError(f'{name}: this is a DatasetDict. Give one of its splits, such as data["train"].')
        if not all(map(_is_list, data.values())) or len(set(map(len, data.values()))) > 1:
            raise UserError(f"{name}: a dict must hold columns, as lists of one length. {_ACCEPTED}")
        return (dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True))
    if not _is_list(data):
        raise UserError(f"{name}: the type {type(data).__name__} cannot be read as data. {_ACCEPTED}")
    return data


def _is_list(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0 or (
        isinstance(value, Sequence) and not isinstance(value, str | bytes)
    )


def _as_in_a_file(value: Any) -> Any:
    """Plain Python values, with None for what is missing and an empty placeholder for binary data."""
    if hasattr(value, "tolist"):  # Numpy's arrays and numbers.
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_in_a_file(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_in_a_file(item) for item in value]
    if type(value).__name__ in ("NAType", "NaTType") or value != value:
        return None
    if isinstance(value, bytes | bytearray) or hasattr(value, "tobytes"):
        return b""
    return value if isinstance(value, str | int | float | None) else str(value)
