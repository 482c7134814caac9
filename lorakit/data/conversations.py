"""From a row to a conversation, whichever way it holds one: as a pair, as turns, or as two rival answers."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from lorakit.data import columns
from lorakit.data.columns import Columns, cell_text
from lorakit.data.records import Conversation, Message, Row, map_texts, plain, shared_start, whole_characters
from lorakit.data.tally import Tally
from lorakit.data.turns import decoded, read_tools, read_turns, text_of, turns_in
from lorakit.errors import UserError
from lorakit.recipe import DataSection

_KEYS = "data.prompt_column and data.completion_column to two of them"


def read(rows: Iterable[Row], data: DataSection, tally: Tally) -> Iterator[Conversation]:
    """The rows that have an answer to learn. The others are counted."""
    malformed: dict[str, str] = {}
    for row, found in _with_columns(rows, data, tally, needs_answer=True):
        if _is_marked_bad(row, found, data, tally):
            tally.dropped[f"rows that {found.verdict!r} marks as bad answers"] += 1
            continue
        try:
            conversation = _conversation(row, found, data, tally)
        except ValueError as error:
            first = malformed.setdefault(str(error), str(row.origin))
            tally.dropped[f"rows in which {error} (the first is {first})"] += 1
            continue
        if any(
            message.text.strip() or message.extras
            for message in conversation.messages
            if message.speaker not in ("system", "user")
        ):
            yield conversation
        else:
            tally.dropped["rows without a completion"] += 1


def questions(rows: Iterable[Row], data: DataSection, tally: Tally) -> Iterator[Conversation]:
    """One for every row, without its answer. It need not have one."""
    data = replace(data, completion_column=None, completion_template=None)
    for row, found in _with_columns(rows, data, tally, needs_answer=False):
        try:
            yield _conversation(row, found, data, tally).question
        except ValueError as error:
            raise UserError(f"{row.origin}: {error}. Mend or remove that row.") from None


def _with_columns(
    rows: Iterable[Row], data: DataSection, tally: Tally, *, needs_answer: bool
) -> Iterator[tuple[Row, Columns]]:
    """The rows of a JSON file need not all have the same fields."""
    known: dict[tuple[str, ...], tuple[Columns, set[str]]] = {}
    for row in rows:
        if (names := tuple(row.cells)) not in known:
            found = _for_training(row, data, tally) if needs_answer else _for_asking(row, data)
            known[names] = found, columns.used(row, found, data)
        found, in_use = known[names]
        columns.count_unused(row, in_use, tally)
        yield row, found


def _for_training(row: Row, data: DataSection, tally: Tally) -> Columns:
    found = columns.find(row, data)
    has_prompt, has_answer = found.prompt or data.prompt_template, found.answer or data.completion_template
    if not columns.holds_messages(row, data):
        if not (has_answer and (has_prompt or found.rejected)) or found.prompt == (found.answer or ""):
            raise columns.unclear(row, _KEYS)
        if found.prompt and found.answer and not (data.prompt_column and data.completion_column):
            prompt = f"{found.prompt!r} with {found.context!r}" if found.context else repr(found.prompt)
            tally.remark(
                f"The prompt is {prompt}, and the completion is {found.answer!r}. "
                "Set data.prompt_column and data.completion_column for others."
            )
    columns.refuse_to_overlook(row, found, data)
    return found


def _for_asking(row: Row, data: DataSection) -> Columns:
    found = columns.find(row, data)
    if not (found.prompt or data.prompt_template or found.rejected):
        only = next(iter(row.cells)) if len(row.cells) == 1 else None
        found.prompt = columns.known_column(row, columns.TEXT_NAMES) or only
        if not found.prompt:
            raise UserError(
                f"{row.origin}: it is not clear which of the columns {row.listed()} holds the prompts. "
                "Name it prompt."
            )
    if found.prompt or data.prompt_template:
        found.answer = found.rejected = None
    return found


def _is_marked_bad(row: Row, found: Columns, data: DataSection, tally: Tally) -> bool:
    if not found.verdict:
        return False
    verdict = str(row.cells[found.verdict]).strip().lower()
    if verdict in ("true", "false", "", "none"):
        return verdict == "false"
    if data.completion_column or data.completion_template:
        tally.unused[found.verdict] += 1  # Beside a completion that was asked for, 0 may as well be a class.
        return False
    if verdict not in ("1", "0", "yes", "no", "good", "bad"):
        raise columns.overlooked(row, found.verdict)
    return verdict in ("0", "no", "bad")


def _conversation(row: Row, found: Columns, data: DataSection, tally: Tally) -> Conversation:
    def said(role: str, column: str | None, template: str = "") -> list[Message]:
        if template in templates:
            text = whole_characters(templates[template].render(row), tally)
        elif not column:
            return []
        elif turns := _turns(row, column, role, found):
            messages = read_turns(turns, row.origin, tally)
            mend = partial(whole_characters, tally=tally)
            return [
                each if each.text.isascii() and not each.extras else map_texts(each, mend)
                for each in messages
            ]
        else:
            text = cell_text(row, column, tally)
        return [Message(role, text, row.origin, learned=role == "assistant")]

    templates = columns.templates(data)
    prompt = said("user", found.prompt, "prompt_template")
    if found.context and (context := cell_text(row, found.context, tally)).strip():
        is_material = plain(found.prompt or "") != "instruction" and plain(found.context) != "input"
        parts = (context, prompt[-1].text) if is_material else (prompt[-1].text, context)
        prompt[-1] = replace(prompt[-1], text="\n\n".join(filter(str.strip, parts)))
    answer, rejected = (
        said("assistant", found.answer, "completion_template"),
        said("assistant", found.rejected),
    )
    if found.reasoning and (reasoning := cell_text(row, found.reasoning, tally)).strip():
        answer[-1] = replace(answer[-1], extras={"reasoning_content": reasoning})
    if answer and not (prompt or len(answer) > 1) and rejected:
        prompt, answer, rejected = _with_implied_prompt(answer[0], rejected[0])

    def completed(ending: list[Message]) -> list[Message]:
        is_whole = bool(ending) and ending[0].speaker != "assistant"
        context = [replace(each, learned=False) if each.learned and ending else each for each in prompt]
        return [*history, *([] if is_whole else context), *ending]

    history = _history(row, found.history, tally) if found.history else []
    messages = _with_system(completed(answer), _system(row, found, data, tally), data, tally)
    tools = read_tools(row.cells.get(found.tools)) if found.tools else []
    if not any(message.text.strip() or message.extras for message in rejected):
        return Conversation(messages, tools)
    if not answer:  # The dialogue ends with the chosen answer.
        prompt = list(Conversation(prompt).question.messages)
    others = _with_system(completed(rejected), _system(row, found, data, Tally()), data, Tally())
    return _preference(messages, others, tools)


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


def _history(row: Row, column: str, tally: Tally) -> list[Message]:
    """Alpaca's earlier turns: a list of [question, answer]."""
    earlier = decoded(row.cells.get(column)) or []
    if not (turns := turns_in(earlier)):
        if not all(isinstance(each, list) and len(each) == 2 for each in earlier):
            raise ValueError("the history is not a list of questions with their answers")
        turns = [{"user": question, "assistant": answer} for question, answer in earlier]
    return read_turns(turns, row.origin, tally)


