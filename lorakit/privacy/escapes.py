"""Reads text through the escapes of URLs, HTML and JSON, and through "ann [at] example [dot] com"."""

import html
import re
from urllib.parse import unquote

_ESCAPE = re.compile(
    r"%(?:25){0,2}[0-7][0-9A-Fa-f]|%[C-Fc-f][0-9A-Fa-f](?:%[89ABab][0-9A-Fa-f]){1,3}"
    r"|&#?\w{2,8};|\\u[0-9A-Fa-f]{4}|＠|\[(?i:at|dot)\] ?|\((?i:at|dot)\) ?|\{(?i:at|dot)\} ?"
)


def unescaped(text: str) -> tuple[str, list[int]] | None:
    """The plain text, and where each of its characters, and its end, lie in `text`. None without escapes."""
    # Most messages have none of these signs, and `in` is much quicker than a search.
    has_sign = "%" in text or "&" in text or "\\" in text or "＠" in text
    has_bracket = "[" in text or "(" in text or "{" in text
    if not (has_sign or has_bracket) or not _ESCAPE.search(text):
        return None
    pieces: list[str] = []
    places: list[int] = []
    done = 0
    for escape in _ESCAPE.finditer(text):
        before = text[done : escape.start()]
        if escape[0][0] in "[({":
            before = before.removesuffix(" ")
        meaning = _meaning(escape[0])
        start = done + len(before)
        pieces += [before, meaning]
        places += [*range(done, start), *[start] * len(meaning)]
        done = escape.end()
    return "".join(pieces) + text[done:], [*places, *range(done, len(text) + 1)]


def _meaning(escape: str) -> str:
    match escape[0]:
        case "%":
            # A link inside a link is escaped twice.
            return unquote(unquote(unquote(escape)))
        case "&":
            return html.unescape(escape)
        case "\\":
            return chr(int(escape[2:], 16))
        case _:
            return "." if "dot" in escape.lower() else "@"
