"""JSON and JSON Lines, a record at a time.

The standard decoder parses each record, because it can leave values as they were typed. ijson turns 1e-07
into 1E-7, refuses the NaN that Python writes, and knows no line numbers. It serves where records lie deep in
a document.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

from lorakit.data.columns import KNOWN_NAMES, named_columns
from lorakit.data.records import LosslessStats, Number, Origin, Row, Stats, plain
from lorakit.data.sources.files import Splits, are_splits, chosen_split, parsing, split_of
from lorakit.data.sources.tables import TITLE_ROWS, Cells, is_data, json_keys, matches, numbered_columns
from lorakit.data.turns import ROLES, turns_in
from lorakit.errors import UserError
from lorakit.recipe import DataSection
from lorakit.system.text_file import MAX_RECORD_CHARACTERS, TextFile

MAX_DEPTH = 100

_TOO_LONG = f"a record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters"
_TOO_DEEP = f"a record is nested deeper than the limit of {MAX_DEPTH} levels"
_TURNS_OR_CELLS = re.compile(r'\[\s*+(\{\s*"(role|from|content|value)"\s*:|[^{\[\]])')
_SECOND_LIST = re.compile(r"\][ \t]*+\n\s*+\[")
_NAMED_AS_LINES = re.compile(r"\.(jsonl|ndjson)(\.gz)?$", re.IGNORECASE)
# Between records: commas, comment lines, and the code fence that comes with a chat model's answer.
_GAP = re.compile(r"(?:[\s,\ufeff]+|(?:```|//|#).*)++")


class _Unreadable(str):
    """What stands in the place of a record."""


def read_json(file: TextFile, data: DataSection, stats: Stats) -> Iterator[Row]:
    """Objects, lists or strings: in a list, one after another, or in an object that wraps them."""
    if {"data", "paragraphs", "qas", "question"} <= json_keys(file.head):
        stats.remark(
            f"{file.name} is nested like SQuAD. Each question is a row, with its context and answer."
        )
        yield from _numbered(_squad_records(file), str(file.path), data)
        return
    values = json_values(file, is_lossless=isinstance(stats, LosslessStats))
    wanted = named_columns(data) or KNOWN_NAMES
    first = list(itertools.islice(values, 2))
    document, origin = first[0] if len(first) == 1 else (None, None)
    if by_split := _splits(document):
        records = chosen_split(str(file.path), by_split, data.split, "data.split or data.eval_split")
        sizes = ", ".join(f"{key} ({len(split):,})" for key, split in by_split.items())
        stats.remark(f"{file.name} has splits, which are kept apart: {sizes}. Read: {split_of(data.split)}.")
        yield from _numbered(records, f"{file.path}, {data.split}", data)
        return
    if table := _data_frame(document, wanted):
        stats.remark(f"{file.name} holds one table, as pandas writes it.")
        yield from _numbered(table, str(origin), data)
        return
    for row in as_rows(itertools.chain(first, values), data):
        if not (key := _wrapped_list(row.cells, wanted)):
            yield row
            continue
        stats.remark(f"{file.name}: the records are those in the list {key!r}.")
        if beside := ", ".join(repr(other[:40]) for other in row.cells if other != key):
            stats.remark(f"{file.name}: what stands beside them is not used: {beside}.")
        yield from _numbered(cast(list, row.cells[key]), str(row.origin), data)


def json_splits(file: TextFile) -> Splits:
    """Of a file such as {"train": [...], "test": [...]}. read_json gives the one that data.split names."""
    try:
        first = list(itertools.islice(json_values(file), 2))
    except UserError:
        return {}  # It may be a messenger's export, which has no such limits. If not, reading it says why.
    return _splits(first[0][0]) if len(first) == 1 else {}


def as_rows(values: Iterator[tuple[Any, Origin]], data: DataSection) -> Iterator[Row]:
    """Where the records are lists, the first is a header if it has a wanted name, or data.header says so."""
    top = list(itertools.islice(values, TITLE_ROWS))
    header: Cells = []
    if top and isinstance(first := top[0][0], list) and _all(str, first):
        table = [list(map(str, value)) for value, _ in top if isinstance(value, list)]
        is_named = matches(first, named_columns(data) or KNOWN_NAMES) and not is_data(table)
        if is_named if data.header == "auto" else data.header:
            header, top = first, top[1:]
    return (as_row(value, origin, header) for value, origin in itertools.chain(top, values))


def as_row(value: object, origin: Origin, header: Sequence[str] = ()) -> Row:
    if isinstance(value, _Unreadable):
        return Row({}, origin, [("unreadable", str(value))], "not a JSON record")
    if isinstance(value, str):
        return Row({"text": value}, origin)
    if isinstance(value, dict):
        return Row(value, origin)
    if isinstance(value, list) and value and _all(dict, value):
        return Row({"messages": value}, origin)
    if isinstance(value, list) and value:
        names = [*header, *numbered_columns(len(value))[len(header) :]]
        return Row(dict(itertools.zip_longest(names, value)), origin)
    raise UserError(f'{origin}: a record must be an object, such as {{"text": "..."}}, a list or a string.')


def _numbered(records: Iterable[object], source: str, data: DataSection) -> Iterator[Row]:
    return as_rows(((record, Origin(source, n, "record")) for n, record in enumerate(records, 1)), data)


def _splits(value: object) -> Splits:
    lists = value.items() if isinstance(value, dict) else ()
    by_split = {split_of(key): records for key, records in lists if isinstance(records, list)}
    return by_split if are_splits(by_split) else {}


def _squad_records(file: TextFile) -> Iterator[dict[str, str]]:
    import ijson

    with parsing(file.path, "SQuAD file"):
        for paragraph in ijson.items(
            ijson.from_iter(map(str.encode, file.text())), "data.item.paragraphs.item"
        ):
            for asked in paragraph["qas"]:
                answer = asked["answers"][0]["text"] if asked["answers"] else ""
                yield {"question": asked["question"], "context": paragraph["context"], "answer": answer}


def _data_frame(value: Any, wanted: frozenset[str]) -> list[Any] | None:
    """The records of an object that is a whole table: by columns, by rows, or with a list of its columns."""
    if not (isinstance(value, dict) and value):
        return None
    if value.keys() - {"index"} == {"columns", "data"} and _all(
        list, [*value.values(), *(value["data"] or ())]
    ):
        return [dict(zip(map(str, value["columns"]), cells, strict=False)) for cells in value["data"]]
    parts, first = list(value.values()), next(iter(value.values()))
    if _all(list, parts) and len(first) > 1 and not _all(dict, first) and {*map(len, parts)} == {len(first)}:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*parts, strict=True)]
    if not _all(dict, parts):
        return None
    if any(plain(key) in wanted for key in first) or all(map(str.isdigit, value)):
        return None if any(plain(key) in wanted for key in value) else parts
    indices = dict.fromkeys(index for part in parts for index in part)
    if all(map(str.isdigit, indices)) or all(len(part) == len(indices) for part in parts):
        return [{column: cells.get(index) for column, cells in value.items()} for index in indices]
    return None


def _all(kind: type, values: Iterable[object]) -> bool:
    return all(isinstance(value, kind) for value in values)


def _wrapped_list(cells: dict[str, object], wanted: frozenset[str]) -> str | None:
    """The key of the only list of records, in an object that is no record itself."""
    lists = {
        key: cell
        for key, cell in cells.items()
        if isinstance(cell, list) and cell and isinstance(cell[0], dict)
    }
    # A list named like a column is that column, unless it holds whole conversations.
    whole = [key for key, records in lists.items() if isinstance(records[0].get("messages"), list)]
    if len(lists) != 1 or any(plain(key) in wanted for key in cells.keys() - whole):
        return None
    [(key, [first, *_])] = lists.items()
    is_turn = turns_in([first]) and str(first.get("role") or first.get("from")) in ROLES
    return None if is_turn else key


def json_values(file: TextFile, *, is_lossless: bool = False) -> Iterator[tuple[Any, Origin]]:
    """The top-level values, or the items of a top-level list. `text` always holds the next one whole."""
    # Lists of turns or of cells, one after another, are records. Other lists are files joined end to end.
    head = file.head[gap.end() :] if (gap := _GAP.match(file.head)) else file.head
    lists_are_records = _TURNS_OR_CELLS.match(head) and _SECOND_LIST.search(head)
    chunks, text = file.text(), ""
    start, line, in_list = 0, 1, False
    while True:
        while len(text) - start <= MAX_RECORD_CHARACTERS and (chunk := next(chunks, "")):
            text, start = text[start:] + chunk, 0
        if start == len(text):
            break
        if gap := _GAP.match(text, start):
            end = gap.end()
        elif text[start] == ("]" if in_list else "[") and not lists_are_records:
            in_list, end = not in_list, start + 1
        else:
            origin = Origin(str(file.path), line)
            try:
                value, end = _decode(text, start, origin)
            except UserError:
                # Only in JSON Lines is it known where the next record starts.
                if in_list or not (is_lossless and _NAMED_AS_LINES.search(file.name)):
                    raise
                value, end = None, newline if (newline := text.find("\n", start)) > 0 else len(text)
            is_record = isinstance(value, str | dict) or (isinstance(value, list) and value)
            yield value if is_record or not is_lossless else _Unreadable(text[start:end]), origin
        line += text.count("\n", start, end)
        start = end
    if in_list:
        raise UserError(f"{file.path}, line {line}: the list never closes. Was the file cut short?")


def _distinct_keys(items: list[tuple[str, object]]) -> dict[str, object]:
    if len(record := dict(items)) < len(items):
        raise ValueError("a key occurs twice in one object")
    return record


# Not strict: a tab or line break typed into a string can only mean itself.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_distinct_keys,
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda _: None,
    strict=False,
)


def _decode(text: str, start: int, origin: Origin) -> tuple[Any, int]:
    """The value at `start`, and where it ends."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        is_flat = text.count("[", start, end) + text.count("{", start, end) <= MAX_DEPTH
        if end - start <= MAX_RECORD_CHARACTERS and (is_flat or _depth(value) <= MAX_DEPTH):
            return value, end
        cause = _TOO_LONG if end - start > MAX_RECORD_CHARACTERS else _TOO_DEEP
    except json.JSONDecodeError as error:
        line = origin.line + text.count("\n", start, error.pos)
        where = f", noticed on line {line}" if line > origin.line else ""
        cause = f"not valid JSON ({error.msg.removesuffix(' at')}{where})"
        ran_out = error.pos > len(text) - 10 or error.msg.startswith("Unterminated")
        if ran_out and len(text) - start > MAX_RECORD_CHARACTERS:
            cause = _TOO_LONG
    except RecursionError:
        cause = _TOO_DEEP
    except ValueError as error:
        cause = str(error)
    raise UserError(f"{origin}: {cause}. Mend or remove that record; one record a line is safest.")


def _depth(value: object) -> int:
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
