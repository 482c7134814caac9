"""What may leave the machine. Files and fields are listed one by one, so a new one is private by default."""

import json
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from lorakit.adapter.manifest import Base, Manifest
from lorakit.adapter.origin import remember_origin
from lorakit.adapter.save import describe
from lorakit.data.template import Template
from lorakit.model.files import ADAPTER_CONFIG
from lorakit.recipe import COLUMN_KEYS
from lorakit.system import disk
from lorakit.system.ledger import ALLOWED, GGUF, matching

_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")
_RECIPE_KEYS = {
    "model": ("quantize",),
    "data": ("format", "version", *COLUMN_KEYS),
    "chat": ("scrub",),
    "lora": ("rank", "alpha", "dropout", "targets", "variant"),
    "train": ("method", "epochs", "max_steps", "batch_size", "lr", "schedule", "warmup", "weight_decay"),
}


def finish_export(folder: Path, manifest: Manifest, template: Template) -> None:
    """Make the staged files of a merge or mix fit to leave. The whole manifest stays on this machine."""
    base = public_base(manifest.base, is_adapter=(folder / ADAPTER_CONFIG).exists())
    make_public(folder, replace(manifest, base=base), template)
    remember_origin(folder, manifest)


def make_public(folder: Path, manifest: Manifest, template: Template) -> None:
    """Keep only allowed files, without their paths, and add the manifest and a card that goes with them."""
    disk.remove(folder, {*disk.files_in(folder)} - {*matching(folder, ALLOWED)})
    for name in matching(folder, _SETTINGS):
        settings = json.loads((folder / name).read_bytes(), object_hook=_without_paths)
        (folder / name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    if (folder / GGUF).exists():
        _public_manifest(manifest).write(folder)
    else:
        describe(folder, _public_manifest(manifest), template)


def public_base(base: Base | None, *, is_adapter: bool) -> Base | None:
    """A local base's path is private. An adapter keeps its last name, and the fingerprint to know it by."""
    if base is None or base.revision:
        return base
    return replace(base, name=PureWindowsPath(base.name).name) if is_adapter else None


def _public_manifest(manifest: Manifest) -> Manifest:
    recipe = {
        name: {key: value for key, value in manifest.section(name).items() if key in keys}
        for name, keys in _RECIPE_KEYS.items()
    }
    if manifest.section("data"):
        recipe["data"]["version"] = manifest.data_version
    perplexity = manifest.run.get("result", {}).get("perplexity")
    return Manifest(
        base=manifest.base,
        template=manifest.template,
        max_length=manifest.max_length,
        recipe=recipe,
        run={"result": {"perplexity": round(perplexity, 2)}} if perplexity else {},
        made_by=manifest.made_by,
    )


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers notes where it found a model, under keys such as _name_or_path and vocab_file."""
    return {key: value for key, value in settings.items() if not key.endswith(("_path", "_file"))}
