"""Scrubbing: a transform that replaces private values in every format and field, and one that counts them."""

import hashlib
import html
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, Literal
from urllib.parse import unquote

from lorakit.chats.values import find_private_numbers, is_mailbox
from lorakit.data.records import TEXT, Conversation, Message
from lorakit.data.transforms import Conversations, Reading

Kind = Literal["phone", "email", "card", "word"]
Span = tuple[int, int, Kind]
PLACEHOLDERS: dict[Kind, str] = {
    "phone": "[phone]",
    "email": "[email]",
    "card": "[card]",
    "word": "[private]",
}

# Chinese, Japanese and Thai put no space around a word, so only other letters extend one.
_LETTER = r"[^\W_\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af]"
EMAIL = re.compile(
    rf"{_LETTER}(?:{_LETTER}|[._%+'-]){{0,63}}@(?:(?:{_LETTER}|-){{1,63}}\.){{1,8}}(?!\d){_LETTER}{{2,24}}"
)
# What stands for the space of a phrase in links, file names and hashtags.
_ANY_GAP = r"(?:\s+|[_+.\u2010-\u2015-])?"
_INNER_DASH = re.compile(r"(?<=[^\W_])[_-](?=[^\W_])")
_ESCAPE = re.compile(
    r"%(?:25){0,2}[0-7][0-9A-Fa-f]|%[C-Fc-f][0-9A-Fa-f](?:%[89ABab][0-9A-Fa-f]){1,3}"
    r"|&#?\w{2,8};|\\u[0-9A-Fa-f]{4}|＠|\[(?i:at|dot)\] ?|\((?i:at|dot)\) ?|\{(?i:at|dot)\} ?"
)
# Seven digits close together, an @ or an escape. Few lines have any, so few pay for the slower patterns.
_SIGN = re.compile(
    r"[\d@＠%&\\\[({](?:(?<=\d)(?:\D{0,3}\d){6}|(?<=[@＠])|(?<=%)[\dA-Fa-f]{2}|(?<=&)#?\w{2,8};|(?<=\\)u"
    r"|(?i:at|dot)[])}])"
)
_REACH = 600
_JINJA_TAG = re.compile(r"(\{\{.*?\}\}|\{%.*?%\})", re.DOTALL)
_OUR_KEYS = ("reasoning_content", "tool_calls", "function", "name", "arguments")
MAX_PLACES = 100_000


def scrub(conversations: Conversations, reading: Reading) -> Conversations:
    words = reading.spec.chat.private_words
    # The templates are saved with the adapter, and must give the prompts that it was trained on.
    reading.config = replace(reading.config, row_keys=scrubbed_keys(reading.config.row_keys, words))
    return scrubbed(conversations, reading, Scrubber(words))


def scrubbed(conversations: Conversations, reading: Reading, scrubber: "Scrubber") -> Iterator[Conversation]:
    reading.replaced = scrubber.replaced
    yield from (scrubber.scrub(conversation, reading.spec.format.has_roles) for conversation in conversations)
    counted = reading.stats.counted
    counted["Private values that were scrubbed (chat.scrub sets that)"] = scrubber.replaced.total()
    unmatched = [
        place for place in scrubber.unmatched_words() if place <= len(reading.recipe.chat.private_words)
    ]
    # By their place in the list, since a misspelt private word is still private.
    places = ", ".join(f"#{place}" for place in unmatched[:10]) + (", ..." if len(unmatched) > 10 else "")
    if not reading.trained:
        counted[f"Entries of chat.private_words that match nothing ({places}; check their spelling)"] = len(
            unmatched
        )


