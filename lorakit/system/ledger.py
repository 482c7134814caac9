"""Which files in a folder lorakit wrote, and whether they are still as it wrote them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lorakit.system.disk import checksum
from lorakit.system.file_names import MANIFEST, RUN_MARKER

JOURNAL = ".lorakit-incomplete"
"""While a folder's files are being replaced: the checksums of the old ones and of the new."""
RUN, NEW_RUN = "run", "run.new"
"""Where a run keeps its checkpoints, and where the run that will replace it does until it is finished."""

CARD, GGUF = "README.md", "model.gguf"
RESERVED = (
    MANIFEST,
    CARD,
    "Modelfile",
    "adapter_config.json",
    "adapter_model.safetensors",
    "config.json",
    "generation_config.json",
    GGUF,
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
"""The names that libraries look for in a model's folder, which can so hold only one model."""
VOCABULARIES = ("*.model", "vocab.json", "vocab.txt", "merges.txt")
ALLOWED = (*RESERVED, *VOCABULARIES, "*.py")
"""All that lorakit ever publishes. The last few come with some base models."""


def matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def has_run(folder: Path) -> bool:
    return bool(matching(folder, (f"{run}/checkpoint-*/{MANIFEST}" for run in (RUN, NEW_RUN))))


@dataclass(frozen=True)
class Ledger:
    folder: Path
    checksums: dict[str, list[int]]
    """For each file that lorakit wrote, those that it may have. None at all if that was not recorded."""
    written_ns: int = -1
    """Format version 1 has no checksums, but its manifest was written last."""

    @classmethod
    def of(cls, folder: Path) -> "Ledger":
        manifest = folder / MANIFEST
        with suppress(OSError, AttributeError, KeyError, TypeError, ValueError, RecursionError):
            if (folder / JOURNAL).exists():
                listed = json.loads((folder / JOURNAL).read_bytes())
                return cls(folder, {name: list(sums) for name, sums in listed.items()})
            content = json.loads(manifest.read_bytes())
            known = content.get("checksums") or {CARD: content["card_checksum"]}
            checksums = {name: [known[name]] if name in known else [] for name in content["files"]}
            return cls(folder, checksums | {MANIFEST: []}, manifest.stat().st_mtime_ns)
        # The record is lost, so what is there is taken for ours, but never for unchanged.
        is_ours = manifest.exists() or (folder / JOURNAL).exists() or has_run(folder)
        return cls(folder, {name: [] for name in matching(folder, RESERVED if is_ours else ())})

    @property
    def files(self) -> list[str]:
        """Only allowed names that are really there, whatever a manifest from elsewhere may list."""
        return [name for name in matching(self.folder, ALLOWED) if name in self.checksums]

    def is_intact(self, name: str) -> bool:
        if recorded := self.checksums.get(name):
            return checksum(self.folder / name) in recorded
        return name in self.checksums and (self.folder / name).stat().st_mtime_ns <= self.written_ns

    def was_edited(self, name: str) -> bool:
        """Only if that is certain."""
        return bool(self.checksums.get(name)) and name in self.files and not self.is_intact(name)


def without_output(paths: Iterable[Path], root: Path) -> list[Path]:
    """For data in a folder that is an output too: the paths below it, without those that lorakit wrote."""
    runs = [root / run for run in (RUN, NEW_RUN) if (root / run / RUN_MARKER).exists()]
    ours = {*(root / name for name in Ledger.of(root).files), *runs}
    return [path for path in paths if ours.isdisjoint((path, *path.parents))] if ours else list(paths)
