"""The files that `generate`, `eval` and `compare` write.

People annotate predictions, so a file is replaced only if it is exactly what lorakit last wrote there.
"""

import hashlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lorakit.data.writers import Layout, check_extra, work_folder, write_table
from lorakit.errors import UserError
from lorakit.system import disk
from lorakit.system.file_names import cache_folder

logger = logging.getLogger(__name__)


def check_writable(path: Path) -> None:
    folder = next(place for place in path.resolve().parents if place.exists())
    is_locked = path.exists() and not (path.is_file() and os.access(path, os.W_OK))
    if is_locked or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"{path} cannot be written. Choose another file.")
    check_extra(path)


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
