"""Text to ids and back, such that a user's text stays text. And the tokens that a recipe adds."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tokenizers import AddedToken, Tokenizer

from lorakit.data.records import Stats
from lorakit.data.sources.tables import read_speakers
from lorakit.errors import UserError
from lorakit.recipe import TokensSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The tokenizer needs about 150 bytes for each character that it is working on, so long texts go in pieces.
PIECE_CHARACTERS = 50_000
BATCH_CHARACTERS = 1_000_000
MAX_TOKENS = 50_000
MAX_TOKEN_CHARACTERS = 200
_LOOKAROUND = MAX_TOKEN_CHARACTERS + 50
_LIKELY_CUTS = re.compile(r"\S(?=\s)"), re.compile(r"\w(?=\W)|\d(?=\D)")

T = TypeVar("T")


class SafeTokenizer:
    """A view of a tokenizer in which only the `matched` special tokens are recognised in text.

    Any other, such as a literal <|endoftext|> in a message, is encoded as the characters it is made of.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", matched: Iterable[str] = ()) -> None:
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
            raise UserError(
                f"{tokenizer.name_or_path}: lorakit needs a tokenizer.json with an end-of-text token. "
                "Choose a model that has one."
            )
        self.pretrained = tokenizer
        self.end_token: str = tokenizer.eos_token
        self.end_id: int = tokenizer.eos_token_id
        self.start_id: int = self.end_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self.expects_start = tokenizer("a").input_ids[0] == self.start_id
        """Whether the model saw a start token before every text in pretraining. GPT-2 did not."""

        backend, wanted = tokenizer.backend_tokenizer, set(matched)
        added = dict(sorted(backend.get_added_tokens_decoder().items()))
        for token in added.values():
            token.special = token.special and token.content not in wanted
        # Gemma lists its runs of spaces here, as ▁▁. They are ordinary tokens, which the decoder must see.
        self._added = {id_: token.content for id_, token in added.items() if token.content.strip("▁")}
        self.added_ids = {content: id_ for id_, content in self._added.items()}
        self.unmatched = [token.content for token in added.values() if token.special]

        self._backend = Tokenizer(backend.model)  # Shared: a copy takes half a second and 70 MB for GPT-2.
        for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
            setattr(self._backend, part, getattr(backend, part))
        self._backend.add_tokens([*added.values()])
        digest = hashlib.sha256(self._backend.to_str().encode()).hexdigest()
        self.identity = [digest, self.start_id, self.end_id, self.expects_start, tokenizer.chat_template]
        """Equal for tokenizers that give the same ids."""
        self._backend.encode_special_tokens = True
        [self._letter] = self.encode_pieces(["a"])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, with nothing put before or after. Runs on all cores."""
        if max(map(len, texts), default=0) <= PIECE_CHARACTERS:
            return self.encode_pieces(list(texts))
        ignored = Stats()
        pieces = [list(self.pieces([text], ignored)) for text in texts]
        encoded = iter(self.encode_pieces([piece for parts in pieces for piece in parts]))
        return [list(itertools.chain(*itertools.islice(encoded, len(parts)))) for parts in pieces]

    def encode_pieces(self, pieces: list[str]) -> list[list[int]]:
        return [piece.ids for piece in self._backend.encode_batch_fast(pieces, add_special_tokens=False)]

    def pieces(self, chunks: Iterable[str], stats: Stats) -> Iterator[str]:
        """One text, cut anew at places where the pieces' ids join up to the ids of the whole."""
        text = ""
        for chunk in chunks:
            text, start = text + chunk, 0
            while len(text) - start > PIECE_CHARACTERS + _LOOKAROUND:
                cut = self._clean_cut(text, start + PIECE_CHARACTERS // 2, start + PIECE_CHARACTERS)
                if cut is None:
                    cut = start + PIECE_CHARACTERS
                    what = f"Stretches of {PIECE_CHARACTERS // 2:,} characters without a word end"
                    stats.counted[f"{what}, tokenized in two parts"] += 1
                yield text[start:cut]
                start = cut
            text = text[start:]
        if text:
            yield text

    def decode(self, ids: Iterable[int], *, continues: bool = False) -> str:
        """SentencePiece drops the space that a text begins with. One that `continues` another keeps it."""
        pieces: list[str] = []
        for added, run in itertools.groupby(map(int, ids), key=self._added.__contains__):
            if added:  # The byte-level decoder garbles added tokens such as <José>, so they bypass it.
                pieces += map(self._added.__getitem__, run)
            else:
                before = self._letter if continues or pieces else []
                pieces.append(self._backend.decode([*before, *run])[len(self._backend.decode(before)) :])
        return "".join(pieces)

    def count_look_alikes(self, texts: list[str], stats: Stats) -> None:
        joined = "\n".join(texts)
        for token in self.unmatched:
            what = f"Times that {token} in the data stayed ordinary text"
            stats.counted[f"{what} (list it in tokens.add to change that)"] += joined.count(token)

    def _clean_cut(self, text: str, low: int, high: int) -> int | None:
        """Word ends are likely. Each is tried, as tokenizers differ and an added token may hold a space."""
        for pattern in _LIKELY_CUTS:
            for match in itertools.islice(pattern.finditer(text, low, high), 20):
                cut = match.end()
                before, after = text[max(0, cut - _LOOKAROUND) : cut], text[cut : cut + _LOOKAROUND]
                left, right, whole = self.encode_pieces([before, after, before + after])
                if left + right == whole:
                    return cut
        return None


def batched(
    items: Iterable[T], texts: Callable[[Any], Iterable[Sized]] = lambda text: [text]
) -> Iterator[list[T]]:
    """Batches that are large enough to keep every core busy, and small enough to keep memory flat."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += sum(map(len, texts(item))) + 100  # Even a tiny record costs memory.
        if total >= BATCH_CHARACTERS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def speaker_token(name: str) -> str:
    return f"<{name}>"


def speaker_of(token: str) -> str | None:
    return token[1:-1] if token.startswith("<") and token.endswith(">") else None


def wanted_tokens(tokens: TokensSection, encoding: str | None, stats: Stats) -> list[str]:
    names = read_speakers(Path(tokens.speakers), encoding, stats) if tokens.speakers else []
    speakers = [speaker_token(name) if speaker_of(name) is None else name for name in names]
    return list(dict.fromkeys([*tokens.add, *speakers]))


def add_tokens(tokenizer: "PreTrainedTokenizerBase", tokens: Sequence[str]) -> None:
    """Add them in order as special tokens. One that the tokenizer has as such keeps its id."""
    if len(tokens) > MAX_TOKENS:
        raise UserError(f"tokens: {len(tokens):,} are more than the limit of {MAX_TOKENS:,}. List fewer.")
    present = tokenizer.get_added_vocab()
    new = [token for token in tokens if token not in present]
    vocabulary = tokenizer.get_vocab() if new else {}
    for token in new:
        if not token.strip() or len(token) > MAX_TOKEN_CHARACTERS:
            raise UserError(
                f"tokens: {token[:40]!r} is blank or over {MAX_TOKEN_CHARACTERS} characters. Remove it."
            )
        if token in vocabulary:
            raise UserError(
                f"tokens.add: {token!r} is already an ordinary token, and adding it would split every word "
                f"that holds it. Remove it, or write it as <{token}> in the recipe and the data."
            )
    tokenizer.add_tokens(
        [AddedToken(token, special=True, normalized=False) for token in new], special_tokens=True
    )
    if "[PAD]" in tokens and tokenizer.pad_token is None:
        tokenizer.pad_token = "[PAD]"
