"""Tokenizing a whole rendered conversation, such that only the template's own special tokens count.

Where a user's text spells one, a guard character is put inside it. The tokenizer looks for special tokens
before it normalizes, so it misses that one. It then removes the guard, and encodes the text as written.
"""

import json
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from tokenizers import Encoding, Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

GUARD = "\ufdd0"  # Unicode reserves it for a program's own use.
THINK_TAGS = ("<think>", "</think>")
_THINK = re.compile("|".join(THINK_TAGS))


class GuardedTokenizer:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", guarded: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._guarded = {token for token in guarded if len(token.strip()) > 1 and token not in THINK_TAGS}
        firsts = re.escape("".join({token[0] for token in self._guarded}) or GUARD)
        self._starts = re.compile(f"[{firsts}](?<=(?={'|'.join(map(re.escape, self._guarded))}).)", re.DOTALL)

    def guard(self, text: str) -> str:
        text = self._starts.sub(rf"\g<0>{GUARD}", text)
        # A template that takes these tags out would join what stands around them.
        if self._starts.search(_THINK.sub("", text)):
            return _THINK.sub(rf"{GUARD}\g<0>", text)
        return text

    def encode(self, texts: Sequence[str]) -> list[Encoding]:
        plain = [text for text in texts if GUARD not in text]
        encoded = iter(self._plain.encode_batch(plain, add_special_tokens=False))
        return [
            self._unguarding.encode(text, add_special_tokens=False) if GUARD in text else next(encoded)
            for text in texts
        ]

    @cached_property
    def _plain(self) -> Tokenizer:
        plain = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        plain.no_truncation()
        plain.no_padding()
        plain.post_processor = None  # It would trim the spaces from the tokens' offsets.
        return plain

    @cached_property
    def _unguarding(self) -> Tokenizer:
        definition = json.loads(self._plain.to_str())
        for token in definition["added_tokens"]:
            token["normalized"] = token["normalized"] and token["content"] not in self._guarded
        steps = [{"type": "Replace", "pattern": {"String": GUARD}, "content": ""}, definition["normalizer"]]
        definition["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
        return Tokenizer.from_str(json.dumps(definition))
