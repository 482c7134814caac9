"""What lorakit knows about a model beyond peft's and transformers' own files.

The whole of it is the record, which names the user's files and private words. That stays in run/ and in the
cache. lorakit.json, which travels with the weights, has only what `Manifest.public` lists.
"""

import dataclasses
import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Literal

from lorakit.data.answers import AnswerConfig
from lorakit.data.records import map_strings
from lorakit.data.template import TemplateConfig
from lorakit.data.tokenizer import speaker_token
from lorakit.errors import UserError
from lorakit.model.files import ModelFiles, read_json, reading
from lorakit.recipe import COLUMN_KEYS, FORMATS, ROW_KEYS
from lorakit.recipe_file import validator
from lorakit.system import disk
from lorakit.system.file_names import GGUF, MANIFEST, RECORD, RUN, RUN_MARKER, cache_folder, matching

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
Command = Literal["fit", "merge", "mix", "share"]

_PUBLIC_SECTIONS = ("lora", "scratch", "train", "dpo")
_PUBLIC_KEYS = {
    "model": ("quantize",),
    "data": ("format", "eval_fraction", "max_length", "answers", *COLUMN_KEYS),
    "chat": ("scrub",),
    "report": ("metrics",),
}


class NewerFormat(UserError):
    """Unlike a damaged manifest, it must not be replaced."""


@dataclass(frozen=True)
class Base:
    """The model that training started from."""

    name: str
    revision: str | None
    fingerprint: str | None = None

    @classmethod
    def of(cls, source: ModelFiles) -> "Base":
        return cls(source.name, source.revision, source.fingerprint)

    def public(self, *, is_adapter: bool) -> "Base | None":
        """A local base's path is private. An adapter keeps its last name and its fingerprint."""
        return replace(self, name=self.public_name) if is_adapter or self.name == self.public_name else None

    @property
    def public_name(self) -> str:
        is_local = PurePosixPath(self.name).is_absolute() or PureWindowsPath(self.name).is_absolute()
        return PureWindowsPath(self.name).name if is_local else self.name


@dataclass(frozen=True)
class Manifest:
    base: Base | None
    """None for a model trained from scratch."""
    template: TemplateConfig
    answers: AnswerConfig = field(default_factory=AnswerConfig)
    max_length: int | None = None
    data_fingerprint: str | None = None
    recipe: dict[str, Any] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)
    """The run's identity and, once it has finished, the length that was asked for and its result."""
    made_by: Command | None = "fit"
    parts: list["Manifest"] = field(default_factory=list)
    """The records of the models that this one continues or mixes."""
    run_folder: str | None = None
    """Where the run keeps its tokens."""
    checksums: dict[str, int | None] = field(default_factory=dict)
    """Of each file that lorakit wrote beside this one. None if it was not recorded."""

    @classmethod
    def unknown(cls, name: str, template: TemplateConfig) -> "Manifest":
        """Stands for training that another tool did, so that nothing takes those weights for checked."""
        return cls(None, template, recipe={"output": name})

    def section(self, name: str) -> dict[str, Any]:
        """A section of the recipe, or nothing if a manifest from elsewhere has none."""
        section = self.recipe.get(name)
        return section if isinstance(section, dict) else {}

    def public(self, *, is_adapter: bool) -> "Manifest":
        """What may leave the machine. Fields are listed one by one, so a new one is private by default."""
        recipe = {name: self.section(name) for name in _PUBLIC_SECTIONS}
        for name, keys in _PUBLIC_KEYS.items():
            recipe[name] = {key: value for key, value in self.section(name).items() if key in keys}
        recipe["data"] = self._without_private_words(recipe["data"])
        perplexity = self.run.get("result", {}).get("perplexity")
        figures = {"result": {"perplexity": round(perplexity, 2)}} if perplexity else {}
        return Manifest(
            base=self.base and self.base.public(is_adapter=is_adapter),
            template=replace(self.template, row_keys=self._without_private_words(self.template.row_keys)),
            answers=self.answers.as_text()
            if self._has_private_words(self.answers.exported)
            else self.answers,
            max_length=self.max_length,
            data_fingerprint=self.data_fingerprint if self.made_by == "fit" else None,
            recipe=recipe,
            run=self.run if self.made_by == "fit" else figures,
            made_by=self.made_by,
        )

    @property
    def new_tokens(self) -> list[int]:
        """The ids that the base had never learned."""
        return [*self.run.get("new_tokens", ()), *(id_ for part in self.parts for id_ in part.new_tokens)]

    @property
    def is_scrubbed(self) -> bool:
        """Whether it learned placeholders in the place of private values."""
        own = self.run.get("scrubbed") or self.section("chat").get("scrub")
        return bool(own) or any(part.is_scrubbed for part in self.parts)

    @property
    def private_words(self) -> list[str]:
        own = self.section("chat").get("private_words") or []
        return list(dict.fromkeys([*own, *(word for part in self.parts for word in part.private_words)]))

    def _without_private_words(self, keys: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in keys.items() if not self._has_private_words(value)}

    def _has_private_words(self, content: Any) -> bool:
        if not self.private_words:
            return False
        from lorakit.chats.scrub import Scrubber

        texts: list[str] = []
        map_strings(content, texts.append)
        return any(map(Scrubber(self.private_words).find, texts))

    def to_json(self) -> dict[str, Any]:
        files = sorted({MANIFEST, *self.checksums})
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self), "files": files}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Manifest":
        if content["format_version"] < FORMAT_VERSION:
            from lorakit.compat import upgrade_manifest

            content = upgrade_manifest(content)
        checksums = {name: dict(content["checksums"]).get(name) for name in content["files"]}
        manifest = validator(cls).validate_python(content | {"checksums": checksums})  # type: ignore[arg-type]
        template = TemplateConfig.from_json(content["template"])
        if not template.row_keys.keys() <= {*ROW_KEYS}:
            raise ValueError("row_keys must be keys of the data section")
        if not {*map(speaker_token, template.speakers)} <= {*template.tokens}:
            raise ValueError("a speaker has no token")
        return manifest


