"""The cache of tokenized data, in which an entry is found by its content, tokenizer and settings."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import tokenizers

from lorakit.data.dataset import SUMMARY, TOKENS, Summary
from lorakit.data.sources.opening import Source
from lorakit.errors import UserError
from lorakit.system.allocator import rare_collections
from lorakit.system.disk import locked
from lorakit.system.file_names import cache_folder

LIMIT_GB = 5


def cached(key: object, write: Callable[[Path], Summary]) -> tuple[Path, Summary]:
    """The folder that `write` fills, from the cache if it is there. A second process waits for the first."""
    # With the code in the key, no change to a reader can meet an entry from before it.
    code = [tokenizers.__version__, *map(_digest, sorted(Path(__file__).parents[1].rglob("*.py")))]
    cache, limit = cache_folder() / "data", _limit()
    entry = cache / _hash([key, code])
    try:
        cache.mkdir(parents=True, exist_ok=True, mode=0o700)  # The ids spell out private text.
        with locked(entry.with_suffix(".lock"), wait=True):
            if summary := Summary.read(entry):
                os.utime(entry)  # It counts as used.
                return entry, summary
            shutil.rmtree(entry, ignore_errors=True)  # Its files may be linked to a run's, so none is reused.
            entry.mkdir()
            try:
                with rare_collections():
                    summary = write(entry)
                summary.seal(entry)
            finally:
                if not (entry / SUMMARY).exists():
                    shutil.rmtree(entry, ignore_errors=True)
            _shrink(cache, limit)
            return entry, summary
    except OSError as error:
        raise UserError(
            f"{error.filename or cache}: the data cannot be cached ({error.strerror or error}). "
            "Free some space, or set LORAKIT_CACHE to a folder that you can write to."
        ) from None


def content_hashes(sources: Sequence[Source]) -> list[str]:
    """One for each source, whatever it is called and wherever it lies."""
    try:
        return [_hash([source.identity, *map(_digest, source.files)]) for source in sources]
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be read ({error.strerror}). Check the file.") from None


def _limit() -> float:
    text = os.environ.get("LORAKIT_CACHE_GB") or LIMIT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UserError(f"LORAKIT_CACHE_GB is {text!r}. Set it to a number of gigabytes, such as {LIMIT_GB}.")


def _shrink(cache: Path, limit: float) -> None:
    """Remove the entries that were used longest ago, but none that is locked, such as the one just made."""
    entries = []
    for entry in (path for path in cache.iterdir() if path.suffix != ".lock"):
        with suppress(FileNotFoundError):
            size = sum(path.stat().st_size for path in (entry, *entry.glob("*")) if path.is_file())
            entries.append((entry.stat().st_mtime_ns, size, entry))
    excess = sum(size for _, size, _ in entries) - limit
    for _, size, entry in sorted(entries):
        if excess <= 0:
            break
        # A run that has the tokens mapped keeps them, or on Windows forbids this.
        with suppress(OSError), locked(entry.with_suffix(".lock"), wait=False):
            (entry / TOKENS if entry.is_dir() else entry).unlink(missing_ok=True)
            shutil.rmtree(entry, ignore_errors=True)
            excess -= size


def _hash(parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=asdict).encode()).hexdigest()[:32]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
