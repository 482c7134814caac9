"""A copy of an adapter or model that holds what loading needs, and the scan of all that it holds."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from lorakit.adapter.manifest import Base, Manifest
from lorakit.adapter.open import SavedModel
from lorakit.adapter.write import Checksums, copy_files, make_public, staying
from lorakit.chats.scrub import Scrubber, comparable
from lorakit.export.leaks import KINDS, PrivateValue
from lorakit.model.files import ADAPTER_CONFIG, read_json
from lorakit.recipe import COLUMN_KEYS
from lorakit.system.file_names import CARD, MANIFEST, RESERVED, VOCABULARIES, matching


def write_copy(saved: SavedModel, manifest: Manifest, base: Base | None, folder: Path) -> None:
    """The card and the manifest are written anew, so nothing that was typed into them comes along."""
    source = saved.folder
    copy_files(source, {*matching(source, RESERVED), *Checksums.of(source).files} - {CARD, MANIFEST}, folder)
    if saved.lora and base:
        settings = read_json(source / ADAPTER_CONFIG)
        settings |= {"base_model_name_or_path": base.public_name, "revision": base.revision}
        (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    make_public(folder, dataclasses.replace(manifest, base=base, made_by="share"), saved.template)


def shipped_files(staging: Path, folder: Path) -> dict[str, Path]:
    """What the copy will hold, by name. An edited card stays in `folder`, and so ships too."""
    kept = staying(folder, staging)
    return {name: (folder if name in kept else staging) / name for name in Checksums.of(staging).files}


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
        content = json.loads(file.read_bytes())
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
