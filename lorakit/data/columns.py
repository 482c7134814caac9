"""Which of a table's columns hold the text, or the prompt and the answer. The others are named as unused."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import astuple, dataclass

from lorakit.data.records import Row, Text, plain, whole_characters
from lorakit.data.row_template import RowTemplate, row_template
from lorakit.data.tally import Tally
from lorakit.data.turns import ROLES, decoded, turns_in
from lorakit.errors import UserError, did_you_mean
from lorakit.recipe import TEMPLATE_KEYS, DataSection
from lorakit.system.text_file import MAX_RECORD_CHARACTERS

# Each in order of preference.
TEXT_NAMES = ("text", "content", "body", "sentence", "prompt", "line")
PROMPT_NAMES = ("prompt", "instruction", "question", "input")
COMPLETION_NAMES = ("completion", "output", "response", "answer", "reply")
CHAT_NAMES = ("messages", "conversations")
KNOWN_NAMES = frozenset([*TEXT_NAMES, *PROMPT_NAMES, *COMPLETION_NAMES, *CHAT_NAMES])

_PROMPTS = (*PROMPT_NAMES, "query", "problem", "inputs", "user", "human")
_ANSWERS = (*COMPLETION_NAMES, "target", "targets", "solution", "assistant", "ideal")
_CHOSEN = ("chosen", "chosen response", "response chosen", "preferred output")
_REJECTED = ("rejected", "rejected response", "response rejected", "non preferred output")
SYSTEM_NAMES = ("system", "system prompt", "system message", "system instruction", "systeminstruction")
_VERDICTS = ("label", "kto tag", "correct", "is correct", "accepted", "approved", "thumbs up")
_SCORES = ("score", "rating", "reward", "quality", "grade", "verdict", "feedback", "weight")
LIKE_AN_ANSWER = (*_ANSWERS, *_CHOSEN, "label", "labels", "answers", "summary", "translation", "reference")


@dataclass
class Columns:
    """The column that holds each part of a conversation, where the row has one and no template makes it."""

    prompt: str | None = None
    """Text, or a list of turns."""
    context: str | None = None
    answer: str | None = None
    rejected: str | None = None
    system: str | None = None
    history: str | None = None
    reasoning: str | None = None
    tools: str | None = None
    verdict: str | None = None
    """Whether the answer is a good one."""


def templates(data: DataSection) -> dict[str, RowTemplate]:
    return {key: row_template(key, source) for key in TEMPLATE_KEYS if (source := getattr(data, key))}


def named_columns(data: DataSection) -> frozenset[str]:
    names = [data.text_column, data.prompt_column, data.completion_column]
    names += [name for template in templates(data).values() for name in template.names]
    return frozenset(plain(name) for name in names if name)


def names_pairs(data: DataSection) -> bool:
    return bool(
        data.prompt_column or data.completion_column or data.prompt_template or data.completion_template
    )


def known_column(row: Row, names: Iterable[str]) -> str | None:
    return next((column for name in names for column in row.cells if plain(column) == name), None)


def holds_pairs(row: Row, data: DataSection) -> bool:
    found = find(row, data)
    known = (found.answer if found.prompt else found.rejected) and not holds_messages(row, data)
    return bool(names_pairs(data) or (known and not data.text_column))


def holds_messages(row: Row, data: DataSection) -> bool:
    if data.text_column:
        return False
    found = find(row, data)
    return bool(found.history or _holds_turns(row, found.prompt) or _dialogue(row, found))


def find(row: Row, data: DataSection) -> Columns:
    """What the recipe names, and for the rest what the columns' own names say."""
    prompt, answer = (name and _existing(row, name) for name in (data.prompt_column, data.completion_column))
    taken = {prompt, answer} | {column for each in templates(data).values() for column in each.columns(row)}
    unwanted = set(map(plain, data.unused_columns))
    free = {
        name: cell for name, cell in row.cells.items() if name not in taken and plain(name) not in unwanted
    }

    def take(*names: str) -> str | None:
        column = known_column(Row(free, row.origin), names)
        free.pop(column or "", None)
        return column

    found = Columns(prompt, answer=answer, system=take(*SYSTEM_NAMES), rejected=take(*_REJECTED))
    found.tools = take("tools", "functions") if _is_listed(row, ("tools", "functions")) else None
    found.history = take("history") if _is_listed(row, ["history"]) else None
    wants_prompt, wants_answer = (
        not (prompt or data.prompt_template),
        not (answer or data.completion_template),
    )
    found.answer = take(*_CHOSEN) if wants_answer else answer
    lists = [plain(name) for name in free if _holds_turns(row, name) and plain(name) not in _ANSWERS]
    is_pair = known_column(row, ["prompt"]) and (found.answer or known_column(row, ["completion"]))
    if wants_prompt and lists and not is_pair:
        found.prompt = take(*(name for name in CHAT_NAMES if name in lists), *lists)
        last = (turns_in(row.cells[found.prompt or ""]) or [None])[-1]
        speaker = isinstance(last, dict) and ROLES.get(str(last.get("role") or last.get("from")).lower())
        wants_answer = wants_answer and speaker in ("user", "system")
    elif wants_prompt:
        found.prompt = take(*_PROMPTS, *(TEXT_NAMES if answer or data.completion_template else ()))
        found.context = take("input", "context", "passage") if found.prompt else None
    if wants_answer and not found.answer:
        found.answer = take(*_ANSWERS, *(() if wants_prompt else LIKE_AN_ANSWER))
        found.reasoning = take("reasoning", "reasoning content", "thinking") if found.answer else None
    found.verdict = take(*_VERDICTS)
    return found


