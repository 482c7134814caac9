"""Replaces private values before they reach the tokenizer."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from lorakit.privacy.escapes import unescaped
from lorakit.privacy.lookalikes import find_private_numbers, is_mailbox

if TYPE_CHECKING:
    from lorakit.data.records import Message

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


class Scrubber:
    """Use one for the training and the held-out data, so that a person has the same name in both."""

    def __init__(self, words: Iterable[str] = ()) -> None:
        self.counts: Counter[Kind] = Counter()
        """Replacements by kind. A name counts once, however much its owner wrote."""
        self.replaced: Counter[tuple[Kind, str]] = Counter()
        """The same replacements by kind and value, as written. Never to be cached or saved."""
        self._listed = list(words)
        self._words = word_pattern(self._listed)
        self._words_seen: set[str] = set()
        self._names: dict[str, str] = {}

    def scrub_messages(self, messages: Sequence["Message"]) -> list["Message"]:
        self._name(dict.fromkeys(message.speaker for message in messages))
        scrubbed = []
        for message in messages:
            speaker = self._names[message.speaker]
            text = self.scrub_text(message.text)
            unchanged = speaker == message.speaker and text == message.text
            scrubbed.append(message if unchanged else replace(message, speaker=speaker, text=text))
        return scrubbed

    def scrub_text(self, text: str) -> str:
        spans = self._spans(text)
        if not spans:
            return text
        pieces, done = [], 0
        for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
            if kind == "word":
                self._words_seen.add(text[start:end])
            if end <= done:
                continue
            self.counts[kind] += 1
            self.replaced[kind, text[start:end]] += 1
            pieces += [text[done:start], PLACEHOLDERS[kind]]
            done = end
        return "".join(pieces) + text[done:]

    def find(self, text: str) -> Iterator[Span]:
        """The start, end and kind of each private value, in no order. They may overlap."""
        yield from self._spans(text)

    def unmatched_words(self) -> list[int]:
        """The places in the list, from 1, of the words that were in nothing scrubbed so far."""
        seen = "\0".join(self._words_seen)
        if reading := unescaped(seen):
            seen += "\0" + reading[0]
        patterns = enumerate((word_pattern([word]) for word in self._listed), 1)
        return [place for place, pattern in patterns if pattern and not pattern.search(seen)]

    def _spans(self, text: str) -> list[Span]:
        spans = self._spans_as_written(text)
        if not (reading := unescaped(text)):
            return spans
        # Both readings count, since the "%55" of "100%5550143" is no escape.
        plain, places = reading
        for start, end, kind in self._spans_as_written(plain):
            before = max(0, start - 1)
            if text[places[before] : places[end]] != plain[before:end]:
                spans.append((places[start], places[end], kind))
        return list(dict.fromkeys(spans))

    def _spans_as_written(self, text: str) -> list[Span]:
        spans: list[Span] = list(find_private_numbers(text))
        if "@" in text:
            for match in EMAIL.finditer(text):
                if is_mailbox(match):
                    spans.append((*match.span(), "email"))
        if self._words:
            for match in self._words.finditer(text):
                spans.append((*match.span(), "word"))
        return spans

    def _name(self, speakers: Iterable[str]) -> None:
        """Changed names are numbered, so that two people known only by their phones stay two."""
        new = {speaker: self.scrub_text(speaker) for speaker in speakers if speaker not in self._names}
        taken = {*self._names.values(), *new}
        numbers: Counter[str] = Counter()
        for speaker, scrubbed in new.items():
            name = speaker
            while scrubbed != speaker and name in taken:
                numbers[scrubbed] += 1
                name = f"{scrubbed} {numbers[scrubbed]}"
            self._names[speaker] = name
            taken.add(name)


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
