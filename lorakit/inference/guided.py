"""Following a grammar token by token, through llguidance."""

import copy
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from random import Random
from typing import Self

import numpy as np
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

from lorakit.data.grammar import quoted
from lorakit.data.template import ChatTemplate

logger = logging.getLogger(__name__)

_LONGEST_ENDING = 2_000
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SPECIAL = b"\xff"
"""llguidance never takes a token that starts with this byte for text."""


class Vocabulary:
    """A template's tokens as bytes. llguidance would take any added <token> for special, and bar it."""

    def __init__(self, template: ChatTemplate) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.template, self._tokenizer = template, template.tokenizer
        self.stop_ids = template.stop_ids
        self.stop = template.answer_ids(["{}"])[0][-1] if template.config.has_answers else template.end_id
        self.eos_token_id, self.bos_token_id = template.end_id, None
        added = self._tokenizer.added_ids
        special = {*self._tokenizer.unmatched, *(text for text in added if added[text] in self.stop_ids)}
        self.special = {text: added[text] for text in special}
        self._specials = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True)))})")

        backend = self._tokenizer.pretrained.backend_tokenizer
        ids = backend.get_vocab()
        self.tokens = [_SPECIAL] * (max(ids.values()) + 1)
        is_byte_level = b"ByteLevel" in (backend.decoder.__getstate__() if backend.decoder else b"")
        table = _byte_level_table()
        for text, token in ids.items():
            if byte := not is_byte_level and _BYTE_TOKEN.fullmatch(text):
                self.tokens[token] = bytes.fromhex(byte[1])
            elif text in added:
                self.tokens[token] = _SPECIAL + text.encode() if text in special else text.encode()
            elif is_byte_level:
                self.tokens[token] = text.translate(table).encode("latin-1", "replace")
            else:
                self.tokens[token] = text.replace("▁", " ").encode()
        for token in self.stop_ids:  # A line break may be one.
            self.tokens[token] = _SPECIAL + self.tokens[token].lstrip(_SPECIAL)
        self.bytes = {piece: token for token, piece in enumerate(self.tokens) if len(piece) == 1}
        [self._before] = self._tokenizer.encode_pieces(["\x02"])
        self._tokenize = lru_cache(4096)(self._encode)
        self.compiled = LLTokenizer(TokenizerWrapper(self), eos_token=list(self.stop_ids))

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenize(text)

    def _encode(self, text: bytes) -> list[int]:
        """Tokenizes what a grammar forces. SentencePiece would put a space before a text's start."""
        ids = self._tokenizer.encode_pieces([f"\x02{text.decode()}"])[0][len(self._before) :]
        if b"".join(self.tokens[token] for token in ids) == text:
            return ids
        return [self.bytes.get(bytes([byte]), self.eos_token_id) for byte in text]  # It was normalized.

    def bytes_of(self, token: int) -> bytes:
        """A token may be a part of a character. A model may have more rows than there are tokens."""
        piece = self.tokens[token] if token < len(self.tokens) else b""
        return piece.removeprefix(_SPECIAL) or piece

    def written(self, answer: str) -> str:
        """What the model writes to give that answer."""
        if not self.template.config.has_answers:
            return answer
        return self._tokenizer.decode(self.template.answer_ids([answer])[0][:-1], continues=True)

    def literal(self, text: str) -> str:
        """In a grammar. A template's own text may hold special tokens."""
        parts = self._specials.split(text)
        return " ".join(f"<[{self.special[p]}]>" if p in self.special else quoted(p) for p in parts).strip()

    def one_of(self, texts: Iterable[str]) -> str:
        return "(" + " | ".join(self.literal(text) or '""' for text in dict.fromkeys(texts)) + ")"


vocabulary_of = lru_cache(16)(Vocabulary)


def _byte_level_table() -> dict[int, int]:
    """A byte that prints stands for itself. The others stand in their order from 256 on."""
    letters = sorted(map(ord, ByteLevel.alphabet()))
    return dict(enumerate(sorted(set(range(256)) - set(letters)), 256))


class Guided:
    """A constraint. llguidance forces only tokens that the tokenizer would give whatever follows them."""

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(precompute_large_lexemes=False, verbose_errors=False)
        self._vocabulary, self._written = vocabulary, tuple[int, ...]()
        self._narrowed: Callable[[bytes], str | None] | None = None
        self._matcher = LLMatcher(vocabulary.compiled, grammar, log_level=0, limits=limits)

    @property
    def error(self) -> str:
        return self._matcher.get_error().partition("\n")[0][:200]

    def allowed(self) -> NDArray[np.integer]:
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        if self.error:  # Raising would end the other requests too.
            logger.warning(f"An answer ends early, as its schema proved too complex: {self.error}")
            return np.array([self._vocabulary.stop])
        return np.flatnonzero(bits.view(np.bool_))

    def forced(self) -> Sequence[int]:
        is_whole = self._matcher.is_stopped() and not self.error
        return [self._vocabulary.stop] if is_whole else self._matcher.compute_ff_tokens()

    def push(self, token: int) -> None:
        self._matcher.consume_token(token)
        if self._narrowed:
            self._written = (*self._written, token)
            if grammar := self._narrowed(b"".join(map(self._vocabulary.bytes_of, self._written))):
                matcher, self._narrowed = Guided(self._vocabulary, grammar)._matcher, None
                if matcher.consume_tokens(list(self._written)):
                    self._matcher = matcher

    def until(self, narrowed: Callable[[bytes], str | None]) -> Self:
        """A copy that changes over to a narrower grammar, once `narrowed` has one for what is written."""
        other = self.copy()
        other._narrowed = narrowed
        return other

    def ending(self) -> Sequence[int]:
        """Closes whatever is open as soon as it may. A pattern is met by chance."""
        rest, tokens, random = self.copy(), list[int](), Random(0)
        singles = self._vocabulary.bytes
        closers = [singles.get(bytes([byte]), -1) for byte in b'"]}\n ,']
        while not rest._matcher.is_accepting():
            if rest.error or len(tokens) > _LONGEST_ENDING:
                return []
            allowed = rest.allowed()
            short = np.intersect1d(allowed, list(singles.values())).tolist()
            closing = [token for token in closers if token in short][:1]
            # So many choices are those within a string, where only a quote closes anything.
            is_text = len(short) > 20 and closers[0] not in short
            tokens.append(int(random.choice((not is_text and closing) or short or allowed)))
            rest.push(tokens[-1])
        return tokens

    def copy(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other
