"""From a row to a conversation, whichever way it holds one: a text, a pair, turns, or two rival answers."""

import ast
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lorakit.data import columns
from lorakit.data.columns import Columns
from lorakit.data.records import Conversation, Message, Row, Stats, map_strings, plain, shared_start
from lorakit.data.turns import decoded, read_tools, read_turns, text_of, turns_in
from lorakit.errors import UserError
from lorakit.recipe import DataSection
from lorakit.system.text_file import MAX_RECORD_CHARACTERS

EMPTY = "empty"
_MOST_SHAPES = 1000
# The templates that are guessed for a list. One that does more with it, such as joining it, makes one answer.
_WHOLE_OR_FIRST = re.compile(r"\{\{ (?P<column>\w+)(?P<first>\[0\](\.text)? if \1)? \}\}")
# Where a prompt may end: between words or sentences, else at a sign, else in a script without spaces.
_PROMPT_ENDS = [
    re.compile(f".*{end}", re.DOTALL) for end in (r"[\s。？！：]", r"\W", r"[\u0e00-\u0eff\u3040-\u9fff]")
]


def texts(rows: Iterator[Row], data: DataSection, stats: Stats) -> Iterator[Conversation]:
    if (first := next(rows, None)) is None:
        return
    column = columns.for_text(first, data, stats)
    unused: dict[str, None] = {}
    for row in itertools.chain([first], rows):
        if len(row.cells) > 1:
            in_use = columns.existing(row, column)
            others = [name for name in row.cells if name != in_use]
            columns.check_beside_text(row, in_use, others, data)
            unused |= dict.fromkeys(others)
        if (text := cell_text(row, column, stats)).strip():
            yield Conversation.of_text(text, row.origin)
        else:
            stats.dropped["rows without text"] += 1
    stats.name_unused(unused)


def conversations(
    rows: Iterable[Row], data: DataSection, stats: Stats, *, has_references: bool = False
) -> Iterator[Conversation]:
    """The rows that have an answer to learn. The others are counted."""
    malformed: dict[str, str] = {}
    understood = _with_columns(rows, lambda row: columns.for_training(row, data, stats), stats)
    for row, found in _by_reference(understood, data, stats) if has_references else understood:
        if found.verdict and columns.is_marked_bad(row, found.verdict, data, stats):
            stats.dropped[f"rows that {found.verdict!r} marks as bad answers"] += 1
            continue
        try:
            conversation = _conversation(row, found, data, stats)
        except ValueError as error:
            first = malformed.setdefault(str(error), str(row.origin))
            stats.dropped[f"rows in which {error} (the first is {first})"] += 1
            continue
        if any(m.role not in ("system", "user") and not m.is_empty for m in conversation.messages):
            yield conversation
        else:
            stats.dropped["rows without a completion"] += 1


class RowQuestion(NamedTuple):
    row: Row
    conversation: Conversation = Conversation(())
    """Without its answer."""
    answer: str = ""
    """The row's own, if it has one."""
    problem: str = ""
    """Why the row cannot be asked."""


def questions(rows: Iterable[Row], data: DataSection, stats: Stats) -> Iterator[RowQuestion]:
    """One for every row, whatever is wrong with it."""
    asking = replace(data, completion_column=None, completion_template=None)
    known: dict[tuple[str, ...], tuple[Columns, Columns | None]] = {}

    def question(row: Row) -> RowQuestion:
        if not (found := known.get(names := tuple(row.cells))):
            if len(known) > _MOST_SHAPES:
                known.clear()
            asked = columns.for_asking(row, asking)
            found = known[names] = asked, _with_answer(row, data, asked)
        asked, answered = found
        if _is_blank(row, asked):
            return RowQuestion(row, problem=EMPTY)
        whole = _conversation(row, asked, asking, stats)
        if all(message.is_empty or message.role == "system" for message in whole.question.messages):
            return RowQuestion(row, problem=EMPTY)
        last = whole.messages[-1]
        if answered:
            with suppress(UserError, ValueError):  # It can be asked all the same.
                last = _conversation(row, answered, data, Stats()).messages[-1]
        return RowQuestion(row, whole.question, last.content if last.role == "assistant" else "")

    for row in rows:
        try:
            yield RowQuestion(row, problem=row.problem) if row.problem else question(row)
        except (UserError, ValueError) as error:
            cause = str(error).removeprefix(f"{row.origin}: ").partition(". ")[0]
            yield RowQuestion(row, problem=f"malformed: {cause}")


