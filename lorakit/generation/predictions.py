"""A model's answers as a file: one JSON object a line, with at least `prompt` and `prediction`."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lorakit.errors import UserError

_START = b'{"prompt": '
_MAX_LINE_BYTES = 2**26


def check_output(path: Path) -> None:
    """Before any work. Earlier predictions are replaced, and nothing else is."""
    if not os.access(next(each for each in (path, *path.parents) if each.exists()), os.W_OK):
        raise UserError(f"{path} cannot be written. Choose another file.")
    if path.is_dir() or (path.is_file() and path.stat().st_size and not _holds_predictions(path)):
        raise UserError(f"{path} exists already, and holds no predictions. Choose another file.")


def write_predictions(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    except OSError as error:
        raise UserError(f"{path}: cannot be written ({error.strerror}). Choose another file.") from None


def _holds_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        line = file.readline(_MAX_LINE_BYTES)
    return line.startswith(_START) and b', "prediction": ' in line
