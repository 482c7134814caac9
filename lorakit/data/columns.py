"""Which of a table's columns hold the text, or the prompt and the answer: by their names, or by a guess."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import astuple, dataclass
from keyword import iskeyword
from typing import TYPE_CHECKING

from lorakit.data.records import Row, plain
from lorakit.data.turns import ROLES, decoded, turns_in
from lorakit.errors import UserError, did_you_mean
from lorakit.recipe import TEMPLATE_KEYS, DataSection

if TYPE_CHECKING:
    from lorakit.data.row_template import RowTemplate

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
KNOWN_VERDICTS = ("true", "false", "", "none", "1", "0", "yes", "no", "good", "bad")
_SCORES = ("score", "rating", "reward", "quality", "grade", "verdict", "feedback", "weight")
LIKE_AN_ANSWER = (*_ANSWERS, *_CHOSEN, "label", "labels", "answers", "summary", "translation", "reference")

MAX_LABELS = 30
MAX_LABEL_CHARACTERS = 40
_LIKE_A_CLASS = (
    "category",
    "class",
    "intent",
    "sentiment",
    "topic",
    "department",
    "queue",
    "priority",
    "tag",
)
_LIKE_AN_ID = re.compile(
    r"(.* )?(id|uuid|guid|key|index|idx|url|date|time|timestamp|no|number|at)|unnamed.*|"
)
_RESERVED = ("row", "range", "self", "true", "false", "none", "loop")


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


def templates(data: DataSection) -> dict[str, "RowTemplate"]:
    if not (data.system or data.prompt_template or data.completion_template):
        return {}
    from lorakit.data.row_template import row_template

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
    prompt, answer = (name and existing(row, name) for name in (data.prompt_column, data.completion_column))
    taken = {prompt, answer} | {
        column for template in templates(data).values() for column in template.columns(row)
    }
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


def overlooked(row: Row, found: Columns, data: DataSection) -> list[str]:
    """What a guess at the columns must not leave out: a second answer, or a judgement of the first."""
    if data.completion_column or data.completion_template:
        return []
    telling = () if found.rejected else (*_SCORES, *_VERDICTS, *(_ANSWERS if found.answer else ()))
    names = [name for name in _unused(row, used(row, found, data), data) if plain(name) in telling]
    return (
        names
        if not found.verdict or verdict(row, found.verdict) in KNOWN_VERDICTS
        else [*names, found.verdict]
    )


def overlooked_beside(row: Row, text_column: str, data: DataSection) -> list[str]:
    """Likewise, for a text that may well be a prompt."""
    words = COMPLETION_NAMES if plain(text_column) == "prompt" else ()
    names = [] if data.text_column else _unused(row, [text_column], data)
    return [
        name for name in names if plain(name) in LIKE_AN_ANSWER or any(word in plain(name) for word in words)
    ]


def verdict(row: Row, column: str) -> str:
    return str(row.cells[column]).strip().lower()


def refuse(row: Row, overlooked: Sequence[str]) -> None:
    if overlooked:
        raise UserError(
            f"{row.origin}: the column {overlooked[0]!r} looks like the answer or a verdict on it, and would "
            f"be left out. The columns are {row.listed()}. Say what to learn with data.prompt_template and "
            "data.completion_template, which `lorakit init` proposes; a row whose completion comes out empty "
            "is dropped. Or, to leave the column out, add it to data.unused_columns."
        )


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


def existing(row: Row, column: str) -> str:
    """The column as this row spells it."""
    if found := column if column in row.cells else known_column(row, [plain(column)]):
        return found
    raise UserError(
        f"{row.origin}: there is no column {column!r}.{did_you_mean(column, row.cells)} "
        f"The columns are {row.listed()}."
    )


def propose(rows: Sequence[Row]) -> dict[str, str]:
    """Data keys, for `init`. Training refuses to guess so far; a recipe is there to be read."""
    first = rows[0]
    values = {name: [str(row.cells.get(name) or "").strip() for row in rows] for name in first.cells}
    named = [name for name in values if any(values[name]) and not _LIKE_AN_ID.fullmatch(plain(name))]
    named = named or list(values)
    wordy = [name for name in named if sum(" " in cell for cell in values[name]) * 2 >= len(rows)]
    wordy += [name for name in named if isinstance(first.cells[name], list | dict) and name not in wordy]
    text = known_column(first, TEXT_NAMES)

    # Prompts that are sorted into categories are a list of prompts, and no task.
    classes = () if text and plain(text) == "prompt" else _LIKE_A_CLASS
    answer = known_column(first, [*LIKE_AN_ANSWER, *classes])
    if not answer and not text and len(wordy) == 2:
        return {"prompt_column": wordy[0], "completion_column": wordy[1]}
    if not answer and not text and wordy and named[-1] not in wordy and _labels(values[named[-1]]):
        answer = named[-1]
    others = [name for name in named if name != answer and plain(name) not in SYSTEM_NAMES]
    asked = [
        name for name in others if name in (*wordy, text) or plain(name) in ("subject", "title")
    ] or others
    if not (answer and asked):
        return {"text_column": text or max(named, key=lambda name: sum(map(len, values[name])))}
    keys = {"prompt_template": "\n".join(map(_field, asked)), "completion_template": _field(answer)}
    if labels := _labels(values[answer]):
        return {"system": f"Answer with one of: {', '.join(labels)}."} | keys
    return keys


def spellings(labels: Counter[str]) -> dict[str, str]:
    """For each label, the commonest of those that differ from it only in case or spacing."""
    commonest: dict[str, str] = {}
    return {label: commonest.setdefault(folded(label), label) for label, _ in labels.most_common()}


def folded(label: str) -> str:
    return " ".join(label.casefold().split())


def _labels(values: list[str]) -> list[str]:
    """A few short values, each of which recurs. One with a brace would be read as Jinja."""
    distinct = sorted(set(spellings(Counter(filter(None, values))).values()))
    are_labels = 1 < len(distinct) <= min(MAX_LABELS, len(values) // 2)
    return (
        distinct
        if are_labels and all(len(label) < MAX_LABEL_CHARACTERS and "{" not in label for label in distinct)
        else []
    )


def _field(name: str) -> str:
    is_a_name = re.fullmatch(r"[A-Za-z]\w*", name) and not iskeyword(name) and name.lower() not in _RESERVED
    return f"{{{{ {name} }}}}" if is_a_name else f"{{{{ row[{name!r}] }}}}"
