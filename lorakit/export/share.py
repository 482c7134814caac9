"""A copy of an adapter or model that holds what loading needs, and nothing about where it came from."""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from lorakit.adapter.manifest import Base, Manifest
from lorakit.adapter.save import describe
from lorakit.adapter.saved import SavedModel
from lorakit.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from lorakit.privacy.scrub import Scrubber
from lorakit.privacy.values import PrivateValue, comparable
from lorakit.recipe.keys import COLUMN_KEYS

_SETTINGS = (ADAPTER_CONFIG, "config.json", "generation_config.json", "tokenizer_config.json")
_COPIED = (
    ADAPTER_WEIGHTS,
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "chat_template.jinja",
)
# Listed one by one, so that a key added to the recipe stays private until someone decides otherwise.
_KEPT_KEYS = {
    "model": ("quantize",),
    "data": ("format", "version", *COLUMN_KEYS),
    "chat": ("scrub",),
    "lora": ("rank", "alpha", "dropout", "targets", "variant"),
    "train": ("method", "epochs", "max_steps", "batch_size", "lr", "schedule", "warmup", "weight_decay"),
}


def is_local(name: object) -> bool:
    """Whether this is an absolute path on any system, since an adapter may have been moved."""
    return isinstance(name, str) and (
        PurePosixPath(name).is_absolute() or PureWindowsPath(name).is_absolute()
    )


def shared_manifest(manifest: Manifest, base: Base | None) -> Manifest:
    recipe = {
        name: {key: value for key, value in manifest.section(name).items() if key in keys}
        for name, keys in _KEPT_KEYS.items()
    }
    perplexity = manifest.run.get("result", {}).get("perplexity")
    run = {"result": {"perplexity": round(perplexity, 2)}} if perplexity else {}
    return replace(manifest, base=base, data_fingerprint=None, recipe=recipe, run=run)


def write_copy(saved: SavedModel, manifest: Manifest, folder: Path) -> None:
    """The card and the manifest are written anew, so nothing that was typed into them comes along."""
    source = saved.folder
    for path in (path for pattern in _COPIED for path in source.glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    for name in (name for name in _SETTINGS if (source / name).exists()):
        settings = {key: value for key, value in read_json(source / name).items() if not is_local(value)}
        if name == ADAPTER_CONFIG and manifest.base:
            settings |= {"base_model_name_or_path": manifest.base.name, "revision": manifest.base.revision}
        (folder / name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    describe(folder, manifest, saved.template)


def scan(folder: Path, manifest: Manifest, values: Sequence[PrivateValue], paths: Sequence[str]) -> list[str]:
    """Which of the values and local paths the copy's files still spell out."""
    wanted = {comparable(value.kind, value.value): value for value in values}
    found = []
    for file in sorted(folder.iterdir()):
        text = _readable(file)
        spelled = {comparable(kind, text[start:end]) for start, end, kind in Scrubber().find(text)}
        found += [f"{file.name} holds {value}" for key, value in wanted.items() if key in spelled]
        if any(path in text for path in paths):
            found.append(f"{file.name} holds a local path")
    # A word such as Lora or Max is in any adapter's files, so words are sought only in what the user named.
    columns = [str(manifest.section("data").get(key) or "") for key in COLUMN_KEYS]
    named = "\n".join([*manifest.template.tokens, *columns, manifest.base.name if manifest.base else ""])
    words = (value for value in values if value.kind == "word" and value.is_in(named))
    return [*found, *(f"A token's, column's or base model's name holds {value}" for value in words)]


def local_paths(saved: SavedModel) -> list[str]:
    """The paths that training knew, and the home folder. One as short as /data is no one's secret."""
    recipe = saved.manifest.recipe if saved.manifest else {}
    known = [*_texts(recipe), str(saved.folder), str(Path.home())]
    return [path for path in known if is_local(path) and len(PureWindowsPath(path).parts) > 2]


def _readable(file: Path) -> str:
    if file.suffix == ".safetensors":
        with file.open("rb") as tensors:  # Its only text is the JSON at its start.
            return "\n".join(_texts(json.loads(tensors.read(int.from_bytes(tensors.read(8), "little")))))
    if file.suffix != ".json":
        return file.read_text(encoding="utf-8", errors="replace")
    content = json.loads(file.read_bytes())
    if file.name == "tokenizer.json":
        del content["model"]  # The base's vocabulary, which training never changes.
    return "\n".join(_texts(content))


def _texts(content: Any) -> Iterator[str]:
    if isinstance(content, str):
        yield content
    elif isinstance(content, dict | list | tuple):
        for item in content.items() if isinstance(content, dict) else content:
            yield from _texts(item)
