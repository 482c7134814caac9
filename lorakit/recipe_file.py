"""From a recipe file, the files it extends, and the settings given beside it, to one checked Recipe."""

import dataclasses
import io
import json
import math
import os
import re
from argparse import ArgumentError
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from jsonargparse import ArgumentParser, set_loader, set_parsing_settings
from ruamel import yaml
from ruamel.yaml.error import MarkedYAMLError

from lorakit.errors import UserError, did_you_mean
from lorakit.recipe import Range, Recipe
from lorakit.rows import IN_MEMORY, Data, named
from lorakit.system.file_names import looks_like_hub_id
from lorakit.system.text_file import read_text

MAX_EXTENDS = 32

KEYS: dict[str, dataclasses.Field[Any]] = {
    f"{top.name}.{key.name}" if key is not top else top.name: key
    for top in dataclasses.fields(Recipe)
    for key in (dataclasses.fields(top.type) if dataclasses.is_dataclass(top.type) else [top])
}
_SECTIONS = {top.name: top.type for top in dataclasses.fields(Recipe) if top.name not in KEYS}
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_USUAL_NAMES = {
    "learning_rate": "lr",
    "model": "name",
    "num_train_epochs": "epochs",
    "output_dir": "output",
    "r": "rank",
    "report_to": "to",
    "target_modules": "targets",
}
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


class _Setting(NamedTuple):
    value: Any
    where: str
    """The file and line as the start of a message, or nothing for a flag."""
    folder: Path
    """What a relative path starts from."""


def load_recipe(source: Data | None, settings: Mapping[str, Any], *, needs_data: bool = True) -> Recipe:
    """`source` is a recipe or the training data. `settings`, with dotted or nested keys, win over it."""
    given: dict[str, _Setting] = {}
    file = source if isinstance(source, str | os.PathLike) else None
    if file is not None and Path(file).suffix.lower() in (".yaml", ".yml"):
        given = _read(Path(file).expanduser(), children=())
    elif source is not None:
        given["data.train"] = _argument("data.train", source)
    given = _merged(given, {key: _argument(key, value) for key, value in _dotted(settings)})

    values = {key: _checked(key, setting) for key, setting in given.items()}
    if needs_data and not values.get("data.train"):
        raise UserError(f"{file or 'The command'} names no data. Set data.train to the file of your text.")
    recipe = Recipe(
        output=values.get("output") or _default_output(file),
        **{name: _section(name, values) for name in _SECTIONS},
    )
    _check_together(recipe, given)
    return recipe


def dump_recipe(recipe: Recipe) -> str:
    return dump_yaml(dataclasses.asdict(recipe))


def new_parser(**options: Any) -> ArgumentParser:
    """A parser that takes help from docstrings, reads values as recipes do, and raises its errors."""
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    set_loader("lorakit", read_flag, json_superset=False)
    return ArgumentParser(exit_on_error=False, allow_abbrev=False, parser_mode="lorakit", **options)


def expected(annotation: Any) -> str:
    """What a type takes, in words."""
    if get_origin(annotation) is Literal:
        return f"one of {', '.join(get_args(annotation))}"
    if get_origin(annotation) is list:
        return f"a list in brackets, of {expected(get_args(annotation)[0]).removeprefix('one of ')}"
    if len(kinds := kinds_of(annotation)) > 1:
        return " or ".join(expected(kind) for kind in kinds if kind is not NoneType)
    return _KIND_NAMES.get(annotation, "a path")


