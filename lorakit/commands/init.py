"""lorakit init: a short recipe that suits some data."""

import itertools
import json
import logging
import os
import re
from collections import Counter
from dataclasses import replace
from keyword import iskeyword
from pathlib import Path
from typing import TYPE_CHECKING

from lorakit.commands import command
from lorakit.errors import UserError
from lorakit.recipe import Recipe
from lorakit.recipe_file import load_recipe
from lorakit.results import InitResult
from lorakit.system.disk import write_whole

if TYPE_CHECKING:
    from lorakit.data.detect import Format
    from lorakit.data.records import Row

logger = logging.getLogger(__name__)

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
_RECIPE = """\
# See what will be learned with `lorakit preview`, then train with `lorakit fit`, each followed by this file.
# `lorakit fit --help` lists every key. Paths are relative to this file.
model:
  name: {recipe.model.name}  # a Hub id or a folder; {other_model}
data:
  train: {train}
  format: {format}  # {meaning}
{columns}\
  eval_fraction: {recipe.data.eval_fraction}  # the share that is held out, to tell learning from memorising
{chat}\
lora:
  rank: {recipe.lora.rank}  # a higher rank can learn more, in a larger adapter
train:
  epochs: {recipe.train.epochs}  # passes over the data
  batch_size: {recipe.train.batch_size}  # examples in each step
"""
_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct already follows instructions"
_CHAT = """\
chat:  # `lorakit preview` lists the people
  rename: []  # such as ["Ann Lee = Ann"]; people who get the same name are merged
  leave_out: []  # people whose messages are dropped
  learn: []  # people whose messages are learned; empty is everyone, or the assistant
  scrub: true  # replace phone numbers, e-mail addresses, card numbers and the words below
  private_words: []  # such as a street or a surname
"""


@command
def init(
    data: str | os.PathLike[str], *, output: str | os.PathLike[str] | None = None, overwrite: bool = False
) -> InitResult:
    """Write a short, commented recipe that suits the data.

    Args:
        data: A file, folder, glob or Hub data set id.
        output: The recipe to write. Default: the data's name with .yaml, in the working directory.
        overwrite: Replace that file if it exists.
    """
    if Path(data).suffix.lower() in (".yaml", ".yml"):
        raise UserError(f"{data} is a recipe already. Give init the data to learn from.")
    recipe = load_recipe(data, {})
    path = Path(output or f"{Path(str(recipe.output)).name}.yaml").expanduser().absolute()
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"{path}: a recipe's name must end in .yaml. Choose another --output.")
    format_, columns = _inspect(recipe)
    train = _quoted(_relative(str(recipe.data.train), path.parent))
    text = _RECIPE.format(
        recipe=recipe,
        train=train,
        format=format_.name,
        meaning=format_.summary,
        columns=columns,
        other_model=_INSTRUCT if format_.has_roles else "distilbert/distilgpt2 trains faster",
        chat=_CHAT if format_.has_people else "",
    )
    _write(path, text, overwrite)
    logger.info(f"Wrote {path}. Check it with `lorakit preview`, then train it with `lorakit fit`.")
    return InitResult(str(path), format_.name)


def _inspect(recipe: Recipe) -> tuple["Format", str]:
    """The format, and the recipe's lines about columns."""
    from lorakit.data.columns import overlooked
    from lorakit.data.detect import FORMATS, detect
    from lorakit.data.records import Stats
    from lorakit.data.sources.kinds import Table
    from lorakit.data.transforms import Reading, read

    spec = detect(recipe)
    format_, source, lines = spec.format, spec.sources[0], ""
    rows = list(itertools.islice(source.rows(Stats()), SAMPLE_ROWS)) if isinstance(source, Table) else []
    if rows and format_.name == "lines" and len(rows[0].cells) > 1:
        keys = _propose(rows)
        format_ = FORMATS["lines" if "text_column" in keys else "pairs"]
        logger.info("The recipe has a guess at what to learn from the columns. Check it.")
        lines = f"  # The columns are {', '.join(map(_quoted, list(rows[0].cells)[:30]))}.\n"
        lines += "".join(f"  {key}: {_quoted(value)}  # a guess\n" for key, value in keys.items())
    else:
        if rows and format_.has_roles and (unused := overlooked(rows[0], spec.data)):  # Training would ask.
            spec = replace(spec, data=replace(spec.data, unused_columns=unused))
            listed = ", ".join(map(_quoted, unused))
            lines = f"  unused_columns: [{listed}]  # a guess: check that they may be left out\n"
        next(read(spec.sources, Reading(spec, recipe)))  # It refuses data without any.
    for notice in spec.stats.notices():
        if not notice.startswith("Format:"):  # The recipe says that.
            logger.info(notice)
    return format_, lines


def _propose(rows: list["Row"]) -> dict[str, str]:
    """Data keys. Training refuses to guess so far; a recipe is there to be read."""
    from lorakit.data.columns import LIKE_AN_ANSWER, SYSTEM_NAMES, TEXT_NAMES, known_column, plain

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


def _labels(values: list[str]) -> list[str]:
    """A few short values, each of which recurs. One with a brace would be read as Jinja."""
    from lorakit.data.columns import MAX_LABEL_CHARACTERS, spellings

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


def _relative(name: str, folder: Path) -> str:
    """Data beside or below the recipe moves with it."""
    path = Path(name)
    if not path.is_relative_to(folder):
        return path.as_posix()
    return f"./{path.relative_to(folder).as_posix()}"


def _quoted(text: str) -> str:
    """A JSON string is a YAML one, once the characters that YAML forbids are escaped too."""
    quoted = json.dumps(text, ensure_ascii=False)
    return re.sub(
        r"[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]", lambda m: f"\\u{ord(m[0]):04x}", quoted
    )


def _write(path: Path, text: str, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists already. Pass --overwrite, or choose another --output.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path.resolve(), text)
    except OSError as error:
        raise UserError(f"{path}: cannot be written ({error.strerror}). Choose another --output.") from None
