"""The one way into an output folder: lock it, stage the new files, sync them, and publish them.

A file is removed only if lorakit wrote it and nobody has changed it since.
"""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from lorakit.adapter.manifest import Command, Manifest, NewerFormat, read_manifest
from lorakit.console import notice
from lorakit.errors import UserError
from lorakit.model.files import ModelFiles
from lorakit.system import disk
from lorakit.system.file_names import LOCK, MANIFEST, RUN_MARKER
from lorakit.system.ledger import CARD, JOURNAL, RESERVED, Ledger, has_run, matching

_STAGING = ".lorakit-staging"
_WRITTEN_ON = (CARD, "Modelfile")
"""People add to these, and the model loads whatever they say. So an edited one stays where it is."""


def check_writable(folder: Path) -> None:
    """Refuse a folder that cannot be written, or in which we would write over someone else's file."""
    place = folder.resolve()
    is_checkpoint = re.fullmatch(r"checkpoint-\d+", place.name) and (place.parent / RUN_MARKER).exists()
    is_staged = any(
        each.name == _STAGING or (each.name == ".staging" and (each.parent / RUN_MARKER).exists())
        for each in (place, *place.parents)
    )
    if is_checkpoint or is_staged or (place / RUN_MARKER).exists():
        raise UserError(
            f"{folder} is where a run keeps trained weights, which this command never replaces. "
            "Choose another --output."
        )
    try:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        # Not tempfile, which on Windows tries name after name for hours when permission is denied.
        probe = existing / ".lorakit-probe"
        probe.touch()
        probe.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {folder} ({error.strerror}). Choose another output.") from error
    if theirs := sorted({*matching(folder, RESERVED)} - {*Ledger.of(folder).files}):
        raise UserError(
            f"{folder} holds {theirs[0]}, which lorakit did not write and so will not replace. "
            "Choose another output, or move the file away."
        )


@contextmanager
def only_writer(folder: Path) -> Iterator[None]:
    """Holds the folder's lock. A folder that was made for this goes again if nothing is written."""
    is_new = not folder.exists()
    try:
        with ExitStack() as held:
            try:
                with disk.explaining_full_disk(folder):
                    folder.mkdir(parents=True, exist_ok=True)
                    held.enter_context(disk.locked(folder / LOCK, wait=False))
            except TimeoutError:
                raise UserError(
                    f"Another lorakit process is writing to {folder}. Wait for it, or choose another output."
                ) from None
            shutil.rmtree(folder / _STAGING, ignore_errors=True)  # What a killed command left.
            yield
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder. Once it is whole, with its manifest, it replaces the model in `folder`."""
    staging = folder / _STAGING
    try:
        with disk.explaining_full_disk(folder):
            staging.mkdir()
            yield staging
            seal(staging)
            _replace(Ledger.of(folder), Ledger.of(staging))
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def exporting(
    folder: Path, command: Command, sources: Sequence[ModelFiles], overwrite: bool
) -> Iterator[Path]:
    """All of the above, for what is made from stored weights."""
    check_writable(folder)
    with only_writer(folder):
        _check_replaceable(folder, command, sources)
        if holds_model(folder) and not overwrite:
            raise UserError(f"{folder} already holds a model. Choose another --output, or pass --overwrite.")
        with publishing(folder) as staging:
            yield staging


def seal(folder: Path) -> None:
    """Put staged files on the disk, with the usual permissions. safetensors gives its own 0600."""
    files = [folder / name for name in disk.files_in(folder)]
    for file in files:
        with suppress(OSError):  # Not every file system has permissions.
            shutil.copymode(folder / MANIFEST, file)
    for path in (*files, *{file.parent for file in files}):
        disk.sync(path)


def is_half_published(folder: Path) -> bool:
    return (folder / JOURNAL).exists()


def check_published(folder: Path) -> None:
    if is_half_published(folder):
        raise UserError(f"{folder} was left half written. Run the command that wrote it again.")


def holds_model(folder: Path) -> bool:
    """Whether one was published here, whatever has become of it."""
    return (folder / MANIFEST).exists() and not is_half_published(folder)


def published_manifest(folder: Path) -> Manifest | None:
    """None also if it is damaged, which must not keep a command from mending the folder."""
    try:
        return read_manifest(folder) if holds_model(folder) else None
    except NewerFormat:
        raise
    except UserError:
        return None


def damaged_file(folder: Path) -> str | None:
    """One that keeps the published model from loading. A setting that someone has edited is no damage."""
    if not published_manifest(folder):
        return MANIFEST
    ledger = Ledger.of(folder)
    if missing := ledger.checksums.keys() - {*ledger.files, *_WRITTEN_ON}:
        return min(missing)
    for name in ledger.files:
        try:
            if name.endswith(".json"):
                json.loads((folder / name).read_bytes())
            elif name.endswith(".safetensors"):
                with safe_open(folder / name, "pt"):
                    if ledger.was_edited(name):
                        return name
        except (SafetensorError, ValueError):
            return name
    return None


def staying(folder: Path, staging: Path) -> list[str]:
    """The edited files that publishing leaves in place of the staged ones."""
    ledger = Ledger.of(folder)
    return [name for name in _WRITTEN_ON if (staging / name).exists() and ledger.was_edited(name)]


def _check_replaceable(folder: Path, command: Command, sources: Sequence[ModelFiles]) -> None:
    """A merge or mix can be made again. A shared copy may be all that someone has of the weights."""
    earlier = published_manifest(folder)
    made_by = earlier and earlier.made_by
    is_precious = made_by == "fit" or has_run(folder)
    is_source = any(folder in (source.folder, source.adapter) for source in sources)
    if command == "share":
        # Whatever else lay in the folder would be handed on with the copy.
        ledger = Ledger.of(folder)
        others = (name for name in disk.files_in(folder) if not name.startswith(".lorakit-"))
        is_clean = all(
            (name in _WRITTEN_ON and name in ledger.files) or ledger.is_intact(name) for name in others
        )
        if is_precious or is_source or made_by in ("merge", "mix") or not is_clean:
            raise UserError(f"{folder} holds other files than an earlier copy. Choose another --output.")
    elif is_precious or is_source or made_by == "share":
        raise UserError(
            f"{folder} holds trained weights, which this command never replaces. Choose another --output."
        )


def _replace(old: Ledger, new: Ledger) -> None:
    folder, staging = old.folder, new.folder
    names, kept = new.files, staying(folder, staging)
    journal = {name: new.checksums[name] or [disk.checksum(staging / name)] for name in names}
    changed = []
    for name in sorted({*old.files, *(name for name in names if (folder / name).exists())} - {*kept}):
        recorded = journal.setdefault(name, [])
        if old.is_intact(name):
            recorded += old.checksums[name] or [disk.checksum(folder / name)]
        elif disk.checksum(folder / name) not in recorded:
            changed.append(name)

    # Several renames are not one step. While the journal exists, readers refuse the folder.
    (staging / JOURNAL).write_text(json.dumps(journal), encoding="utf-8")
    disk.sync(staging / JOURNAL)
    disk.move(staging / JOURNAL, folder / JOURNAL)
    for name in changed:
        disk.move(folder / name, backup := disk.free_name(folder / name))
        notice(f"{folder / name} was not as lorakit wrote it, so it is kept as {backup.name}.")
    for name in names:
        if name in kept:
            notice(f"{folder / name} was edited, so it stays as it is. Check that it suits the new model.")
        else:
            disk.move(staging / name, folder / name)
    disk.remove(folder, [*sorted(journal.keys() - names), JOURNAL])
    for each in (folder, folder.parent):
        disk.sync(each)
