"""Writes the reference pages and the recipe schema from the code: python -m scripts.reference"""

import json
import re
import textwrap
from argparse import Action
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import get_args, get_origin

from lorakit.cli import VERBS, Parser, default_of, verb_parser
from lorakit.model import FUSED_HEAD, PACKING
from lorakit.recipe_file import KEYS, SECTIONS, choices, recipe_schema

ROOT = Path(__file__).parents[1]
KEYS_OPENING = """\
# Recipe keys

[The schema](recipe.schema.json) has the types and ranges.

"""
COMMANDS_OPENING = """\
# Commands

`lorakit COMMAND --help` explains each flag. All take `--json`, to print the
[result](../lorakit/results.py) as one object, and `--debug`, for tracebacks. `fit` and `preview` also take
every [recipe key](recipe-keys.md), and `init` those of `data`.
`lorakit --print_completion bash` prints a completion script.

```text
"""
COMMANDS_ENDING = """\
```

Results go to stdout, and all else to stderr. The exit status is 2 for a mistake in the input
(`lorakit.UserError`), 1 for a run that failed (`lorakit.RunError`), and 130 or 143 when stopped.
"""
MODELS = ROOT / "docs/models.md"
COLUMNS = {
    "Packing": {PACKING},
    "Head": {FUSED_HEAD},
    "Rotary": {"fused rotary embedding"},
    "RMSNorm": {"fused norms"},
    "Activation": {"fused GELU", "fused SwiGLU"},
}
"""Of its table, each with the patches that count."""


def generated_files() -> dict[Path, str]:
    parsers = {verb: verb_parser(verb) for verb in VERBS}
    commands = "\n".join(map(_command, parsers.values()))
    keys = "".join(_section(name, parsers["fit"]) for name in ("", *SECTIONS))
    return {
        ROOT / "docs/commands.md": COMMANDS_OPENING + commands + COMMANDS_ENDING,
        ROOT / "docs/recipe-keys.md": KEYS_OPENING + keys,
        ROOT / "docs/recipe.schema.json": json.dumps(recipe_schema(), indent=2) + "\n",
    }


def cells(patches: Collection[str]) -> str:
    return "".join("| yes " if names & set(patches) else "| no " for names in COLUMNS.values())


def models_page() -> str:
    """Its table says what each tiny model gets in floats. tests/model/test_families.py proves each row."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.families import FAMILIES
    from tests.models import all_patches

    rows = defaultdict(list)
    for family, (shape, examples) in FAMILIES.items():
        config = AutoConfig.for_model(
            family, **{"vocab_size": 384, "bos_token_id": 0, "eos_token_id": 0, **shape}
        )
        patches = all_patches(AutoModelForCausalLM.from_config(config).requires_grad_(False))
        rows[cells(patches.names)].append(f"`{family}` ({examples})" if examples else f"`{family}`")
    table = [f"| {' | '.join(COLUMNS)} | Families |", "|---" * (len(COLUMNS) + 1) + "|"]
    table += [f"{own}| {', '.join(rows[own])} |" for own in sorted(rows, reverse=True)]
    return re.sub(r"(?m)(^\|.*\n)+", "\n".join(table) + "\n", MODELS.read_text("utf-8"), count=1)


def _section(name: str, parser: Parser) -> str:
    own = [parser.flags()[f"--{key}"] for key in KEYS if key.rpartition(".")[0] == name]
    heading = f"\n## {name}\n\n{SECTIONS[name].__doc__}\n\n" if name else ""
    return heading + "".join(_key(action, parser.kinds[action.dest]) for action in own)


def _key(action: Action, kinds: tuple[object, ...]) -> str:
    items = [get_args(kind)[0] if get_origin(kind) is list else kind for kind in kinds]
    words = [word for kind in items for word in choices(kind)]
    default = f": {default_of(action)}" if default_of(action) else ""
    among = f" ({'/'.join(words)})" if len(words) > 1 else ""
    return f"- `{action.dest}{default}`{among}. {' '.join(str(action.help).split()).replace('<', '&lt;')}\n"


def _command(parser: Parser) -> str:
    shared = {"help", "json", "debug", *(key for key in KEYS if "." in key or "train.lr" in parser.kinds)}
    flags = [_flag(action) for action in parser.flags().values() if action.dest not in shared]
    start = (parser.usage or "").removesuffix(" [flags]") % {"prog": parser.prog}
    usage = textwrap.fill(" ".join([start, *flags]), 100, subsequent_indent="    ", break_on_hyphens=False)
    return f"# {parser.description}\n{usage}\n"


def _flag(action: Action) -> str:
    takes = "|".join(action.choices or ()) or action.metavar
    flag = action.option_strings[0] + (f"={takes}" if takes else "")
    return flag if action.required else f"[{flag}]"


if __name__ == "__main__":
    for file, content in (generated_files() | {MODELS: models_page()}).items():
        file.write_bytes(content.encode())
