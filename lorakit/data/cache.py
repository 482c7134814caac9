"""Tokenized data on disk, found again by its content, tokenizer and settings."""

import hashlib
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import tokenizers
from filelock import FileLock

from lorakit.data.encoder import Encoder, Keyed
from lorakit.data.sources.opening import ChatExport, Source
from lorakit.data.store import Examples, write_examples
from lorakit.data.tally import Tally
from lorakit.data.template import Template
from lorakit.errors import UserError
from lorakit.recipe.keys import DataSection


@dataclass(frozen=True)
class Summary:
    """What tokenizing found out. It is written last, so an entry that has one is complete."""

    digest: str
    dropped: dict[str, int]
    notices: list[str]
    longest: int
    unused_tokens: list[str]
    chat: dict[str, Any] = field(default_factory=dict)


def cache_folder() -> Path:
    if chosen := os.environ.get("LORAKIT_CACHE"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local") / "lorakit" / "Cache"
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "lorakit"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lorakit"


def tokenized(
    sources: Sequence[Source], data: DataSection, template: Template, max_length: int
) -> tuple[Examples, Summary]:
    """The examples of text, lines or pairs."""
    encoder = Encoder(template, data, max_length, Tally())
    examples = (each for source in sources for each in encoder.examples(source))
    return cached(sources, data, template, max_length, lambda path: write_entry(path, examples, encoder))


def cached(
    sources: Sequence[Source],
    data: DataSection,
    template: Template,
    settings: object,
    write: Callable[[Path], Summary],
) -> tuple[Examples, Summary]:
    """What `write` makes, from the cache if it is there. Of two processes, one writes and one waits."""
    folder = cache_folder() / "data"
    try:
        stamps = _stamps(sources)
        path = folder / f"{_key(sources, data, template, settings)}.arrow"
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # The ids spell out private text.
        with FileLock(path.with_suffix(".lock")):
            if (summary := _intact_summary(path)) is None:
                summary = write(path)
                if _stamps(sources) != stamps:
                    raise UserError(f"{sources[0].name}: the data changed while it was read. Run again.")
                path.with_suffix(".json").write_text(json.dumps(asdict(summary)), encoding="utf-8")
            return Examples(path), summary
    except OSError as error:
        raise UserError(
            f"{error.filename or folder}: the data cannot be cached ({error.strerror or error}). "
            "Free some space, or set LORAKIT_CACHE to a folder that you can write to."
        ) from None


def write_entry(path: Path, examples: Iterable[Keyed], encoder: Encoder) -> Summary:
    template, tally = encoder.template, encoder.tally
    partial = path.with_suffix(".partial")
    try:
        seen = set(write_examples(partial, examples))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    unused = [token for token in template.layout.tokens if template.codec.added_ids.get(token) not in seen]
    return Summary(_digest(path), dict(+Counter(tally.dropped)), tally.notices(), encoder.longest, unused)


def _intact_summary(path: Path) -> Summary | None:
    try:
        summary = Summary(**json.loads(path.with_suffix(".json").read_bytes()))
        return summary if summary.digest == _digest(path) else None
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _key(sources: Sequence[Source], data: DataSection, template: Template, settings: object) -> str:
    codec = template.codec
    parts = [
        # With the code in the key, no change to a reader can meet an entry from before it.
        [_digest(module) for module in _code()],
        [tokenizers.__version__, codec.digest, codec.start_id, codec.end_id, codec.expects_start],
        [asdict(template.layout), settings],
        {key: value for key, value in asdict(data).items() if key not in ("train", "eval", "eval_fraction")},
        [[source.name, *map(_digest, source.files)] for source in sources],
        # In an export, the folders say which files make up a chat.
        [source.members for source in sources if isinstance(source, ChatExport)],
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _code() -> list[Path]:
    here = Path(__file__).parent
    return sorted(here.parent.rglob("*.py"))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamps(sources: Sequence[Source]) -> list[tuple[int, int]]:
    stats = [path.stat() for source in sources for path in source.files]
    return [(stat.st_size, stat.st_mtime_ns) for stat in stats]
