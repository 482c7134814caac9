"""A shell's completion script for the verbs and their flags."""

from argparse import SUPPRESS, Action, ArgumentParser
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

import shtab

from lorakit.cli.flags import Command, flag_types, summary, verb_parser
from lorakit.errors import UserError
from lorakit.recipe_file import kinds_of


def completion_script(shell: str, verbs: Mapping[str, Command]) -> str:
    if shell not in shtab.SUPPORTED_SHELLS:
        raise UserError(f"Name a shell after --print_completion: {', '.join(shtab.SUPPORTED_SHELLS)}.")
    # The verbs are dispatched by hand and each has its own parser, so shtab gets a copy that joins them.
    whole = ArgumentParser(prog="lorakit")
    whole.add_argument("--version", action="store_true")
    whole.add_argument("--print_schema", action="store_true")
    whole.add_argument("--print_completion", choices=shtab.SUPPORTED_SHELLS)
    branches = whole.add_subparsers(dest="command")
    for verb, command in verbs.items():
        branch, types = branches.add_parser(verb, help=summary(command), add_help=False), flag_types(command)
        for action in verb_parser(verb, command)._actions:
            if action.help != SUPPRESS:
                _copy(action, types.get(action.dest), branch)
    return shtab.complete(whole, shell)


def _copy(action: Action, annotation: Any, parser: ArgumentParser) -> None:
    names, help_ = action.option_strings or [action.dest], " ".join((action.help or "").split())
    kinds = kinds_of(annotation)
    words = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
    if action.nargs == 0 or annotation is None:
        parser.add_argument(*names, action="store_true", help=help_)
    elif words or bool in kinds:
        parser.add_argument(*names, choices=words or ["true", "false"], help=help_)
    else:
        copy: Any = parser.add_argument(*names, nargs=action.nargs, help=help_)
        if not {int, float} & {*kinds}:
            copy.complete = shtab.FILE