def _with_answer(row: Row, data: DataSection, asked: Columns) -> Columns | None:
    """Once the prompt's column is named, more names count as an answer's."""
    for keys in (data, replace(data, prompt_column=asked.prompt)):
        with suppress(UserError):
            found = columns.find(row, keys)
            if (found.answer or data.completion_template) and found.prompt == asked.prompt:
                return found
    return None


def _is_blank(row: Row, found: Columns) -> bool:
    """Whether a template has no cell to put between its own words."""
    template = found.templates.get("prompt_template")
    cells = [row.cells[name] for name in template.columns(row)] if template else []
    return bool(cells) and all(cell in (None, [], {}) or not str(cell).strip() for cell in cells)


def cell_text(row: Row, column: str, stats: Stats) -> str:
    value = row.cells[columns.existing(row, column)]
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
    return _whole_characters(str(value), stats)


def _with_columns(
    rows: Iterable[Row], find: Callable[[Row], Columns], stats: Stats
) -> Iterator[tuple[Row, Columns]]:
    """The rows of a JSON file need not all have the same fields."""
    known: dict[tuple[str, ...], Columns] = {}
    unused: dict[str, None] = {}
    for row in rows:
        if (names := tuple(row.cells)) not in known:
            known[names] = find(row)
            unused |= dict.fromkeys(known[names].unused(row))
        yield row, known[names]
    stats.name_unused(unused)


def _by_reference(
    rows: Iterable[tuple[Row, Columns]], data: DataSection, stats: Stats
) -> Iterator[tuple[Row, Columns]]:
    """A row for each item of an answer that is a list of texts or objects. [1, 2] is likelier one answer."""
    plain_template = _WHOLE_OR_FIRST.fullmatch(data.completion_template or "")
    takes_first = plain_template and plain_template["first"]
    for row, found in rows:
        column = plain_template["column"] if plain_template else found.answer or ""
        items = decoded(cell := row.cells.get(column))
        if isinstance(items, str) and items.startswith("['"):  # As pandas writes a list into a table.
            with suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError):
                items = [*map(str.strip, ast.literal_eval(items))]
        is_listed = isinstance(items, list) and all(isinstance(item, str | dict) for item in items)
        if not is_listed or turns_in(cell) or found.rejected:
            yield row, found
            continue
        stats.counted["Rows whose answer is a list, which is read as several references"] += 1
        for item in items or [""]:
            text = json.dumps(item, ensure_ascii=False) if isinstance(item, dict) else item
            yield row._replace(cells=row.cells | {column: [item] if takes_first else text}), found


def _conversation(row: Row, found: Columns, data: DataSection, stats: Stats) -> Conversation:
    def messages_of(role: str, column: str | None, template: str = "") -> list[Message]:
        if template in found.templates:
            text = _whole_characters(found.templates[template].render(row), stats)
        elif not column:
            return []
        elif turns := _turns(row, column, role, found):
            return _read_turns(turns, row, stats)
        else:
            text = cell_text(row, column, stats)
        return [Message(role, text, role == "assistant", row.origin)]

    prompt = messages_of("user", found.prompt, "prompt_template")
    if found.context and (context := cell_text(row, found.context, stats)).strip():
        is_material = plain(found.prompt or "") != "instruction" and plain(found.context) != "input"
        parts = (context, prompt[-1].content) if is_material else (prompt[-1].content, context)
        prompt[-1] = prompt[-1]._replace(content="\n\n".join(filter(str.strip, parts)))
    answer = messages_of("assistant", found.answer, "completion_template")
    rejected = messages_of("assistant", found.rejected)
    if found.reasoning and (reasoning := cell_text(row, found.reasoning, stats)).strip():
        answer[-1] = answer[-1]._replace(extras={"reasoning_content": reasoning})
    if answer and not (prompt or len(answer) > 1) and rejected:
        prompt, answer, rejected = _with_implied_prompt(answer[0], rejected[0])
    history = _history(row, found.history, stats) if found.history else []

    def completed(ending: list[Message], stats: Stats) -> list[Message]:
        is_whole = bool(ending) and ending[0].role != "assistant"
        context = [] if is_whole else _as_context(prompt) if ending else prompt
        return _with_system([*history, *context, *ending], row, found, data, stats)

    messages = completed(answer, stats)
    tools = read_tools(row.cells.get(found.tools)) if found.tools else ()
    if all(message.is_empty for message in rejected):
        return Conversation(messages, tools)
    if not answer:  # The dialogue ends with the chosen answer.
        prompt = list(Conversation(prompt).question.messages)
    others = completed(rejected, Stats())
    # The turns that both sides share are the prompt.
    pairs = zip(messages[:-1], others[:-1], strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda both: both[0].content == both[1].content, pairs))
    prompt = _as_context(messages[:shared])
    return Conversation([*prompt, *messages[shared:]], tools, [*prompt, *others[shared:]])


