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
from lorakit.adapter.manifest import Command, Manifest, NewerFormat, read_record, remember
from lorakit.adapter.portable import respell_config, respell_tokenizer, write_json
from lorakit.console import no_bars
from lorakit.data.answers import AnswerConfig
from lorakit.data.template import ChatTemplate
from lorakit.errors import RunError, UserError
from lorakit.model.files import ADAPTER_CONFIG, ModelFiles, read_json
from lorakit.system import disk
from lorakit.system.file_names import (
    ALLOWED,
    ANSWER_FILES,
    CARD,
    INCOMING,
    LOCK,
    MANIFEST,
    NEW_RUN,
    RESERVED,
    RUN,
    RUN_MARKER,
    matching,
)

logger = logging.getLogger(__name__)

WRITTEN_ON = (CARD, "Modelfile")
"""People add to these, and the model loads whatever they say. So an edited one stays where it is."""
_STAGING = ".lorakit-staging"
_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")
_NOT_DECODING = ("bos_token_id", "pad_token_id", "cache_implementation", "transformers_version")
_REPLACED_BY = {
    "fit": ["fit"],
    "merge": ["fit", "merge", "mix"],
    "mix": ["fit", "merge", "mix"],
    "share": ["fit", "share"],
}
"""A merge or mix can be made again. A shared copy may be all that someone has of the weights."""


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
        respell_config(folder)


def copy_files(source: Path, names: Iterable[str], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)


def save_tokenizer(template: ChatTemplate, folder: Path, base: Path | None = None) -> None:
    tokenizer = template.tokenizer.pretrained
    tokenizer.chat_template = template.jinja or tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    respell_tokenizer(tokenizer, folder, base)


def describe(folder: Path, manifest: Manifest, template: ChatTemplate) -> None:
    """Add how it is asked, the model card and, last, the manifest with the other files' checksums."""
    answers = manifest.answers
    if (file := folder / "generation_config.json").exists():
        # A copy keeps what someone has set there.
        own = AnswerConfig() if manifest.made_by == "share" else answers
        write_json(file, generation_settings(read_json(file), own, template))
    disk.remove(folder, matching(folder, ANSWER_FILES.values()))
    if answers.kind in ANSWER_FILES:
        write_json(folder / ANSWER_FILES[answers.kind], answers.exported)
    if not matching(folder, ["*.gguf"]):
        card = model_card(manifest, template, is_adapter=(folder / ADAPTER_CONFIG).exists())
        (folder / CARD).write_text(card, encoding="utf-8")
    checksums = {name: disk.checksum(folder / name) for name in disk.files_in(folder) if name != MANIFEST}
    write_json(folder / MANIFEST, replace(manifest, checksums=dict(checksums)).to_json())


def make_public(folder: Path, record: Manifest, template: ChatTemplate) -> None:
    """Make staged files fit to leave: only allowed ones, without paths. The record stays on this machine."""
    disk.remove(folder, {*disk.files_in(folder)} - {*matching(folder, ALLOWED)})
    for name in matching(folder, _SETTINGS):
        write_json(folder / name, json.loads((folder / name).read_bytes(), object_hook=_without_paths))
    public = record.public(is_adapter=(folder / ADAPTER_CONFIG).exists())
    if public.answers.kind != record.answers.kind:
        logger.info("The labels or the schema hold a private word, so they stay on this machine.")
    describe(folder, public, template)
    if record.made_by != "share":
        remember(folder, record)


def generation_settings(
    base: dict[str, Any], answers: AnswerConfig, template: ChatTemplate
) -> dict[str, Any]:
    """The base's generation_config.json, for the trained model.

    A base may stop only at the end of a text, and so run on past the end of the turn that it learned. And its
    settings, such as no_repeat_ngram_size, may forbid the very answers that were learned.
    """
    ends = base.get("eos_token_id")
    stops = list(dict.fromkeys([*template.stop_ids, *([ends] if isinstance(ends, int) else ends or [])]))
    if answers.is_found:
        base = {key: value for key, value in base.items() if key in _NOT_DECODING} | answers.for_transformers
    return base | {"eos_token_id": stops if len(stops) > 1 else stops[0]}


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers notes where it found a model, under keys such as _name_or_path and vocab_file."""
    return {key: value for key, value in settings.items() if not key.endswith(("_path", "_file"))}


@dataclass(frozen=True)
class Checksums:
    """Which files lorakit wrote in a model's folder or a checkpoint, and whether they are unchanged."""

    folder: Path
    by_name: dict[str, int | None]

    @classmethod
    def of(cls, folder: Path) -> "Checksums":
        if record := published_record(folder):
            return cls(folder, record.checksums | {MANIFEST: disk.checksum(folder / MANIFEST)})
        # The list is lost, so what is there is taken for ours, but never for unchanged.
        is_ours = (folder / MANIFEST).exists() or has_run(folder)
        return cls(folder, dict.fromkeys([MANIFEST, *matching(folder, RESERVED if is_ours else ())]))

    @property
    def files(self) -> list[str]:
        """Only allowed names that are really there, whatever a manifest from elsewhere may list."""
        return [name for name in matching(self.folder, ALLOWED) if name in self.by_name]

    def is_intact(self, name: str) -> bool:
        return (self.folder / name).is_file() and disk.checksum(self.folder / name) == self.by_name.get(name)

    def was_edited(self, name: str) -> bool:
        """Only if that is certain."""
        return self.by_name.get(name) is not None and name in self.files and not self.is_intact(name)


