"""WhatsApp's text export, from Android or iOS."""

import itertools
import re
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from lorakit.data.messengers.export import LOG_LEVEL, Drop, Entry, Export, Said
from lorakit.data.messengers.files import ExportFile
from lorakit.data.messengers.whatsapp_bodies import MARK, Bodies
from lorakit.data.messengers.whatsapp_stamps import (
    DIRECTION_MARKS,
    Order,
    Shape,
    choose_order,
    date_of,
    find_header,
    shape_of,
    time_of,
)
from lorakit.system.text_file import stream_bytes

_MOST_TITLE_LINES = 3
_SPEAKER = re.compile(r"(.{1,200}?):(?: |$)", re.MULTILINE)
_WITHOUT_MARKS = str.maketrans("", "", DIRECTION_MARKS)


class _Passage(NamedTuple):
    """A line with a header, and the lines up to the next."""

    number: int
    header: re.Match[str]
    time: datetime
    lines: list[str]


def recognises(head: str) -> bool:
    """It starts with a header, and headers are mostly followed by a name. Logs and diaries fail that."""
    first = _first_header(head)
    if first is None:
        return False
    headers = [header for header in map(find_header, head.split("\n")) if header]
    names = [name[1] for header in headers if (name := _SPEAKER.match(header.string, header.end()))]
    people = [name for name in names if not LOG_LEVEL.search(name)]
    return 2 * len(people) > len(names) and (5 * len(people) >= len(headers) or len(people) > 20)


def read(file: ExportFile, export: Export) -> None:
    first = _first_header(file.head)
    assert first, "only recognised files are read"
    shape = shape_of(first)
    headers = (header for _, _, header, is_sure in _lines(file, shape) if header and is_sure)
    dates = [date for date, _ in itertools.groupby(map(date_of, headers))]
    order, guessed = choose_order(
        dates,
        month_first=shape.slash == "/" and first["after"].strip() in ("AM", "PM"),
        version=export.data.version,
    )
    if guessed:
        export.tally.remark(
            f"{file.place.name}: the dates fit more than one order, and were read as {order}."
        )
    bodies = Bodies(needs_marks=export.data.version == 1)
    export.add(file, str(file.path), _entries(file, shape, order, bodies))
    file.attachments = bodies.attachments


def _first_header(head: str) -> re.Match[str] | None:
    lines = itertools.islice(filter(str.strip, head.split("\n")), _MOST_TITLE_LINES + 1)
    return next(filter(None, map(find_header, lines)), None)


def _entries(file: ExportFile, shape: Shape, order: Order, bodies: Bodies) -> Iterator[tuple[int, Entry]]:
    passages: list[_Passage] = []
    for number, line, header, is_sure in _lines(file, shape):
        if header and (time := time_of(header, order)):
            if is_sure:
                yield from (_entry(each, bodies) for each in _fold_pastes(file, passages, until=time))
                passages = []
            passages.append(_Passage(number, header, time, [line]))
        elif passages:
            passages[-1].lines.append(line)
        elif line.strip():
            yield number, Drop.PREAMBLE
    yield from (_entry(each, bodies) for each in _fold_pastes(file, passages, until=datetime.max))


def _fold_pastes(file: ExportFile, passages: list[_Passage], until: datetime) -> list[_Passage]:
    """All but the first may have been pasted. One whose time fits its place only lost its line end."""
    kept = passages[:1]
    for passage in passages[1:]:
        if kept[-1].time <= passage.time <= until:
            kept.append(passage)
        else:
            kept[-1].lines.extend(passage.lines)
            file.notify(f"{file.place.name}: some lines look like messages, but were read as pasted text.")
    return kept


def _entry(passage: _Passage, bodies: Bodies) -> tuple[int, Entry]:
    number, header, time, lines = passage
    text = "".join(lines)
    named = _SPEAKER.match(text, header.end())
    if named is None or (not header["bracket"] and _has_open_quote(named[1])):
        return number, Drop.NOTICE
    body = text[named.end() :].rstrip(" \t\n")
    speaker = named[1].translate(_WITHOUT_MARKS)
    typed = bodies.ios(body, text.startswith(MARK)) if header["bracket"] else bodies.android(body)
    if isinstance(typed, str):
        typed = bodies.unmarked(speaker, typed)
    return number, typed if isinstance(typed, Drop) else Said(speaker, typed, time)


def _has_open_quote(name: str) -> bool:
    """A notice that quotes a group's title with a colon in it looks like a message, but for this."""
    return len(re.findall('["“”„«»「」]', name)) % 2 == 1


def _lines(file: ExportFile, shape: Shape) -> Iterator[tuple[int, str, re.Match[str] | None, bool]]:
    """Each line's number, text and header, and whether the line before it surely ended a message."""
    # iOS ends a message with CRLF, and a line inside one with LF.
    has_crlf = shape.bracket and re.search(rb"\r\n(?:\xe2\x80\x8e)?\[", file.start)
    sure = itertools.chain([True], _crlf_ends(file)) if has_crlf else itertools.repeat(True)
    for number, (line, is_sure) in enumerate(zip(file.lines(), sure, strict=False), 1):
        header = find_header(line)
        yield number, line, header if header and shape_of(header) == shape else None, is_sure


def _crlf_ends(file: ExportFile) -> Iterator[bool]:
    """Whether each line ends with CRLF, which decoding hides."""
    rest = b""
    for chunk in stream_bytes(file.path):
        *lines, rest = (rest + chunk).splitlines(keepends=True)
        yield from (line.endswith(b"\r\n") for line in lines)
