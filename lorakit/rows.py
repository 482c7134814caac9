"""Data that a Python program holds in memory, where a recipe would name a file."""

import os
import re
from collections.abc import Sized
from typing import Any

from lorakit.system.file_names import looks_like_data_name

IN_MEMORY = "<rows in memory>"
_MOST_BARE_NAMES = 3

Data = str | os.PathLike[str] | Sized
"""A path, or rows: a list of dicts or strings, a dict of columns, a DataFrame or a datasets.Dataset."""


class InMemory(str):
    """Stands in the recipe for the rows. A copy of it, as is saved or shown, is only the words IN_MEMORY."""

    rows: Any

    def __new__(cls, rows: Any) -> "InMemory":
        name = super().__new__(cls, IN_MEMORY)
        name.rows = rows
        return name

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return str, (IN_MEMORY,)


def named(data: Any) -> Any:
    """Rows get their stand-in. A path, or a list that is mostly paths, stays as it is."""
    if data is None or isinstance(data, str | os.PathLike):
        return data
    if not (isinstance(data, list | tuple) and all(isinstance(each, str | os.PathLike) for each in data)):
        return InMemory(data)

    def is_name(text: str | os.PathLike[str]) -> bool:
        if not isinstance(text, str) or looks_like_data_name(text):
            return True
        # One word may be a Hub id or a misspelt folder. A long list of words is data.
        return len(data) <= _MOST_BARE_NAMES and bool(re.fullmatch(r"[\w./\\-]*", text, re.ASCII))

    return data if 2 * sum(map(is_name, data)) >= len(data) else InMemory(data)
