"""WhatsApp's text export, from Android or iOS."""

import itertools
import re
from collections.abc import Iterator
from datetime import datetime

from lorakit.data.chats.export import Drop, Entry, Export, Said
from lorakit.data.chats.files import ExportFile
from lorakit.data.chats.whatsapp_bodies import MARK, Bodies
from lorakit.data.chats.whatsapp_stamps import (
    DIRECTION_MARKS,
    Order,
    Shape,
    choose_order,
    date_of,
    find_header,
    shape_of,
    time_of,
)
from lorakit.text_file import stream_bytes

_MOST_TITLE_LINES = 3
_SPEAKER = re.compile(r"(.{1,200}?):(?: |$)", re.MULTILINE)
_LOG_LEVEL = re.compile(r"\b(?:TRACE|DEBUG|INFO|NOTICE|WARN|WARNING|ERROR|FATAL|CRITICAL)\b")
_WITHOUT_MARKS = str.maketrans("", "", DIRECTION_MARKS)


def recognises(head: str) -> bool:
    """It starts with a header, and headers are mostly followed by a name. Logs and diaries fail that."""
    first = _first_header(head)
    if first is None:
        return False
    headers = [header for header in map(find_header, head.split("\n")) if header]
    names = [name[1] for header in headers if (name := _SPEAKER.match(header.string, header.end()))]
    people = [name for name in names if not _LOG_LEVEL.search(name)]
    return 2 * len(people) > len(names) and (5 * len(people) >= len(headers) or len(people) > 20)


def read(file: ExportFile, export: Export) -> None:
    first = _first_header(file.head())
    assert first, "only recognised files are read"
    shape = shape_of(first)
    headers = (header for _, _, header in _lines(file, shape) if header)
    dates = [date for date, _ in itertools.groupby(map(date_of, headers))]
    order, guessed = choose_order(
        dates, month_first=shape.slash == "/" and first["after"].strip() in ("AM", "PM")
    )
    if guessed:
        export.notify(f"{file.place.name}: the dates fit more than one order, and were read as {order}.")
    bodies = Bodies()
    export.add(file, str(file.path), _rows(file, shape, order, bodies))
    file.attachments = bodies.attachments


def _first_header(head: str) -> re.Match[str] | None:
    lines = itertools.islice(filter(str.strip, head.split("\n")), _MOST_TITLE_LINES + 1)
    return next(filter(None, map(find_header, lines)), None)


def _rows(file: ExportFile, shape: Shape, order: Order, bodies: Bodies) -> Iterator[tuple[int, Entry]]:
    start: tuple[int, re.Match[str], datetime] | None = None
    parts: list[str] = []
    for number, line, header in _lines(file, shape):
        if header and (time := time_of(header, order)):
            if start:
                yield start[0], _row(*start[1:], "".join(parts), bodies)
            start, parts = (number, header, time), [line[header.end() :]]
        elif start:
            parts.append(line)
        elif line.strip():
            yield number, Drop.PREAMBLE
    if start:
        yield start[0], _row(*start[1:], "".join(parts), bodies)


def _row(header: re.Match[str], time: datetime, entry: str, bodies: Bodies) -> Entry:
    named = _SPEAKER.match(entry)
    if named is None or (not header["bracket"] and _has_open_quote(named[1])):
        return Drop.NOTICE
    body = entry[named.end() :].rstrip(" \t\n")
    text = bodies.ios(body, header.string.startswith(MARK)) if header["bracket"] else bodies.android(body)
    return text if isinstance(text, Drop) else Said(named[1].translate(_WITHOUT_MARKS), text, time)


def _has_open_quote(name: str) -> bool:
    """A notice that quotes a group's title with a colon in it looks like a message, but for this."""
    return len(re.findall('["“”„«»「」]', name)) % 2 == 1


def _lines(file: ExportFile, shape: Shape) -> Iterator[tuple[int, str, re.Match[str] | None]]:
    """Each line with its number and, if it may begin a message, its header."""
    # iOS ends a message with CRLF, so a header after a bare LF was pasted into the message.
    has_crlf = shape.bracket and re.search(rb"\r\n(?:\xe2\x80\x8e)?\[", next(stream_bytes(file.path)))
    ends = _crlf_ends(file) if has_crlf else itertools.repeat(True)
    started, may_start = False, True
    for number, (line, ends_message) in enumerate(zip(file.lines(), ends, strict=False), 1):
        header = find_header(line)
        if header and shape_of(header) != shape:
            header = None
        if header and started and not may_start:
            file.notify(f"{file.place.name}: some lines look like messages, but were read as pasted text.")
            header = None
        started, may_start = started or bool(header), ends_message
        yield number, line, header


def _crlf_ends(file: ExportFile) -> Iterator[bool]:
    """Whether each line ends with CRLF, which decoding hides."""
    rest = b""
    for chunk in stream_bytes(file.path):
        *lines, rest = (rest + chunk).splitlines(keepends=True)
        yield from (line.endswith(b"\r\n") for line in lines)
    yield True
