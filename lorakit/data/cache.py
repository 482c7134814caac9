"""Tokenized data on disk, found again by its content, tokenizer and settings."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers

from lorakit.data.sources.opening import Source
from lorakit.errors import UserError
from lorakit.system.allocator import rare_collections
from lorakit.system.disk import locked
from lorakit.system.file_names import cache_folder

LIMIT_GB = 5


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What tokenizing found out, as JSON beside the examples."""

    train_count: int
    """The examples after these are held out."""
    objective: str
    config: dict[str, Any]
    dropped: dict[str, int]
    notices: list[str]
    longest: int
    unused_tokens: list[str]
    sample_prompts: list[str]
    chat: dict[str, Any] | None
    key: str = ""
    """Stands for the settings that the entry was made with."""


def cached(
    sources: Sequence[Source],
    settings: object,
    write: Callable[[Path], Summary],
    known_key: str | None = None,
) -> tuple[Path, Summary]:
    """The file that `write` makes, from the cache if it is there. Of two processes, one writes, one waits.

    `known_key` stands for other settings that give the same file: those that a model was trained with.
    """
    folder, key, limit = cache_folder() / "data", _hash(settings), _limit()
    try:
        stamps, content = _stamps(sources), _content(sources)
        known, path = (folder / f"{_hash([each, content])}.arrow" for each in (known_key, key))
        if known_key and (summary := _intact_summary(known)):
            return known, summary
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # The ids spell out private text.
        with locked(path.with_suffix(".lock"), wait=True):
            if summary := _intact_summary(path):
                return path, summary
            partial = path.with_suffix(".partial")
            try:
                with rare_collections():
                    summary = replace(write(partial), key=key)
                if _stamps(sources) != stamps:
                    raise UserError(f"{sources[0].name}: the data changed while it was read. Run again.")
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            # Written last, so an entry that has it is whole.
            sealed = json.dumps({"digest": _digest(path), **asdict(summary)})
            path.with_suffix(".json").write_text(sealed, encoding="utf-8")
            _shrink(folder, limit)
            return path, summary
    except OSError as error:
        raise UserError(
            f"{error.filename or folder}: the data cannot be cached ({error.strerror or error}). "
            "Free some space, or set LORAKIT_CACHE to a folder that you can write to."
        ) from None


def _intact_summary(path: Path) -> Summary | None:
    try:
        sealed = dict(json.loads(path.with_suffix(".json").read_bytes()))
        os.utime(path.with_suffix(".json"))  # It counts as used.
        return Summary(**sealed) if sealed.pop("digest") == _digest(path) else None
    except (FileNotFoundError, KeyError, ValueError, TypeError):
        return None


def _limit() -> float:
    text = os.environ.get("LORAKIT_CACHE_GB") or LIMIT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UserError(f"LORAKIT_CACHE_GB is {text!r}. Set it to a number of gigabytes, such as {LIMIT_GB}.")


def _shrink(folder: Path, limit: float) -> None:
    """Remove the entries that were used longest ago, but none that is locked, such as the one just made."""
    entries: dict[str, dict[Path, os.stat_result]] = {}
    for file in folder.iterdir():
        with suppress(FileNotFoundError):
            if file.suffix in (".arrow", ".json", ".partial"):
                entries.setdefault(file.stem, {})[file] = file.stat()
    excess = sum(stat.st_size for files in entries.values() for stat in files.values()) - limit
    for name in sorted(entries, key=lambda name: max(stat.st_mtime_ns for stat in entries[name].values())):
        if excess <= 0:
            break
        # A run that has the file mapped keeps it, or on Windows forbids this.
        with suppress(OSError), locked(folder / f"{name}.lock", wait=False):
            for file, stat in sorted(entries[name].items()):
                file.unlink()
                excess -= stat.st_size


def _content(sources: Sequence[Source]) -> list[object]:
    return [
        # With the code in the key, no change to a reader can meet an entry from before it.
        [tokenizers.__version__, *map(_digest, sorted(Path(__file__).parents[1].rglob("*.py")))],
        [[source.name, source.identity, *map(_digest, source.files)] for source in sources],
    ]


def _hash(parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=asdict).encode()).hexdigest()[:32]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamps(sources: Sequence[Source]) -> list[tuple[int, int]]:
    stats = [path.stat() for source in sources for path in source.files]
    return [(stat.st_size, stat.st_mtime_ns) for stat in stats]
