"""From a recipe file, the files it extends, and the settings given beside it, to one checked Recipe.

A command's arguments are checked against their types in the same way, by `checked`.
"""

import dataclasses
import io
import logging
import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, Sized
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from ruamel import yaml
from ruamel.yaml.error import MarkedYAMLError

from lorakit.errors import UserError, did_you_mean
from lorakit.recipe import IN_MEMORY, Data, Recipe
from lorakit.system.file_names import are_rows, looks_like_hub_id
from lorakit.system.text_file import read_text

logger = logging.getLogger(__name__)

MAX_EXTENDS = 32
MAX_BYTES = 2**20
"""Holds for a file, and again for each list in it once its aliases are expanded."""

_KEY = re.compile(r"^[ \xa0]*(?:[\w.]+:|-)[ \xa0]*", re.MULTILINE)
"""A recipe pasted from a web page has no-break spaces here, which YAML would take for letters."""
_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)
"""And it may still be in its Markdown code block."""


KEYS: dict[str, dataclasses.Field[Any]] = {
    f"{top.name}.{key.name}" if key is not top else top.name: key
    for top in dataclasses.fields(Recipe)
    for key in (dataclasses.fields(top.type) if dataclasses.is_dataclass(top.type) else [top])
}
SECTIONS: dict[str, Any] = {top.name: top.type for top in dataclasses.fields(Recipe) if top.name not in KEYS}
_RETIRED = {"data.version"}
"""Stored recipes have these. Not in compat.py, whose imports would keep every misspelt key waiting."""
_USUAL_NAMES = {
    "learning_rate": "lr",
    "model": "name",
    "num_train_epochs": "epochs",
    "output_dir": "output",
    "r": "rank",
    "report_to": "to",
    "target_modules": "targets",
}
_BOUNDS = {"ge": "at least", "gt": "above", "lt": "below"}
_TYPE_NAMES: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    os.PathLike: "a path",
    Sized: "rows (a list of dicts or strings, a DataFrame or a Dataset)",
    Mapping: "a dict",
    Callable: "a function",
}


class _Setting(NamedTuple):
    value: Any
    where: str
    """The file and line as the start of a message, or nothing for a flag."""
    folder: Path
    """What a relative path starts from."""


def load_recipe(source: Data | None, settings: Mapping[str, Any], *, needs_data: bool = True) -> Recipe:
    """`source` is a recipe or the training data. `settings`, with dotted or nested keys, win over it."""
    given: dict[str, _Setting] = {}
    arguments = dict(_dotted(settings))
    file = source if isinstance(source, str | os.PathLike) else None
    if file is not None and Path(file).suffix.lower() in (".yaml", ".yml"):
        given = _read(Path(file).expanduser(), children=())
    elif source is not None:
        arguments = {"data.train": source} | arguments
    rows = {key: data for key in ("train", "eval") if are_rows(data := arguments.get(f"data.{key}"))}
    arguments |= {f"data.{key}": IN_MEMORY for key in rows}
    given = _merged(given, {key: _Setting(value, "", Path.cwd()) for key, value in arguments.items()})
    for key in _RETIRED & given.keys():
        if (retired := given.pop(key)).value is not None:
            logger.info(f"{retired.where}{key} is ignored: a run now keeps the tokens that it began with.")

    values = {key: _checked(key, setting) for key, setting in given.items()}
    if needs_data and not values.get("data.train"):
        raise UserError(f"{file or 'The command'} names no data. Set data.train to the file of your text.")
    sections = {
        name: section(**{KEYS[key].name: values[key] for key in values if key.startswith(f"{name}.")})
        for name, section in SECTIONS.items()
    }
    sections["data"] = dataclasses.replace(sections["data"], rows=rows)
    recipe = Recipe(output=values.get("output") or _default_output(file), **sections)
    _check_together(recipe, given)
    return recipe


def dump_recipe(recipe: Recipe) -> str:
    return dump_yaml(dataclasses.asdict(recipe))