def kinds_of(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def suggest_key(key: str) -> str:
    """Looks for the key in another section and under its usual other names before trying spellings."""
    name = key.rpartition(".")[2]
    same_name = [known for known in KEYS if known.rpartition(".")[2] == _USUAL_NAMES.get(name, name)]
    if same_name:
        return f" Did you mean {' or '.join(same_name)}?"
    return did_you_mean(key, [*KEYS, *_SECTIONS, "extends"])


def _argument(key: str, value: Any) -> _Setting:
    return _Setting(named(value) if key in ("data.train", "data.eval") else value, "", Path.cwd())


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, _Setting]:
    if path.resolve() in children or len(children) > MAX_EXTENDS:
        raise UserError(f"{path}: extends runs in a circle, or over {MAX_EXTENDS} deep. Remove one of them.")
    settings = {}
    for key, value, blank, line in read_entries(path):
        where = f"{path}, line {line}: "
        if blank and key in _SECTIONS:
            continue
        if key != "extends":
            _check_known(key, where)
        if blank:
            raise UserError(f"{where}{key} has no value. Give it one, or delete the line for the default.")
        settings[key] = _Setting(value, where, path.parent.absolute())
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
            yield from ((f"{key}.{inner}", each) for inner, each in value.items())
        else:
            yield key, value


def _check_known(key: str, where: str) -> None:
    if key in _SECTIONS:
        example = next(known for known in KEYS if known.startswith(f"{key}."))
        raise UserError(f"{where}{key} is a section and takes no value itself. Set a key such as {example}.")
    if key not in KEYS:
        raise UserError(
            f"{where}{key} is not a key.{suggest_key(key) or ' `lorakit fit --help` lists them.'}"
        )


def _checked(key: str, setting: _Setting) -> Any:
    _check_known(key, setting.where)
    if isinstance(setting.value, str) and setting.value == IN_MEMORY:
        return setting.value
    declared = KEYS[key]
    try:
        value = _typed(key, setting.value)
    except (ArgumentError, KeyError, TypeError, ValueError):
        # From Python, anything but a single value may be the user's rows. The cause would show them too.
        is_shown = setting.where or isinstance(setting.value, str | int | float | None)
        got = repr(setting.value) if is_shown else f"this {type(setting.value).__name__}"
        raise UserError(f"{setting.where}{key} must be {expected(declared.type)}, not {got}.") from None
    if value is None:
        return None
    if "range" in declared.metadata and value not in (allowed := declared.metadata["range"]):
        raise UserError(f"{setting.where}{key} must be {allowed}, not {setting.value}.")
    if "path" not in declared.metadata:
        return value
    names = value if isinstance(value, list) else [value]
    if not all(name.strip() and "\0" not in name for name in names):
        raise UserError(f"{setting.where}{key} must be a path, not {setting.value!r}.")
    located = [_located(name, setting.folder, declared.metadata["or_hub_id"]) for name in names]
    return located if isinstance(value, list) else located[0]


def _typed(key: str, value: Any) -> Any:
    kinds = kinds_of(KEYS[key].type)
    if isinstance(value, list | tuple):
        value = [str(Path(item).absolute()) if isinstance(item, os.PathLike) else item for item in value]
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        if str in kinds:
            return value
        if bool in kinds:
            value = _SWITCH[value.strip().lower()]
        elif int in kinds or float in kinds:
            value = int(value) if int in kinds else float(value)
        elif get_origin(kinds[0]) is list and "," not in value:  # With a comma, is it one item or two?
            value = [value]
    elif value is None and NoneType not in kinds:
        raise TypeError("jsonargparse lets None through for any type")
    return recipe_parser().parse_object({key: value}, defaults=False)[key]


@cache
def recipe_parser() -> ArgumentParser:
    parser = new_parser()
    parser.add_class_arguments(Recipe)
    return parser


def _located(name: str, folder: Path, or_hub_id: bool) -> str:
    path = _path(name, folder)
    on_hub = or_hub_id and looks_like_hub_id(name) and not path.exists()
    return name if on_hub else os.path.normpath(path)


def _path(name: str, folder: Path) -> Path:
    # A recipe written on Windows keeps working elsewhere.
    return folder / Path(name if (folder / name).exists() else name.replace("\\", "/")).expanduser()


def _section(name: str, values: Mapping[str, Any]) -> Any:
    section: Any = _SECTIONS[name]
    return section(**{KEYS[key].name: value for key, value in values.items() if key.startswith(f"{name}.")})


