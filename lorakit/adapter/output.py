"""Writing an output folder so that nothing is lost: not to a crash, a full disk or a second writer."""

import errno
import gc
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from lorakit.adapter.manifest import CARD, read_manifest
from lorakit.errors import RunError, UserError
from lorakit.model.source import ModelSource
from lorakit.system.file_names import LOCK, MANIFEST

RUN, NEW_RUN = "run", "run.new"
"""Where a run keeps its checkpoints, and where the run that will replace it does until it is finished."""

_STAGING = ".lorakit-staging"
_JOURNAL = ".lorakit-incomplete"
_NAMES_WE_WRITE = (
    CARD,
    "adapter_*",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "Modelfile",
    "model.gguf",
    "model*.safetensors*",
    "tokenizer*",
)
_PAUSES = (0.1, 0.2, 0.5, 1, 2, 4)
"""Seconds between attempts on a file that is in use."""


def check_writable(folder: Path) -> None:
    """Refuse a folder that cannot be written, or in which we would write over someone else's file."""
    try:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        # Not tempfile, which on Windows tries name after name for hours when permission is denied.
        probe = existing / f".lorakit-{uuid.uuid4().hex}"
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise UserError(f"Cannot write to {folder} ({error.strerror}). Choose another output.") from error
    ours = _our_files(folder)
    if theirs := [
        path.name for name in _NAMES_WE_WRITE for path in folder.glob(name) if path.name not in ours
    ]:
        raise UserError(
            f"{folder} holds {theirs[0]}, which lorakit did not write and so will not replace. "
            "Choose another output, or move the file away."
        )


def is_half_published(folder: Path) -> bool:
    return (folder / _JOURNAL).exists()


@contextmanager
def only_writer(folder: Path) -> Iterator[None]:
    """The system releases the lock when the process dies, however it dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"Another lorakit process is writing to {folder}. Wait for it, or choose another output."
        ) from None
    with held:
        yield


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder. Once it is whole, its files replace those that lorakit wrote in `folder`."""
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    try:
        with explaining_full_disk(folder):
            staging.mkdir()
            yield staging
            new, old = {path.name for path in staging.iterdir()}, _our_files(folder)
            # Several renames are not one step. While the journal exists, readers refuse the folder.
            (staging / _JOURNAL).write_text(json.dumps(sorted(new | old)), encoding="utf-8")
            flush(staging)
            if _card_was_edited(folder):
                new, old = new - {CARD}, old - {CARD}
            for name in (_JOURNAL, *new):
                move(staging / name, folder / name)
            for name in (*(old - new), _JOURNAL):
                _once_free(folder / name, (folder / name).unlink)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def deriving(folder: Path, sources: Sequence[ModelSource], overwrite: bool) -> Iterator[Path]:
    """`publishing`, for what is made from stored weights and so can be made again."""
    check_writable(folder)
    earlier = None if is_half_published(folder) else read_manifest(folder)
    is_source = any(folder in (source.folder, source.adapter) for source in sources)
    is_training = any(any(folder.glob(f"{run}/checkpoint-*/{MANIFEST}")) for run in (RUN, NEW_RUN))
    if is_source or is_training or (earlier and "identity" in earlier.run):
        raise UserError(
            f"{folder} holds trained weights, which this command never replaces. Choose another --output."
        )
    if earlier and not overwrite:
        raise UserError(f"{folder} already holds a model. Choose another --output, or pass --overwrite.")
    with only_writer(folder), publishing(folder) as staging:
        yield staging


def move(source: Path, target: Path) -> None:
    """One rename, of a file or a folder. A file at `target` is replaced."""
    _once_free(target if target.exists() else source, partial(source.replace, target))


def flush(folder: Path) -> None:
    """Without this, a power cut can leave a renamed folder whose files are empty."""
    for path in folder.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())


@contextmanager
def explaining_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # torch, safetensors and tokenizers each wrap the system's error in their own.
        signs = ("No space left", "not enough space", "quota exceeded", "file write failed", "unexpected pos")
        full = isinstance(error, OSError) and error.errno == errno.ENOSPC
        if isinstance(error, RunError) or not (full or any(sign in str(error) for sign in signs)):
            raise
        raise RunError(
            f"The disk that holds {folder} is full. What was saved before is intact: free some space and "
            "run the same command again."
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


def _card_was_edited(folder: Path) -> bool:
    """People write on their model cards. What they wrote stays."""
    manifest = read_manifest(folder)
    return manifest is not None and manifest.card_was_edited(folder)


def _our_files(folder: Path) -> set[str]:
    """Only names that are really in the folder, whatever a manifest from elsewhere may list."""
    listed = []
    with suppress(FileNotFoundError):
        listed = json.loads((folder / _JOURNAL).read_bytes())
    if not listed and (folder / MANIFEST).exists() and (manifest := read_manifest(folder)):
        listed = manifest.files
    return {path.name for path in folder.glob("*") if path.name in listed and path.is_file()}