def used(row: Row, found: Columns, data: DataSection) -> set[str]:
    by_templates = {column for template in templates(data).values() for column in template.columns(row)}
    return by_templates | set(filter(None, astuple(found)))


def refuse_to_overlook(row: Row, found: Columns, data: DataSection) -> None:
    """Columns that were only guessed must not leave out a second answer, or a judgement of the first."""
    if not (data.completion_column or data.completion_template or found.rejected):
        for column in _unused(row, used(row, found, data), data):
            if plain(column) in (*_SCORES, *_VERDICTS, *(_ANSWERS if found.answer else ())):
                raise overlooked(row, column)


class Overlooked(UserError):
    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


def overlooked(row: Row, column: str) -> Overlooked:
    return Overlooked(
        f"{row.origin}: the column {column!r} looks like the answer or a verdict on it, and would be left "
        f"out. The columns are {row.listed()}. Say what to learn with data.prompt_template and "
        "data.completion_template, which `lorakit init` proposes; a row whose completion comes out empty is "
        "dropped. Or, to leave the column out, add it to data.unused_columns.",
        column,
    )


def count_unused(row: Row, in_use: Collection[str], tally: Tally) -> None:
    if len(row.cells) > len(in_use):
        tally.unused.update(name for name in row.cells if name not in in_use)


def texts(rows: Iterator[Row], data: DataSection, tally: Tally) -> Iterator[Text]:
    if (first := next(rows, None)) is None:
        return
    column = data.text_column or known_column(first, TEXT_NAMES)
    if column is None:
        if len(first.cells) != 1:
            raise unclear(
                first, "data.text_column, or for pairs data.prompt_column and data.completion_column"
            )
        [column] = first.cells
    if not data.text_column and len(first.cells) > 1:
        tally.remark(f"The text is in the column {column!r}. Set data.text_column for another.")
    is_guess = not data.text_column
    for row in itertools.chain([first], rows):
        in_use = [_existing(row, column)]
        for name in _unused(row, in_use, data) if is_guess and len(row.cells) > 1 else ():
            is_answer = plain(column) == "prompt" and any(word in plain(name) for word in COMPLETION_NAMES)
            if is_answer or plain(name) in LIKE_AN_ANSWER:
                raise overlooked(row, name)
        count_unused(row, in_use, tally)
        if (text := cell_text(row, column, tally)).strip():
            yield Text(text, row.origin)
        else:
            tally.dropped["rows without text"] += 1


def cell_text(row: Row, column: str, tally: Tally) -> str:
    value = row.cells[_existing(row, column)]
    if isinstance(value, list | dict | bytes):
        kind = {list: "a list", dict: "an object", bytes: "bytes"}[type(value)]
        raise UserError(
            f"{row.origin}: {column!r} holds {kind}, not text. Name a column that holds text, or for pairs "
            "write it out with data.prompt_template or data.completion_template."
        )
    if not isinstance(value, str):
        return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    if len(value) > MAX_RECORD_CHARACTERS:
        raise UserError(
            f"{row.origin}: {column!r} is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
            "Split it, or save it as a .txt file."
        )
    return whole_characters(str(value), tally)


def unclear(row: Row, keys: str) -> UserError:
    return UserError(
        f"{row.origin}: it is not clear what to learn from the columns {row.listed()}. Set {keys}. "
        "`lorakit init` writes a recipe with a guess."
    )


def _unused(row: Row, in_use: Collection[str], data: DataSection) -> list[str]:
    """Those that hold something, and that the recipe does not dismiss."""
    unwanted = set(map(plain, data.unused_columns))
    filled = (name for name, cell in row.cells.items() if cell not in (None, "", [], {}))
    return [name for name in filled if name not in in_use and plain(name) not in unwanted]


def _holds_turns(row: Row, column: str | None) -> bool:
    """The first row of a chat set may be an empty conversation."""
    cell = row.cells.get(column or "")
    return bool(turns_in(cell)) or (cell in ([], "[]") and plain(column or "") in CHAT_NAMES)


def _dialogue(row: Row, found: Columns) -> bool:
    """Whether the answer's column holds turns. Anthropic's preference sets spell them out in one text."""
    cell = row.cells.get(found.answer or "")
    is_spelled_out = not found.prompt and isinstance(cell, str) and cell.lstrip().startswith("Human:")
    return is_spelled_out or (bool(isinstance(cell, list | dict) or found.rejected) and bool(turns_in(cell)))


def _is_listed(row: Row, names: Iterable[str]) -> bool:
    column = known_column(row, names)
    return bool(column) and (
        row.cells[column or ""] in (None, "") or isinstance(decoded(row.cells[column or ""]), list)
    )


def _existing(row: Row, column: str) -> str:
    """The column as this row spells it."""
    if found := column if column in row.cells else known_column(row, [plain(column)]):
        return found
    raise UserError(
        f"{row.origin}: there is no column {column!r}.{did_you_mean(column, row.cells)} "
        f"The columns are {row.listed()}."
    )
