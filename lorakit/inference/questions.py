"""The rows that `predict` and `generate` are given, read as training read its own. None is left out."""

import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lorakit.adapter.manifest import Manifest
from lorakit.console import counted
from lorakit.data import columns
from lorakit.data.records import LosslessStats, Origin, Prompt, Row, Stats, drops, plain, with_system
from lorakit.data.rows import RowQuestion, questions
from lorakit.data.sources import files
from lorakit.data.sources.kinds import Table, chats, kind_of, suffix_of
from lorakit.data.sources.opening import open_sources, split_names
from lorakit.data.sources.tables import column_names, json_keys, starts_with_header
from lorakit.data.template import ChatTemplate
from lorakit.errors import UserError
from lorakit.recipe import IN_MEMORY, ChatSection, DataSection
from lorakit.system.file_names import looks_like_hub_id
from lorakit.system.text_file import TextFile

logger = logging.getLogger(__name__)

_ROWS_PER_NOTICE = 200_000
_SCRUBBED = "Private values that the model gets scrubbed, as in training (the rows keep them)"
_PROMPT_KEYS, _ANSWER_KEYS = (
    ("prompt_column", "prompt_template"),
    ("completion_column", "completion_template"),
)


def locate(rows: Any, **reading: Any) -> DataSection:
    """Where the rows are: in files, in a data set or in memory. `reading` has keys of the data section."""
    data = DataSection(**{key: value for key, value in reading.items() if value is not None})
    if isinstance(rows, str | os.PathLike):
        rows = [Path(rows)]
    # Walked through, a DataFrame or a dict would give its columns' names.
    elif isinstance(rows, Mapping) or hasattr(rows, "columns") or hasattr(rows, "cache_files"):
        return replace(data, train=[IN_MEMORY], rows={"train": rows})
    if not ((rows := list(rows)) and all(isinstance(row, os.PathLike) for row in rows)):
        records = [row if isinstance(row, Mapping | list | tuple) else {"prompt": row} for row in rows]
        return replace(data, train=[IN_MEMORY], rows={"train": records, "given": rows})

    names, stats = [], Stats()
    for path in (Path(row).expanduser() for row in rows):
        if path.parent.name and not path.parent.exists() and looks_like_hub_id(path.as_posix()):
            names.append(path.as_posix())
        else:
            found = [path] if files.is_dataset_folder(path) else files.expand(path, stats)
            names += [str(file.absolute()) for file in found]
    _tell(stats)
    if not reading.get("split") and (splits := split_names(names[0], data)):
        split = next((name for name in ("test", "validation") if name in splits), splits[0])
        logger.info(f"The data's splits are {', '.join(splits)}. This is {split}.")
        data = replace(data, split=split)
    return replace(data, train=list(dict.fromkeys(names)))


def typed_prompts(data: DataSection) -> list[str] | None:
    """For `generate`: the prompts themselves, if they are strings or the lines of text files."""
    if data.train == [IN_MEMORY]:
        texts = vars(data)["rows"].get("given", [None])
        return texts if all(isinstance(text, str) for text in texts) else None
    if not all(_has_lines(name, data) for name in data.train or ()):
        return None
    rows = (row for name in data.train or () for row in _lines(Path(name), data, Stats()))
    lines = [str(row.cells["prompt"]) for row in rows]
    if not (texts := [line for line in lines if line.strip()]):
        raise UserError(f"{', '.join(data.train or ())} holds no prompts. Write one on each line.")
    if len(texts) < len(lines):
        logger.info(f"Passed over {counted(len(lines) - len(texts), 'empty line')}.")
    return texts


