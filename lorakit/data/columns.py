"""Which of a table's columns hold the text, or the prompt and the completion."""

import itertools
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache

from lorakit.data.records import Conversation, Row, Text
from lorakit.data.tally import Tally
from lorakit.errors import UserError, did_you_mean
from lorakit.recipe.keys import DataSection
from lorakit.system.text_file import MAX_RECORD_CHARACTERS

# Each in order of preference.
TEXT_NAMES = ("text", "content", "body", "sentence", "prompt", "line")
PROMPT_NAMES = ("prompt", "instruction", "question", "input")
COMPLETION_NAMES = ("completion", "output", "response", "answer", "reply")
CONTEXT_NAMES = ("input", "context")
CHAT_NAMES = ("messages", "conversations")
KNOWN_NAMES = frozenset([*TEXT_NAMES, *PROMPT_NAMES, *COMPLETION_NAMES, *CHAT_NAMES])


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """A column's name without the differences that people do not see or mean."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())


def named_columns(data: DataSection) -> frozenset[str]:
    names = (data.text_column, data.prompt_column, data.completion_column)
    return frozenset(plain(name) for name in names if name)


def known_column(row: Row, names: Iterable[str]) -> str | None:
    return next((column for name in names for column in row.cells if plain(column) == name), None)


def holds_pairs(row: Row, data: DataSection) -> bool:
    known = not data.text_column and known_column(row, PROMPT_NAMES) and known_column(row, COMPLETION_NAMES)
    return bool(data.prompt_column or data.completion_column or known)


def holds_messages(row: Row, data: DataSection) -> bool:
    column = known_column(row, CHAT_NAMES)
    return bool(not data.text_column and column and isinstance(row.cells[column], list))


def texts(rows: Iterator[Row], data: DataSection, tally: Tally) -> Iterator[Text]:
    if (first := next(rows, None)) is None:
        return
    column = data.text_column or known_column(first, TEXT_NAMES)
    if column is None:
        if len(first.cells) != 1:
            raise _unclear(
                first, "data.text_column, or for pairs data.prompt_column and data.completion_column"
            )
        [column] = first.cells
    if not data.text_column and len(first.cells) > 1:
        tally.remark(f"The text is in the column {column!r}. Set data.text_column for another.")
    for row in itertools.chain([first], rows):
        if (text := _cell(row, column, tally)).strip():
            yield Text(text, row.origin)
        else:
            tally.dropped["rows without text"] += 1


def pairs(rows: Iterator[Row], data: DataSection, tally: Tally) -> Iterator[Conversation]:
    if (first := next(rows, None)) is None:
        return
    prompt_column = data.prompt_column or known_column(first, PROMPT_NAMES)
    completion_column = data.completion_column or known_column(first, COMPLETION_NAMES)
    if not prompt_column or not completion_column or plain(prompt_column) == plain(completion_column):
        raise _unclear(first, "data.prompt_column and data.completion_column to two of them")
    is_alpaca = not data.prompt_column and plain(prompt_column) == "instruction"
    if not (data.prompt_column and data.completion_column):
        tally.remark(
            f"The prompt is {prompt_column!r}{' with its input' if is_alpaca else ''}, and the completion is "
            f"{completion_column!r}. Set data.prompt_column and data.completion_column for others."
        )
    for row in itertools.chain([first], rows):
        prompt, completion = _cell(row, prompt_column, tally), _cell(row, completion_column, tally)
        context_column = known_column(row, CONTEXT_NAMES) if is_alpaca else None
        if context_column and (context := _cell(row, context_column, tally)).strip():
            prompt = f"{prompt}\n\n{context}"
        if completion.strip():
            yield Conversation.pair(prompt, completion, row.origin)
        else:
            tally.dropped["rows without a completion"] += 1


def _cell(row: Row, column: str, tally: Tally) -> str:
    value = row.cells[column if column in row.cells else _spelled_otherwise(row, column)]
    if isinstance(value, list | dict | bytes):
        kind = {list: "a list", dict: "an object", bytes: "bytes"}[type(value)]
        raise UserError(f"{row.origin}: {column!r} holds {kind}, not text. Name a column that holds text.")
    if not isinstance(value, str):
        return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    if len(value) > MAX_RECORD_CHARACTERS:
        raise UserError(
            f"{row.origin}: {column!r} is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
            "Split it, or save it as a .txt file."
        )
    try:
        value.encode()
    except UnicodeEncodeError:
        # JSON can spell half of an emoji, which is what cutting a string short in JavaScript leaves.
        tally.counted["Cells in which half a character was replaced by \ufffd"] += 1
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value


def _spelled_otherwise(row: Row, column: str) -> str:
    if found := known_column(row, [plain(column)]):
        return found
    raise UserError(
        f"{row.origin}: there is no column {column!r}.{did_you_mean(column, row.cells)} "
        f"The columns are {_listed(row)}."
    )


def _unclear(row: Row, keys: str) -> UserError:
    return UserError(
        f"{row.origin.source}: it is not clear what to learn from the columns {_listed(row)}. Set {keys}."
    )


def _listed(row: Row) -> str:
    names = [repr(name[:40]) for name in itertools.islice(row.cells, 30)]
    return ", ".join(names) + (" and more" if len(row.cells) > len(names) else "") if names else "(none)"
