"""The text files of an export, whether they lie loose, in a folder or in a zip."""

import io
import operator
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import cast

from lorakit.errors import UserError
from lorakit.system.file_names import natural_order
from lorakit.system.ledger import without_output
from lorakit.system.text_file import GZIP_GRACE_BYTES, MAX_GZIP_RATIO, Notify, TextFile

MAX_MEMBERS = 200_000
MAX_TEXT_BYTES = 4 * 2**30
MAX_ZIP_DEPTH = 2
MAX_INNER_ZIP_BYTES = 256 * 2**20  # These are held in memory, because reading a zip needs to seek.
HEAD_CHARACTERS = 2**16

_SUFFIXES = (".txt", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".log", ".gz", ".zip")
_HIDDEN = re.compile(r"(^|/)(\.[^./]|__MACOSX/)")


@dataclass(eq=False)
class ExportFile(TextFile):
    """For a zip's member the path is a zipfile.Path, which opens like any other."""

    by_name: dict[str, list["ExportFile"]] = field(default_factory=dict, repr=False)
    """All files of the same export."""
    attachments: set[str] = field(default_factory=set)
    """Once it is read: the names of the files beside it that were sent in its chat."""

    @cached_property
    def place(self) -> PurePosixPath:
        """The path with forward slashes. Zips made on Windows may have the other kind."""
        return PurePosixPath(str(self.path).replace("\\", "/"))

    @property
    def head(self) -> str:
        return super().head[:HEAD_CHARACTERS]

    def nearest(self, name: str) -> "ExportFile | None":
        """The export's file of that name. Of several, the one whose path is most like this one's."""
        return max(
            self.by_name.get(name, []),
            key=lambda other: list(map(operator.eq, other.place.parts, self.place.parts)),
            default=None,
        )


@contextmanager
def open_files(source: Path, encoding: str | None, notify: Notify) -> Iterator[list[ExportFile]]:
    """Nothing is unpacked to disk: zips stay open while the files are in use."""
    with ExitStack() as stack:
        paths: list[Path] = []
        for path in export_files(source):
            paths += _Archive(path, stack, notify).members() if _is_zip(path) else [path]
        by_name: defaultdict[str, list[ExportFile]] = defaultdict(list)
        files = [ExportFile(path, encoding, notify, by_name) for path in paths]
        for file in files:
            by_name[file.place.name].append(file)
        try:
            yield files
        except zipfile.BadZipFile as error:
            raise _damaged(source, error) from None


def export_files(source: Path) -> list[Path]:
    """What is read of an export on disk: a folder's text files and zips, but not its media."""
    if not source.is_dir():
        return [source]
    return [path for path in visible_files(source) if _may_be_text(path.name)]


def visible_files(folder: Path) -> list[Path]:
    paths = without_output(folder.rglob("*"), folder)
    found = (path for path in paths if not _HIDDEN.search(path.relative_to(folder).as_posix()))
    return sorted((path for path in found if path.is_file()), key=lambda path: natural_order(path.as_posix()))


def _may_be_text(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not _HIDDEN.search(name)


def _is_zip(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    except OSError:
        return False  # Reading it as text gives the error.


def _damaged(source: Path, error: Exception) -> UserError:
    return UserError(f"{source}: the zip is damaged or incomplete ({error}). Download or export it again.")


class _Archive:
    """A zip on disk, with one set of limits for it and the zips inside it."""

    def __init__(self, path: Path, stack: ExitStack, notify: Notify) -> None:
        self.path, self.stack, self.notify = path, stack, notify
        self.member_count = self.text_bytes = self.inner_zip_bytes = 0
        self.max_text_bytes = min(MAX_TEXT_BYTES, max(GZIP_GRACE_BYTES, MAX_GZIP_RATIO * path.stat().st_size))

    def members(self) -> list[Path]:
        try:
            return list(self._walk(zipfile.ZipFile(self.path), depth=1))
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError) as error:
            raise _damaged(self.path, error) from None

    def _walk(self, archive: zipfile.ZipFile, depth: int) -> Iterator[Path]:
        self.stack.enter_context(archive)
        self.member_count += len(archive.infolist())
        if self.member_count > MAX_MEMBERS:
            raise self._refusal(f"has more than {MAX_MEMBERS:,} files")
        for name in sorted(filter(_may_be_text, set(archive.namelist())), key=natural_order):
            member, info = zipfile.Path(archive, name), archive.getinfo(name)
            if info.flag_bits & 1:
                raise self._refusal("is protected by a password")
            # For these two methods zipfile never yields more than the size that a member declares.
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise self._refusal("is packed with another method than deflate")
            if name.lower().endswith(".zip"):
                yield from self._walk_inner(member, info.file_size, depth + 1)
                continue
            self.text_bytes += info.file_size
            if self.text_bytes > self.max_text_bytes:
                raise self._refusal(f"unpacks to more than {self.max_text_bytes:,} bytes of text")
            yield cast(Path, member)

    def _walk_inner(self, member: zipfile.Path, size: int, depth: int) -> Iterator[Path]:
        """One that cannot be opened may be a mere attachment, so it does not stop the reading."""
        if depth > MAX_ZIP_DEPTH or self.inner_zip_bytes + size > MAX_INNER_ZIP_BYTES:
            self.notify(f"{member} was not opened: too deep or too large. If it holds chats, unpack it.")
            return
        self.inner_zip_bytes += size
        try:
            with member.open("rb") as packed:
                inner = zipfile.ZipFile(io.BytesIO(packed.read(size)))
        except zipfile.BadZipFile:
            self.notify(f"{member} was not opened: it is damaged.")
            return
        inner.filename = str(member)
        yield from self._walk(inner, depth)

    def _refusal(self, problem: str) -> UserError:
        return UserError(f"{self.path}: the zip {problem}. Unpack it yourself, and name the chats' folder.")