def count(conversations: Conversations, reading: Reading) -> Conversations:
    """With scrubbing off. Where each value first stands is kept under its hash, so that `share` can say."""
    words, counted, places = reading.spec.chat.private_words, reading.stats.counted, reading.private_values
    finder, has_people = Scrubber(words), reading.spec.format.has_people
    for conversation in conversations:
        messages, tools = conversation.messages, conversation.tools
        if conversation.rejected:
            messages = [*messages, *(message for message in conversation.rejected if message.train)]
        for message in messages:
            text, origin, done = message.content, message.origin, 0
            if message.extras or tools or has_people:
                text, tools = "\n; ".join(_leaves([text, message.role, message.extras, tools])), ()
            for start, end, kind in sorted(finder.find(text)):
                counted["Private values that are not scrubbed (chat.scrub: true replaces them)"] += 1
                if conversation.is_stretch:
                    origin, done = origin._replace(line=origin.line + text.count("\n", done, start)), start
                if len(places) < MAX_PLACES:
                    place = origin._replace(source=PurePath(origin.source).name)
                    places.setdefault(value_hash(kind, text[start:end]), str(place))
        yield conversation
    if not reading.trained:
        counted["Entries of chat.private_words that hide nothing, as chat.scrub is off"] = len(words)


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for part in value.items() if isinstance(value, dict) else value:
            yield from _leaves(part)
    elif value is not None:
        yield str(value)


def scrubbed_keys(row_keys: dict[str, str], words: Sequence[str]) -> dict[str, str]:
    """The row templates with their text scrubbed. A key goes if its code, or a column's name, is private."""
    scrubber, kept = Scrubber(words), {}
    for key, source in row_keys.items():
        parts = ["", source] if key.endswith("_column") else _JINJA_TAG.split(source)
        if not any(map(scrubber.find, parts[1::2])):
            parts[::2] = map(scrubber.scrub_text, parts[::2])
            kept[key] = "".join(parts)
    return kept


