"""A copy of an adapter or model that holds what loading needs, and the scan of all that it holds."""

import dataclasses
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from lorakit.adapter.manifest import Base, Manifest
from lorakit.adapter.open import SavedModel, open_named
from lorakit.adapter.trained_on import training_data, trainings
from lorakit.adapter.write import WRITTEN_ON, Checksums, copy_files, make_public
from lorakit.chats.scrub import Scrubber, comparable
from lorakit.errors import UserError
from lorakit.export.leaks import KINDS, PrivateValue, drawn_out, private_values
from lorakit.model.files import ADAPTER_CONFIG, find_model, read_json
from lorakit.recipe import COLUMN_KEYS, Data, Device, ModelSection
from lorakit.system.disk import files_in
from lorakit.system.file_names import ANSWER_FILES, CARD, MANIFEST, RESERVED, VOCABULARIES, matching
from lorakit.system.hardware import choose_hardware

logger = logging.getLogger(__name__)


def open_shareable(name: str | os.PathLike[str], trust_remote_code: bool) -> SavedModel:
    folder = Path(name).expanduser().resolve()
    if not (folder / MANIFEST).exists():
        raise UserError(f"{name} is not a folder that lorakit wrote. Name the output of fit, merge or mix.")
    if matching(folder, ["*.gguf"]):
        from lorakit.export.gguf import open_gguf

        return open_gguf(folder, trust_remote_code)
    saved = open_named(name, trust_remote_code)
    saved.source.check_finite()  # With nothing to probe, the weights are copied and never loaded.
    return saved


def public_base(saved: SavedModel, hub_id: str | None, *, is_pushed: bool) -> Base | None:
    """The base as others can find it. An adapter needs the very weights that it was trained on."""
    source, base = saved.source, saved.manifest.base if saved.manifest else None
    if saved.lora:
        base = Base.of(source)
    if hub_id:
        named = find_model(ModelSection(name=hub_id))
        if not base or named.fingerprint != base.fingerprint:
            raise UserError(f"--base: {hub_id} is not the model that training started from. Check the id.")
        return Base(hub_id, named.revision, named.fingerprint)
    if saved.lora and not source.revision:
        problem = f"The base model is a local folder, which the copy names only as {source.folder.name}."
        advice = "Pass its Hub id as --base, or run `lorakit merge` and share the merged model."
        if is_pushed:
            raise UserError(f"{problem} {advice}")
        logger.info(f"{problem} It loads only where the working directory has that folder. {advice}")
    return base


