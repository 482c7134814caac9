"""The tokens that a recipe adds: tokens.add, and one for each name in the speakers file."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import AddedToken

from lorakit.data.columns import plain
from lorakit.data.delimited import detect_dialect, header_position, read_cells
from lorakit.data.tally import Tally
from lorakit.errors import UserError
from lorakit.recipe import TokensSection
from lorakit.text_file import detect_encoding, read_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_TOKENS = 50_000
MAX_TOKEN_CHARACTERS = 200
MAX_SPEAKERS_BYTES = 2**23
HEADER_NAMES = frozenset(
    name + plural
    for name in ("name", "user", "username", "user name", "speaker", "author", "sender", "display name")
    for plural in ("", "s")
)


def wanted_tokens(tokens: TokensSection, encoding: str | None, tally: Tally) -> list[str]:
    names = read_speakers(Path(tokens.speakers), encoding, tally) if tokens.speakers else []
    speakers = [name if name.startswith("<") and name.endswith(">") else f"<{name}>" for name in names]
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


def read_speakers(path: Path, encoding: str | None, tally: Tally) -> list[str]:
    """The first column of a table, with or without a header."""
    encoding = encoding or detect_encoding(path, tally.remark)
    read_text(path, encoding=encoding, max_bytes=MAX_SPEAKERS_BYTES)
    rows = list(read_cells(path, encoding, detect_dialect(path, encoding, None, HEADER_NAMES, Tally())))
    table = [cells for cells, _ in rows]
    start = header_position(table, HEADER_NAMES) if table else 0
    column = next((i for i in range(len(table[start])) if table[start][i].strip()), 0) if table else 0
    if table and plain(table[start][column]) in HEADER_NAMES:
        start += 1
    if start:
        tally.remark(f"{path.name}: all up to {table[start - 1][0][:40]!r} was skipped as a title or header.")
    names = [
        cells[column].strip() for cells in table[start:] if len(cells) > column and cells[column].strip()
    ]
    if not names:
        raise UserError(f"{path}: lists no speakers. Put one name in the first column of each row.")
    return names
