"""Finds phone and card numbers in text, and tells them from dates, times and amounts.

Every version of the scrubbing rules shares these, so a change here stops older runs from resuming.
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


def has_many_digits(text: str) -> bool:
    return _MANY_DIGITS.search(text) is not None


def find_numbers(text: str) -> Iterator[tuple[int, int, NumberKind]]:
    """The start, end and kind of each private number."""
    if not has_many_digits(text):
        return
    text = _HARMLESS.sub(lambda match: match["dialled"] or "_" * len(match[0]), text)
    for run in _RUN.finditer(text):
        # Spaces and slashes lie both inside numbers and between them, so the longest fit is taken.
        groups = list(_GROUP.finditer(text, *run.span()))
        done = 0
        for index, first in enumerate(groups):
            if first.start() < done:
                continue
            reach = 1 if len(_digits(first[0])) >= 10 else 8
            for last in reversed(groups[index : index + reach]):
                if kind := _kind(text[first.start() : last.end()]):
                    unclosed = first[0][0] == "(" and ")" not in text[first.start() : last.end()]
                    done = last.end()
                    yield first.start() + unclosed, done, kind
                    break


@lru_cache(maxsize=4096)
def _kind(written: str) -> NumberKind | None:
    digits = _digits(written)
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


def _digits(written: str) -> str:
    return phonenumbers.normalize_digits_only(written)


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
