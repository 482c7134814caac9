"""Writes the reference pages and the recipe schema from the code: python -m scripts.reference"""

import json
from argparse import SUPPRESS, Action
from pathlib import Path
from typing import Any

from lorakit.cli import VERBS
from lorakit.cli.flags import Command, flag_types, summary, verb_parser
from lorakit.recipe_file import KEYS, expected, kinds_of, recipe_schema

ROOT = Path(__file__).parents[1]
KEYS_OPENING = """\
# Recipe keys

Every key is also a flag of `fit` and `preview`. [Recipes](recipes.md) has the rules for writing them.
`make reference` writes this page from [keys.py](../lorakit/recipe/keys.py).
"""
COMMANDS_OPENING = """\
# Commands

Every command takes `--help`, `--json` to print its result as one JSON object, and `--debug` for tracebacks.
Each is also a Python function with the same arguments, which returns the fields that `--json` prints
([results.py](../lorakit/results.py)). [Recipes](recipes.md#output-and-exit-status) has the exit statuses.
`make reference` writes this page from the functions in [commands/](../lorakit/commands).
"""
COMMON_FLAGS = ("help", "json", "debug")


def generated_files() -> dict[Path, str]:
    schema = recipe_schema()
    return {
        ROOT / "docs/commands.md": COMMANDS_OPENING + "".join(_command(*each) for each in VERBS.items()),
        ROOT / "docs/recipe-keys.md": _keys_page(schema),
        ROOT / "docs/recipe.schema.json": json.dumps(schema, indent=2) + "\n",
    }


def _keys_page(schema: dict[str, Any]) -> str:
    page = KEYS_OPENING
    for name, entry in schema["properties"].items():
        page += f"\n## {name}\n\n{entry['description'].rstrip('.')}.\n"
        if keys := entry.get("properties"):
            page += _header("Key") + "".join(_key(f"{name}.{key}", each) for key, each in keys.items())
    return page


def _key(key: str, entry: dict[str, Any]) -> str:
    declared = KEYS[key]
    takes = ", ".join(map(str, filter(None, [expected(declared.type), declared.metadata.get("range")])))
    return _row(key, takes, entry.get("default"), entry["description"])


def _command(verb: str, command: Command) -> str:
    parser = verb_parser(verb, command)
    shown = [each for each in parser._actions if each.help != SUPPRESS and each.dest not in COMMON_FLAGS]
    takes_recipe = any(each.dest == "print_config" for each in shown)
    own = [each for each in shown if not (takes_recipe and each.dest in KEYS)]
    usage = (parser.usage or "") % {"prog": parser.prog}
    return (
        f"\n## {verb}\n\n{summary(command)}\n\n`{usage}`, or `lorakit.{command.__name__}` in Python.\n"
        + ("Every [recipe key](recipe-keys.md) is a flag too.\n" if takes_recipe else "")
        + _header("Argument") * bool(own)
        + "".join(_argument(each, command) for each in own)
    )


def _argument(action: Action, command: Command) -> str:
    meaning = (action.help or "").replace("%%", "%")
    if not action.option_strings:
        return _row(action.dest.upper(), "", None, meaning)
    if action.default == SUPPRESS:
        return _row(action.option_strings[0], "", None, meaning)
    annotation = flag_types(command)[action.dest]
    takes = expected(str if str in kinds_of(annotation) else annotation)
    return _row(action.option_strings[0], takes, action.default, meaning)


def _header(first: str) -> str:
    return f"\n| {first} | Takes | Default | Meaning |\n|---|---|---|---|\n"


def _row(name: str, takes: str, default: Any, meaning: str) -> str:
    written = default if isinstance(default, str) else json.dumps(default)
    shown = "" if default in (None, [], "") else f"`{written}`"
    meaning = " ".join(meaning.split()).replace("<", "&lt;").replace("|", "\\|")
    return f"| `{name}` | {takes} | {shown} | {meaning} |\n"


if __name__ == "__main__":
    for file, content in generated_files().items():
        file.write_bytes(content.encode())
