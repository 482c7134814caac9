"""Text files as people save them: any encoding, any line ends, gzipped or not. And the limits on input."""

import codecs
import gzip
import io
import itertools
import logging
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from lorakit.errors import UserError

logger = logging.getLogger(__name__)

Notify = Callable[[str], None]

MAX_RECORD_CHARACTERS = 10_000_000
MAX_WHOLE_BYTES = 2**28
"""For what cannot be streamed, such as a web page."""
MAX_PACKING_RATIO = 200  # Prose shrinks about 3 times, repetitive JSON about 30.
CHUNK_SIZE = 2**20
HEAD_CHARACTERS = 200_000

# The little-endian mark of UTF-32 begins with that of UTF-16, so it comes first.
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive, or an Excel or Word file",
    b"\xd0\xcf\x11\xe0": "an old or locked Excel or Word file",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
}
_CODE_PAGES = ["gb18030", *(f"cp{page}" for page in (*range(1250, 1258), 874, 932, 949, 950))]
_WESTERN_BONUS = 0.03  # English with one accent, as in "naïve", scores about the same in many code pages.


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

    @property
    def start(self) -> bytes:
        return _first_chunk(self)

    @property
    def head(self) -> str:
        """The start of the text, by which its kind is known."""
        stream = io.TextIOWrapper(io.BytesIO(self.start), self.encoding, "replace")
        return stream.read(HEAD_CHARACTERS).lstrip("\ufeff")

    @cached_property
    def encoding(self) -> str:
        """What a byte-order mark or the user declares, else UTF-8 if the file is that, else a guess."""
        declared = next((name for bom, name in _BOMS.items() if self.start.startswith(bom)), None)
        declared = declared or self.given_encoding
        guess = None if declared else _utf16_without_bom(self.start)
        self._refuse_binary(declared or guess or "latin-1")
        if declared:
            return declared
        sample = self.start if guess else self.non_utf8_sample()
        if not sample:
            return "utf-8"
        guess = guess or _code_page(sample)
        shown = " ".join(sample.decode(guess, "ignore").split())[:60]
        self.notify(
            f'{self.name} is not UTF-8, and was read as {guess}: "{shown}". '
            "If that looks wrong, save it as UTF-8 or, for data, set data.encoding."
        )
        return guess

    def non_utf8_sample(self) -> bytes:
        """Passages with accents, the first of which may lie deep in the file. Nothing if they are UTF-8."""
        chunks = (chunk for chunk in stream_bytes(self.path) if not chunk.isascii())
        lines = (line for chunk in chunks for line in chunk.splitlines() if not line.isascii())
        sample = b"\n".join(map(_from_first_accent, itertools.islice(lines, 200)))
        # UTF-8 with a damaged byte is still UTF-8: a code page would garble the rest.
        text = sample.decode("utf-8", "replace")
        damaged = text.count("\ufffd") - sample.count("\ufffd".encode())
        return b"" if len(re.findall(r"[^\x00-\x7f]", text)) >= 2 * damaged else sample

    def text(self) -> Iterator[str]:
        """The text in chunks, with \\n for every line end."""
        with self._open() as stream:
            if first := stream.read(CHUNK_SIZE).lstrip("\ufeff"):
                yield first
            yield from iter(lambda: stream.read(CHUNK_SIZE), "")

    def lines(self) -> Iterator[str]:
        with self._open() as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARACTERS + 2), ""), 1):
                if len(line) > MAX_RECORD_CHARACTERS + 1:
                    raise UserError(
                        f"{self.path}, line {number}: longer than the limit of {MAX_RECORD_CHARACTERS:,} "
                        "characters. Running text has no such limit: use a .txt file and data.format: text."
                    )
                yield line.lstrip("\ufeff")  # Files joined end to end keep their byte-order marks.

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        with open_bytes(self.path) as binary, io.TextIOWrapper(binary, self.encoding) as stream:
            try:
                yield stream
            except UnicodeDecodeError as error:
                line = self._line_at(binary.tell() - len(error.object) + error.start)
                raise UserError(
                    f"{self.path}, line {line}: byte 0x{error.object[error.start]:02x} is not valid "
                    f"{error.encoding}. Mend that line, or save the file as UTF-8. For data, data.encoding "
                    "names the encoding."
                ) from None

    def _line_at(self, offset: int) -> int:
        chunks = zip(range(offset, 0, -CHUNK_SIZE), stream_bytes(self.path), strict=False)
        return 1 + sum(chunk.count(b"\n", 0, left) for left, chunk in chunks)

    def _refuse_binary(self, encoding: str) -> None:
        try:
            text = io.TextIOWrapper(io.BytesIO(self.start), encoding, "replace").read()
        except LookupError:
            raise UserError(f"{encoding!r} is not an encoding. Use a name such as utf-8 or cp1252.") from None
        except UnicodeError as error:
            raise UserError(f"{self.path}: not {encoding} ({error}). Save the file as UTF-8.") from None
        kind = next((kind for magic, kind in _NOT_TEXT.items() if self.start.startswith(magic)), None)
        # Scraped text has a stray zero byte now and then; compressed data has one in 256.
        if kind or text.count("\0") > max(2, len(text) / 1000):
            raise UserError(
                f"{self.path}: this is {kind or 'binary data'}, not text. Save it as plain text or CSV, "
                "or, for data, as .xlsx or .docx."
            )