def suggest_key(key: str, prefix: str = "") -> str:
    """Looks for the key in another section and under its usual other names before trying spellings."""
    name = key.rpartition(".")[2]
    same_name = [prefix + known for known in KEYS if known.rpartition(".")[2] == _USUAL_NAMES.get(name, name)]
    if same_name:
        return f" Did you mean {' or '.join(same_name)}?"
    known = list(KEYS) if prefix else [*KEYS, *SECTIONS, "extends"]
    return did_you_mean(prefix + key, [prefix + name for name in known])


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, _Setting]:
    if path.resolve() in children or len(children) > MAX_EXTENDS:
        raise UserError(f"{path}: extends runs in a circle, or over {MAX_EXTENDS} deep. Remove one of them.")
    text = _KEY.sub(lambda key: key[0].replace("\xa0", " "), read_text(path, max_bytes=MAX_BYTES))
    root = _compose(_FENCE.sub("", text), path)
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path}: a recipe consists of `key: value` lines. `lorakit init DATA` writes one.")
    settings, lines = {}, dict[str, int]()
    for key, line, node in _walk(root, "", path):
        where = f"{path}, line {line}: "
        if key in lines:
            raise UserError(f"{where}{key} is already given on line {lines[key]}. Keep one.")
        lines[key] = line
        is_blank = isinstance(node, yaml.ScalarNode) and not node.value and not node.style
        if key in SECTIONS and (is_blank or isinstance(node, yaml.MappingNode)):
            continue
        if key != "extends":
            _check_known(key, where)
        if is_blank:
            raise UserError(f"{where}{key} has no value. Give it one, or delete the line for the default.")
        settings[key] = _Setting(_value(node, where + key), where, path.parent.absolute())
    if (parent := settings.pop("extends", None)) is None:
        return settings
    if not isinstance(parent.value, str) or not (file := _path(parent.value, path.parent)).is_file():
        raise UserError(f"{parent.where}extends: no file {parent.value}. Give a path from this recipe.")
    return _merged(_read(file, (*children, path.resolve())), settings)


def _merged(earlier: dict[str, _Setting], later: dict[str, _Setting]) -> dict[str, _Setting]:
    # max_steps replaces epochs, so an inherited one would silence the epochs that are asked for now.
    silenced = "train.max_steps" if "train.epochs" in later else None
    return {key: setting for key, setting in earlier.items() if key != silenced} | later


