"""The one way into an output folder: lock it, stage the new files, sync them, and publish them.

A file is removed only if lorakit wrote it and nobody has changed it since.
"""

import json
import logging
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel

from lorakit.adapter.card import model_card
from lorakit.adapter.manifest import Command, Manifest, NewerFormat, read_manifest, read_record, remember
from lorakit.console import no_bars
from lorakit.data.template import ChatTemplate
from lorakit.errors import RunError, UserError
from lorakit.model.files import ADAPTER_CONFIG, ModelFiles, read_json
from lorakit.system import disk
from lorakit.system.file_names import (
    ALLOWED,
    CARD,
    GGUF,
    JOURNAL,
    LOCK,
    MANIFEST,
    NEW_RUN,
    RESERVED,
    RUN,
    RUN_MARKER,
    matching,
)

logger = logging.getLogger(__name__)

_STAGING = ".lorakit-staging"
_WRITTEN_ON = (CARD, "Modelfile")
"""People add to these, and the model loads whatever they say. So an edited one stays where it is."""
_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")
_PRIVATE = (f"/{RUN}/", f"/{NEW_RUN}/", "/*.bak", "/.lorakit-*")


@no_bars()
def save_weights(model: PeftModel | PreTrainedModel, folder: Path) -> None:
    if not all(param.isfinite().all() for param in model.parameters() if param.requires_grad):
        raise RunError(
            "The weights have become NaN or infinite, and were not saved. Start again with --overwrite and a "
            "lower --train.lr."
        )
    if isinstance(model, PeftModel):
        # Left to itself, peft stores the whole embedding twice once a token is added: 311 MB for 2.4.
        model.save_pretrained(str(folder), save_embedding_layers=False)
    else:
        model.config.use_cache = True  # The Trainer turns it off, which would slow everyone's generation.
        model.save_pretrained(folder)


def copy_files(source: Path, names: Iterable[str], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)


def describe_checkpoint(folder: Path, record: Manifest, template: ChatTemplate) -> None:
    """Add to trained weights all else that an adapter's folder holds."""
    tokenizer = template.tokenizer.pretrained
    tokenizer.chat_template = template.jinja or tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    _describe(folder, record, template)


def finish_export(folder: Path, record: Manifest, template: ChatTemplate) -> None:
    """Make the staged files of a merge or mix fit to leave. The record stays on this machine."""
    make_public(folder, record, template)
    remember(folder, record)


def make_public(folder: Path, record: Manifest, template: ChatTemplate) -> None:
    """Keep only allowed files, without their paths, and add the manifest and a card that goes with them."""
    disk.remove(folder, {*disk.files_in(folder)} - {*matching(folder, ALLOWED)})
    for name in matching(folder, _SETTINGS):
        _write_json(folder / name, json.loads((folder / name).read_bytes(), object_hook=_without_paths))
    _describe(folder, record.public(is_adapter=(folder / ADAPTER_CONFIG).exists()), template)


def _describe(folder: Path, manifest: Manifest, template: ChatTemplate) -> None:
    """Add the stop tokens, the model card and, last, the manifest with the other files' checksums."""
    if (file := folder / "generation_config.json").exists():
        settings = read_json(file)
        _write_json(file, settings | {"eos_token_id": with_stops(settings.get("eos_token_id"), template)})
    if not (folder / GGUF).exists():
        card = model_card(manifest, template, is_adapter=(folder / ADAPTER_CONFIG).exists())
        (folder / CARD).write_text(card, encoding="utf-8")
    names = [name for name in matching(folder, ALLOWED) if name != MANIFEST]
    listing = replace(manifest, checksums={name: disk.checksum(folder / name) for name in names})
    _write_json(folder / MANIFEST, listing.to_json())