class Scrubber:
    """Use one for the training and the held-out data, so that a person has the same name in both."""

    def __init__(self, words: Iterable[str] = ()) -> None:
        self.replaced: Counter[tuple[str, str]] = Counter()
        """By kind and value, as written. A name counts once, however much its owner wrote."""
        self._listed = list(words)
        self._words = word_pattern(self._listed)
        self._words_seen: set[str] = set()
        self._names = {TEXT: TEXT}

    def scrub(self, conversation: Conversation, has_roles: bool) -> Conversation:
        if has_roles:
            self._names |= {role: role for role in ("system", "user", "assistant", "tool")}
        return conversation._replace(
            messages=self._messages(conversation.messages),
            tools=conversation.tools and self._nested(conversation.tools),
            rejected=conversation.rejected and self._messages(conversation.rejected),
        )

    def _messages(self, messages: Sequence[Message]) -> list[Message]:
        self._name([message.role for message in messages if message.role not in self._names])
        scrubbed = []
        for message in messages:
            role, content = self._names[message.role], self.scrub_text(message.content)
            if role != message.role or content != message.content or message.extras:
                message = message._replace(role=role, content=content, extras=self._nested(message.extras))
            scrubbed.append(message)
        return scrubbed

    def _nested(self, value: Any) -> Any:
        """Reasoning, tools and calls. A call's argument may well be a phone number as a number."""
        if isinstance(value, dict):
            return {
                key if key in _OUR_KEYS else self._nested(key): self._nested(item)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return list(map(self._nested, value))
        is_text = isinstance(value, str | int) and (scrubbed := self.scrub_text(str(value))) != str(value)
        return scrubbed if is_text else value

    def scrub_text(self, text: str) -> str:
        spans = self.find(text)
        if not spans:
            return text
        pieces, done = [], 0
        for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
            if kind == "word":
                self._words_seen.add(text[start:end])
            if end <= done:
                continue
            self.replaced[kind, text[start:end]] += 1
            pieces += [text[done:start], PLACEHOLDERS[kind]]
            done = end
        return "".join(pieces) + text[done:]

    def find(self, text: str) -> list[Span]:
        """The start, end and kind of each private value, in no order. They may overlap."""
        spans = self._words_in(text) if self._words else []
        for start, end in _passages(text) if _SIGN.search(text) else ():
            spans += [
                (start + first, start + last, kind) for first, last, kind in self._in_passage(text[start:end])
            ]
        return spans and list(dict.fromkeys(spans))

    def unmatched_words(self) -> list[int]:
        """The places in the list, from 1, of the words that were in nothing scrubbed so far."""
        seen = "\0".join(self._words_seen)
        if reading := unescaped(seen):
            seen += "\0" + reading[0]
        patterns = enumerate((word_pattern([word]) for word in self._listed), 1)
        return [place for place, pattern in patterns if pattern and not pattern.search(seen)]

    def _in_passage(self, text: str) -> list[Span]:
        spans = _values_in(text)
        if reading := unescaped(text):
            # Both readings count, since the "%55" of "100%5550143" is no escape.
            plain, places = reading
            for start, end, kind in _values_in(plain) + self._words_in(plain):
                before = max(0, start - 1)
                if text[places[before] : places[end]] != plain[before:end]:
                    spans.append((places[start], places[end], kind))
        return spans

    def _words_in(self, text: str) -> list[Span]:
        return [(*match.span(), "word") for match in self._words.finditer(text)] if self._words else []

    def _name(self, speakers: Sequence[str]) -> None:
        """Changed names are numbered, so that two people known only by their phones stay two."""
        if not speakers:
            return
        new = {speaker: self.scrub_text(speaker) for speaker in dict.fromkeys(speakers)}
        taken = {*self._names.values(), *new}
        numbers: Counter[str] = Counter()
        for speaker, scrubbed in new.items():
            name = speaker
            while scrubbed != speaker and name in taken:
                numbers[scrubbed] += 1
                name = f"{scrubbed} {numbers[scrubbed]}"
            self._names[speaker] = name
            taken.add(name)


def _passages(text: str) -> list[list[int]]:
    """The lines with a sign of a private value, each with the line before, which may say what it is."""
    passages: list[list[int]] = []
    for sign in _SIGN.finditer(text):
        low, high = max(0, sign.start() - _REACH), sign.end() + _REACH
        line = text.rfind("\n", low, sign.start())
        start = max(low, text.rfind("\n", low, max(low, line)) + 1)
        # A pattern that looks ahead must not meet the end of the passage.
        end = line_end + 2 if (line_end := text.find("\n", sign.end(), high)) >= 0 else high
        if passages and start <= passages[-1][1]:
            passages[-1][1] = end
        else:
            passages.append([start, end])
    return passages


def _values_in(text: str) -> list[Span]:
    addresses = filter(is_mailbox, EMAIL.finditer(text)) if "@" in text else ()
    return [*find_private_numbers(text), *((*address.span(), "email") for address in addresses)]


def value_hash(kind: str, text: str) -> str:
    return hashlib.sha256(comparable(kind, text).encode()).hexdigest()[:16]


def comparable(kind: str, text: str) -> str:
    """A number is the same however it is grouped, and a word in any case."""
    return re.sub(r"[\W_]", "", text) if kind in ("phone", "card") else " ".join(text.casefold().split())


def _letter_pattern(letter: str, gap: str) -> str:
    """Phones type a curly apostrophe where keyboards type a straight one."""
    return gap if letter == " " else "['’]" if letter in "'’" else re.escape(letter)


def word_pattern(
    words: Iterable[str], gap: str = _ANY_GAP, dashes: re.Pattern[str] = _INNER_DASH
) -> re.Pattern[str] | None:
    """Whole words in any case, with their accents composed or not, and the longest first."""
    spellings = {
        spelling.strip()
        for word in words
        for spelling in (unicodedata.normalize("NFC", word), unicodedata.normalize("NFD", word))
        if word.strip()
    }
    choices = []
    for word in sorted(spellings, key=lambda word: (-len(word), word)):
        parts = dashes.sub(" ", word).split()
        first, *rest = (_letter_pattern(letter, gap) for letter in " ".join(parts))
        # Looking behind only after the first letter has matched keeps a long list fast.
        start = f"(?<!{_LETTER}.)" if re.match(_LETTER, word[0]) else ""
        end = f"(?!{_LETTER})" if re.match(_LETTER, word[-1]) else ""
        choices.append(first + start + "".join(rest) + end)
    return re.compile("|".join(choices), re.IGNORECASE) if choices else None


def unescaped(text: str) -> tuple[str, list[int]] | None:
    """Text read through the escapes of URLs, HTML and JSON, and through "ann [at] example [dot] com".

    With it comes where each of its characters, and its end, lie in `text`. None without escapes.
    """
    if not _ESCAPE.search(text):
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
