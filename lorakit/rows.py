"""Data that a Python program holds in memory, where a recipe would name a file."""

import os
from collections.abc import Sized
from typing import Any

from lorakit.system.file_names import looks_like_data_name, looks_like_hub_id

IN_MEMORY = "<rows in memory>"
"""Stands in the recipe for them. The rows themselves are the data section's argument `rows`."""

Data = str | os.PathLike[str] | Sized
"""A path, or rows: a list of dicts or strings, a dict of columns, a DataFrame or a datasets.Dataset."""


def are_rows(data: Any) -> bool:
    """Not a path, nor a list that is mostly paths."""
    if data is None or isinstance(data, str | os.PathLike):
        return False
    if not (isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data)):
        return True
    names = [item for item in data if not isinstance(item, str) or looks_like_data_name(item)]
    # A name that is not found here is sent to the Hub, so "km/h" among other words is no name.
    local = [name for name in names if not looks_like_hub_id(os.fspath(name)) or os.path.exists(name)]  # noqa: PTH110
    return len(names) < len(data) and 2 * len(local) < len(data)
