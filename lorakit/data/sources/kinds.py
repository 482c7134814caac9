"""The kinds of file that hold data. To add one, write its reader and give it a line in KINDS."""

from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any, NamedTuple

from lorakit.data.records import Row
from lorakit.data.sources.tables import read_csv
from lorakit.data.tally import Tally
from lorakit.recipe import DataSection
from lorakit.system.text_file import TextFile

Reader = Callable[[TextFile, DataSection, Tally], Iterator[Row]]


def _lazy(module: str, name: str) -> Callable[..., Any]:
    """A reader is imported only when a file needs it."""
    return lambda *arguments: getattr(import_module(f"lorakit.data.sources.{module}"), name)(*arguments)


read_json = _lazy("json", "read_json")


class Kind(NamedTuple):
    suffixes: tuple[str, ...]
    """Files with these are taken from a folder."""
    rows: Reader | None = None
    text: Callable[[TextFile, Tally], str] | None = None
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


def suffix_of(path: PurePath) -> str:
    return PurePath(path.name.lower().removesuffix(".gz")).suffix


def kinds_by_suffix(data: DataSection) -> dict[str, Kind]:
    return {suffix: kind for kind in KINDS for suffix in kind.suffixes}


def kind_of(file: TextFile, data: DataSection) -> Kind:
    by_content = (kind for kind in KINDS if file.start.startswith(kind.magic))
    return next(by_content, kinds_by_suffix(data).get(suffix_of(file.path), PLAIN_TEXT))


def folder_suffixes(data: DataSection) -> dict[str, str | None]:
    return {suffix: kind.missing for suffix, kind in kinds_by_suffix(data).items()}
