"""Text files as people save them: any encoding, any line ends, gzipped or not."""

import codecs
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from lorakit.errors import UserError

Notify = Callable[[str], None]

CHUNK_BYTES = 2**20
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
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
}
_CODE_PAGES = [f"cp{page}" for page in (1252, 1250, 1251, 1253, 1254, 1255, 1256, 1257, 874, 932, 949, 950)]


def read_text(
    path: Path, *, encoding: str | None = None, max_bytes: int, notify: Notify | None = None
) -> str:
    """A small file whole, with \\n for every line end. Guesses are told to `notify`."""
    if any(total > max_bytes for total in itertools.accumulate(map(len, stream_bytes(path)))):
        raise UserError(f"{path}: larger than the limit of {max_bytes:,} bytes. Is it the file you meant?")
    return "".join(stream_text(path, encoding or detect_encoding(path, notify)))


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
    chunks = stream_bytes(path)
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


def detect_encoding(path: Path, notify: Notify | None = None) -> str:
    """The encoding that a mark declares, else UTF-8 if the whole file is that, else an announced guess."""
    head = next(stream_bytes(path), b"")
    if marked := _marked_encoding(head):
        return marked
    if guess := _unmarked_utf16(head):
        sample = head[:200]
    else:
        _refuse_binary(path, head, head.decode("latin-1"))
        if _is_utf8(path):
            return "utf-8"
        sample = _non_ascii_passages(path)
        guess = _code_page(path, sample)
    if notify and guess != "utf-8":
        shown = " ".join(sample.decode(guess, "ignore").split())[:60]
        notify(
            f'{path.name} is not UTF-8, and was read as {guess}: "{shown}". '
            "If that looks wrong, save it as UTF-8 or, for data, set data.encoding."
        )
    return guess


def _marked_encoding(head: bytes) -> str | None:
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)


def _unmarked_utf16(head: bytes) -> str | None:
    """In UTF-16 every ASCII character has a zero byte, always on the same side."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) < max(2, len(head) / 20, 10 * min(even, odd)):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"


def _refuse_binary(path: Path, head: bytes, text: str) -> None:
    kind = next((kind for magic, kind in _NOT_TEXT.items() if head.startswith(magic)), None)
    # Scraped text has a stray zero byte now and then; compressed data has one in 256.
    if kind or text.count("\0") > max(2, len(text) / 1000):
        raise UserError(f"{path}: this is {kind or 'binary data'}, not text. Save it as plain text or CSV.")


def _is_utf8(path: Path) -> bool:
    try:
        for _ in codecs.iterdecode(stream_bytes(path), "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


def _non_ascii_passages(path: Path) -> bytes:
    """Only these tell encodings apart, and the first may lie deep in the file."""
    lines = (line for chunk in stream_bytes(path) if not chunk.isascii() for line in chunk.splitlines())
    telling = (line for line in lines if not line.isascii())
    return b"\n".join(itertools.islice(map(_from_first_non_ascii, telling), 200))


def _from_first_non_ascii(line: bytes) -> bytes:
    start = max(0, len(line) - len(line.lstrip(bytes(range(128)))) - 30)
    passage = line[start : start + 2000]
    # Ending at a space keeps a two-byte character whole.
    return passage if len(passage) < 2000 else passage.rpartition(b" ")[0] or passage


def _code_page(path: Path, sample: bytes) -> str:
    as_utf8 = sample.decode("utf-8", "replace")
    broken = as_utf8.count("\ufffd")
    if len(re.findall(r"[^\x00-\x7f\ufffd]", as_utf8)) >= broken:
        return "utf-8"  # Damaged UTF-8: a code page would garble the rest, so let decoding name the line.

    # Latin scripts have a few accents among ASCII letters, and on so little, statistics often misjudge.
    western = sample.decode("cp1252", "replace")
    if not re.search(r"[À-ÿ]{4}|[^\x00-\x7f]{6}", western):
        if re.search(r"[a-z][³¹¿][a-z]|øí|ìl[aio]", western):  # Polish and Czech, as cp1252 shows them.
            return "cp1250"
        if not re.search("[\ufffdý]", western):
            return "cp1252"

    import charset_normalizer

    best = charset_normalizer.from_bytes(sample, cp_isolation=[*_CODE_PAGES, "gb18030"]).best()
    if best is None and "\ufffd" in western:
        raise UserError(f"{path}: its encoding is unclear. Save it as UTF-8 or, for data, set data.encoding.")
    return best.encoding if best else "cp1252"
