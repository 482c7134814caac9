"""Tells phone numbers and e-mail addresses from what only looks like them.

A missed number is worse than a false hit, so a match is let go only on evidence that it is something else:
its shape, or what stands next to it. A word such as "call" before it outweighs that evidence.
"""

import re
from collections.abc import Iterator

from lorakit.privacy.numbers import NumberKind, find_numbers, has_many_digits

_WORDS_REACH = 40
_LINK_REACH = 500

_CALLING = (
    r"phone|call|mobil|whats ?app|viber|contact|kontakt|t[eé]l[eé]f|celular|m[oó]vil|тел|电话|電話"
    r"|(?<![a-z])(?:t[eé]l|tlf|ph|mob|cell|fax|sms|te?xt|ring|dial|handy|ruf|wa\.me|signal\.me|zalo\.me)"
    r"(?:me|us|n[or])?(?![a-z])"
)
_NUMBER = r"(?:number|nummer|n[uú]m[eé]ro|(?<![a-z])(?:my|his|her|our|your) ?(?:#|no|num))"
_SAYS_PHONE = re.compile(
    rf"(?:(?:{_CALLING})[a-z]{{0,8}}(?:\W{{1,2}}[a-z]{{1,6}}){{0,2}}"
    rf"|{_NUMBER}(?: ?(?:is|ist|es|est))?)[\W_]{{0,4}}\Z",
    re.IGNORECASE,
)

_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_POINTS = r"(?:1\d\d|[1-9]?\d)"
_OPERAND, _SHORT_OPERAND = r"[1-9]\d{0,18}(?:\.\d{1,9})?", r"[1-9]\d{0,8}(?:\.\d{1,9})?"
_ARITHMETIC = rf"{_OPERAND}(?:(?: [-−/x] | ?[+*×÷^] ?){_OPERAND}){{1,9}}"
# These could be part of a phone number, so they count only with no other digits beside them.
_LONE_SHAPES = (
    # IP addresses. Four pairs of digits are how Danes and Norwegians write a phone number.
    rf"(?![2-9]\d(?:\.\d\d){{3}}(?!\d))(?:{_BYTE}\.){{3}}{_BYTE}(?:[/:]\d{{1,5}})?",
    # Versions have a part that is too short for a phone number's.
    r"(?:\d\.\d\d?|[1-9]\d{1,3}\.0|[1-9]\d\.\d(?=\.\d\d?\b))(?:\.\d{1,8}){1,2}"
    r"(?:[-+~]\d{1,8}(?:\.\d{1,4}){0,3})?",
    # Decimals, unless they are split like 555.0143 or 347.1234567.
    r"(?:(?<!\w)[-−][1-9]\d{0,8}|1[0-7]\d)\.\d+|[1-9]\d{3,8}\.\d{1,3}|[1-9]\d{0,8}\.\d{9,}",
    # Scores of several sets.
    rf"{_POINTS}[-–]{_POINTS}(?:,? {_POINTS}[-–]{_POINTS}){{1,9}}",
    # Unix time from 2017 to 2030, and a date run together with its time.
    r"1[5-8]\d{8}(?:\d{3}|\.\d+)?",
    r"20\d\d(?:0[1-9]|1[012])[0-3]\d(?:[-T ]?[012]\d[0-5]\d[0-5]\d|[-T][012]\d[0-5]\d)",
    # ISBNs.
    r"97[89](?:-?\d){10}|[01]-(?=[\d-]{9}-)\d{2,7}-\d{1,6}-[\dX]",
    # Sums. A dash, slash or x also parts two numbers or an extension, and "+ 2 others" follows a name.
    rf"{_ARITHMETIC} ?= ?(?:-?{_OPERAND}|\?|\Z)",
    rf"(?:(?<=what is )|(?<=what's )|(?<=calculate )){_ARITHMETIC}",
    rf"{_SHORT_OPERAND}(?:(?: [+*×÷^] |[+*×÷^]){_SHORT_OPERAND}){{1,9}}(?! others?\b)",
    rf"{_OPERAND}(?:(?: [*×÷^] |[*×÷^]){_OPERAND}){{1,9}}",
)
_SHAPES = (
    # Hashes, UUIDs and random tokens.
    r"0x[\da-f]+|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}",
    r"(?=\d*[a-f])[\da-f]{20,}|(?=[a-f]*\d+[a-f]+\d)[\da-f]{7,}",
    r"(?=[a-z]*(?:\d{1,9}[a-z]+){3})[a-z\d]{16,}",
    # A time with its fraction, year or zone.
    r"(?:\d\d?T)?\d\d?:\d\d:\d\d(?:[.,]\d{1,9})?(?: (?:19|20)\d\d(?= [-+]))?"
    r"(?: ?[-+][01]\d:?[034][05](?![ .-]\d{3}))?Z?",
    # Codes that begin with their own name.
    r"(?:CVE|[A-Z]{1,4}SA)-(?:19|20)\d\d-\d{3,7}",
    r"ISBN(?:-?1[03])?:? ?\d(?:[- ]?\d){8}(?:(?:[- ]?\d){3})?[- ]?[\dX]",
    r"(?:v|version:? )\d{1,4}(?:\.\d{1,8}){1,4}",
)
_SHAPE = re.compile(
    # The first line passes over ordinary words, before any shape is tried.
    r"(?<![a-z\d])(?=[a-z]*+[-−]?\d|isbn|version)(?:"
    rf"(?:{'|'.join(_SHAPES)})(?![a-z\d])"
    rf"|(?=[-−\d])(?<![+＋])(?<!\d[-./) ])(?<!\d\)[-. ])(?:{'|'.join(_LONE_SHAPES)})(?![-./ ]?\d))",
    re.IGNORECASE,
)

