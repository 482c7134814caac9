"""WhatsApp's text export, from Android or iOS."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache

from lorakit.chats.export import LOG_LEVEL, NOTICE, Entry, Export, place
from lorakit.data.records import Message
from lorakit.system.text_file import TextFile

Date = tuple[str, str, str]

DIRECTION_MARKS = "\u200e\u200f\u061c\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
MARK = "\u200e"
"""Invisible, and put before what the app wrote. Old versions, editors and copying leave it out."""

_SPEAKER = re.compile(r"(.{1,200}?):(?: |$)", re.MULTILINE)
_WITHOUT_MARKS = str.maketrans("", "", DIRECTION_MARKS)


def recognises(file: TextFile) -> bool:
    """It starts with a header, and headers are mostly followed by a name. Logs and diaries fail that."""
    if _first_header(file.head) is None:
        return False
    headers = [header for header in map(_header, file.head[: 2**16].split("\n")) if header]
    names = [name[1] for header in headers if (name := _SPEAKER.match(header.string, header.end()))]
    people = [name for name in names if not LOG_LEVEL.search(name)]
    return 2 * len(people) > len(names) and (5 * len(people) >= len(headers) or len(people) > 20)


def read(file: TextFile, export: Export) -> None:
    bodies, passages = _Bodies(), _passages(file, export)
    entries = (
        (number, bodies.entry(header, time, "".join(lines))) for number, header, time, lines in passages
    )
    export.add(file.path, str(file.path), entries, "line", sort=False)
    export.attachments.update(place(file.path).parent / name for name in bodies.attachments)


def _first_header(head: str) -> re.Match[str] | None:
    """It may stand below a short title."""
    return next(filter(None, map(_header, itertools.islice(filter(str.strip, head.split("\n")), 4))), None)


def _passages(file: TextFile, export: Export) -> Iterator[tuple[int, re.Match[str], datetime, list[str]]]:
    """Each header, with its line's number, its time, and the lines up to the next."""
    first = _first_header(file.head)
    assert first, "only recognised files are read"
    layout = _layout(first)
    order = _choose_order(file, first)
    # iOS ends a message with CRLF, and a line inside one with LF.
    with file.open(newline="", errors="replace") as stream:
        has_crlf = first["bracket"] and re.search(f"\r\n{MARK}?\\[", stream.read(2**20))
    passage, has_ended = None, True
    for number, raw in enumerate(file.lines(newline=""), 1):
        header = _header(line := raw.rstrip("\r\n") + "\n")
        time = _time(header, order) if header and _layout(header) == layout else None
        # What was pasted is older than its message. A later line has only lost its line end.
        if header and time and (has_ended or not passage or time >= passage[2]):
            if passage:
                yield passage
            passage = number, header, time, [line]
        elif passage:
            passage[3].append(line)
            if header:
                file.notify(f"{file.name}: some lines look like messages, but were read as pasted text.")
        elif line.strip():
            export.drop("before the first message")
        has_ended = not has_crlf or raw.endswith("\r\n")
    if passage:
        yield passage


# The time stamps, in any region's layout.

_MARKS = f"[{DIRECTION_MARKS}]{{0,2}}"
_STEP = rf"{_MARKS}\s?{_MARKS}"
_DATE = rf"(?P<a>\d{{1,4}}){_MARKS}(?P<slash>[./-]){_STEP}(?P<b>\d\d?){_MARKS}[./-]{_STEP}(?P<c>\d{{1,4}})"
_CLOCK = r"(?P<hour>\d\d?)(?P<colon>[:.]|\sh\s)(?P<minute>\d\d)(?:[:.](?P<second>\d\d))?"
_BETWEEN, _AFTER = r"(?P<between>[^\d\n:\]]{1,20})", r"(?P<after>[^\d\n:\]]{0,20}?)"
_HEADERS = [
    re.compile(rf"{_MARKS}(?P<bracket>\[)?{_MARKS}{first}{_BETWEEN}{second}{_AFTER}(?(bracket)\]|\s[-–])\s")
    for first, second in ((_DATE, _CLOCK), (_CLOCK, _DATE))
]

