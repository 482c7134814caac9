"""Changes to the disk that survive a kill, a power cut, a full disk and a second writer."""

import gc
import itertools
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from lorakit.errors import RunError

_PAUSES = (0.1, 0.2, 0.5, 1, 2, 4)
"""Seconds between attempts on a file that is in use."""
_LEFT_BY_FILE_MANAGERS = (".DS_Store", "Thumbs.db")
# torch, safetensors, tokenizers and numpy each wrap the system's error in their own, without its number.
_SIGNS_OF_NO_ROOM = (
    "No space left",
    "not enough space",
    "quota exceeded",
    "File too large",
    "file write failed",
    "unexpected pos",
    " requested and ",
)


def files_in(folder: Path) -> list[str]:
    """The files and links at any depth, named from `folder` with forward slashes."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(
        path.relative_to(folder).as_posix() for path in paths if path.name not in _LEFT_BY_FILE_MANAGERS
    )


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            total = zlib.crc32(block, total)
    return total


def free_name(path: Path) -> Path:
    """`path` if nothing is there, or else the first of path.bak, path.2.bak and so on that is free."""
    suffixes = itertools.chain(["", ".bak"], (f".{number}.bak" for number in itertools.count(2)))
    names = (path.with_name(path.name + suffix) for suffix in suffixes)
    return next(name for name in names if not os.path.lexists(name))


def move(source: Path, target: Path) -> None:
    """One rename, of a file or a folder, which is on the disk when this returns. It replaces a file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    _once_free(target if target.exists() else source, partial(source.replace, target))
    sync(target.parent)


def remove(folder: Path, names: Iterable[str]) -> None:
    """Remove these files, and the subfolders that this leaves empty."""
    for name in names:
        _once_free(folder / name, partial((folder / name).unlink, missing_ok=True))
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()


def sync(path: Path) -> None:
    """Without this, a power cut can leave a renamed file empty, or undo the rename."""
    is_folder = path.is_dir()
    if is_folder and sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":
            import fcntl

            with suppress(OSError):  # There, fsync stops at the drive's own cache.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError:
        if not is_folder:  # Some network disks cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def write_whole(path: Path, text: str, mode: int = 0o666) -> None:
    """The file gets all of the text, or stays as it was."""
    staged = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        staged.touch(mode)
        staged.write_text(text, encoding="utf-8")
        sync(staged)
        move(staged, path)
    finally:
        staged.unlink(missing_ok=True)


@contextmanager
def locked(file: Path, *, wait: bool) -> Iterator[None]:
    """Raises TimeoutError if another has it. The system releases it when a process dies, however it dies."""
    from filelock import FileLock

    with FileLock(file).acquire(blocking=wait):
        try:
            yield
        finally:
            # While it is held, since filelock then lets go of a file that has lost its name.
            with suppress(OSError):
                file.unlink()


@contextmanager
def explaining_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, RunError) or not any(sign in str(error) for sign in _SIGNS_OF_NO_ROOM):
            raise
        raise RunError(
            f"The disk that holds {folder} is full, or allows no file this large. What was saved before is "
            "intact: free some space and run the same command again."
        ) from error


def _once_free(path: Path, change: Callable[[], object]) -> None:
    """Windows cannot move or remove what is open or mapped, and its virus scanner opens every new file."""
    for pause in (*_PAUSES, None):
        try:
            change()
            return
        except PermissionError as error:
            if pause is None:
                raise RunError(
                    f"Cannot move or replace {path} ({error.strerror}). Close any program that has it open, "
                    "check its permissions, and run the same command again."
                ) from error
            gc.collect()  # A model that we have let go of may still map the file.
            time.sleep(pause)
