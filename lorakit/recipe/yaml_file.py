"""YAML, read as text: the declaration of each key decides what its value means.

Loading it in the usual way would turn a column called 007 into the number 7.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ruamel import yaml
from ruamel.yaml.error import MarkedYAMLError

from lorakit.errors import UserError
from lorakit.system.text_file import read_text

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