# With a country code, a trunk zero, an area code in brackets, or in North America's three groups.
_DIALLED = re.compile(r"[+＋(].*|0(?:\D{0,3}\d){8,14}|(?:1[-. ])?[2-9]\d\d[-. ]\d{3}[-. ]\d{4}")
_LABEL = re.compile(
    r"(?<![a-z])(?:(?<!to )order|ticket|bugs?|issue|invoice|tracking|serial|ref|patch|pr|build|commit"
    r"|rev(?:ision)?|(?:user|[pu])?id|seed|size|length|offset|timestamp|(?:high ?)?score[ds]?)"
    r"[ _-]?(?:number|no|nr|id)?(?: is| was| of)?[\"']?[ :=#._-]{0,3}\Z",
    re.IGNORECASE,
)
_UNIT = re.compile(
    r" ?(?:(?:[kmgt]i?b|bytes?|bits?|[kmg]?bps|[kmg]?hz|px|rows|tokens|points|pts|views)\b|[%°])"
    r"|(?:[mnµ]s|km)\b",
    re.IGNORECASE,
)
_NAME_OR_HASH_SIGN = re.compile(r"(?:[A-Za-z]_?|[A-Z]{2}-|#)\Z")
_TOKEN_BACKWARDS = re.compile(r"[\w.~:/?#@&=%+-]*", re.ASCII)
_LINK = re.compile(r"://|^[\w.-]+\.[a-z]{2,}/|^[~.]{0,2}/\w+/|[?&]\w+=")

_BEFORE_HOST = re.compile(r"(?:\b(?:ssh|sftp|mosh)(?: -[a-zA-Z](?: \d+)?)* |://)\Z")
_AFTER_HOST = re.compile(r":(?:~[/$#\s]|~\Z|/[\w$#]|[\w./-]{1,100}\.git\b)| [~/][\w/.-]{0,100}\]?[$#%]")
# None of these endings is a country's or anyone else's top-level domain.
_NOT_A_MAILBOX = re.compile(
    r"git@(?:git|bitbucket\.|codeberg\.|ssh\.).*|.*@\d+\.\d+\..*"
    r"|.*\.(?:png|jpe?g|gif|svg|webp|avif|ico|js|css|json|tgz|service|socket|timer|localdomain)",
    re.IGNORECASE,
)


def find_private_numbers(text: str) -> Iterator[tuple[int, int, NumberKind]]:
    """What `find_numbers` finds, less the lookalikes."""
    if not has_many_digits(text):
        return
    # Shapes are blanked first, so that their digits cannot join a real number next to them.
    for start, end, kind in find_numbers(_SHAPE.sub(_blanked, text)):
        if kind == "card" or not _is_identifier_or_quantity(text, start, end):
            yield start, end, kind


def is_mailbox(address: re.Match[str]) -> bool:
    """False for a remote, a login, a shell's prompt or a file's name."""
    text, start = address.string, address.start()
    return not (
        _NOT_A_MAILBOX.fullmatch(address[0])
        or _AFTER_HOST.match(text, address.end())
        or _ends_at(_BEFORE_HOST, text, start)
    )


def _blanked(shape: re.Match[str]) -> str:
    return shape[0] if _says_phone(shape.string, shape.start()) else "_" * len(shape[0])


def _is_identifier_or_quantity(text: str, start: int, end: int) -> bool:
    written = text[start:end]
    if _DIALLED.fullmatch(written) or len(written.split()) > 1 or _says_phone(text, start):
        return False
    if written.replace(".", "", 1).isdigit() and _UNIT.match(text, end):
        return True
    if written.isdigit() and _ends_at(_LABEL, text, start):
        return True
    # Nine digits or more after a name are as likely to be that person's number.
    if written.isdigit() and len(written) < 9 and _ends_at(_NAME_OR_HASH_SIGN, text, start):
        return True
    token = _TOKEN_BACKWARDS.match(text[max(0, start - _LINK_REACH) : start][::-1])
    return bool(token and _LINK.search(token[0][::-1]))


def _says_phone(text: str, start: int) -> bool:
    cue = _ends_at(_SAYS_PHONE, text, start)
    if not cue:
        return False
    # In "order number", the label comes first and says which kind of number is meant.
    label = _ends_at(_LABEL, text, start)
    return not label or cue.start() < label.start()


def _ends_at(pattern: re.Pattern[str], text: str, place: int) -> re.Match[str] | None:
    """Looks back only a few words, which keeps the time linear."""
    return pattern.search(text, max(0, place - _WORDS_REACH), place)