def read_manifest(folder: Path) -> Manifest | None:
    """None for a folder that lorakit did not write. The content is data: nothing in it is ever run."""
    file = folder / MANIFEST
    if not file.exists():
        return None
    content = read_json(file)
    with reading(file, "manifest"):
        if (version := content["format_version"]) > FORMAT_VERSION:
            raise NewerFormat(
                f"{file} has format version {version}, and this lorakit reads up to {FORMAT_VERSION}. "
                "Upgrade lorakit."
            )
        if (name := content["template"]["format"]) not in FORMATS:
            raise NewerFormat(
                f"{file} names the data format {name!r}, which this lorakit lacks. Use one that has it."
            )
        if version < FORMAT_VERSION:
            from lorakit.compat import upgrade_checksums

            content = upgrade_checksums(content, folder)
        return Manifest.from_json(content)


def read_record(folder: Path) -> Manifest | None:
    """The folder's manifest, with all that this machine knows about how the model was trained."""
    manifest = read_manifest(folder)
    if not manifest or manifest.made_by == "share":
        return manifest
    if (folder.parent / RUN_MARKER).exists():  # A checkpoint, which is private as a whole.
        return replace(manifest, run_folder=str(folder.parent.with_name(RUN)))
    record = _read(folder / RUN / RECORD)
    if not (record and record.run == manifest.run):  # No two results are alike: each has its run's speed.
        record = _read(_in_cache(folder)) or manifest
    row_keys = record.template.row_keys | manifest.template.row_keys
    return replace(
        record,
        template=replace(manifest.template, row_keys=row_keys),
        answers=record.answers if record.private_words else manifest.answers,
        run_folder=str(folder / RUN) if (folder / RUN).is_dir() else record.run_folder,
        checksums=manifest.checksums,
    )


def record_of_weights(folder: Path) -> Manifest | None:
    """The same, unless the weights have changed since: then it also says that they learned something else."""
    if not (record := read_record(folder)):
        return None
    for name in matching(folder, ("*.safetensors", GGUF)):
        if (checksum := record.checksums.get(name)) and checksum != disk.checksum(folder / name):
            unknown = Manifest.unknown(str(folder / name), record.template)
            return replace(record, parts=[*record.parts, unknown])
    return record


def remember(folder: Path, record: Manifest) -> None:
    """Leave the record of a model's folder in the cache, where it is found wherever the folder goes."""
    file = _in_cache(folder)
    try:
        file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        disk.write_whole(file, json.dumps(record.to_json()), 0o600)
    except OSError as error:
        logger.info(f"Cannot write to {file.parent} ({error.strerror}), so eval and share may need --data.")


def _in_cache(folder: Path) -> Path:
    """Named after lorakit.json, which has the weights' checksums."""
    name = hashlib.sha256((folder / MANIFEST).read_bytes()).hexdigest()[:32]
    return cache_folder() / "origins" / f"{name}.json"


def _read(file: Path) -> Manifest | None:
    with suppress(UserError), reading(file, "record"):
        return Manifest.from_json(read_json(file))
    return None
