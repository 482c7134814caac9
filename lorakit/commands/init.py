"""lorakit init: a short recipe that suits some data."""

import json
import logging
import os
import re
from collections import deque
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorakit.commands import command
from lorakit.errors import UserError
from lorakit.recipe import DataSection, Recipe
from lorakit.recipe_file import load_recipe
from lorakit.results import InitResult
from lorakit.system.disk import write_whole

if TYPE_CHECKING:
    from lorakit.data.detect import DataSpec

logger = logging.getLogger(__name__)

_HEADING = """\
# See what will be learned with `lorakit preview`, then train with `lorakit fit`, each followed by this file.
# Other keys keep their defaults: `lorakit fit --help` lists them. Paths are relative to this file.
data:
"""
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
    source: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> InitResult:
    """Write a short recipe that reads the data as `fit` would.

    Args:
        source: A file, folder, glob or Hub data set id.
        output: The recipe to write. Default: the data's name with .yaml, in the working directory.
        overwrite: Replace that file if it exists.
        **settings: Keys of the data section, which go into the recipe.
    """
    from lorakit.data.detect import detect

    if Path(source).suffix.lower() in (".yaml", ".yml"):
        raise UserError(f"{source} is a recipe already. Give init the data to learn from.")
    if others := [key for key in settings if key.partition(".")[0] != "data"]:
        raise UserError(f"init takes only keys of the data section. Add {others[0]} to the recipe it writes.")
    recipe = load_recipe(source, settings)
    path = Path(output or f"{Path(str(recipe.output)).name}.yaml").expanduser().absolute()
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"{path}: a recipe's name must end in .yaml. Choose another --output.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists already. Pass --overwrite, or choose another --output.")

    spec = detect(recipe)
    data = replace(spec.data, format=spec.format.name)
    # Once it is called a chat, a folder's other texts are passed over. Until then `fit` asks about them.
    tried = _read_through(recipe if spec.format.has_people else replace(recipe, data=data))
    for notice in dict.fromkeys([*spec.stats.notices(), *tried.stats.notices()]):
        logger.info(notice)
    _write(path, _HEADING + _keys(data, spec, path.parent) + (_CHAT if spec.format.has_people else ""))
    logger.info(f"Wrote {path}. Check it with `lorakit preview`, then train it with `lorakit fit`.")
    return InitResult(str(path), spec.format.name)


def _read_through(recipe: Recipe) -> "DataSpec":
    """Every row, as far as that needs no tokenizer. What `fit` would refuse is refused here."""
    from lorakit.data import transforms
    from lorakit.data.detect import detect

    spec = detect(recipe)
    checks = [transforms.choose_speakers, transforms.end_with_an_answer, transforms.settle_objective]
    deque(
        transforms.transformed(transforms.Reading(spec, recipe), checks if spec.format.has_roles else []), 0
    )
    return spec


def _keys(data: DataSection, spec: "DataSpec", folder: Path) -> str:
    """A line for each that differs from its default."""
    lines, defaults = "", asdict(DataSection())
    for key, value in asdict(data).items():
        if key == "format":
            lines += f"  format: {value}  # {spec.format.summary}\n"
        elif value != defaults[key]:
            lines += f"  {key}: {_quoted(_relative(value, folder) if key in ('train', 'eval') else value)}\n"
    return lines


def _relative(name: str | list[str], folder: Path) -> object:
    """Data beside or below the recipe moves with it."""
    if isinstance(name, list):
        return [_relative(item, folder) for item in name]
    path = Path(name)
    return f"./{path.relative_to(folder).as_posix()}" if path.is_relative_to(folder) else path.as_posix()


def _quoted(value: object) -> str:
    """JSON is YAML, once the characters that YAML forbids are escaped too."""
    quoted = json.dumps(value, ensure_ascii=False)
    return re.sub(
        r"[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]", lambda m: f"\\u{ord(m[0]):04x}", quoted
    )


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path.resolve(), text)
    except OSError as error:
        raise UserError(f"{path}: cannot be written ({error.strerror}). Choose another --output.") from None
