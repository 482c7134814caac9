"""What an export must not carry, such as the paths of its data, stays behind on the machine that made it."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lorakit.adapter.manifest import Manifest, read_manifest
from lorakit.console import notice
from lorakit.errors import UserError
from lorakit.model.files import read_json, reading
from lorakit.system import disk
from lorakit.system.file_names import MANIFEST, cache_folder


def remember_origin(export: Path, private: Manifest) -> None:
    file = _record(export)
    try:
        file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        disk.write_whole(file, json.dumps(private.to_json()), 0o600)
    except OSError as error:
        notice(f"Cannot write to {file.parent} ({error.strerror}), so eval and share will not find the data.")


def read_with_origin(folder: Path) -> Manifest | None:
    """The folder's manifest, with all that this machine knows about how the model was trained."""
    manifest = read_manifest(folder)
    if manifest and manifest.made_by in ("merge", "mix"):
        file = _record(folder)
        with suppress(UserError), reading(file, "record"):
            private = Manifest.from_json(read_json(file))
            return replace(private, template=manifest.template, files=manifest.files)
    return manifest


def _record(export: Path) -> Path:
    """Named after the manifest, which has the weights' checksums. So the export can be moved or copied."""
    name = hashlib.sha256((export / MANIFEST).read_bytes()).hexdigest()[:32]
    return cache_folder() / "origins" / f"{name}.json"
