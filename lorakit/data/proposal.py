"""A guess at what to learn from a table. Training refuses to guess so far; a recipe is there to be read."""

import re
from collections.abc import Sequence
from keyword import iskeyword

from lorakit.data import columns
from lorakit.data.records import Row, plain

SAMPLE_ROWS = 2000
MAX_LABELS = 30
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


def propose(rows: Sequence[Row]) -> dict[str, str]:
    """Keys of the recipe's data section. The rows have at least two columns."""
    first = rows[0]
    values = {name: [str(row.cells.get(name) or "").strip() for row in rows] for name in first.cells}
    named = [name for name in values if any(values[name]) and not _LIKE_AN_ID.fullmatch(plain(name))]
    named = named or list(values)
    wordy = [name for name in named if sum(" " in each for each in values[name]) * 2 >= len(rows)]
    wordy += [name for name in named if isinstance(first.cells[name], list | dict) and name not in wordy]
    text = columns.known_column(first, columns.TEXT_NAMES)

    # Prompts that are sorted into categories are a list of prompts, and no task.
    classes = () if text and plain(text) == "prompt" else _LIKE_A_CLASS
    answer = columns.known_column(first, [*columns.LIKE_AN_ANSWER, *classes])
    if not answer and not text and len(wordy) == 2:
        return {"prompt_column": wordy[0], "completion_column": wordy[1]}
    if not answer and not text and wordy and named[-1] not in wordy and _labels(values[named[-1]]):
        answer = named[-1]
    others = [name for name in named if name != answer and plain(name) not in columns.SYSTEM_NAMES]
    asked = [
        name for name in others if name in (*wordy, text) or plain(name) in ("subject", "title")
    ] or others
    if not (answer and asked):
        return {"text_column": text or max(named, key=lambda name: sum(map(len, values[name])))}
    keys = {"prompt_template": "\n".join(map(_field, asked)), "completion_template": _field(answer)}
    if labels := _labels(values[answer]):
        return {"system": f"Answer with one of: {', '.join(labels)}."} | keys
    return keys


def _labels(values: list[str]) -> list[str]:
    """A few short values, each of which recurs. One with a brace would be read as Jinja."""
    distinct = sorted(set(filter(None, values)))
    are_labels = 1 < len(distinct) <= min(MAX_LABELS, len(values) // 2)
    return distinct if are_labels and all(len(each) < 40 and "{" not in each for each in distinct) else []


def _field(name: str) -> str:
    is_a_name = re.fullmatch(r"[A-Za-z]\w*", name) and not iskeyword(name) and name.lower() not in _RESERVED
    return f"{{{{ {name} }}}}" if is_a_name else f"{{{{ row[{name!r}] }}}}"