# Written without spaces and dots, in lower case.
_BEFORE_NOON = re.compile(
    "^(?:am|vorm|fm|f|ap|dop|de|sa|pg|öö|πμ|дп|ص|قظ|ق)$"
    "|morgens|nachts|manhã|mañana|madrugada|上午|凌晨|清晨|早上|午前|오전|قبل|לפנה|पूर्वाह्न|सुबह"
)
_AFTER_NOON = re.compile(
    "^(?:pm|nachm|em|e|ip|odp|du|ch|ptg|ös|μμ|пп|م|بظ|ب)$"
    "|mittags|abends|tarde|noite|noche|下午|中午|傍晚|晚上|午後|오후|بعد|אחה|अपराह्न|दोपहर|शाम"
)


def _header(line: str) -> re.Match[str] | None:
    return _HEADERS[0].match(line) or _HEADERS[1].match(line)


def _layout(header: re.Match[str]) -> tuple[object, ...]:
    """What all the headers of one file have in common, and lines pasted from elsewhere mostly lack."""
    a, c, second, between, after = header.group("a", "c", "second", "between", "after")
    marks = header.group("bracket", "slash", "colon")
    return marks, len(a + c) > 4, bool(second), "," in between, bool(_words(between + after))


def _date(header: re.Match[str]) -> Date:
    return header["a"], header["b"], header["c"]


def _time(header: re.Match[str], order: str) -> datetime | None:
    """Nothing for a date or time that does not exist."""
    day = _day(_date(header), order)
    hour, minute, second = int(header["hour"]), int(header["minute"]), int(header["second"] or 0)
    if day is None or hour > 24 or minute > 59 or second > 59:
        return None
    if (half_day := _half_day(header["between"] + header["after"])) is not None:
        hour = hour % 12 + half_day
    return day + timedelta(0, hour % 24 * 3600 + minute * 60 + second)


def _choose_order(file: TextFile, first: re.Match[str]) -> str:
    """Of a date's fields: that with the fewest impossible dates, then steps back, then the shortest span."""
    layout = _layout(first)
    # One header stands for each run of equal dates.
    runs = itertools.groupby(filter(None, map(_header, file.lines())), _date)
    dates = [date for date, run in runs if any(_layout(header) == layout for header in run)]

    def implausibility(order: str) -> tuple[int, bool, int, timedelta]:
        days = [day for date in dates if (day := _day(date, order))]
        steps_back = sum(later < earlier for earlier, later in itertools.pairwise(days))
        span = max(days) - min(days) if days else timedelta(0)
        # The last order is so rare that it must explain dates which no other can.
        return len(dates) - len(days), order == "year/day/month", steps_back, span

    usual = ["day/month/year", "month/day/year"]
    if first["slash"] == "/" and first["after"].strip() in ("AM", "PM"):
        usual.reverse()  # The first wins a tie.
    scores = {order: implausibility(order) for order in (*usual, "year/month/day", "year/day/month")}
    best = min(scores, key=scores.__getitem__)
    rivals = [order for order in usual if scores[order][0] == scores[best][0]]
    if any(_day(date, rival) != _day(date, best) for rival in rivals for date in dates):
        file.notify(f"{file.name}: the dates fit more than one order, and were read as {best}.")
    return best


@lru_cache(maxsize=64)
def _day(date: Date, order: str) -> datetime | None:
    fields = dict(zip(order.split("/"), date, strict=True))
    year, month, day = int(fields["year"]), int(fields["month"]), int(fields["day"])
    if len(fields["year"]) not in (2, 4):
        return None
    if 1380 <= year < 1500 and 1 <= month <= 12 and 1 <= day <= 31:
        # The Persian year starts within a day of 21 March, and its first six months have 31 days.
        return datetime(year + 621, 3, 21) + timedelta(30 * (month - 1) + min(month - 1, 6) + day - 1)
    if year >= 2540 or 52 <= year < 100:
        year = year % 100 + 2500 - 543  # The Buddhist era, used in Thailand.
    with suppress(ValueError):
        return datetime(year + 2000 if year < 100 else year, month, day)
    return None


@lru_cache(maxsize=64)
def _words(text: str) -> str:
    return re.sub(rf"[\s.,،{DIRECTION_MARKS}]", "", text).lower()


@lru_cache(maxsize=64)
def _half_day(text: str) -> int | None:
    """The hour at which the half of the day starts that `text` names."""
    words = re.sub("^(?:г|klo|kl)", "", _words(text))
    return 12 if _AFTER_NOON.search(words) else 0 if _BEFORE_NOON.search(words) else None


# What a person typed, and what the app wrote around it.

