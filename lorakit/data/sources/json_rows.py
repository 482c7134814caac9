"""JSON and JSON Lines, a record at a time.

The standard decoder does the parsing because it can leave values as they were typed. ijson turns 1e3 into
1E+3 and half an emoji into "?", refuses NaN and a tab inside a string, and knows no line numbers.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lorakit.data.columns import KNOWN_NAMES, named_columns
from lorakit.data.records import Number, Origin, Row, plain
from lorakit.data.sources.grid import matches
from lorakit.data.tally import Tally
from lorakit.data.turns import ROLES, turns_in
from lorakit.errors import UserError
from lorakit.recipe import DataSection
from lorakit.system.text_file import MAX_RECORD_CHARACTERS, TextFile

MAX_DEPTH = 100

_TOO_LONG = f"a record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters"
_TOO_DEEP = f"a record is nested deeper than the limit of {MAX_DEPTH} levels"
_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^\n]*"\s*(,|\]\s*$)')
_TURNS = re.compile(r'\[\s*\{\s*"(role|from|content|value)"\s*:')
_SECOND_LIST = re.compile(r"\][ \t]*+\n\s*+\[")
# Between records: commas, comment lines, and the code fence that comes with a chat model's answer.
_GAP = re.compile(r"(?:[\s,\ufeff]+|(?:```|//|#).*)++")


def looks_like_json(head: str) -> bool:
    return bool(_START.match(head))


def read_json(file: TextFile, data: DataSection, tally: Tally) -> Iterator[Row]:
    """Objects, lists or strings: in a list, one after another, or in a list that an object wraps."""
    wanted = named_columns(data) or KNOWN_NAMES
    values = _values(file, data.version != 1 and _lists_are_records(file.head))
    first, second = next(values, None), next(values, None)
    if first and not second and (records := _data_frame(first[0], wanted)):
        tally.remark(f"{file.name} holds one table, as pandas writes it.")
        yield from _numbered(records, first[1])
        return
    header: list[str] = []
    if first and isinstance(first[0], list) and _all(str, first[0]) and matches(first[0], wanted):
        header, first = first[0], None
    for value, origin in itertools.chain(filter(None, (first, second)), values):
        row = as_row(value, origin, header)
        if (key := _wrapped_list(row.cells, wanted)) and not _is_conversation(row.cells[key], data):
            beside = ", ".join(repr(other[:40]) for other in row.cells if other != key)
            tally.remark(f"{file.name}: the records are those in the list {key!r}.")
            if beside:
                tally.remark(f"{file.name}: what stands beside them is not used: {beside}.")
            yield from _numbered(value[key], origin)
        else:
            yield row


def _is_conversation(records: object, data: DataSection) -> bool:
    return data.version != 1 and any(
        ROLES.get(str(turn.get("role") or turn.get("from")))
        for turn in (turns_in(records) or [])[:1]
        if isinstance(turn, dict)
    )


def _lists_are_records(head: str) -> bool:
    """Lists of turns or of cells, one after another. Lists of other objects are files joined end to end."""
    head = head[gap.end() :] if (gap := _GAP.match(head)) else head
    starts_with_cells = re.match(r"\[\s*+[^{\[\]]", head)
    return bool((_TURNS.match(head) or starts_with_cells) and _SECOND_LIST.search(head))


def _numbered(records: Iterable[object], origin: Origin) -> Iterator[Row]:
    return (as_row(each, Origin(str(origin), number, "record")) for number, each in enumerate(records, 1))


def as_row(value: object, origin: Origin, header: Sequence[str] = ()) -> Row:
    if isinstance(value, str):
        return Row({"text": value}, origin)
    if isinstance(value, dict):
        return Row(value, origin)
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        return Row({"messages": value}, origin)
    if isinstance(value, list) and value:
        names = [*header, *(f"column {index + 1}" for index in range(len(header), len(value)))]
        return Row(dict(itertools.zip_longest(names, value)), origin)
    raise UserError(f'{origin}: a record must be an object, such as {{"text": "..."}}, a list or a string.')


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
    return all(isinstance(each, kind) for each in values)


def _wrapped_list(cells: dict[str, object], wanted: frozenset[str]) -> str | None:
    lists = {
        key: each[0]
        for key, each in cells.items()
        if isinstance(each, list) and each and isinstance(each[0], dict)
    }
    # A list named like a column is that column, unless it holds whole conversations.
    whole = [key for key, first in lists.items() if isinstance(first.get("messages"), list)]
    if any(plain(key) in wanted for key in cells.keys() - whole):
        return None
    return next(iter(lists)) if len(lists) == 1 else None


def _values(file: TextFile, lists_are_records: bool) -> Iterator[tuple[Any, Origin]]:
    """`text` is a window on the file that holds the next record whole, if that is within the limit."""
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
            value, end = _decode(text, start, origin)
            yield value, origin
        line += text.count("\n", start, end)
        start = end
    if in_list:
        raise UserError(f"{file.path}, line {line}: the list never closes. Was the file cut short?")


def _without_twins(items: list[tuple[str, object]]) -> dict[str, object]:
    if len(record := dict(items)) < len(items):
        raise ValueError("a key occurs twice in one object")
    return record


# Not strict: a tab or line break typed into a string can only mean itself.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_twins,
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda _: None,
    strict=False,
)


def _decode(text: str, start: int, origin: Origin) -> tuple[Any, int]:
    """The value at `start`, and where it ends."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        if end - start <= MAX_RECORD_CHARACTERS and _depth(value) <= MAX_DEPTH:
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
