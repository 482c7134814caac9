"""Prompts from a file or from memory. A table is read as training read it, without its answers."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorakit.data import columns, conversations
from lorakit.data.records import Prompt
from lorakit.data.sources.opening import training_sources
from lorakit.data.sources.source import Table
from lorakit.data.tally import Tally
from lorakit.data.template import AnswerTemplate, Template
from lorakit.errors import UserError
from lorakit.recipe import DataSection
from lorakit.rows import InMemory
from lorakit.system.text_file import Notify, read_text

MAX_FILE_BYTES = 64 * 2**20
_TEXT_SUFFIXES = ("", ".txt", ".text", ".md")


def gather(prompts: Any, notify: Notify) -> list[str] | Path | InMemory:
    """The prompts themselves, or the table that they have yet to be made from."""
    if isinstance(prompts, str | os.PathLike):
        path = Path(prompts)
        return read_lines(path, notify) if path.suffix.lower() in _TEXT_SUFFIXES else path
    # Walked through, a DataFrame or a dict would give its columns' names.
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns") or hasattr(prompts, "cache_files"):
        return InMemory(prompts)
    listed = list(prompts)
    return listed if all(isinstance(each, str) for each in listed) else InMemory(listed)


def read_lines(path: Path, notify: Notify) -> list[str]:
    lines = read_text(path, max_bytes=MAX_FILE_BYTES, notify=notify).removesuffix("\n").split("\n")
    asked = [line for line in lines if line.strip()]
    if not asked:
        raise UserError(f"{path} holds no prompts. Write one on each line.")
    if len(asked) < len(lines):
        notify(f"{path}: empty lines that were passed over: {len(lines) - len(asked):,}")
    return asked


def read_table(table: Path | InMemory, template: Template, notify: Notify) -> list[Prompt]:
    """A prompt for every row, so that the answers line up with them."""
    if isinstance(table, Path) and table.is_file() and table.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{table} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB. Split it.")
    tally, keys = Tally(), dict(template.config.row_keys)
    name = str(table.absolute()) if isinstance(table, Path) else table
    data = DataSection(train=name, format="pairs", **keys)  # type: ignore[arg-type]
    [source, *_] = training_sources(data, tally)
    if not isinstance(source, Table):
        return template.prompts(read_lines(Path(table), notify))
    if not source.first_row:
        raise UserError(f"{source.name} holds no prompts. Give a table with a row for each.")
    if columns.known_column(source.first_row, ["prompt", *columns.CHAT_NAMES]):
        data = _without_what_it_lacks(data, source)
    questions = list(conversations.questions(source.rows(tally), data, tally))
    for message in [*tally.notices(), *tally.drops()]:
        notify(message)
    texts = [question.prompt for question in questions]
    if not isinstance(template, AnswerTemplate):
        return template.prompts(texts)
    questions = [question.with_system(template.config.system) for question in questions]
    return list(map(Prompt, texts, template.encode_questions(questions)))


def _without_what_it_lacks(data: DataSection, table: Table) -> DataSection:
    """A file with finished prompts need not have the columns from which training made them."""
    present = set(map(columns.plain, table.first_row.cells if table.first_row else ()))
    asking = DataSection(prompt_column=data.prompt_column, prompt_template=data.prompt_template)
    return (
        data
        if columns.named_columns(asking) <= present
        else replace(data, prompt_column=None, prompt_template=None)
    )
