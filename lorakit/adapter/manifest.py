"""lorakit.json: what lorakit knows about a folder beyond peft's and transformers' own files."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from lorakit.data.template import TemplateConfig, Turns
from lorakit.data.tokens import speaker_token
from lorakit.errors import UserError
from lorakit.model.files import ADAPTER_CONFIG, ModelFiles, read_json, reading
from lorakit.recipe import DATA_VERSION, FORMATS, ROW_KEYS
from lorakit.system.disk import checksum
from lorakit.system.file_names import MANIFEST
from lorakit.system.ledger import ALLOWED, GGUF, matching

FORMAT_VERSION = 2
Command = Literal["fit", "merge", "mix", "share"]


class NewerFormat(UserError):
    """Unlike a damaged manifest, it must not be replaced."""


@dataclass(frozen=True)
class Base:
    """The model that training started from."""

    name: str
    revision: str | None
    fingerprint: str | None

    @classmethod
    def of(cls, source: ModelFiles) -> "Base":
        return cls(source.name, source.revision, source.fingerprint)


@dataclass(frozen=True)
class Manifest:
    base: Base | None
    """None for a model trained from scratch."""
    template: TemplateConfig
    max_length: int | None = None
    data_fingerprint: str | None = None
    recipe: dict[str, Any] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)
    """Of a finished run: its identity, the length that was asked for, and its result."""
    cache_key: str | None = None
    """Finds the tokenized data again, as long as the cache has it."""
    made_by: Command | None = "fit"
    """None for a merged model in format version 1 that may or may not be a shared copy."""
    parts: list["Manifest"] = field(default_factory=list)
    """Of a mix, on the machine that made it: those of the adapters in it."""
    files: list[str] = field(default_factory=list)
    """What lorakit wrote beside this file."""

    def write(self, folder: Path) -> None:
        """Goes last: it lists the files that are there, with their checksums."""
        checksums = {name: checksum(folder / name) for name in matching(folder, ALLOWED) if name != MANIFEST}
        content = self.to_json() | {"files": sorted([MANIFEST, *checksums]), "checksums": checksums}
        (folder / MANIFEST).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def to_json(self) -> dict[str, Any]:
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        del content["parts"]
        return content | ({"parts": [part.to_json() for part in self.parts]} if self.parts else {})

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Manifest":
        base, template = _of_type(content, "base", dict | None), _of_type(content, "template", dict)
        if template["format"] not in FORMATS:
            raise ValueError(f"{template['format']!r} is not a format")
        template = {
            "turns": "people",
            "speakers": [],
            "system": None,
            "row_keys": {},
            "version": 1,
        } | template
        if template["turns"] not in get_args(Turns):
            raise ValueError(f"{template['turns']!r} is not a layout of turns")
        for key, kind in {"separator": str, "system": str | None, "row_keys": dict, "version": int}.items():
            _of_type(template, key, kind)
        if not all(key in ROW_KEYS and isinstance(each, str) for key, each in template["row_keys"].items()):
            raise ValueError("row_keys must give texts for keys of the data section")
        if not {*map(speaker_token, _texts(template, "speakers"))} <= {*_texts(template, "tokens")}:
            raise ValueError("a speaker has no token")
        manifest = cls(
            base=base and Base(_of_type(base, "name", str), base["revision"], base.get("fingerprint")),
            template=TemplateConfig.from_json(template),
            max_length=_of_type(content, "max_length", int | None),
            data_fingerprint=_of_type(content, "data_fingerprint", str | None),
            recipe=_of_type(content, "recipe", dict),
            run=_of_type(content, "run", dict),
            cache_key=content.get("cache_key"),
            parts=[cls.from_json(part) for part in content.get("parts", [])],
            files=_texts(content, "files"),
        )
        return dataclasses.replace(manifest, made_by=content.get("made_by") or _made_by(manifest))

    @property
    def data_version(self) -> int:
        """In format version 1, data.version was no key yet."""
        version = self.section("data").get("version", 1)
        return version if isinstance(version, int) else DATA_VERSION

    def section(self, name: str) -> dict[str, Any]:
        """A section of the recipe, or nothing if a manifest from elsewhere has none."""
        section = self.recipe.get(name)
        return section if isinstance(section, dict) else {}


def read_manifest(folder: Path) -> Manifest | None:
    """None for a folder that lorakit did not write. The content is data: nothing in it is ever run."""
    file = folder / MANIFEST
    if not file.exists():
        return None
    content = read_json(file)
    with reading(file, "manifest"):
        if (version := _of_type(content, "format_version", int)) > FORMAT_VERSION:
            raise NewerFormat(
                f"{file} has format version {version}, and this lorakit reads up to {FORMAT_VERSION}. "
                "Upgrade lorakit."
            )
        if (name := _of_type(content, "template", dict).get("format", "text")) not in FORMATS:
            raise NewerFormat(
                f"{file} names the data format {name!r}, which this lorakit lacks. Use one that has it."
            )
        return Manifest.from_json(content)


def _made_by(manifest: Manifest) -> Command | None:
    """Format version 1 does not say, but each command left out other fields."""
    is_adapter = ADAPTER_CONFIG in manifest.files
    if not manifest.recipe:
        return "mix" if is_adapter else "merge"
    if GGUF in manifest.files:
        return "merge"
    is_merged = not is_adapter and manifest.section("train").get("method", "lora") == "lora"
    if manifest.data_fingerprint:
        return "merge" if is_merged else "fit"
    return None if is_merged else "share"


def _of_type(content: dict[str, Any], key: str, kind: Any) -> Any:
    if key not in content or not isinstance(content[key], kind):
        raise ValueError(f"{key} is missing or of the wrong type")
    return content[key]


def _texts(content: dict[str, Any], key: str) -> list[str]:
    if not all(isinstance(item, str) for item in _of_type(content, key, list)):
        raise ValueError(f"{key} must list texts")
    return content[key]
