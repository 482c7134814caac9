"""IRC logs of `[00:40] <nick> text` lines, and mailboxes."""

import email.policy
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from email.message import EmailMessage
from email.utils import parseaddr
from typing import cast

from lorakit.chats.export import (
    LOG_LEVEL,
    Drop,
    Entries,
    Entry,
    Export,
    ExportFile,
    Said,
    from_iso,
    oldest_first,
    parsed,
)
from lorakit.system.text_file import TextFile

_STAMP = re.compile(
    r"[\[(]?(?P<date>\d{1,4}[./-]\d\d?[./-]\d{1,4}|[^\W\d]{3} [ \d]\d)?[\]\[ ,T@]{0,3}"
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)[.\d]*)?(?:Z|[+-][\d:]{4,5})?"
    r"(?: ?(?P<half>[AaPp])[Mm])?[\])]?\s*"
)
# Before the nick may stand its rank in the channel, which changes.
_SPEECH = re.compile(r"<[ @+%~&]?(?P<nick>[^<>\n]{1,60})>:?(?:\s|$)")
_ACTION = re.compile(r"\*\s(?!.*\b(?:has (?:joined|left|quit)|is now known as|sets mode)\b|\w+: )")
_NOTICE = re.compile(r"(?:[-=*]{3,}|-!-|-->|<--|Session \w+:)\s")
_COLOUR = re.compile(r"\x03(?:\d\d?(?:,\d\d?)?)?|\x1b\[[\d;]*m|[\x02\x0f\x11\x16\x1d-\x1f]")
_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_./]?(\d\d)[-_./]?(\d\d)(?!\d)")
_DAY = timedelta(days=1)
_UNDATED = datetime(1000, 1, 1)  # The first day of a log that has only times of day.


def is_irc(file: ExportFile) -> bool:
    """Most lines have a time, and some a nick after it. In a busy channel, most are joins and quits."""
    head = _COLOUR.sub("", file.head[: 2**16])
    lines = [line for line in head.split("\n") if line.strip() and not _NOTICE.match(line)]
    rests = [line[stamp.end() :] for line in lines if (stamp := _STAMP.match(line))]
    nicks = [said["nick"] for said in map(_SPEECH.match, rests) if said]
    people = [nick for nick in nicks if not LOG_LEVEL.fullmatch(nick.upper())]
    others = [rest for rest in rests if not re.match(r"[-*=<]", rest)]
    return 2 * len(rests) >= len(lines) and 2 * len(people) > len(nicks) + len(others)


def read_irc(file: ExportFile, export: Export) -> None:
    """A log that names no date, in its lines or its path, is taken to follow the one before it."""
    latest = export.messages[-1].time if export.messages else None
    follows = latest.replace(hour=0, minute=0, second=0) + _DAY if latest and latest.year < 1900 else _UNDATED
    day = _day_in("/".join(file.place.parts[-4:])) or follows
    export.add(file, str(file.path), _irc_entries(file, day))


def _irc_entries(file: ExportFile, day: datetime) -> Iterator[tuple[int, Entry]]:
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
        day = _day_in(stamp["date"] or "") or (day + _DAY if is_next_day else day)
        last_date, last_clock = stamp["date"], clock
        if said := _SPEECH.match(line, stamp.end()):
            entries.append((number, (said["nick"], [line[said.end() :]], day + clock)))
        else:
            entries.append((number, Drop.ACTION if _ACTION.match(line, stamp.end()) else Drop.NOTICE))
    for number, entry in entries:
        yield number, entry if isinstance(entry, Drop) else Said(entry[0], "".join(entry[1]), entry[2])


def _day_in(text: str) -> datetime | None:
    return next(filter(None, (from_iso("-".join(date)) for date in _DATE.findall(text)[::-1])), None)


# Mail.

_MAIL_HEADERS = re.compile(r"(?:From .*\n)?((?:[!-9;-~]+:.*\n(?:[ \t].*\n)*)+)")
# From here on, a reply only repeats earlier mail, or signs.
_REPLY_END = re.compile(
    r"^(?:-- $|-{2,} ?(?:Original Message|Forwarded message) ?-{2,}|(?:_{20,}\n)?From: .+\n(?:Sent|Date): )",
    re.MULTILINE,
)
_QUOTE = re.compile(r"^(?:(?:On .*\n)?.*\d.*:\n+|.*wrote:\n+)?(?:>.*\n?)+", re.MULTILINE)


def is_mail(file: ExportFile) -> bool:
    """An mbox, or one .eml file. A letter that starts with From: and To: has no machine's headers."""
    headers = _MAIL_HEADERS.match(file.head)
    names = {name.lower() for name in re.findall(r"^[\w-]+", headers[1], re.MULTILINE)} if headers else set()
    return "from" in names and (file.head.startswith("From ") or bool(names & {"message-id", "mime-version"}))


def read_mail(file: ExportFile, export: Export) -> None:
    """A thread is a chat. Replies take days, so all its mail gets its first time, and no silence cuts it."""
    threads: defaultdict[str, Entries] = defaultdict(list)
    thread_of: dict[str, str] = {}
    for number, content in enumerate(_mails(file), 1):
        mail = email.message_from_bytes(content, policy=email.policy.default)
        raw = {name.lower(): value for name, value in mail.raw_items()}
        links = " ".join(raw.get(name, "") for name in ("references", "in-reply-to", "message-id"))
        ids = re.findall(r"<[^<>]+>", links) or [f"{file.path}#{number}"]
        thread = thread_of[ids[-1]] = thread_of.get(ids[0], ids[0])
        threads[thread].append((number, parsed(_parse_mail, mail)))
        if attachments := sum(part.get_content_disposition() == "attachment" for part in mail.walk()):
            export.stats.dropped["attachments of mail"] += attachments
    for thread, entries in threads.items():
        entries = oldest_first(entries)
        time = next((entry.time for _, entry in entries if isinstance(entry, Said)), None)
        timed = ((n, entry._replace(time=time) if isinstance(entry, Said) else entry) for n, entry in entries)
        export.add(file, f"mail:{thread}", timed, "mail")


def _mails(file: ExportFile) -> Iterator[bytes]:
    """As bytes, since each mail declares its own encoding. The mailbox module cannot read inside a zip."""
    raw = TextFile(file.path, "latin-1")  # A character for each byte, unless the file has a byte-order mark.
    encoding = "latin-1" if raw.encoding == "latin-1" else "utf-8"
    lines: list[str] = []
    for line in raw.lines():
        if lines and not lines[-1].strip() and re.match(r"From \S+ .*\d:\d\d", line):
            yield "".join(lines).encode(encoding)
            lines = []
        # The email module takes "base64 " with its space for an unknown encoding.
        is_encoding = line.lower().startswith("content-transfer-encoding:")
        lines.append(f"{line.rstrip()}\n" if is_encoding else re.sub("^>(?=>*From )", "", line))
    yield "".join(lines).encode(encoding)


def _parse_mail(mail: EmailMessage) -> Entry:
    if (body := mail.get_body(("plain",))) is None:
        return Drop.NO_PLAIN_TEXT
    content = cast(bytes, body.get_payload(decode=True))
    text = content.decode(body.get_content_charset("utf-8"), "replace").replace("\r\n", "\n")
    own = _QUOTE.sub("", _REPLY_END.split(text, maxsplit=1)[0])
    if text.strip() and not own.strip():
        return Drop.QUOTED
    name, address = parseaddr(str(mail["from"]))
    return Said(name or address, own, from_iso(str(getattr(mail["date"], "datetime", None))))