def _default_output(source: str | os.PathLike[str] | None) -> str:
    stem = Path(os.fspath(source or "run").removesuffix(".gz")).stem
    return str(Path.cwd() / "adapters" / (re.sub(r"[^\w.-]+", "-", stem).strip("-.") or "run"))


def _check_together(recipe: Recipe, given: Mapping[str, _Setting]) -> None:
    data, train = recipe.data, recipe.train
    conflicts = {
        "model.quantize": (
            train.method != "lora" and recipe.model.quantize != "none",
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
        "train.patience": (
            train.patience is not None and not (data.eval or data.eval_split or data.eval_fraction),
            "needs held-out data. Set data.eval or data.eval_fraction.",
        ),
    }
    for key, (conflicting, message) in conflicts.items():
        if conflicting:
            raise UserError(f"{given[key].where}{key} {message}")


MAX_BYTES = 2**20
"""Holds for a file, and again for each list in it once its aliases are expanded."""

_KEY = re.compile(r"^[ \xa0]*(?:[\w.]+:|-)[ \xa0]*", re.MULTILINE)
"""A recipe pasted from a web page has no-break spaces here, which YAML would take for letters."""

Value = str | list[str] | None


class Entry(NamedTuple):
    key: str
    """Dotted, such as train.lr."""
    value: Value
    blank: bool
    line: int


def read_entries(path: Path) -> list[Entry]:
    text = _KEY.sub(lambda key: key[0].replace("\xa0", " "), read_text(path, max_bytes=MAX_BYTES))
    root = _compose(text, path)
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path}: a recipe consists of `key: value` lines. `lorakit init DATA` writes one.")
    entries: dict[str, Entry] = {}
    for entry in _walk(root, "", path):
        if (first := entries.setdefault(entry.key, entry)) is not entry:
            raise UserError(
                f"{path}, line {entry.line}: {entry.key} is already given on line {first.line}. Keep one."
            )
    return list(entries.values())


def read_flag(text: str) -> Value:
    """A flag's value by the same rules. Only brackets and the word null are syntax."""
    if text.startswith("["):
        try:
            return _value(_compose(text, "flag"), "flag")
        except UserError:
            return text
    return None if text == "null" else text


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


def _walk(mapping: yaml.MappingNode, section: str, path: Path) -> Iterator[Entry]:
    for name, node in mapping.value:
        line = name.start_mark.line + 1
        if not isinstance(name, yaml.ScalarNode):
            raise UserError(f"{path}, line {line}: a key must be a word. Write `key: value`.")
        key = section + name.value.strip()
        if isinstance(node, yaml.MappingNode) and not section:
            yield Entry(key, None, True, line)
            yield from _walk(node, f"{key}.", path)
        else:
            blank = isinstance(node, yaml.ScalarNode) and not node.value and not node.style
            yield Entry(key, _value(node, f"{path}, line {line}: {key}"), blank, line)


def _value(node: yaml.Node | None, where: str) -> Value:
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
    """No key is required, as a recipe may extend another or get its data from a flag."""
    schema = json.loads(recipe_parser().get_completion_script("jsonschema"))
    for section in (schema, *schema["properties"].values()):
        section.get("properties", {}).pop("$schema", None)  # jsonargparse allows this key, and we do not.
        if section is not schema and "properties" in section:
            section["type"] = ["object", "null"]
    for key, declared in KEYS.items():
        entry = schema
        for name in key.split("."):
            entry = entry["properties"][name]
        entry["description"] = " ".join(entry["description"].split())
        if allowed := declared.metadata.get("range"):
            entry |= _bounds(allowed)
    extends = {"type": "string", "description": "Another recipe. This one's keys win over its keys."}
    return {**schema, "title": "lorakit recipe", "properties": {"extends": extends, **schema["properties"]}}


def _bounds(allowed: Range) -> dict[str, float]:
    low = {"minimum" if allowed.low_allowed else "exclusiveMinimum": allowed.low}
    return low if allowed.high == math.inf else {**low, "exclusiveMaximum": allowed.high}
