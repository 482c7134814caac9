"""The timestamps that begin WhatsApp's messages, in any region's layout."""

import itertools
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple

Order = Literal["day/month/year", "month/day/year", "year/month/day", "year/day/month"]
Date = tuple[str, str, str]

DIRECTION_MARKS = "\u200e\u200f\u061c\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"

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


class Shape(NamedTuple):
    """What all the headers of one file have in common, and lines pasted from elsewhere mostly lack."""

    bracket: str | None
    slash: str
    colon: str
    long_year: bool
    seconds: bool
    comma: bool
    has_words: bool


def find_header(line: str) -> re.Match[str] | None:
    return _HEADERS[0].match(line) or _HEADERS[1].match(line)


def shape_of(header: re.Match[str]) -> Shape:
    bracket, slash, colon, a, c, second, between, after = header.group(
        "bracket", "slash", "colon", "a", "c", "second", "between", "after"
    )
    return Shape(
        bracket, slash, colon, len(a + c) > 4, bool(second), "," in between, bool(_words(between + after))
    )


def date_of(header: re.Match[str]) -> Date:
    return header["a"], header["b"], header["c"]


def time_of(header: re.Match[str], order: Order) -> datetime | None:
    """Nothing for a date or time that does not exist."""
    day = _day(date_of(header), order)
    hour, minute, second = int(header["hour"]), int(header["minute"]), int(header["second"] or 0)
    if day is None or hour > 24 or minute > 59 or second > 59:
        return None
    if (half_day := _half_day(header["between"] + header["after"])) is not None:
        hour = hour % 12 + half_day
    return day + timedelta(0, hour % 24 * 3600 + minute * 60 + second)


def choose_order(dates: Sequence[Date], month_first: bool) -> tuple[Order, bool]:
    """The order of the fields, and whether it is a guess. `month_first` breaks a tie.

    The best has the fewest impossible dates, then the fewest steps back, then the shortest span.
    """
    orders: list[Order] = ["month/day/year", "day/month/year"]
    if not month_first:
        orders.reverse()
    orders.append("year/month/day")
    scores = {order: _implausibility(_day(date, order) for date in dates) for order in orders}
    # This one is so rare that it must explain dates which no other order can.
    rare = _implausibility(_day(date, "year/day/month") for date in dates)
    if rare[0] < min(scores.values())[0]:
        return "year/day/month", False
    best = min(orders, key=scores.__getitem__)
    rivals = [order for order in orders[:2] if order != best and scores[order][0] == scores[best][0]]
    return best, any(_day(date, rival) != _day(date, best) for rival in rivals for date in dates)


def _implausibility(read: Iterable[datetime | None]) -> tuple[int, int, timedelta]:
    tried = list(read)
    days = [day for day in tried if day]
    steps_back = sum(later < earlier for earlier, later in itertools.pairwise(days))
    return len(tried) - len(days), steps_back, max(days) - min(days) if days else timedelta(0)


@lru_cache(maxsize=64)
def _day(date: Date, order: Order) -> datetime | None:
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