def _as_context(messages: Sequence[Message]) -> list[Message]:
    return [message._replace(train=False) if message.train else message for message in messages]


def _turns(row: Row, column: str, role: str, found: Columns) -> list[object] | None:
    cell = row.cells[column]
    if isinstance(cell, str) and not found.prompt and cell.lstrip().startswith("Human:"):
        _, *parts = re.split(r"(?:^\s*|\n\n)(Human|Assistant): ?", cell)
        return [{"role": name, "content": text} for name, text in zip(parts[::2], parts[1::2], strict=True)]
    # An answer may well be a text of JSON that looks like a turn.
    if isinstance(cell, str) and role == "assistant" and not found.rejected:
        return None
    turns = turns_in(cell)
    if not turns and not (found.answer or found.rejected) and plain(column) in columns.CHAT_NAMES:
        raise ValueError(f"{column!r} is not a list of turns")
    return turns


def _read_turns(turns: list[object], row: Row, stats: Stats) -> list[Message]:
    mend = partial(_whole_characters, stats=stats)
    return [
        message
        if message.content.isascii() and not message.extras
        else message._replace(content=mend(message.content), extras=map_strings(message.extras, mend))
        for message in read_turns(turns, row.origin, stats)
    ]


def _history(row: Row, column: str, stats: Stats) -> list[Message]:
    """Alpaca's earlier turns: a list of [question, answer]."""
    earlier = decoded(row.cells.get(column)) or []
    if not (turns := turns_in(earlier)):
        if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in earlier):
            raise ValueError("the history is not a list of questions with their answers")
        turns = [{"user": question, "assistant": answer} for question, answer in earlier]
    return _read_turns(turns, row, stats)


def _with_system(
    messages: list[Message], row: Row, found: Columns, data: DataSection, stats: Stats
) -> list[Message]:
    """data.system replaces the row's own, which may be in a column, in the first turn, or in both."""
    own = [text_of(row.cells.get(found.system))] if found.system else []
    system = Message("system", "", False, row.origin)
    if messages and messages[0].role == "system":
        system, *messages = messages
        own.append(system.content)
    text = "\n\n".join(dict.fromkeys(filter(str.strip, own)))
    if data.system is not None:
        stats.dropped["system prompts that data.system replaces"] += bool(text)
        text = found.templates["system"].render(row) if data.system else ""
    return [system._replace(content=_whole_characters(text, stats)), *messages] if text.strip() else messages


def _with_implied_prompt(
    chosen: Message, rejected: Message
) -> tuple[list[Message], list[Message], list[Message]]:
    """Two whole texts: their prompt is the words with which both begin."""
    shared = shared_start(chosen.content, rejected.content)
    length = next((match.end() for end in _PROMPT_ENDS if (match := end.match(shared))), 0)
    prompt = Message("user", shared[:length].rstrip(), False, chosen.origin)
    chosen, rejected = (side._replace(content=side.content[length:]) for side in (chosen, rejected))
    return [prompt], [chosen], [rejected]


def _whole_characters(text: str, stats: Stats) -> str:
    """JSON can spell half of an emoji, which is what cutting a string short in JavaScript leaves."""
    try:
        text.encode()
    except UnicodeEncodeError:
        stats.counted["Cells in which half a character was replaced by \ufffd"] += 1
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text