def write_copy(
    saved: SavedModel, base: Base | None, staging: Path, moved: Data | None, device: Device
) -> tuple[list[str], int | None, list[str]]:
    """Returns the copy's files, how many private values the model was asked for, and the findings."""
    source, record, folder, earlier = (
        saved.folder,
        saved.manifest,
        staging.parent,
        Checksums.of(staging.parent),
    )
    assert record
    # Whatever else lay in the folder would be handed on with the copy.
    kept = list(filter(earlier.was_edited, WRITTEN_ON))
    if not all(
        name.startswith(".lorakit-") or name in kept or earlier.is_intact(name) for name in files_in(folder)
    ):
        raise UserError(f"{folder} holds other files than an earlier copy. Choose another --output.")

    # The card and the manifest are written anew, so nothing that was typed into them comes along.
    copy_files(source, {*matching(source, RESERVED), *Checksums.of(source).files} - {CARD, MANIFEST}, staging)
    if saved.lora and base:
        settings = read_json(source / ADAPTER_CONFIG)
        settings |= {"base_model_name_or_path": base.public_name, "revision": base.revision}
        (staging / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    make_public(staging, dataclasses.replace(record, base=base, made_by="share"), saved.template)

    # An edited card stays in the folder, and so ships too.
    files = {name: (folder if name in kept else staging) / name for name in files_in(staging)}
    values, probed, findings = probe(saved, record.private_words, moved, device)
    findings += scan(files, values, local_paths(record, source))
    return list(files), probed, findings + scan_for_words(files, source, staging, record.private_words)


def probe(
    saved: SavedModel, words: Sequence[str], moved: Data | None, device: Device
) -> tuple[list[PrivateValue], int | None, list[str]]:
    """The private values in all that the weights have seen, how many they learned, and the findings."""
    values, findings, runs = [], [], trainings(saved)
    for run in runs:
        try:
            values += private_values(training_data(saved, run, moved), words, saved.template)
        except UserError as error:
            unless = ", unless --data names that data as it was" if run.data_fingerprint else ""
            findings.append(f"{error} So the model cannot be checked{unless}")
    learned = [value for value in values if value.contexts]
    probed = len(learned) if len(findings) < len(runs) else None
    if learned:
        hits = drawn_out(saved.load(choose_hardware(device, "fp32")), learned)
        findings += [f"The model writes {hit}" for hit in hits]
    return values, probed, findings


def scan(files: Mapping[str, Path], values: Sequence[PrivateValue], paths: Sequence[str]) -> list[str]:
    """The numbers, addresses and local paths in the files. The data's `values` only say where one is from."""
    known = {comparable(value.kind, value.value): str(value) for value in values}
    found = []
    for name, file in files.items():
        text = _readable(file)
        spelled = {comparable(kind, text[start:end]): kind for start, end, kind in Scrubber().find(text)}
        found += [f"{name} holds {known.get(key) or 'some ' + KINDS[kind]}" for key, kind in spelled.items()]
        if any(path in text for path in paths):
            found.append(f"{name} holds a local path")
    return found


def scan_for_words(files: Mapping[str, Path], source: Path, staging: Path, words: Sequence[str]) -> list[str]:
    """A word such as Lora or Max is in any adapter's files, so words are sought in what people wrote."""
    manifest = Manifest.from_json(read_json(files[MANIFEST]))
    columns = [manifest.section("data").get(key) for key in COLUMN_KEYS]
    # The format and the layout of turns are lorakit's own words.
    template = dataclasses.asdict(manifest.template) | {"format": None, "turns": None}
    named = [*template.values(), *columns, manifest.base and manifest.base.name]
    written = {"A prompt's text or a token's, column's or base model's name": "\n".join(_texts(named))}
    original = Checksums.of(source)
    for name, file in files.items():
        if file != staging / name:
            ours = _readable(staging / name).splitlines()
            written[name] = "\n".join(line for line in _readable(file).splitlines() if line not in ours)
        # Settings are full of words, so a doubt about them is not enough.
        elif name not in (CARD, MANIFEST) and (
            original.was_edited(name) if file.suffix == ".json" else not original.is_intact(name)
        ):
            written[name] = _readable(file)
    # By its place in the list, since the word is private.
    return [
        f"{where} holds the private word #{place}"
        for where, text in written.items()
        for place, word in enumerate(words, 1)
        if any(kind == "word" for _, _, kind in Scrubber([word]).find(text))
    ]


def local_paths(manifest: Manifest, folder: Path) -> list[str]:
    """The paths that training knew, and the home folder. One as short as /data is no one's secret."""
    known = [*_texts(manifest.to_json()), str(folder), str(Path.home())]
    # Of any system, since an adapter may have been moved.
    local = (
        text for text in known if PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute()
    )
    return [path for path in local if len(PureWindowsPath(path).parts) > 2]


def _readable(file: Path) -> str:
    """All of a file's text but the base's vocabulary, which training never changes."""
    if any(map(file.match, VOCABULARIES)):
        return ""
    if file.suffix == ".gguf":
        from lorakit.export.gguf import gguf_texts

        content: Any = gguf_texts(file)
    elif file.suffix == ".safetensors":
        with file.open("rb") as tensors:  # Its only text is the JSON at its start.
            content = json.loads(tensors.read(int.from_bytes(tensors.read(8), "little")))
    elif file.suffix == ".json":
        # A schema may list a phone number as a number.
        content = json.loads(file.read_bytes(), parse_int=str if file.name == ANSWER_FILES["json"] else int)
        if file.name == "tokenizer.json":
            del content["model"]
        elif file.name == MANIFEST and content["base"]:
            content["base"] = content["base"]["name"]  # A fingerprint can look like a number.
    else:
        content = file.read_text(encoding="utf-8", errors="replace")
    return "\n\n".join(_texts(content))


def _texts(content: Any) -> Iterator[str]:
    if isinstance(content, str):
        yield content
    elif isinstance(content, dict | list | tuple):
        for item in content.items() if isinstance(content, dict) else content:
            yield from _texts(item)