def has_run(folder: Path) -> bool:
    return bool(matching(folder, (f"{run}/checkpoint-*/{MANIFEST}" for run in (RUN, NEW_RUN))))


def published_record(folder: Path) -> Manifest | None:
    """None also if it is damaged, which must not keep a command from mending the folder."""
    try:
        return read_record(folder)
    except NewerFormat:
        raise
    except UserError:
        return None


def damaged_file(folder: Path) -> str | None:
    """One that keeps the published model from loading. A setting that someone has edited is no damage."""
    written = Checksums.of(folder)
    for name in (name for name in written.by_name if name not in WRITTEN_ON):
        try:
            if name.endswith(".safetensors"):
                with safe_open(folder / name, "pt"):
                    if written.was_edited(name):
                        return name
            elif name not in written.files or (name == MANIFEST and not written.is_intact(name)):
                return name
            elif name.endswith(".json"):
                json.loads((folder / name).read_bytes())
        except (OSError, SafetensorError, ValueError):
            return name
    return None


@contextmanager
def claim(folder: Path, command: Command, sources: Sequence[ModelFiles]) -> Iterator[None]:
    """Holds the folder's lock. Refuses a folder whose content the command may not replace, even if asked."""
    place, advice = folder.resolve(), "Choose another --output."
    run = place.parent if re.fullmatch(r"checkpoint-\d+", place.name) else place
    if (run / RUN_MARKER).exists():
        raise UserError(
            f"{folder} is where a run keeps its weights, which {command} never replaces. {advice}"
        )
    for read in (path for source in sources for path in (source.folder, source.named_folder)):
        if read == place or read.parent in (place / RUN, place / NEW_RUN):
            raise UserError(
                f"{folder} holds the model to start from, which {command} never replaces. {advice}"
            )
    with _locked(folder), disk.explaining_full_disk(folder):
        # What a killed command left.
        shutil.rmtree(folder / _STAGING, ignore_errors=True)
        _move_in(folder)
        if theirs := sorted({*matching(folder, RESERVED)} - {*Checksums.of(folder).files}):
            raise UserError(f"{folder} holds {theirs[0]}, which lorakit did not write. {advice}")
        record = published_record(folder)
        maker = "fit" if has_run(folder) else record.made_by if record else None
        if maker and command not in _REPLACED_BY[maker]:
            raise UserError(f"{folder} holds weights from {maker}, which {command} never replaces. {advice}")
        yield


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """A folder that was made for this goes again if nothing is written."""
    with ExitStack() as held:
        try:
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                held.callback(_remove_if_empty, folder)
            held.enter_context(disk.locked(folder / LOCK, wait=False))
        except TimeoutError:
            raise UserError(
                f"Another lorakit process is writing to {folder}. Wait for it, or choose another output."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write to {folder} ({error.strerror}). Choose another output.") from error
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder. Once it is whole, with its manifest, it replaces the model in `folder`."""
    staging = folder / _STAGING
    try:
        staging.mkdir()
        yield staging
        sync_files(staging)
        disk.move(staging, folder / INCOMING)  # This one rename decides. From here on, nothing is undone.
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    _move_in(folder)


@contextmanager
def exporting(
    folder: Path, command: Command, sources: Sequence[ModelFiles], overwrite: bool
) -> Iterator[Path]:
    """Claims and publishes, for what is made from stored weights."""
    with claim(folder, command, sources):
        if (folder / MANIFEST).exists() and not overwrite:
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


def _move_in(folder: Path) -> None:
    """Swap the files, each manifest last. If this is stopped, the folder's next writer goes on."""
    incoming = folder / INCOMING
    if (incoming / MANIFEST).exists():
        old, new = Checksums.of(folder), Checksums.of(incoming)
        for name in (name for name in WRITTEN_ON if name in new.by_name and old.was_edited(name)):
            logger.info(f"{folder / name} was edited, so it stays. Check that it suits the new model.")
            disk.remove(incoming, [name])
        disk.remove(folder, sorted(filter(old.is_intact, old.files), key=MANIFEST.__eq__))

        names = sorted(new.files, key=MANIFEST.__eq__)
        stale = {*matching(folder, RESERVED)} - {*new.by_name}
        for file in filter(Path.exists, (folder / name for name in (*sorted(stale), *names))):
            disk.move(file, backup := disk.free_name(file))
            logger.info(f"{file} was not as lorakit wrote it, so it is kept as {backup.name}.")
        for name in names:
            disk.move(incoming / name, folder / name)
        disk.sync(folder.parent)
    shutil.rmtree(incoming, ignore_errors=True)
