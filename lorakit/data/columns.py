"""Which of a table's columns hold the text, or the prompt and the answer: by their names."""

import json
import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from lorakit.data.records import Row, Stats, plain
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
_KNOWN_VERDICTS = ("true", "false", "", "none", "1", "0", "yes", "no", "good", "bad")
_SCORES = ("score", "rating", "reward", "quality", "grade", "verdict", "feedback", "weight")
SURE_ANSWERS = (*_ANSWERS, *_CHOSEN, "label", "labels", "answers")
LIKE_AN_ANSWER = (*SURE_ANSWERS, "summary", "translation", "reference")
CLASS_NAMES = ("label", "category", "class", "intent", "sentiment")

MAX_LABEL_CHARACTERS = 40


@dataclass
class Columns:
    """The column that holds each part of a conversation, where the row has one and no template makes it."""

    templates: dict[str, "RowTemplate"]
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

    def unused(self, row: Row) -> list[str]:
        in_use = [column for template in self.templates.values() for column in template.columns(row)]
        return [column for column in row.cells if column not in (*in_use, *vars(self).values())]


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


def holds(row: Row, data: DataSection) -> Literal["messages", "pairs", "text"]:
    found = find(row, data)
    if data.text_column:
        return "text"
    if found.history or _holds_turns(row, found.prompt) or _dialogue(row, found):
        return "messages"
    return "pairs" if names_pairs(data) or (found.answer if found.prompt else found.rejected) else "text"


def for_text(row: Row, data: DataSection, stats: Stats) -> str:
    if data.text_column:
        return data.text_column
    if (column := text_or_only(row)) is None:
        raise _unclear(row, "data.text_column, or for pairs data.prompt_column and data.completion_column")
    if len(row.cells) > 1:
        stats.remark(f"The text is in the column {column!r}. Set data.text_column for another.")
    return column


def has_both_sides(row: Row, data: DataSection) -> bool:
    found = find(row, data)
    has_prompt, has_answer = found.prompt or data.prompt_template, found.answer or data.completion_template
    return bool(has_answer and (has_prompt or found.rejected)) and found.prompt != (found.answer or "")


def for_training(row: Row, data: DataSection, stats: Stats) -> Columns:
    found = find(row, data)
    if holds(row, data) != "messages":
        if not has_both_sides(row, data):
            raise _unclear(row, "data.prompt_column and data.completion_column to two of them")
        if found.prompt and found.answer and not (data.prompt_column and data.completion_column):
            prompt = f"{found.prompt!r} with {found.context!r}" if found.context else repr(found.prompt)
            stats.remark(
                f"The prompt is {prompt}, and the completion is {found.answer!r}. "
                "Set data.prompt_column and data.completion_column for others."
            )
    if names := overlooked(row, data):
        raise _left_out(row, names[0])
    return found


def for_asking(row: Row, data: DataSection) -> Columns:
    found = find(row, data)
    if not (found.prompt or data.prompt_template or found.rejected):
        found.prompt = known_column(row, [plain(data.text_column or "")]) or text_or_only(row)
        if not found.prompt:
            raise UserError(
                f"{row.origin}: it is not clear which of the columns {row.listed()} holds the prompts. "
                "Name it prompt."
            )
    if found.prompt or data.prompt_template:
        found.answer = found.rejected = found.reasoning = None
    return found


def find(row: Row, data: DataSection) -> Columns:
    """What the recipe names, and for the rest what the columns' own names say."""
    prompt, answer = (name and existing(row, name) for name in (data.prompt_column, data.completion_column))
    found = Columns(templates(data), prompt, answer=answer)
    free = {name: row.cells[name] for name in undismissed(found.unused(row), data)}

    def take(*names: str) -> str | None:
        column = known_column(Row(free, row.origin), names)
        free.pop(column or "", None)
        return column

    found.system, found.rejected = take(*SYSTEM_NAMES), take(*_REJECTED)
    found.tools = take("tools", "functions") if _is_listed(row, ("tools", "functions")) else None
    found.history = take("history") if _is_listed(row, ["history"]) else None
    wants_prompt = not (prompt or data.prompt_template)
    wants_answer = not (answer or data.completion_template)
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