_DELETED = {
    phrase.casefold()
    for phrases in (
        ("This message was deleted", "You deleted this message"),
        ("Diese Nachricht wurde gelöscht", "Du hast diese Nachricht gelöscht"),
        ("Se eliminó este mensaje", "Este mensaje fue eliminado", "Eliminaste este mensaje"),
        ("Ce message a été supprimé", "Vous avez supprimé ce message"),
        ("Questo messaggio è stato eliminato", "Hai eliminato questo messaggio"),
        ("Mensagem apagada", "Esta mensagem foi apagada", "Você apagou esta mensagem"),
        ("Dit bericht is verwijderd", "Je hebt dit bericht verwijderd"),
        ("Данное сообщение удалено", "Вы удалили данное сообщение"),
        ("Bu mesaj silindi", "Bu mesajı sildiniz"),
    )
    for phrase in phrases
}
_EDITED_PHRASES = (
    "This message was edited",
    "Diese Nachricht wurde bearbeitet",
    "Se editó este mensaje",
    "Ce message a été modifié",
    "Questo messaggio è stato modificato",
    "Mensagem editada",
    "Esta mensagem foi editada",
    "Dit bericht is bewerkt",
    "Сообщение изменено",
    "Bu mesaj düzenlendi",
)
_EDITED = re.compile(rf" ?(?:{MARK}?<(?:{'|'.join(_EDITED_PHRASES)})\.?>|(?<=.){MARK}<[^<>:\d]{{4,60}}>)\Z")
_CALLS = ("null", "Missed voice call", "Missed video call")
_MENTION = re.compile("@\u2068([^\u2069\n]{1,100})\u2069")
_LOCATION = re.compile(r"[^:\n]{1,30}: ?https://maps\.google\.com/\?q=-?[\d.]+,-?[\d.]+|live location shared")
# In any language: a title in capitals, and options in capitals that end with their votes.
_POLL = re.compile(rf"{MARK}?(\w+) ?:\n(?:.*\n)+?{MARK}?(\w+) ?: .*\([^()\d]*\d[^()]*\)\s*")
_EVENT = re.compile(r"EVENT: .+\n(?:.*\n)*?Event [A-Za-z ]+: ")

# A phrase, unlike <3, <sigh> and <a href="">. Chinese and Japanese phrases have no space.
_LEFT_OUT = re.compile(rf"{MARK}?<(?=[^>]*[ \u0e00-\uffff])[^<>\d=/\"]{{2,40}}>")
_OMITTED = re.compile(
    rf"{MARK}[\w ]+ omitted\Z|\A(?:image|video|audio|sticker|GIF|document|Contact card) omitted\Z"
)
# Either `caption <label: name>`, or `name (label)` or `name <label>` and a caption.
_ATTACHMENTS = (
    re.compile(
        r"(?P<caption>(?s:.*?))(?P<mark>\u200e?)< ?(?P<label>[^<>:\n]{2,30}): ?(?P<file>[^<>\n]+?) ?>"
    ),
    re.compile(
        r"(?P<mark>\u200e?)(?P<file>.+\.\w{2,5})(?: • .{1,30})? "
        r"\u200e?[(<]\u200e?(?P<label>[^()<>\d\n]{2,40})[)>] *"
        r"(?:\n(?P<caption>(?s:.*)))?"
    ),
)
_APP_FILE_NAME = re.compile(r"[A-Z]{3}-\d{8}-WA\d+\.\w+|\d{8}-.+|[\d-]{10}-[A-Z]+-\d{8}\.\w+")
_DOCUMENT = re.compile(r".+\.(?:pdf|docx?|xlsx?|pptx?|od[tsp]|txt|csv|json|rtf|zip|vcf|epub|apk|ics)", re.I)
_LABELS = (
    "file attached", "Datei angehängt", "archivo adjunto", "fichier joint", "file allegato",
    "arquivo anexado", "bestand bijgevoegd", "файл добавлен", "dosya ekli",
)  # fmt: skip
# People type these in round brackets, so they count in angle brackets only.
_SHORT_LABELS = ("attached", "angehängt", "Anhang", "adjunto", "pièce jointe", "allegato", "anexado")
_END_TO_END = (
    "end-to-end|Ende-zu-Ende|extremo a extremo|bout en bout|ponta a ponta|ponto a ponto|сквозным|uçtan uca"
)
_ENCRYPTED = re.compile(
    r"(?:Messages|Nachrichten|Los mensajes|Les messages|I messaggi|As mensagens|Berichten|Сообщения|Mesajlar)"
    rf" [^.?!\n]{{0,120}}(?:{_END_TO_END})(?:[^?!\n]*(?:WhatsApp|this chat|Tap )[^?!\n]*| encryption\.)"
)
_GROUP_CREATED = re.compile(r'(?!I ).{1,100} created (?:this group|group ["“].+["”])')


