"""IRC logs of `[00:40] <nick> text` lines, and mailboxes."""

import email.policy
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from email.message import EmailMessage
from email.utils import parseaddr
from typing import cast

from lorakit.chats.export import LOG_LEVEL, Entry, Export, parse_time, place
from lorakit.chats.rows import Entries, parsed
from lorakit.data.records import Message
from lorakit.system.text_file import TextFile

_STAMP = re.compile(
    r"[\[(]?(?P<date>\d{1,4}[./-]\d\d?[./-]\d{1,4}|[^\W\d]{3} [ \d]\d)?[\]\[ ,T@]{0,3}"
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)[.\d]*)?(?:Z|[+-][\d:]{4,5})?"
    r"(?: ?(?P<half>[AaPp])[Mm])?[\])]?\s*"
)
# Before the nick may stand its rank in the channel, which changes.
_SPEECH = re.compile(r"<[ @+%~&]?(?P<nick>[^<>\n]{1,60})>:?(?:\s|$)")
_NOTICE = re.compile(r"(?:[-=*]{3,}|-!-|-->|<--|Session \w+:)\s")
_COLOUR = re.compile(r"\x03(?:\d\d?(?:,\d\d?)?)?|\x1b\[[\d;]*m|[\x02\x0f\x11\x16\x1d-\x1f]")
_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_./]?(\d\d)[-_./]?(\d\d)(?!\d)")
_DAY = timedelta(days=1)
_UNDATED = datetime(1000, 1, 1)  # The first day of a log that has only times of day.


def is_irc(file: TextFile) -> bool:
    """Most lines have a time, and some a nick after it. In a busy channel, most are joins and quits."""
    head = _COLOUR.sub("", file.head[: 2**16])
    lines = [line for line in head.split("\n") if line.strip() and not _NOTICE.match(line)]
    rests = [line[stamp.end() :] for line in lines if (stamp := _STAMP.match(line))]
    nicks = [speech["nick"] for speech in map(_SPEECH.match, rests) if speech]
    people = [nick for nick in nicks if not LOG_LEVEL.fullmatch(nick.upper())]
    others = [rest for rest in rests if not re.match(r"[-*=<]", rest)]
    return 2 * len(rests) >= len(lines) and 2 * len(people) > len(nicks) + len(others)


def read_irc(file: TextFile, export: Export) -> None:
    """A log that names no date, in its lines or its path, is taken to follow the one before it."""
    latest = export.messages[-1].time if export.messages else None
    follows = latest.replace(hour=0, minute=0, second=0) + _DAY if latest and latest.year < 1900 else _UNDATED
    day = _day_in("/".join(place(file.path).parts[-4:])) or follows
    speeches: list[tuple[int, str, list[str], datetime]] = []
    last_date, last_clock, goes_on = None, timedelta(0), False
    for number, line in enumerate((_COLOUR.sub("", line) for line in file.lines()), 1):
        if stamp := _STAMP.match(line):
            hour = (
                int(stamp["hour"]) % 12 + 12 * (stamp["half"] in "Pp")
                if stamp["half"]
                else int(stamp["hour"])
            )
            clock = timedelta(hours=hour, minutes=int(stamp["minute"]), seconds=int(stamp["second"] or 0))
            # When summer time ends, the clock steps back an hour within one day.
            is_next_day = clock < last_clock - timedelta(hours=1) or last_date not in (None, stamp["date"])
            day = _day_in(stamp["date"] or "") or (day + _DAY if is_next_day else day)
            last_date, last_clock = stamp["date"], clock
        if speech := stamp and _SPEECH.match(line, stamp.end()):
            speeches.append((number, speech["nick"], [line[speech.end() :]], day + clock))
            goes_on = True
        elif goes_on := goes_on and not stamp and not _NOTICE.match(line):
            speeches[-1][2].append(line)
        elif line.strip():
            export.drop("join, quit or /me")
    entries = ((number, Message(nick, "".join(lines), time=time)) for number, nick, lines, time in speeches)
    export.add(file.path, str(file.path), entries, "line", sort=False)


def _day_in(text: str) -> datetime | None:
    return next(filter(None, (parse_time("-".join(date)) for date in _DATE.findall(text)[::-1])), None)


# Mail.

_MAIL_HEADERS = re.compile(r"(?:From .*\n)?((?:[!-9;-~]+:.*\n(?:[ \t].*\n)*)+)")
# From here on, a reply only repeats earlier mail, or signs.
_REPLY_END = re.compile(
    r"^(?:-- $|-{2,} ?(?:Original Message|Forwarded message) ?-{2,}|(?:_{20,}\n)?From: .+\n(?:Sent|Date): )",
    re.MULTILINE,
)
_QUOTE = re.compile(r"^(?:(?:On .*\n)?.*\d.*:\n+|.*wrote:\n+)?(?:>.*\n?)+", re.MULTILINE)


def is_mail(file: TextFile) -> bool:
    """An mbox, or one .eml file. A letter that starts with From: and To: has no machine's headers."""
    headers = _MAIL_HEADERS.match(file.head)
    names = {name.lower() for name in re.findall(r"^[\w-]+", headers[1], re.MULTILINE)} if headers else set()
    return "from" in names and (file.head.startswith("From ") or bool(names & {"message-id", "mime-version"}))


def read_mail(file: TextFile, export: Export) -> None:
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
        start = len(export.messages)
        export.add(file.path, f"mail:{thread}", entries, "mail")
        added = export.messages[start:]
        export.messages[start:] = [message._replace(time=added[0].time) for message in added]


def _mails(file: TextFile) -> Iterator[bytes]:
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
        return "mail without a plain-text part"
    content = cast(bytes, body.get_payload(decode=True))
    text = content.decode(body.get_content_charset("utf-8"), "replace").replace("\r\n", "\n")
    own = _QUOTE.sub("", _REPLY_END.split(text, maxsplit=1)[0])
    name, address = parseaddr(str(mail["from"]))
    return Message(name or address, own, time=parse_time(getattr(mail["date"], "datetime", None)))
