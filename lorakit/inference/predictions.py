"""A model's answers as a file: one JSON object a line, with at least `prompt` and `prediction`.

People annotate such files, so one is replaced only if it is, byte for byte, what lorakit last wrote there.
"""

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lorakit.console import counted
from lorakit.errors import UserError
from lorakit.system import disk
from lorakit.system.file_names import cache_folder

logger = logging.getLogger(__name__)


def check_output(path: Path) -> None:
    """Before any work."""
    if not os.access(next(place for place in (path, *path.parents) if place.exists()), os.W_OK):
        raise UserError(f"{path} cannot be written. Choose another file.")
    if not _is_replaceable(path):
        raise UserError(
            f"{path} exists already, and holds no predictions as lorakit wrote them. "
            "Choose another file, or delete this one."
        )


def write_predictions(path: Path, lines: Sequence[Mapping[str, Any]]) -> None:
    text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    if not _is_replaceable(path):  # It was edited while the model answered.
        path = disk.free_name(path.with_suffix(f".new{path.suffix}"))
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout.
            path.write_text(text, encoding="utf-8")
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            disk.write_whole(path.resolve(), text, path.stat().st_mode & 0o777 if path.exists() else 0o666)
            _remember(path)
    except OSError as error:
        raise UserError(f"{path}: cannot be written ({error.strerror}). Choose another file.") from None
    logger.info(f"Wrote {counted(len(lines), 'answer')} to {path}.")


def _is_replaceable(path: Path) -> bool:
    if not (path.is_file() and path.stat().st_size):
        return not path.is_dir()
    with suppress(OSError):
        return _receipt(path).read_text() == str(disk.checksum(path))
    return False


def _remember(path: Path) -> None:
    with suppress(OSError):  # Without a cache, the file merely counts as the user's.
        _receipt(path).parent.mkdir(parents=True, exist_ok=True)
        _receipt(path).write_text(str(disk.checksum(path)))


def _receipt(path: Path) -> Path:
    return cache_folder() / "predictions" / hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]