def _system(row: Row, found: Columns, data: DataSection, tally: Tally) -> Message | None:
    text = text_of(row.cells.get(found.system or ""))
    if data.system is not None:
        tally.dropped["system prompts that data.system replaces"] += bool(text.strip())
        text = columns.templates(data)["system"].render(row) if data.system else ""
    return (
        Message("system", whole_characters(text, tally), row.origin, learned=False) if text.strip() else None
    )


def _with_system(
    messages: list[Message], system: Message | None, data: DataSection, tally: Tally
) -> list[Message]:
    if messages and messages[0].speaker == "system":
        own, *messages = messages
        if data.system is not None:
            tally.dropped["system prompts that data.system replaces"] += 1
        elif own.text.strip():
            has_both = system and system.text != own.text
            system = replace(own, text=f"{system.text}\n\n{own.text}") if system and has_both else own
    return [system, *messages] if system else messages


def _with_implied_prompt(
    chosen: Message, rejected: Message
) -> tuple[list[Message], list[Message], list[Message]]:
    """Two whole texts: their prompt is the words with which both begin."""
    shared = re.sub(r"\S*\Z", "", shared_start(chosen.text, rejected.text))
    prompt = Message("user", shared.rstrip(), chosen.origin, learned=False)
    chosen, rejected = (replace(each, text=each.text[len(shared) :]) for each in (chosen, rejected))
    return [prompt], [chosen], [rejected]


def _preference(
    chosen: list[Message], rejected: list[Message], tools: list[dict[str, object]]
) -> Conversation:
    """The turns that both sides share are the prompt."""
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda both: both[0].text == both[1].text, pairs))
    prompt = [replace(message, learned=False) for message in chosen[:shared]]
    return Conversation(
        [*prompt, *chosen[shared:]], tools, Conversation([*prompt, *rejected[shared:]], tools)
    )
