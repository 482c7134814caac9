"""The tokens that a recipe adds: tokens.add, and one for each name in the speakers file."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import AddedToken

from lorakit.data.sources.tables import read_speakers
from lorakit.data.tally import Tally
from lorakit.errors import UserError
from lorakit.recipe import TokensSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_TOKENS = 50_000
MAX_TOKEN_CHARACTERS = 200


def speaker_token(name: str) -> str:
    return f"<{name}>"


def speaker_of(token: str) -> str | None:
    return token[1:-1] if token.startswith("<") and token.endswith(">") else None


def count_unused(tokens: Sequence[str], tally: Tally) -> None:
    shown = ", ".join(tokens[:5]) + (", ..." if len(tokens) > 5 else "")
    tally.counted[f"Added tokens that never occur in the training data ({shown})"] = len(tokens)


def wanted_tokens(tokens: TokensSection, encoding: str | None, tally: Tally) -> list[str]:
    names = read_speakers(Path(tokens.speakers), encoding, tally) if tokens.speakers else []
    speakers = [speaker_token(name) if speaker_of(name) is None else name for name in names]
    return list(dict.fromkeys([*tokens.add, *speakers]))


def add_tokens(tokenizer: "PreTrainedTokenizerBase", tokens: Sequence[str]) -> None:
    """Add them in order as special tokens. One that the tokenizer has as such keeps its id."""
    if len(tokens) > MAX_TOKENS:
        raise UserError(f"tokens: {len(tokens):,} are more than the limit of {MAX_TOKENS:,}. List fewer.")
    vocabulary, present = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    new = [token for token in tokens if token not in present]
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
        [AddedToken(each, special=True, normalized=False) for each in new], special_tokens=True
    )
    if "[PAD]" in tokens and tokenizer.pad_token is None:
        tokenizer.pad_token = "[PAD]"