class Questions:
    """They can be gone through again, and are never in memory all at once."""

    def __init__(self, data: DataSection, template: ChatTemplate, trained: Manifest | None = None) -> None:
        """With the record of how the model was `trained`, rows are scrubbed if its own were."""
        self._data, self._template, self._scrubber = data, template, None
        if trained:
            chat = ChatSection(
                scrub=trained.section("chat").get("scrub"), private_words=trained.private_words
            )
            if chat.scrubs(by_default=template.config.has_people or trained.is_scrubbed):
                self._scrubber = chats("scrubber")(chat.private_words)

    def read(self, stats: Stats) -> Iterator[RowQuestion]:
        for name in self._data.train or ():
            table, data, is_typed = self._open(name, stats)
            for question in questions(table.rows(stats), data, stats):
                if self._scrubber:
                    question = question._replace(
                        conversation=self._scrubber.scrub(question.conversation, True),
                        answer=self._scrubber.scrub_text(question.answer),
                    )
                    stats.counted[_SCRUBBED] += self._scrubber.replaced.total()
                    self._scrubber.replaced.clear()
                if is_typed:
                    messages = self._template.with_defaults(question.conversation.messages)
                    question = question._replace(
                        conversation=question.conversation._replace(messages=messages)
                    )
                yield question

    def checked(self) -> Iterator[RowQuestion]:
        """The first time through: it tells its guesses, and refuses rows that are all malformed."""
        stats, problems, first = LosslessStats(), Counter[str](), None
        for question in self.read(stats):
            problems[question.problem.partition(":")[0]] += 1
            first = first or question
            if not problems.total() % _ROWS_PER_NOTICE:
                logger.info(f"Checking the rows: {problems.total():,} so far.")
            yield question
        if not first:
            raise UserError(f"{', '.join(self._data.train or ())} holds no rows. Give one for each prompt.")
        if problems["malformed"] == problems.total():
            cause = first.problem.partition(": ")[2]
            raise UserError(f"No row can be asked. {first.row.origin}: {cause}. Mend the rows.")
        _tell(stats)

    def prompt(self, question: RowQuestion) -> Prompt | str:
        """Or else why there is none."""
        conversation, config = question.conversation, self._template.config
        if question.problem:
            return question.problem
        if not config.has_answers:
            return self._template.prompts([conversation.prompt])[0]
        try:
            messages = with_system(conversation.messages, config.system)
            ids = self._template.prompt(messages, conversation.tools)
            return Prompt(conversation.prompt, ids, conversation.tools or None)
        except UserError as error:  # The model's template may refuse the order of the turns.
            return f"malformed: {error}"

    def prompts(self) -> list[Prompt | str]:
        prompts = list(map(self.prompt, self.checked()))
        for problem, count in Counter(prompt for prompt in prompts if isinstance(prompt, str)).items():
            logger.info(f"Rows that get no prediction ({problem}): {count:,}.")
        return prompts

    def _open(self, name: str, stats: Stats) -> tuple[Table, DataSection, bool]:
        """With training's keys where the table has their columns. Else its prompts count as typed."""
        given, keys = self._data, dict[str, Any](self._template.config.row_keys)
        for column, template in (_PROMPT_KEYS, _ANSWER_KEYS):
            if own := getattr(given, column):
                keys |= {column: own, template: None}
        data, is_typed = replace(given, **keys), bool(given.prompt_column)
        table, rows = _table(name, data, stats)
        for column in filter(None, (given.prompt_column, given.completion_column)) if rows else ():
            columns.existing(next((row for row in rows if column in row.cells), rows[0]), column)
        if _lacks(rows, data, _PROMPT_KEYS):
            # A file of prompts need not have the columns from which training made them.
            first, bare = rows[0], replace(given, system=data.system)
            table, rows = _table(name, bare, stats)
            if not any(map(_is_prompt, rows)):
                raise _no_prompts(first, data)
            data, is_typed = bare, not columns.known_column(rows[0], columns.CHAT_NAMES)
        if _lacks(rows, data, ["system"]) and _is_prompt(rows[0]):
            data = replace(data, system=None)
        if rows and not any(_can_ask(row, data) for row in rows):
            raise _no_prompts(rows[0], data)
        return table, data, is_typed


def _table(name: str, data: DataSection, stats: Stats) -> tuple[Table, list[Row]]:
    """With some of its first rows, as those of a JSON file need not all have the same fields."""
    if _has_lines(name, data):
        source: Any = Table(name, (), partial(_lines, Path(name), data))
    else:
        [source] = open_sources([name], data, stats)
    return source, [row for row in itertools.islice(source.rows(LosslessStats()), 100) if row.cells]


def _has_lines(name: str, data: DataSection) -> bool:
    """Whether it is a text file, and no table under another name."""
    if not (path := Path(name)).is_file() or data.delimiter or suffix_of(path) == ".zip":
        return False
    if (kind := kind_of(file := TextFile(path, data.encoding))).text:
        raise UserError(f"{path} is a document. Give a table, or a text file with a prompt on each line.")
    if kind.rows or starts_with_header(file, frozenset()) or json_keys(file.head) & columns.KNOWN_NAMES:
        return False
    named = columns.named_columns(data)
    return not (named & (names := column_names(file, named)) and len(names) > 1)


def _lines(path: Path, data: DataSection, stats: Stats) -> Iterator[Row]:
    for number, line in enumerate(TextFile(path, data.encoding, stats.remark).lines(), 1):
        yield Row({"prompt": line.removesuffix("\n")}, Origin(str(path), number))


def _named(data: DataSection, keys: Iterable[str]) -> frozenset[str]:
    return columns.named_columns(DataSection(**{key: getattr(data, key) for key in keys}))


def _lacks(rows: list[Row], data: DataSection, keys: Iterable[str]) -> bool:
    """Whether they have none of the columns of these keys. A template need not find all that it names."""
    named = _named(data, keys)
    return bool(rows and named) and not any(plain(name) in named for row in rows for name in row.cells)


def _is_prompt(row: Row) -> bool:
    return len(row.cells) == 1 or bool(columns.known_column(row, ["prompt", *columns.CHAT_NAMES]))


def _can_ask(row: Row, data: DataSection) -> bool:
    with suppress(UserError):
        return bool(columns.for_asking(row, replace(data, completion_column=None, completion_template=None)))
    return False


def _no_prompts(row: Row, data: DataSection) -> UserError:
    named = ", ".join(map(repr, sorted(_named(data, _PROMPT_KEYS))))
    wanted = f"In training, they were made from {named}. " if named else ""
    return UserError(
        f"{row.origin}: none of the columns {row.listed()} is known to hold the prompts. {wanted}"
        "Rename that column to prompt, or name it in `predict`'s --prompt_column."
    )


def _tell(stats: Stats) -> None:
    for message in [*stats.notices(), *drops(stats.dropped)]:
        logger.info(re.sub(r"data\.(delimiter|encoding|header|sheet):?", r"predict's --\1", message))
