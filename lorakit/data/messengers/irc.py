"""Logs of `[00:40] <nick> text` lines, as IRC clients and bouncers write them."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta

from lorakit.data.messengers.export import LOG_LEVEL, UNDATED, Drop, Entry, Export, Said, from_iso, is_dated
from lorakit.data.messengers.files import ExportFile

_STAMP = re.compile(
    r"[\[(]?(?P<date>\d{1,4}[./-]\d\d?[./-]\d{1,4}|[^\W\d]{3} [ \d]\d)?[\]\[ ,T@]{0,3}"
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)[.\d]*)?(?:Z|[+-][\d:]{4,5})?"
    r"(?: ?(?P<half>[AaPp])[Mm])?[\])]?\s*"
)
# Before the nick may stand its rank in the channel, which changes.
_SPEECH = re.compile(r"<[ @+%~&]?(?P<nick>[^<>\n]{1,60})>:?(?:\s|$)")
_ACTION = re.compile(r"\*\s(?!.*\b(?:has (?:joined|left|quit)|is now known as|sets mode)\b|\w+: )")
_NOTICE = re.compile(r"(?:[-=*]{3,}|-!-|-->|<--|Session \w+:)\s")
_COLOUR = re.compile(r"\x03(?:\d\d?(?:,\d\d?)?)?|[\x02\x0f\x11\x16\x1d-\x1f]")
_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_./]?(\d\d)[-_./]?(\d\d)(?!\d)")
_DAY = timedelta(days=1)


def recognises(head: str) -> bool:
    """Most lines have a time, and some a nick after it. In a busy channel, most are joins and quits."""
    lines = [line for line in _COLOUR.sub("", head).split("\n") if line.strip() and not _NOTICE.match(line)]
    rests = [line[stamp.end() :] for line in lines if (stamp := _STAMP.match(line))]
    nicks = [said["nick"] for said in map(_SPEECH.match, rests) if said]
    people = [nick for nick in nicks if not LOG_LEVEL.fullmatch(nick.upper())]
    others = [rest for rest in rests if not re.match(r"[-*=<]", rest)]
    return 2 * len(rests) >= len(lines) and 2 * len(people) > len(nicks) + len(others)


def read(file: ExportFile, export: Export) -> None:
    """A log that names no date, in its lines or its path, is taken to follow the one before it."""
    latest = export.messages[-1].time if export.messages else None
    after_latest = (
        datetime.combine(latest + _DAY, UNDATED.time()) if latest and not is_dated(latest) else None
    )
    day = _day_in("/".join(file.place.parts[-4:])) or after_latest or UNDATED
    export.add(file, str(file.path), _entries(file, day))


def _entries(file: ExportFile, day: datetime) -> Iterator[tuple[int, Entry]]:
    entries: list[tuple[int, Drop | tuple[str, list[str], datetime]]] = []
    last_date, last_clock = None, timedelta(0)
    for number, line in enumerate((_COLOUR.sub("", line) for line in file.lines()), 1):
        if not (stamp := _STAMP.match(line)):
            last = entries[-1][1] if entries else Drop.PREAMBLE
            if isinstance(last, tuple) and not _NOTICE.match(line):
                last[1].append(line)
            elif line.strip():
                entries.append((number, Drop.NOTICE))
            continue
        hour = int(stamp["hour"]) % 12 + 12 * (stamp["half"] in "Pp") if stamp["half"] else int(stamp["hour"])
        clock = timedelta(hours=hour, minutes=int(stamp["minute"]), seconds=int(stamp["second"] or 0))
        # When summer time ends, the clock steps back an hour within one day.
        is_next_day = clock < last_clock - timedelta(hours=1) or last_date not in (None, stamp["date"])
        day = _day_in(stamp["date"] or "") or day + _DAY * is_next_day
        last_date, last_clock = stamp["date"], clock
        if said := _SPEECH.match(line, stamp.end()):
            entries.append((number, (said["nick"], [line[said.end() :]], day + clock)))
        else:
            entries.append((number, Drop.ACTION if _ACTION.match(line, stamp.end()) else Drop.NOTICE))
    for number, entry in entries:
        yield number, entry if isinstance(entry, Drop) else Said(entry[0], "".join(entry[1]), entry[2])


def _day_in(text: str) -> datetime | None:
    return next(filter(None, (from_iso("-".join(date)) for date in _DATE.findall(text)[::-1])), None)
