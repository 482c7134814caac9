"""Text files as people save them: any encoding, any line ends, gzipped or not. And the limits on input."""

import codecs
import gzip
import io
import logging
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from lorakit.errors import UserError

logger = logging.getLogger(__name__)

Notify = Callable[[str], None]

MAX_RECORD_CHARACTERS = 10_000_000
MAX_WHOLE_BYTES = 2**28  # For what cannot be streamed, such as a web page.
MAX_PACKING_RATIO = 200  # Prose shrinks about 3 times, repetitive JSON about 30.
CHUNK_SIZE = 2**20
HEAD_CHARACTERS = 200_000

_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_UNICODE = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030"]
_CODE_PAGES = [f"cp{page}" for page in (*range(1250, 1258), 874, 932, 949, 950)]
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-", b"{\\rtf")


@dataclass(eq=False)
class TextFile:
    path: Path
    """A zip's member is a zipfile.Path, which opens like any other."""
    given_encoding: str | None = None
    notify: Notify = lambda notice: None
    """Is told when the encoding is a guess."""

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def start(self) -> bytes:
        """Enough to tell a binary format by."""
        with open_bytes(self.path) as binary:
            return binary.read(8)

    @property
    def head(self) -> str:
        """The start of the text, by which its kind is known."""
        return _head(self)

    @cached_property
    def encoding(self) -> str:
        """What a byte-order mark or the user declares, else UTF-8 if the file is that, else a guess."""
        has_bom = self.start.startswith(_BOMS)
        if self.given_encoding and not has_bom:
            return self.given_encoding
        with open_bytes(self.path) as binary:  # The first accent may lie deep in the file.
            chunks = iter(lambda: binary.read(CHUNK_SIZE) + binary.readline(CHUNK_SIZE), b"")
            sample = next((chunk for chunk in chunks if not chunk.isascii() or b"\0" in chunk), b"")
        if self.start.startswith(codecs.BOM_UTF8) or (not has_bom and _is_utf8(sample)):
            return "utf-8"

        import chardet

        known = _UNICODE + _CODE_PAGES
        found = chardet.detect(sample, max_bytes=len(sample), include_encodings=known, compat_names=False)
        if not (guess := found["encoding"]):
            raise _not_text(self.path)
        if not has_bom:
            lines = sample.decode(guess, "ignore").splitlines()
            shown = next((line for line in lines if not line.isascii()), lines[0])
            self.notify(
                f'{self.name} is not UTF-8, and was read as {guess}: "{shown[:100]}". '
                "If that looks wrong, save it as UTF-8 or, for data, set data.encoding."
            )
        return guess

    def text(self) -> Iterator[str]:
        """The text in chunks, with \\n for every line end."""
        with self.open() as stream:
            if first := stream.read(CHUNK_SIZE).lstrip("\ufeff"):
                yield first
            yield from iter(lambda: stream.read(CHUNK_SIZE), "")

    def lines(self, newline: str | None = None) -> Iterator[str]:
        """With newline="", each keeps its own line end."""
        with self.open(newline=newline) as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARACTERS + 2), ""), 1):
                if len(line) > MAX_RECORD_CHARACTERS + 1:
                    raise UserError(
                        f"{self.path}, line {number}: longer than the limit of {MAX_RECORD_CHARACTERS:,} "
                        "characters. Running text has no such limit: use a .txt file and data.format: text."
                    )
                yield line.lstrip("\ufeff")  # Files joined end to end keep their byte-order marks.

    def read(self, max_size: int = MAX_WHOLE_BYTES) -> str:
        whole = io.StringIO()
        for chunk in self.text():
            whole.write(chunk)
            refuse_larger(self.path, whole.tell(), max_size)
        return whole.getvalue()

    @contextmanager
    def open(self, **options: Any) -> Iterator[TextIO]:
        if self.start.startswith(_NOT_TEXT):
            raise _not_text(self.path)
        with open_bytes(self.path) as binary:
            try:
                stream = io.TextIOWrapper(binary, self.encoding, **options)
            except LookupError:
                raise UserError(f"{self.encoding!r} is not an encoding. Name one such as cp1252.") from None
            try:
                yield stream
            except UnicodeError as error:
                raise UserError(
                    f"{self.path}{_place(error, binary)}: not valid {self.encoding}. Mend it, or save the "
                    "file as UTF-8. For data, data.encoding names the encoding."
                ) from None


def read_text(path: Path, *, max_bytes: int, notify: Notify = logger.info) -> str:
    """A small file whole, with \\n for every line end."""
    return TextFile(path, notify=notify).read(max_bytes)


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The file's content, unpacked if it is gzip. What goes wrong in reading it becomes a UserError."""
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path}: this is a folder, pipe or device. Name a file.")
        with path.open("rb") as file:
            is_gzip = file.peek(2)[:2] == b"\x1f\x8b"
            yield io.BufferedReader(_LimitedGzip(str(path), "rb", fileobj=file)) if is_gzip else file
    except FileNotFoundError:
        raise UserError(f"{path}: no such file. Check the path.") from None
    except (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: the packed file is damaged ({error}). Pack or download it again.") from None
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Check its path and rights.") from None


def refuse_larger(path: Path, size: int, max_size: int = MAX_WHOLE_BYTES) -> None:
    if size > max_size:
        raise UserError(
            f"{path}: its content passes the limit of {max_size:,} bytes. Is it the file you meant? "
            "Data of any size can be saved as CSV, JSON Lines or plain text."
        )


def refuse_bomb(path: Path | str, packed_bytes: int, unpacked_bytes: int) -> None:
    """The one rule for gzip, zip and Parquet. Up to 64 MiB, any ratio is harmless."""
    if unpacked_bytes > max(2**26, MAX_PACKING_RATIO * packed_bytes):
        raise UserError(
            f"{path}: unpacks to more than {MAX_PACKING_RATIO} times its size. "
            "If it is the data that you meant, save it without compression."
        )


class _LimitedGzip(gzip.GzipFile):
    fileobj: Any

    def read(self, size: int | None = -1) -> bytes:
        refuse_bomb(self.name, self.fileobj.tell(), self.tell())
        return super().read(size)


@lru_cache(maxsize=4)  # If each file kept its own, a folder of small files would be in memory whole.
def _head(file: TextFile) -> str:
    with file.open(errors="replace") as stream:
        return stream.read(HEAD_CHARACTERS).lstrip("\ufeff")


def _is_utf8(sample: bytes) -> bool:
    """Even with a damaged byte, for a code page would garble the rest. UTF-16 has many zero bytes."""
    text = sample.decode("utf-8", "ignore")
    sound, damaged = len(text) - len(text.encode("ascii", "ignore")), len(sample) - len(text.encode())
    return sound >= damaged and sample.count(0) <= max(2, len(sample) / 1000)


def _not_text(path: Path) -> UserError:
    return UserError(
        f"{path}: not plain text, but binary data, rich text, or an old or locked Excel or Word file. "
        "Save it as UTF-8 text or CSV, or, for data, as .xlsx or .docx."
    )


def _place(error: UnicodeError, binary: BinaryIO) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return ""
    offset = binary.tell() - len(error.object) + error.start
    binary.seek(0)
    line = 1 + sum(binary.read(min(left, CHUNK_SIZE)).count(b"\n") for left in range(offset, 0, -CHUNK_SIZE))
    return f", line {line}, byte 0x{error.object[error.start]:02x}"
