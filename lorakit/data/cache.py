"""Tokenized data on disk, found again by its content, tokenizer and settings."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import platformdirs
import tokenizers
from filelock import FileLock

from lorakit.data.sources.opening import ChatExport, Source
from lorakit.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What tokenizing found out, as JSON beside the examples."""

    train_count: int
    """The examples after these are held out."""
    config: dict[str, Any]
    dropped: dict[str, int]
    notices: list[str]
    longest: int
    unused_tokens: list[str]
    sample_prompts: list[str]
    chat: dict[str, Any] | None


def cache_folder() -> Path:
    chosen = os.environ.get("LORAKIT_CACHE") or platformdirs.user_cache_dir("lorakit", appauthor=False)
    return Path(chosen).expanduser().absolute()


def cached(
    sources: Sequence[Source], settings: object, write: Callable[[Path], Summary]
) -> tuple[Path, Summary]:
    """The file that `write` makes, from the cache if it is there. Of two processes, one writes, one waits."""
    folder = cache_folder() / "data"
    try:
        stamps = _stamps(sources)
        path = folder / f"{_key(sources, settings)}.arrow"
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # The ids spell out private text.
        with FileLock(path.with_suffix(".lock")):
            if summary := _intact_summary(path):
                return path, summary
            partial = path.with_suffix(".partial")
            try:
                summary = write(partial)
                if _stamps(sources) != stamps:
                    raise UserError(f"{sources[0].name}: the data changed while it was read. Run again.")
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            # Written last, so an entry that has it is whole.
            sealed = json.dumps({"digest": _digest(path), **asdict(summary)})
            path.with_suffix(".json").write_text(sealed, encoding="utf-8")
            return path, summary
    except OSError as error:
        raise UserError(
            f"{error.filename or folder}: the data cannot be cached ({error.strerror or error}). "
            "Free some space, or set LORAKIT_CACHE to a folder that you can write to."
        ) from None


def _intact_summary(path: Path) -> Summary | None:
    try:
        sealed = dict(json.loads(path.with_suffix(".json").read_bytes()))
        return Summary(**sealed) if sealed.pop("digest") == _digest(path) else None
    except (FileNotFoundError, KeyError, ValueError, TypeError):
        return None


def _key(sources: Sequence[Source], settings: object) -> str:
    parts = [
        # With the code in the key, no change to a reader can meet an entry from before it.
        [tokenizers.__version__, *map(_digest, sorted(Path(__file__).parents[1].rglob("*.py")))],
        settings,
        [[source.name, *map(_digest, source.files)] for source in sources],
        # In an export, the folders say which files make up a chat.
        [source.members for source in sources if isinstance(source, ChatExport)],
    ]
    return hashlib.sha256(json.dumps(parts, default=asdict).encode()).hexdigest()[:32]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamps(sources: Sequence[Source]) -> list[tuple[int, int]]:
    stats = [path.stat() for source in sources for path in source.files]
    return [(stat.st_size, stat.st_mtime_ns) for stat in stats]