def _dotted(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and key not in KEYS:
            yield from ((f"{key}.{name}", inner) for name, inner in value.items())
        else:
            yield key, value


def _check_known(key: str, where: str) -> None:
    if key in SECTIONS:
        example = next(known for known in KEYS if known.startswith(f"{key}."))
        raise UserError(f"{where}{key} is a section and takes no value itself. Set a key such as {example}.")
    if key not in KEYS and key not in _RETIRED:
        raise UserError(
            f"{where}{key} is not a key.{suggest_key(key) or ' `lorakit fit --help` lists them.'}"
        )


def _checked(key: str, setting: _Setting) -> Any:
    _check_known(key, setting.where)
    declared, name, value = KEYS[key], setting.where + key, setting.value
    if isinstance(value, str) and value == IN_MEMORY:
        return value
    takes_only_a_list = get_origin(alternatives(declared.type)[0]) is list
    if isinstance(value, list | tuple):
        value = [str(Path(item).absolute()) if isinstance(item, os.PathLike) else item for item in value]
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif takes_only_a_list and isinstance(value, str) and "," not in value:  # With one, is it two items?
        value = [value]
    if (value := checked(name, value, declared.type)) is None:
        return None
    bounds = {bound: limit for bound, limit in declared.metadata.items() if bound in _BOUNDS}
    if not all(
        getattr(operator, bound)(value, limit) and value < math.inf for bound, limit in bounds.items()
    ):
        allowed = " and ".join(f"{_BOUNDS[bound]} {limit}" for bound, limit in bounds.items())
        raise UserError(f"{name} must be {allowed}, not {setting.value}.")
    if "path" not in declared.metadata:
        return value
    paths = value if isinstance(value, list) else [value]
    if not all(path.strip() and "\0" not in path for path in paths):
        raise UserError(f"{name} must be a path, not {setting.value!r}.")
    located = [_located(path, setting.folder, declared.metadata["or_hub_id"]) for path in paths]
    return located if isinstance(value, list) else located[0]


def _located(name: str, folder: Path, or_hub_id: bool) -> str:
    path = _path(name, folder)
    on_hub = or_hub_id and looks_like_hub_id(name) and not path.exists()
    return name if on_hub else os.path.normpath(path)


def _path(name: str, folder: Path) -> Path:
    # A recipe written on Windows keeps working elsewhere.
    return folder / Path(name if (folder / name).exists() else name.replace("\\", "/")).expanduser()


def _default_output(source: str | os.PathLike[str] | None) -> str:
    stem = Path(os.fspath(source or "run").removesuffix(".gz")).stem
    return str(Path.cwd() / "adapters" / (re.sub(r"[^\w.-]+", "-", stem).strip("-.") or "run"))


def _check_together(recipe: Recipe, given: Mapping[str, _Setting]) -> None:
    data, train = recipe.data, recipe.train
    conflicts = {
        "model.quantize": (
            train.method != "lora" and recipe.model.quantize not in ("auto", "none"),
            f"freezes the weights that train.method: {train.method} would train. Set it to none.",
        ),
        "scratch.width" if "scratch.width" in given else "scratch.heads": (
            recipe.scratch.width % recipe.scratch.heads != 0,
            "does not fit: the width must be a multiple of the number of heads.",
        ),
        "train.optimizer": (
            train.method != "lora" and train.optimizer == "muon",
            f"muon is for LoRA, not for train.method: {train.method}. Set it to adamw.",
        ),
        "data.schema": (
            data.schema is not None and data.answers in ("labels", "text"),
            f"is for JSON, and data.answers is {data.answers}. Remove one of them.",
        ),
        "train.patience": (
            train.patience is not None and not (data.eval or data.eval_split or data.eval_fraction),
            "needs held-out data. Set data.eval or data.eval_fraction.",
        ),
    }
    for key, (conflicting, message) in conflicts.items():
        if conflicting:
            raise UserError(f"{given[key].where}{key} {message}")


def read_list(text: str) -> str | list[str] | None:
    """A flag's list in brackets, by the same rules. Anything else stays text."""
    try:
        return _value(_compose(text, "flag"), "flag") if text.startswith("[") else text
    except UserError:
        return text


def dump_yaml(value: object) -> str:
    """In a spelling that YAML 1.1 reads right too, where a bare no is false and 1e-05 is text."""
    writer, out = yaml.YAML(typ="safe", pure=True), io.StringIO()
    writer.version, writer.width, writer.default_flow_style = (1, 1), MAX_BYTES, False
    writer.representer.sort_base_mapping_type_on_output = False
    writer.dump(value, out)
    return out.getvalue().removeprefix("%YAML 1.1\n---\n")


def _compose(text: str, where: object) -> yaml.Node | None:
    try:
        return yaml.YAML(typ="safe", pure=True).compose(text)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise UserError(
            f"{where}, line {mark.line + 1 if mark else 1}: not valid YAML ({error.problem}). Indent with "
            "spaces, not tabs, and put text with : # [ or \\ in 'single quotes'."
        ) from error
    except (yaml.YAMLError, RecursionError, AssertionError) as error:  # It asserts that it knows the version.
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error).split("\n")[0]
        raise UserError(f"{where}: not a recipe ({cause}). A recipe is `key: value` lines.") from error