# A guess must not leave out an answer, or a verdict on one.


def overlooked(row: Row, data: DataSection) -> list[str]:
    if data.completion_column or data.completion_template:
        return []
    found = find(row, data)
    telling = () if found.rejected else (*_SCORES, *_VERDICTS, *(_ANSWERS if found.answer else ()))
    names = [name for name in _filled(row, undismissed(found.unused(row), data)) if plain(name) in telling]
    if found.verdict and _verdict(row, found.verdict) not in _KNOWN_VERDICTS:
        names.append(found.verdict)
    return names


def check_beside_text(row: Row, text_column: str, others: list[str], data: DataSection) -> None:
    """The text may well be a prompt."""
    words = COMPLETION_NAMES if plain(text_column) == "prompt" else ()
    for name in [] if data.text_column else _filled(row, undismissed(others, data)):
        if plain(name) in LIKE_AN_ANSWER or any(word in plain(name) for word in words):
            raise _left_out(row, name)


def is_marked_bad(row: Row, column: str, data: DataSection, stats: Stats) -> bool:
    verdict = _verdict(row, column)
    if verdict in ("true", "false", "", "none"):
        return verdict == "false"
    if data.completion_column or data.completion_template:
        stats.name_unused([column])  # Beside a completion that was asked for, 0 may as well be a class.
        return False
    if verdict not in _KNOWN_VERDICTS:
        raise _left_out(row, column)
    return verdict in ("0", "no", "bad")


def _verdict(row: Row, column: str) -> str:
    return str(row.cells[column]).strip().lower()


def _left_out(row: Row, column: str) -> UserError:
    return UserError(
        f"{row.origin}: the column {column!r} looks like the answer or a verdict on it, and would "
        f"be left out. The columns are {row.listed()}.\n"
        f"  To leave it out:\n    {flag('unused_columns', json.dumps([column], ensure_ascii=False))}\n"
        f"  To learn it:\n    {flag('completion_column', column)}\n"
        "To keep only some rows, write a data.completion_template that comes out empty for the others."
    )


def _unclear(row: Row, keys: str) -> UserError:
    return UserError(
        f"{row.origin}: it is not clear what to learn from the columns {row.listed()}. Set {keys}."
    )


def flag(key: str, value: str) -> str:
    """A key of the data section, to paste into a shell. The command line reads \\n in a template."""
    if key in TEMPLATE_KEYS:
        value = json.dumps(value, ensure_ascii=False) if "\\" in value else value.replace("\n", "\\n")
    return f"--data.{key}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"


def undismissed(names: list[str], data: DataSection) -> list[str]:
    dismissed = set(map(plain, data.unused_columns))
    return [name for name in names if plain(name) not in dismissed]


def _filled(row: Row, names: list[str]) -> list[str]:
    return [name for name in names if row.cells[name] not in (None, "", [], {})]


def text_or_only(row: Row) -> str | None:
    return next(iter(row.cells)) if len(row.cells) == 1 else known_column(row, TEXT_NAMES)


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
    cell = row.cells.get(known_column(row, names) or "")
    return cell in (None, "") or isinstance(decoded(cell), list)


def existing(row: Row, column: str) -> str:
    """The column as this row spells it."""
    if found := column if column in row.cells else known_column(row, [plain(column)]):
        return found
    raise UserError(
        f"{row.origin}: there is no column {column!r}.{did_you_mean(column, row.cells)} "
        f"The columns are {row.listed()}."
    )


def spellings(labels: Counter[str]) -> dict[str, str]:
    """For each label, the commonest of those that differ from it only in case or spacing."""
    commonest: dict[str, str] = {}
    return {
        label: commonest.setdefault(" ".join(label.casefold().split()), label)
        for label, _ in labels.most_common()
    }
