"""JSON and JSON Lines, a record at a time. Numbers stay as they were typed."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from lorakit.data.columns import KNOWN_NAMES, named_columns, plain
from lorakit.data.records import Origin, Row
from lorakit.data.tally import Tally
from lorakit.errors import UserError
from lorakit.recipe.keys import DataSection
from lorakit.system.text_file import MAX_RECORD_CHARACTERS, stream_text

MAX_DEPTH = 100

_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^\n]*"\s*(,|\]\s*$)')
# Between records: commas, comment lines, and the code fence that comes with a chat model's answer.
_GAP = re.compile(r"(?:[\s,\ufeff]+|(?:```|//|#).*)*+")


def looks_like_json(path: Path, encoding: str) -> bool:
    return bool(_START.match(next(stream_text(path, encoding), "")))


def read_json(path: Path, encoding: str, data: DataSection, tally: Tally) -> Iterator[Row]:
    """Objects or strings: in a list, one after another, or in a list that an object wraps."""
    wanted = named_columns(data) or KNOWN_NAMES
    for value, origin in _Scanner(path, encoding).values():
        if key := _wrapped_list(value, wanted):
            assert isinstance(value, dict)
            tally.remark(f"{path.name}: the records are those in the list {key!r}.")
            for number, each in enumerate(value[key], 1):
                yield _row(each, Origin(str(origin), number, "record"))
        else:
            yield _row(value, origin)


def _row(value: object, origin: Origin) -> Row:
    if isinstance(value, str):
        return Row({"text": value}, origin)
    if not isinstance(value, dict):
        raise UserError(f'{origin}: a record must be an object, such as {{"text": "..."}}, or a string.')
    return Row(value, origin)


def _wrapped_list(value: object, wanted: frozenset[str]) -> str | None:
    if not isinstance(value, dict) or any(plain(key) in wanted for key in value):
        return None
    lists = [
        key for key, each in value.items() if isinstance(each, list) and each and isinstance(each[0], dict)
    ]
    return lists[0] if len(lists) == 1 else None


def _without_twins(items: list[tuple[str, object]]) -> dict[str, object]:
    if len(record := dict(items)) < len(items):
        raise ValueError("a key occurs twice in one object")
    return record


def _too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        groups = [each.values() if isinstance(each, dict) else each for each in level]
        level = [item for group in groups for item in group if isinstance(item, list | dict)]  # type: ignore[attr-defined]
        if not level:
            return False
    return True


class _Scanner:
    """A window on the text that always holds the next record whole, if that is within the limit."""

    def __init__(self, path: Path, encoding: str) -> None:
        self._path = path
        self._chunks = stream_text(path, encoding)
        self._text, self._position, self._line = "", 0, 1
        self._exhausted = False
        # Not strict: a tab or line break typed into a string can only mean itself.
        self._decoder = json.JSONDecoder(
            object_pairs_hook=_without_twins,
            parse_int=str,
            parse_float=str,
            parse_constant=lambda _: None,
            strict=False,
        )

    def values(self) -> Iterator[tuple[object, Origin]]:
        in_list = False
        while mark := self._next_mark():
            if mark == ("]" if in_list else "["):
                in_list = not in_list
                self._advance(self._position + 1)
            else:
                origin = Origin(str(self._path), self._line)
                yield self._value(origin), origin
        if in_list:
            raise UserError(
                f"{self._path}, line {self._line}: the list never closes. Was the file cut short?"
            )

    def _value(self, origin: Origin) -> object:
        too_long = f"a record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters"
        too_deep = f"a record is nested deeper than the limit of {MAX_DEPTH} levels"
        try:
            value, end = self._decoder.raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            ran_out = error.pos > len(self._text) - 10 or error.msg.startswith("Unterminated")
            line = self._line + self._text.count("\n", self._position, error.pos)
            where = f", noticed on line {line}" if line > origin.line else ""
            cause = f"not valid JSON ({error.msg.removesuffix(' at')}{where})"
            cause = too_long if ran_out and not self._exhausted else cause
        except RecursionError:
            cause = too_deep
        except ValueError as error:
            cause = str(error)
        else:
            if end - self._position > MAX_RECORD_CHARACTERS:
                cause = too_long
            elif isinstance(value, dict) and _too_deep(value):
                cause = too_deep
            else:
                self._advance(end)
                return value
        raise UserError(f"{origin}: {cause}. Mend or remove that record; one record a line is safest.")

    def _next_mark(self) -> str:
        """The character that starts whatever comes next, or nothing at the end."""
        while True:
            self._refill()
            end = _GAP.match(self._text, self._position).end()  # type: ignore[union-attr]
            if end == self._position:
                return self._text[end : end + 1]
            self._advance(end)

    def _refill(self) -> None:
        while not self._exhausted and len(self._text) - self._position <= MAX_RECORD_CHARACTERS:
            chunk = next(self._chunks, "")
            self._text, self._position = self._text[self._position :] + chunk, 0
            self._exhausted = not chunk

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position
