"""Text files as people save them: any encoding, any line ends, gzipped or not."""

import codecs
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from lorakit.errors import UserError

Notify = Callable[[str], None]

CHUNK_BYTES = 2**20
HEAD_CHARACTERS = 200_000
MAX_RECORD_CHARACTERS = 10_000_000
MAX_GZIP_RATIO = 200  # Prose shrinks about 3 times, repetitive JSON about 30.
GZIP_GRACE_BYTES = 2**26

# The little-endian mark of UTF-32 begins with that of UTF-16, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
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


def _ignore(notice: str) -> None:
    pass


@dataclass(eq=False)
class TextFile:
    """A file whose start is read once, however many want to see what kind of file it is."""

    path: Path
    given_encoding: str | None = None
    notify: Notify = _ignore
    """Is told when the encoding is a guess."""

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def start(self) -> bytes:
        return _first_chunk(self)

    @property
    def head(self) -> str:
        """The start of the text."""
        return next(_decoded([self.start], self.path, self.encoding), "")[:HEAD_CHARACTERS]

    @cached_property
    def encoding(self) -> str:
        """What a mark or the user declares, else UTF-8 if the whole file is that, else an announced guess."""
        if declared := _marked_encoding(self.start) or self.given_encoding:
            return declared
        sample = self.start
        if not (guess := _unmarked_utf16(sample)):
            _refuse_binary(self.path, sample, sample.decode("latin-1"))
            if self.is_utf8():
                return "utf-8"
            sample = _non_ascii_passages(self._chunks())
            if _is_damaged_utf8(sample):
                return "utf-8"  # A code page would garble the rest, so let decoding name the line.
            guess = _code_page(sample)
        shown = " ".join(sample.decode(guess, "ignore").split())[:60]
        self.notify(
            f'{self.name} is not UTF-8, and was read as {guess}: "{shown}". '
            "If that looks wrong, save it as UTF-8 or, for data, set data.encoding."
        )
        return guess

    def is_utf8(self) -> bool:
        try:
            for _ in codecs.iterdecode(self._chunks(), "utf-8"):
                pass
        except UnicodeDecodeError:
            return False
        return True

    def text(self) -> Iterator[str]:
        return stream_text(self.path, self.encoding)

    def lines(self) -> Iterator[str]:
        return stream_lines(self.path, self.encoding)

    def _chunks(self) -> Iterable[bytes]:
        return [self.start] if len(self.start) < CHUNK_BYTES else stream_bytes(self.path)


@lru_cache(maxsize=4)  # If each file kept its own, a folder of small files would be in memory whole.
def _first_chunk(file: TextFile) -> bytes:
    return next(stream_bytes(file.path), b"")


def read_text(path: Path, *, encoding: str | None = None, max_bytes: int, notify: Notify = _ignore) -> str:
    """A small file whole, with \\n for every line end. Guesses are told to `notify`."""
    refuse_larger(path, max_bytes)
    return "".join(TextFile(path, encoding, notify).text())


def refuse_larger(path: Path, max_bytes: int) -> None:
    if any(total > max_bytes for total in itertools.accumulate(map(len, stream_bytes(path)))):
        raise UserError(f"{path}: larger than the limit of {max_bytes:,} bytes. Is it the file you meant?")


def stream_bytes(path: Path) -> Iterator[bytes]:
    """The file's content in chunks, unpacked if it is gzip."""
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path}: this is a folder, pipe or device. Name a file.")
        with path.open("rb") as file:
            content = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            while chunk := content.read(CHUNK_BYTES):
                if content.tell() > max(GZIP_GRACE_BYTES, MAX_GZIP_RATIO * file.tell()):
                    raise UserError(
                        f"{path}: unpacks to more than {MAX_GZIP_RATIO} times its size. "
                        "If it really is text, unpack it first."
                    )
                yield chunk
    except FileNotFoundError:
        raise UserError(f"{path}: no such file. Check the path.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: the gzip file is damaged ({error}). Pack or download it again.") from None
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Check its path and rights.") from None


def stream_text(path: Path, encoding: str) -> Iterator[str]:
    """The text in chunks, with \\n for every line end. A byte-order mark outranks `encoding`."""
    return _decoded(stream_bytes(path), path, encoding)


def stream_lines(path: Path, encoding: str) -> Iterator[str]:
    """Each line with its \\n. Unlike str.splitlines, a form feed or U+2028 ends no line."""
    count, rest = 0, ""
    for chunk in stream_text(path, encoding):
        parts = (rest + chunk).split("\n")
        if len(parts[0]) > MAX_RECORD_CHARACTERS:
            raise UserError(
                f"{path}, line {count + 1}: longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
                "Running text has no such limit: use a .txt file and data.format: text."
            )
        rest = parts.pop()
        count += len(parts)
        # Files joined end to end keep their byte-order marks.
        yield from (part.removeprefix("\ufeff") + "\n" for part in parts)
    if rest:
        yield rest


def _decoded(chunks: Iterable[bytes], path: Path, encoding: str) -> Iterator[str]:
    chunks = iter(chunks)
    head = next(chunks, b"")
    encoding = _marked_encoding(head) or encoding
    try:
        "".encode(encoding)  # Also refuses codecs that are not for text, such as zip.
    except (LookupError, ValueError):
        raise UserError(f"{encoding!r} is not an encoding. Use a name such as utf-8 or cp1252.") from None
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for index, chunk in enumerate(itertools.chain([head], chunks, [b""])):
        try:
            text = newlines.decode(decoder.decode(chunk, final=not chunk), final=not chunk)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            line += newlines.decode(before, final=True).count("\n")
            raise UserError(
                f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {encoding}. "
                "Mend that line, or save the file as UTF-8. For data, data.encoding names the encoding."
            ) from None
        except UnicodeError as error:
            raise UserError(f"{path}: not {encoding} ({error}). Save the file as UTF-8.") from None
        if index == 0:
            _refuse_binary(path, head, text)
            text = text.lstrip("\ufeff")
        line += text.count("\n")
        if text:
            yield text


def _marked_encoding(head: bytes) -> str | None:
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)


def _unmarked_utf16(head: bytes) -> str | None:
    """Every ASCII character has a zero byte, always on the same side. chardet misses that in short files."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) < max(2, len(head) / 20, 10 * min(even, odd)):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"


def _refuse_binary(path: Path, head: bytes, text: str) -> None:
    kind = next((kind for magic, kind in _NOT_TEXT.items() if head.startswith(magic)), None)
    # Scraped text has a stray zero byte now and then; compressed data has one in 256.
    if kind or text.count("\0") > max(2, len(text) / 1000):
        raise UserError(
            f"{path}: this is {kind or 'binary data'}, not text. Save it as plain text or CSV, "
            "or, for data, as .xlsx or .docx."
        )


def _is_damaged_utf8(sample: bytes) -> bool:
    text = sample.decode("utf-8", "replace")
    return len(re.findall(r"[^\x00-\x7f\ufffd]", text)) >= text.count("\ufffd")


def _non_ascii_passages(chunks: Iterable[bytes]) -> bytes:
    """Only these tell encodings apart, and the first may lie deep in the file."""
    lines = (line for chunk in chunks if not chunk.isascii() for line in chunk.splitlines())
    passages = (_from_first_non_ascii(line) for line in lines if not line.isascii())
    return b"\n".join(itertools.islice(passages, 200))


def _from_first_non_ascii(line: bytes) -> bytes:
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
    best = max(guesses, key=lambda each: each["confidence"] + _WESTERN_BONUS * (each["encoding"] == "cp1252"))
    return best["encoding"] or "cp1252"