class _Bodies:
    """Cleans the message bodies of one transcript, and collects the names of its attachments."""

    def __init__(self) -> None:
        self.attachments: set[str] = set()
        self._labels = {*_LABELS}
        self._have_typed: set[str] = set()
        self._group: str | None = None

    def entry(self, header: re.Match[str], time: datetime, text: str) -> Entry:
        named, is_ios = _SPEAKER.match(text, header.end()), bool(header["bracket"])
        # A notice that quotes a title with a colon in it looks like a message, but for the open quote.
        if named is None or (not is_ios and len(re.findall('["“”„«»「」]', named[1])) % 2):
            return NOTICE
        speaker, body = named[1].translate(_WITHOUT_MARKS), text[named.end() :].rstrip(" \t\n")
        body = _EDITED.sub("", body) if body.endswith(">") else body
        # Only a whole body counts, because people quote these phrases too.
        if (bare := body.lstrip(MARK)).rstrip(". ").casefold() in _DELETED:
            return "deleted"
        poll = _POLL.fullmatch(bare)
        if (
            (poll and poll[1].isupper() and poll[2].isupper())
            or _LOCATION.fullmatch(bare)
            or _EVENT.match(bare)
        ):
            return "poll, event or location"
        if (caption := self._beside_attachment(body)) is None:
            caption = _beside_omitted(body, is_ios, text.startswith(MARK))
        typed = body if caption is None else caption
        typed = (_MENTION.sub(r"@\1", typed) if "@" in typed else typed).strip(f"{MARK} \n")
        is_notice = body.startswith(MARK) and not body.startswith(f"{MARK}@") if is_ios else body in _CALLS
        if caption is None and (is_notice or self._is_unmarked_notice(speaker, typed)):
            return NOTICE
        return Message(speaker, typed, time=time)

    def _beside_attachment(self, body: str) -> str | None:
        """The caption, if the body has an attachment. People type such things too, so it needs evidence."""
        forms = _ATTACHMENTS if ">" in body or ")" in body else ()
        if not (found := next(filter(None, (form.fullmatch(body) for form in forms)), None)):
            return None
        file, label, caption = found["file"], found["label"], (found["caption"] or "").strip(f"{MARK} \n")
        if _APP_FILE_NAME.fullmatch(file):
            self._labels.add(label)  # So it is learned in any language.
        first, _, rest = caption.partition("\n")
        name = first.partition(" • ")[0].rstrip(" ")
        repeats_name = bool(name) and (
            name == file.rpartition(".")[0] or file == name or file.endswith(f"-{name}")
        )
        is_known = label in self._labels or (label in _SHORT_LABELS and f"({label})" not in body)
        if not (found["mark"] or f"<{MARK}" in body or is_known or repeats_name):
            return None
        self.attachments.add(file)
        is_document = found.re is _ATTACHMENTS[0] or file.startswith("DOC-")
        return rest if repeats_name or (is_document and _names_document(first)) else caption

    def _is_unmarked_notice(self, speaker: str, text: str) -> bool:
        """A group's notices have the group for a speaker. The encryption notice is a first message."""
        if not self._have_typed and _GROUP_CREATED.fullmatch(text):
            self._group = speaker
        if speaker == self._group or (speaker not in self._have_typed and _ENCRYPTED.fullmatch(text)):
            return True
        self._have_typed.add(speaker)
        return False


def _beside_omitted(body: str, is_ios: bool, is_marked: bool) -> str | None:
    """The caption, if the body says that media was left out. `is_marked`: the line starts with the mark."""
    first, _, rest = body.partition("\n")
    if not is_ios and _LEFT_OUT.fullmatch(first.rstrip(" ")):
        return rest
    caption, mark, phrase = body.rpartition(MARK)
    # A line with a mention is marked too, and what follows its last mark is no short phrase.
    is_phrase = is_ios and is_marked and mark and re.fullmatch(r"[^@\n\u2068\u2069]{2,40}", phrase)
    if is_phrase or (body.endswith("omitted") and _OMITTED.search(body)):
        return "" if _names_document(caption) else caption
    return None


def _names_document(caption: str) -> bool:
    """As in "Plan.pdf • 3 pages"."""
    return f"• {MARK}" in caption or bool(_DOCUMENT.fullmatch(caption.partition(" • ")[0].strip()))