def read_text(path: Path, *, max_bytes: int, notify: Notify = logger.info) -> str:
    """A small file whole, with \\n for every line end."""
    refuse_larger(path, max_bytes)
    return "".join(TextFile(path, notify=notify).text())


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The file's content, unpacked if it is gzip. What goes wrong in reading it becomes a UserError."""
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path}: this is a folder, pipe or device. Name a file.")
        with path.open("rb") as file:
            is_gzip = file.peek(2)[:2] == b"\x1f\x8b"
            yield cast(BinaryIO, _LimitedGzip(str(path), "rb", fileobj=file)) if is_gzip else file
    except FileNotFoundError:
        raise UserError(f"{path}: no such file. Check the path.") from None
    except (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: the packed file is damaged ({error}). Pack or download it again.") from None
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Check its path and rights.") from None


def stream_bytes(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        yield from iter(lambda: file.read(CHUNK_SIZE), b"")


def refuse_larger(path: Path, max_bytes: int = MAX_WHOLE_BYTES) -> None:
    if any(total > max_bytes for total in itertools.accumulate(map(len, stream_bytes(path)))):
        raise UserError(f"{path}: larger than the limit of {max_bytes:,} bytes. Is it the file you meant?")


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

    read1 = read


@lru_cache(maxsize=4)  # If each file kept its own, a folder of small files would be in memory whole.
def _first_chunk(file: TextFile) -> bytes:
    return next(stream_bytes(file.path), b"")


def _utf16_without_bom(start: bytes) -> str | None:
    """Every ASCII character has a zero byte, always on the same side. chardet misses that in short files."""
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) < max(2, len(start) / 20, 10 * min(even, odd)):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"


def _from_first_accent(line: bytes) -> bytes:
    start = max(0, len(line) - len(line.lstrip(bytes(range(128)))) - 100)
    passage = line[start : start + 2000]
    # Ending at a space keeps a two-byte character whole.
    return passage if len(passage) < 2000 else passage.rpartition(b" ")[0] or passage


def _code_page(sample: bytes) -> str:
    import chardet

    text = re.sub(rb"[\0-\x08\x0e-\x1f]", b"", sample)  # chardet takes these for binary data.
    guesses = chardet.detect_all(
        text, ignore_threshold=True, include_encodings=_CODE_PAGES, compat_names=False
    )
    best = max(
        guesses, key=lambda guess: guess["confidence"] + _WESTERN_BONUS * (guess["encoding"] == "cp1252")
    )
    return best["encoding"] or "cp1252"
