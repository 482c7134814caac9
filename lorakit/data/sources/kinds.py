"""The kinds of source: plain text, a table or a messenger's export. And the kinds of file that hold them.

To add a kind of file, write its reader and give it a line in KINDS.
"""

import io
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from lorakit.data.records import Row, Stats
from lorakit.data.sources.tables import read_csv
from lorakit.errors import UserError
from lorakit.recipe import DataSection
from lorakit.system.text_file import HEAD_CHARACTERS, TextFile

Reader = Callable[[TextFile, DataSection, Stats], Iterator[Row]]


def _lazy(module: str, name: str) -> Callable[..., Any]:
    """A reader is imported only when a file needs it."""
    return lambda *arguments: pkgutil.resolve_name(f"lorakit.data.sources.{module}:{name}")(*arguments)


read_json = _lazy("json", "read_json")


class Kind(NamedTuple):
    suffixes: tuple[str, ...]
    """Files with these are taken from a folder."""
    rows: Reader | None = None
    text: Callable[[TextFile, Stats], str] | None = None
    """A table has `rows` and a document has `text`. Plain text has neither."""
    is_binary: bool = False
    magic: tuple[bytes, ...] = ()
    """A file that starts like this is of this kind, whatever its name."""
    extra: str = ""
    modules: tuple[str, ...] = ()
    """What the reader imports from that extra."""

    @property
    def missing(self) -> str | None:
        """What to install, if anything."""
        if all(map(find_spec, self.modules)):
            return None
        return f'{self.suffixes[0]} files need an extra. Run: pip install "lorakit[{self.extra}]"'


PLAIN_TEXT = Kind((".txt", ".text", ".md"))
KINDS = [
    PLAIN_TEXT,
    Kind((".csv", ".tsv"), read_csv),
    Kind((".json", ".jsonl", ".ndjson"), read_json),
    Kind((".parquet",), _lazy("arrow", "read_parquet"), is_binary=True, magic=(b"PAR1\x15",)),
    Kind(
        (".xlsx", ".xlsm"),
        _lazy("office", "read_workbook"),
        is_binary=True,
        extra="excel",
        modules=("openpyxl",),
    ),
    Kind(
        (".pdf",),
        text=_lazy("office", "read_pdf"),
        is_binary=True,
        magic=(b"%PDF-",),
        extra="documents",
        modules=("pypdfium2",),
    ),
    Kind(
        (".docx",),
        text=_lazy("office", "read_word"),
        is_binary=True,
        extra="documents",
        modules=("mammoth", "inscriptis"),
    ),
    Kind(
        (".html", ".htm", ".xhtml"),
        text=_lazy("office", "read_html"),
        extra="documents",
        modules=("inscriptis",),
    ),
    Kind((".srt", ".vtt"), text=_lazy("office", "read_subtitles")),
]


CHATS = {
    "scrubber": "lorakit.chats.scrub:Scrubber",
    "recognise": "lorakit.chats.apps:recognise",
    "files": "lorakit.chats.apps:files",
    "read": "lorakit.chats.messenger:read",
    "settle": "lorakit.chats.messenger:settle",
    "scrub": "lorakit.chats.scrub:scrub",
    "count": "lorakit.chats.scrub:count",
}
"""All that data/ takes from chats/. Other data trains without that package."""


def chats(name: str, *, optional: bool = False) -> Any:
    if find_spec("lorakit.chats"):
        return pkgutil.resolve_name(CHATS[name])
    if not optional:
        raise UserError("People's messages and scrubbing need lorakit/chats, which is missing. Reinstall.")
    return None


def suffix_of(path: PurePath) -> str:
    return PurePath(path.name.lower().removesuffix(".gz")).suffix


def kinds_by_suffix() -> dict[str, Kind]:
    return {suffix: kind for kind in KINDS for suffix in kind.suffixes}


def kind_of(file: TextFile) -> Kind:
    by_content = (kind for kind in KINDS if file.start.startswith(kind.magic))
    return next(by_content, kinds_by_suffix().get(suffix_of(file.path), PLAIN_TEXT))


class PlainFile(TextFile):
    """Text without columns."""

    identity = ""

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,)

    @property
    def losses(self) -> Stats:
        """What the file holds besides its text."""
        return Stats()

    def rows(self, stats: Stats) -> Iterator[Row]:
        raise UserError(
            f"{self.path}: this format needs columns, and this is plain text. Use CSV or JSON Lines."
        )


@dataclass(eq=False)
class Document(PlainFile):
    """A file whose text has to be taken out of its markup."""

    extract: Callable[[TextFile, Stats], str] = field(kw_only=True)

    @property
    def head(self) -> str:
        return _extracted(self)[0][:HEAD_CHARACTERS]

    @property
    def losses(self) -> Stats:
        return _extracted(self)[1]

    def text(self) -> Iterator[str]:
        text = _extracted(self)[0]
        return (text[start : start + HEAD_CHARACTERS] for start in range(0, len(text), HEAD_CHARACTERS))

    def lines(self, newline: str | None = None) -> Iterator[str]:
        return io.StringIO(_extracted(self)[0])


@lru_cache(maxsize=1)  # If each kept its own, a folder of documents would be in memory whole.
def _extracted(document: Document) -> tuple[str, Stats]:
    stats = Stats()
    text = document.extract(TextFile(document.path, document.given_encoding, stats.remark), stats)
    return text.strip("\n") + "\n", stats


@dataclass(frozen=True)
class Table:
    """Anything with rows. It can be read more than once."""

    name: str
    files: tuple[Path, ...]
    """Where its content lies on disk."""
    rows: Callable[[Stats], Iterator[Row]]
    identity: str = ""
    """What tells it from other data, beyond its files' content."""

    @cached_property
    def first_row(self) -> Row | None:
        return next(self.rows(Stats()), None)


@dataclass(frozen=True)
class ChatExport:
    """A messenger's file, folder or zip. It is read whole, as its files refer to each other."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def files(self) -> tuple[Path, ...]:
        return tuple(chats("files")(self.path))

    @property
    def identity(self) -> str:
        """The folders say which files make up a chat."""
        return "\n".join(file.relative_to(self.path).as_posix() for file in self.files if file != self.path)


Source = PlainFile | Table | ChatExport