def _walk(mapping: yaml.MappingNode, prefix: str, path: Path) -> Iterator[tuple[str, int, yaml.Node]]:
    """Each dotted key, with its line and its value. YAML's own loader would keep neither line nor text."""
    for name, node in mapping.value:
        line = name.start_mark.line + 1
        if not isinstance(name, yaml.ScalarNode):
            raise UserError(f"{path}, line {line}: a key must be a word. Write `key: value`.")
        yield (key := prefix + name.value.strip()), line, node
        if isinstance(node, yaml.MappingNode):
            yield from _walk(node, f"{key}.", path)


def _value(node: yaml.Node | None, where: str) -> str | list[str] | None:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == "tag:yaml.org,2002:null" else node.value
    if not isinstance(node, yaml.SequenceNode) or any(item.id != "scalar" for item in node.value):
        raise UserError(
            f"{where} is nested too deeply: it takes one value or a plain list. Check the indentation, and "
            'quote text that has brackets or a colon: ["[PAD]"].'
        )
    if sum(len(item.value) for item in node.value) > MAX_BYTES:
        raise UserError(f"{where} expands to more than {MAX_BYTES:,} characters. Use fewer aliases.")
    return [item.value for item in node.value]


def recipe_schema() -> dict[str, Any]:
    """For editors. No key is required, as a recipe may extend another or get its data from a flag."""
    schema = validator(Recipe).json_schema()
    schema["properties"]["extends"] = {
        "type": "string",
        "description": "A recipe whose keys this one inherits.",
    }
    del schema["$defs"]["DataSection"]["properties"]["rows"]
    for section in schema["$defs"].values():
        section["type"] = ["object", "null"]  # It may be left blank.
    return schema


def checked(name: str, value: Any, annotation: Any) -> Any:
    """The value as that type, which text from a recipe or a flag is converted to: "2e-4" is a float."""
    if isinstance(value, str) and value.strip().lower() in choices(annotation):
        return value.strip().lower()  # People write AdamW and LoRA.
    origins = {get_origin(kind) for kind in alternatives(annotation)}
    if Sequence in origins and (isinstance(value, Iterator | Set) or getattr(value, "ndim", 0) == 1):
        value = list(value)  # A glob or a DataFrame's column is as good as a list.
    # To Python, True is the number 1, but `epochs=True` is a mistake.
    if not isinstance(value, bool) or {bool, Any} & {*alternatives(annotation)}:
        with suppress(ValueError):  # pydantic's own message would quote the user's rows.
            return validator(annotation).validate_python(value)
    if isinstance(value, str | int | float | None):
        got = repr(value)
    else:
        got = "this list" if isinstance(value, list) else f"the type {type(value).__name__}"
    raise UserError(f"{name} must be {in_words(annotation)}, not {got}.")


@cache
def validator(annotation: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter  # Here, because `--help` needs none.

    # pydantic takes no config for a bare dataclass.
    is_dataclass = hasattr(annotation, "__dataclass_fields__")
    return TypeAdapter(annotation, config=None if is_dataclass else ConfigDict(arbitrary_types_allowed=True))


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or else the one type."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def choices(annotation: Any) -> list[str]:
    """The words among the values that a type takes."""
    return [
        word for kind in alternatives(annotation) if get_origin(kind) is Literal for word in get_args(kind)
    ]


def in_words(annotation: Any) -> str:
    """What a type takes, for a message or the docs."""
    if len(kinds := alternatives(annotation)) > 1:
        return " or ".join(dict.fromkeys(in_words(kind) for kind in kinds if kind is not NoneType))
    kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if kind is Literal:
        return f"one of {', '.join(arguments)}" if len(arguments) > 1 else arguments[0]
    if kind in (list, Sequence, Iterable):
        items = "" if Any in arguments else f", of {in_words(arguments[0]).removeprefix('one of ')}"
        return f"a list in brackets{items}"
    return _TYPE_NAMES.get(kind) or getattr(kind, "IN_WORDS", kind.__name__)
