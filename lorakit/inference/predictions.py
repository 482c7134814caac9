"""The files around a model's answers: the prompts that go in, and the predictions that come out.

People annotate predictions, so a file is replaced only if it is exactly what lorakit last wrote there.
"""

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorakit.console import counted
from lorakit.data import columns, rows
from lorakit.data.records import Prompt, Stats, drops, with_system
from lorakit.data.sources.kinds import Table
from lorakit.data.sources.opening import open_sources
from lorakit.data.template import ChatTemplate
from lorakit.errors import UserError
from lorakit.recipe import IN_MEMORY, DataSection
from lorakit.system import disk
from lorakit.system.file_names import cache_folder
from lorakit.system.text_file import read_text

logger = logging.getLogger(__name__)

_MAX_TEXT_BYTES = 64 * 2**20
_TEXT_SUFFIXES = ("", ".txt", ".text", ".md")


def texts_or_table(prompts: Any) -> list[str] | DataSection:
    """The prompts themselves, or the table that they have yet to be made from."""
    if isinstance(prompts, str | os.PathLike):
        path = Path(prompts)
        is_text = path.suffix.lower() in _TEXT_SUFFIXES
        return _read_lines(path) if is_text else DataSection(train=str(path.absolute()))
    # Walked through, a DataFrame or a dict would give its columns' names.
    if not (isinstance(prompts, Mapping) or hasattr(prompts, "columns") or hasattr(prompts, "cache_files")):
        prompts = list(prompts)
        if all(isinstance(prompt, str) for prompt in prompts):
            return prompts
    return DataSection(train=IN_MEMORY, rows={"train": prompts})


def read_table(table: DataSection, template: ChatTemplate) -> list[Prompt]:
    """A prompt for every row, read as training read it but without the answer."""
    stats, keys = Stats(), dict[str, Any](template.config.row_keys)
    data = replace(table, **keys)
    [source, *_] = open_sources([str(table.train)], data, stats)
    if not isinstance(source, Table):
        return template.prompts(_read_lines(Path(str(table.train))))
    if not source.first_row:
        raise UserError(f"{source.name} holds no prompts. Give a table with a row for each.")
    # A file with finished prompts need not have the columns from which training made them.
    asking = DataSection(prompt_column=data.prompt_column, prompt_template=data.prompt_template)
    lacking = columns.named_columns(asking) - {*map(columns.plain, source.first_row.cells)}
    if lacking and columns.known_column(source.first_row, ["prompt", *columns.CHAT_NAMES]):
        data = replace(data, prompt_column=None, prompt_template=None)
    questions = list(rows.questions(source.rows(stats), data, stats))
    for message in [*stats.notices(), *drops(stats.dropped)]:
        logger.info(message)
    if not template.config.has_answers:
        return template.prompts([question.prompt for question in questions])
    system = template.config.system
    return [
        Prompt(row.prompt, template.prompt(with_system(row.messages, system), row.tools)) for row in questions
    ]


def _read_lines(path: Path) -> list[str]:
    lines = read_text(path, max_bytes=_MAX_TEXT_BYTES).removesuffix("\n").split("\n")
    asked = [line for line in lines if line.strip()]
    if not asked:
        raise UserError(f"{path} holds no prompts. Write one on each line.")
    if len(asked) < len(lines):
        logger.info(f"{path}: passed over {counted(len(lines) - len(asked), 'empty line')}.")
    return asked


def check_output(path: Path) -> None:
    """Before any work."""
    if not os.access(next(place for place in (path, *path.parents) if place.exists()), os.W_OK):
        raise UserError(f"{path} cannot be written. Choose another file.")
    if not _is_replaceable(path):
        raise UserError(
            f"{path} exists already, and is not as lorakit wrote it. Choose another file, or delete this one."
        )


def write_predictions(path: Path, lines: Sequence[Mapping[str, Any]]) -> None:
    """One JSON object a line."""
    write_output(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))


def write_output(path: Path, text: str) -> None:
    if not _is_replaceable(path):  # It was edited while the model answered.
        path = disk.free_name(path.with_suffix(f".new{path.suffix}"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        disk.write_whole(path.resolve(), text, path.stat().st_mode & 0o777 if path.exists() else 0o666)
    except OSError as error:
        raise UserError(f"{path}: cannot be written ({error.strerror}). Choose another file.") from None
    with suppress(OSError):  # Without a cache, the file merely counts as the user's.
        _receipt(path).parent.mkdir(parents=True, exist_ok=True)
        _receipt(path).write_text(str(disk.checksum(path)))
    logger.info(f"Wrote {path}.")


def _is_replaceable(path: Path) -> bool:
    if not (path.is_file() and path.stat().st_size):
        return path.is_file() or not path.exists()
    with suppress(OSError):
        return _receipt(path).read_text() == str(disk.checksum(path))
    return False


def _receipt(path: Path) -> Path:
    return cache_folder() / "predictions" / hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]