def with_stops(eos_token_id: int | list[int] | None, template: ChatTemplate) -> int | list[int]:
    """A base may stop only at the end of a text, and so run on past the end of the turn that it learned."""
    own = [eos_token_id] if isinstance(eos_token_id, int) else eos_token_id or []
    ids = list(dict.fromkeys([*template.stop_ids, *own]))
    return ids if len(ids) > 1 else ids[0]


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers notes where it found a model, under keys such as _name_or_path and vocab_file."""
    return {key: value for key, value in settings.items() if not key.endswith(("_path", "_file"))}


def _write_json(file: Path, content: object) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def ignore_private_files(folder: Path) -> None:
    """git and uploads to the Hub both obey this file. What someone else wrote in it stays."""
    file = folder / ".gitignore"
    listed = file.read_bytes() if file.exists() else b""
    if missing := [line for line in map(str.encode, _PRIVATE) if line not in listed.splitlines()]:
        with file.open("ab") as ignored:
            ignored.write(b"\n".join([b"", b"# These quote the training data.", *missing, b""]))


@dataclass(frozen=True)
class Checksums:
    """Which files in a folder lorakit wrote, and whether they are still as it wrote them."""

    folder: Path
    by_name: dict[str, list[int]]
    """For each file, those that it may have. None at all if that was not recorded."""
    written_ns: int = -1
    """When the manifest was written, which goes last."""

    @classmethod
    def of(cls, folder: Path) -> "Checksums":
        with suppress(OSError, AttributeError, TypeError, ValueError, RecursionError, UserError):
            if (folder / JOURNAL).exists():
                listed = json.loads((folder / JOURNAL).read_bytes())
                return cls(folder, {name: list(sums) for name, sums in listed.items()})
            if manifest := read_manifest(folder):
                checksums = {name: [] if crc is None else [crc] for name, crc in manifest.checksums.items()}
                return cls(folder, checksums | {MANIFEST: []}, (folder / MANIFEST).stat().st_mtime_ns)
        # The list is lost, so what is there is taken for ours, but never for unchanged.
        is_ours = (folder / MANIFEST).exists() or (folder / JOURNAL).exists() or has_run(folder)
        return cls(folder, {name: [] for name in matching(folder, RESERVED if is_ours else ())})

    @property
    def files(self) -> list[str]:
        """Only allowed names that are really there, whatever a manifest from elsewhere may list."""
        return [name for name in matching(self.folder, ALLOWED) if name in self.by_name]

    def is_intact(self, name: str) -> bool:
        if recorded := self.by_name.get(name):
            return disk.checksum(self.folder / name) in recorded
        return name in self.by_name and (self.folder / name).stat().st_mtime_ns <= self.written_ns

    def was_edited(self, name: str) -> bool:
        """Only if that is certain."""
        return bool(self.by_name.get(name)) and name in self.files and not self.is_intact(name)


def has_run(folder: Path) -> bool:
    return bool(matching(folder, (f"{run}/checkpoint-*/{MANIFEST}" for run in (RUN, NEW_RUN))))


def check_writable(folder: Path) -> None:
    """Refuse a folder that cannot be written, or in which we would write over someone else's file."""
    place = folder.resolve()
    is_checkpoint = re.fullmatch(r"checkpoint-\d+", place.name) and (place.parent / RUN_MARKER).exists()
    is_staged = any(
        path.name == _STAGING or (path.name == ".staging" and (path.parent / RUN_MARKER).exists())
        for path in (place, *place.parents)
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
    if theirs := sorted({*matching(folder, RESERVED)} - {*Checksums.of(folder).files}):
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
            sync_files(staging)
            _replace(Checksums.of(folder), Checksums.of(staging))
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


def sync_files(folder: Path) -> None:
    """Put staged files on the disk, with the usual permissions. safetensors gives its own 0600."""
    files = [folder / name for name in disk.files_in(folder)]
    for file in files:
        with suppress(OSError):  # Not every file system has permissions.
            shutil.copymode(folder / MANIFEST, file)
    for path in (*files, *{file.parent for file in files}):
        disk.sync(path)


def holds_model(folder: Path) -> bool:
    """Whether one was published here, whatever has become of it."""
    return (folder / MANIFEST).exists() and not (folder / JOURNAL).exists()


def published_record(folder: Path) -> Manifest | None:
    """None also if it is damaged, which must not keep a command from mending the folder."""
    try:
        return read_record(folder) if holds_model(folder) else None
    except NewerFormat:
        raise
    except UserError:
        return None


def damaged_file(folder: Path) -> str | None:
    """One that keeps the published model from loading. A setting that someone has edited is no damage."""
    if not published_record(folder):
        return MANIFEST
    written = Checksums.of(folder)
    if missing := written.by_name.keys() - {*written.files, *_WRITTEN_ON}:
        return min(missing)
    for name in written.files:
        try:
            if name.endswith(".json"):
                json.loads((folder / name).read_bytes())
            elif name.endswith(".safetensors"):
                with safe_open(folder / name, "pt"):
                    if written.was_edited(name):
                        return name
        except (SafetensorError, ValueError):
            return name
    return None


def staying(folder: Path, staging: Path) -> list[str]:
    """The edited files that publishing leaves in place of the staged ones."""
    written = Checksums.of(folder)
    return [name for name in _WRITTEN_ON if (staging / name).exists() and written.was_edited(name)]


def _check_replaceable(folder: Path, command: Command, sources: Sequence[ModelFiles]) -> None:
    """A merge or mix can be made again. A shared copy may be all that someone has of the weights."""
    earlier = published_record(folder)
    made_by = earlier and earlier.made_by
    is_precious = made_by == "fit" or has_run(folder)
    is_source = any(folder in (source.folder, source.adapter) for source in sources)
    if command == "share":
        # Whatever else lay in the folder would be handed on with the copy.
        written = Checksums.of(folder)
        others = (name for name in disk.files_in(folder) if not name.startswith(".lorakit-"))
        is_clean = all(
            (name in _WRITTEN_ON and name in written.files) or written.is_intact(name) for name in others
        )
        if is_precious or is_source or made_by in ("merge", "mix") or not is_clean:
            raise UserError(f"{folder} holds other files than an earlier copy. Choose another --output.")
    elif is_precious or is_source or made_by == "share":
        raise UserError(
            f"{folder} holds trained weights, which this command never replaces. Choose another --output."
        )


def _replace(old: Checksums, new: Checksums) -> None:
    folder, staging = old.folder, new.folder
    names, kept = new.files, staying(folder, staging)
    journal = {name: new.by_name[name] or [disk.checksum(staging / name)] for name in names}
    changed = []
    for name in sorted({*old.files, *(name for name in names if (folder / name).exists())} - {*kept}):
        recorded = journal.setdefault(name, [])
        if old.is_intact(name):
            recorded += old.by_name[name] or [disk.checksum(folder / name)]
        elif disk.checksum(folder / name) not in recorded:
            changed.append(name)

    # Several renames are not one step. While the journal exists, readers refuse the folder.
    (staging / JOURNAL).write_text(json.dumps(journal), encoding="utf-8")
    disk.sync(staging / JOURNAL)
    disk.move(staging / JOURNAL, folder / JOURNAL)
    for name in changed:
        disk.move(folder / name, backup := disk.free_name(folder / name))
        logger.info(f"{folder / name} was not as lorakit wrote it, so it is kept as {backup.name}.")
    for name in names:
        if name in kept:
            logger.info(
                f"{folder / name} was edited, so it stays as it is. Check that it suits the new model."
            )
        else:
            disk.move(staging / name, folder / name)
    disk.remove(folder, [*sorted(journal.keys() - names), JOURNAL])
    disk.sync(folder)
    disk.sync(folder.parent)
