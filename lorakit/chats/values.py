"""Finds phone numbers, card numbers and e-mail addresses, and tells them from what only looks like them.

A missed number is worse than a false hit, so a match is let go only on evidence that it is something else:
its shape, or what stands next to it. A word such as "call" before it outweighs that evidence.
"""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Literal

import phonenumbers

NumberKind = Literal["phone", "card"]

_FEWEST_DIGITS = 7
_MOST_DIGITS = 19
_GAP = r"\u00a0\u2009\u202f "
_DASH = r"\u2010-\u2015\u2212\uff0d\-"
# Seven digits close together. Few messages have them, so few pay for the rest.
_MANY_DIGITS = re.compile(r"\d(?:\D{0,3}\d){6}")
_RUN = re.compile(rf"\(?[+＋]?\(?\d(?:[{_GAP}{_DASH}./()]{{0,3}}\d)*")
_GROUP = re.compile(rf"\(?[+＋]?\(?\d(?:[{_DASH}.()]{{0,3}}\d)*")

_DAY, _MONTH, _YEAR = r"(?:[012]?\d|3[01])", r"(?:0?\d|1[012])", r"(?:19|20)\d\d"
_DAY_AND_MONTH = rf"(?:{_DAY}[./-]{_MONTH}|{_MONTH}[./-]{_DAY})"
_DATE = rf"{_DAY_AND_MONTH}[./-](?:{_YEAR}|\d\d)|{_YEAR}[./-]{_MONTH}[./-]{_DAY}"
_CLOCK = r"(?:\d\.|[01]\d\.?|2[0-4]\.?)[0-5][05]"
_CURRENCY = r"(?:[$¢£¥₠-₿円元원]|(?<![a-z])(?:usd|eur|gbp|chf|rs|rp|kr|zł|руб|euros?|dollars?|pounds)\b\.?)"
_AMOUNT = rf"(?:\d{{1,3}}(?:[{_GAP}.,']\d{{3}}){{1,4}}(?![{_GAP}{_DASH}]?\d)|\d{{1,12}})(?:[.,]\d\d?)?"
_PRICE = rf"{_AMOUNT}(?:[{_DASH}]{_AMOUNT})?"
_HARMLESS_FORMS = (
    rf"(?:{_DATE})(?: ?[{_DASH}] ?(?:{_DATE}))?",
    rf"{_DAY}\. {_MONTH}\. {_YEAR}|{_YEAR}\. {_MONTH}\. {_DAY}|{_YEAR}(?:0\d|1[012])(?:[012]\d|3[01])",
    rf"{_DAY}\.?[{_DASH}](?:{_DATE})|{_DAY}[./]{_MONTH}\.? ?[{_DASH}] ?{_DAY}[./]{_MONTH}(?:[./]{_YEAR})?",
    rf"(?<!\d ){_DAY} {_MONTH} {_YEAR}(?! \d)|\d{{1,4}}\.\d\d",
    rf"{_YEAR}(?: ?[{_DASH}/ ] ?{_YEAR}){{1,20}}",
    rf"(?<!\d ){_CLOCK} ?[{_DASH}] ?{_CLOCK}",
    rf"{_CURRENCY}[{_GAP}]?{_PRICE}|{_PRICE}[{_GAP}]?{_CURRENCY}(?!\d)",
    # Decimals, grouped thousands and round numbers.
    r"(?<!\d )(?:\d\d?\.\d+|[1-9]\d*[.,]\d\d?(?! \d))|[1-9]\d?(?:[.,]\d{3})+(?:[.,]\d\d?)?",
    rf"(?<!\d )(?:[1-9]\d{{0,2}}(?:[{_GAP}.]\d{{3}})*[{_GAP}.]000|[1-9]\d{{2,3}}0000)(?! \d)",
)
# A form counts only when it stands alone: 06.12.11.56.78 begins like a date, and is a French number.
_HARMLESS = re.compile(
    # After a country or area code, nothing is a date.
    r"(?P<dialled>\+(?:\d[ .-]?){8,11}|(?<![\d:./-])0[1-9]\d{1,3} \d{3,4} \d{3,4})|"
    rf"(?<![\d+])(?<!\d[{_DASH}./])(?<!\d\) )(?:{'|'.join(_HARMLESS_FORMS)})(?![{_DASH}./]?\d)"
    r"|(?<!\d)\d\d?(?:(?::[0-5]\d){1,2}(?!\d)| ?[ap]m\b)",
    re.IGNORECASE,
)


def find_numbers(text: str) -> Iterator[tuple[int, int, NumberKind]]:
    """The start, end and kind of each private number."""
    text = _HARMLESS.sub(lambda match: match["dialled"] or "_" * len(match[0]), text)
    for run in _RUN.finditer(text):
        # Spaces and slashes lie both inside numbers and between them, so the longest fit is taken.
        groups = list(_GROUP.finditer(text, *run.span()))
        done = 0
        for index, first in enumerate(groups):
            if first.start() < done:
                continue
            reach = 1 if len(phonenumbers.normalize_digits_only(first[0])) >= 10 else 8
            for last in reversed(groups[index : index + reach]):
                if kind := _kind(text[first.start() : last.end()]):
                    unclosed = first[0][0] == "(" and ")" not in text[first.start() : last.end()]
                    done = last.end()
                    yield first.start() + unclosed, done, kind
                    break


@lru_cache(maxsize=4096)
def _kind(written: str) -> NumberKind | None:
    digits = phonenumbers.normalize_digits_only(written)
    if not _FEWEST_DIGITS <= len(digits) <= _MOST_DIGITS:
        return None
    if written.lstrip("(")[0] in "+＋":
        return "phone" if phonenumbers.is_possible_number_string(f"+{digits}", "ZZ") else None
    lengths = [len(group) for group in re.findall(r"\d+", written)]
    # A card number with one digit mistyped still gives the others away.
    if lengths == [4, 4, 4, 4] or (len(digits) >= 13 and digits[0] in "23456" and _passes_luhn(digits)):
        return "card"
    is_counting = lengths.count(1) > 2
    return "phone" if not is_counting and _dialled_anywhere().fullmatch(digits) else None


def _passes_luhn(digits: str) -> bool:
    weighted = (int(digit) * (1 + place % 2) for place, digit in enumerate(reversed(digits)))
    return sum(value // 10 + value % 10 for value in weighted) % 10 == 0


@cache
def _dialled_anywhere() -> re.Pattern[str]:
    """Every region's numbering plan as one pattern, which spares parsing a number once for each region."""
    plans = []
    for region in sorted(phonenumbers.SUPPORTED_REGIONS):
        plan = phonenumbers.PhoneMetadata.metadata_for_region(region)
        if plan and plan.general_desc:
            prefix = f"(?:00|011)?{plan.country_code}|{plan.national_prefix or ''}"
            plans.append(f"(?:{prefix})?(?:{plan.general_desc.national_number_pattern})")
    return re.compile("|".join(plans))


# Technical lookalikes.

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
    if not _MANY_DIGITS.search(text):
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
