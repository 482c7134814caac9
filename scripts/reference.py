"""Writes the reference pages and the recipe schema from the code: python -m scripts.reference"""

import json
import textwrap
from argparse import Action, ArgumentParser
from pathlib import Path
from typing import get_args, get_origin

from lorakit.cli import VERBS, build_parser
from lorakit.errors import alternatives, choices
from lorakit.recipe_file import KEYS, SECTIONS, descriptions, recipe_schema

ROOT = Path(__file__).parents[1]
KEYS_OPENING = """\
# Recipe keys

Each key is shown with its default and its choices. [The schema](recipe.schema.json) has the types and ranges.
`make reference` writes both from [recipe.py](../lorakit/recipe.py).

"""
COMMANDS_OPENING = """\
# Commands

`lorakit COMMAND --help` explains each flag and gives its default. Every command takes `--json`, to print its
result as one object ([results.py](../lorakit/results.py)), and `--debug`, for tracebacks and the libraries'
warnings. `fit` and `preview` also take every [recipe key](recipe-keys.md). `make reference` writes this page.
"""
COMMANDS_ENDING = """
## Output and exit status

Results go to stdout, and the plan, progress and notices to stderr.

| Status | Python raises | Meaning |
|---|---|---|
| 2 | `lorakit.UserError` | A mistake in the input |
| 1 | `lorakit.RunError` | The run failed: a full disk, no memory, a diverged loss |
| 130, 143 | `KeyboardInterrupt` | Stopped by Ctrl-C or SIGTERM |
"""


def generated_files() -> dict[Path, str]:
    commands = "".join(map(_command, build_parser(VERBS)[1].values()))
    return {
        ROOT / "docs/commands.md": COMMANDS_OPENING + commands + COMMANDS_ENDING,
        ROOT / "docs/recipe-keys.md": KEYS_OPENING + "".join(map(_section, ["", *SECTIONS])),
        ROOT / "docs/recipe.schema.json": json.dumps(recipe_schema(), indent=2) + "\n",
    }


def _section(name: str) -> str:
    heading = f"\n## {name}\n\n{descriptions()[name]}\n\n" if name else ""
    return heading + "".join(_key(key) for key in KEYS if key.rpartition(".")[0] == name)


def _key(key: str) -> str:
    default, kinds = KEYS[key].default, alternatives(KEYS[key].type)
    kinds = [get_args(kind)[0] if get_origin(kind) is list else kind for kind in kinds]
    words = [word for kind in kinds for word in choices(kind)]
    if isinstance(default, str | int | float) and default != "":
        key_and_default = f"{key}: {default if isinstance(default, str) else json.dumps(default)}"
    else:
        key_and_default = key
    among = f" ({'/'.join(words)})" if words else ""
    return f"- `{key_and_default}`{among}. {descriptions()[key].replace('<', '&lt;')}\n"


def _command(parser: ArgumentParser) -> str:
    takes_recipe = any(action.dest == "train.lr" for action in parser._actions)
    shared = {"help", "json", "debug", *(KEYS if takes_recipe else ())}
    flags = [
        _flag(action) for action in parser._actions if action.option_strings and action.dest not in shared
    ]
    start = (parser.usage or "").removesuffix(" [flags]") % {"prog": parser.prog}
    usage = textwrap.fill(" ".join([start, *flags]), 100, subsequent_indent="    ", break_on_hyphens=False)
    return f"\n## {parser.prog.split()[1]}\n\n{parser.description}\n\n```text\n{usage}\n```\n"


def _flag(action: Action) -> str:
    takes = "|".join(action.choices or ()) or action.metavar
    flag = action.option_strings[0] + (f"={takes}" if takes else "")
    return flag if action.required else f"[{flag}]"


if __name__ == "__main__":
    for file, content in generated_files().items():
        file.write_bytes(content.encode())
