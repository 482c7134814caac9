"""A verb's flags and help, from its function's signature and docstring."""

import inspect
import json
import re
from argparse import SUPPRESS, ArgumentError
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, get_origin

import docstring_parser
from jsonargparse import ArgumentParser

from lorakit.commands.preview import print_examples, print_records
from lorakit.errors import UserError, did_you_mean
from lorakit.recipe import TEMPLATE_KEYS, Recipe
from lorakit.recipe_file import KEYS, expected, kinds_of, new_parser, suggest_key

Command = Callable[..., Any]

_SWITCHES = {
    "--json": "Print the result as one JSON object.",
    "--debug": "Show tracebacks and the libraries' warnings.",
}
_PYTHON_ONLY = ("show", "callbacks", "data_collator")
_LIST_EXAMPLE = """written like '["a", "b"]'"""
LISTINGS = {"preview": {"records": print_records, "examples": print_examples}}
"""Switches that run another function in place of the verb's."""


def summary(command: Command) -> str:
    return (inspect.getdoc(command) or "").partition("\n")[0]


def parse_flags(verb: str, command: Command, arguments: list[str]) -> dict[str, Any]:
    """Only what was typed, so that a recipe's values are not buried under the flags' defaults."""
    parser = verb_parser(verb, command)
    flags = [flag for action in parser._actions if action.help != SUPPRESS for flag in action.option_strings]
    names = [argument.partition("=")[0] for argument in arguments]
    for name in names:
        if names.count(name) > 1 and name[2:] in KEYS and "a list" in expected(KEYS[name[2:]].type):
            raise UserError(f"{name} is given twice. Give one list, {_LIST_EXAMPLE}.")
        if re.fullmatch(r"--[\w.+-]+", name) and name not in flags:
            near = suggest_key(name[2:]) if "--print_config" in flags else ""
            near = near.replace("mean ", "mean --").replace(" or ", " or --") or did_you_mean(name, flags)
            raise UserError(f"{name} is not a flag of {verb}.{near} See `lorakit {verb} --help`.")
    try:
        given = dict(parser.parse_args(arguments, defaults=False).items())
    except ArgumentError as error:
        raise UserError(f"{_shortened(str(error), command)} See `lorakit {verb} --help`.") from error
    templates = [key for key in (f"data.{name}" for name in TEMPLATE_KEYS) if isinstance(given.get(key), str)]
    return given | {key: _as_in_a_recipe(given[key]) for key in templates}


def _as_in_a_recipe(template: str) -> str:
    """A template is copied from a recipe, perhaps with its quotes, and no shell makes a line break of \\n."""
    if template.startswith('"'):
        with suppress(ValueError):
            return json.loads(template, strict=False)
    return template.replace("\\n", "\n")


def flag_types(command: Command) -> dict[str, Any]:
    own = {name: each.annotation for name, each in inspect.signature(command).parameters.items()}
    return {key: declared.type for key, declared in KEYS.items()} | own


def _shortened(message: str, command: Command) -> str:
    """jsonargparse explains a wrong type in up to eight lines of Python type names."""
    types = flag_types(command)
    if (key := re.match(r'Parser key "([\w.]+)"', message)) and key[1] in types:
        kind = expected(types[key[1]])
        example = f", {_LIST_EXAMPLE}" if kind.startswith("a list") else ""
        return f"--{key[1]} must be {kind}{example}."
    return message.partition("\n")[0].rstrip(".") + "."


def verb_parser(verb: str, command: Command) -> ArgumentParser:
    parameters = list(inspect.signature(command).parameters.values())
    helps = {each.arg_name: each.description for each in docstring_parser.parse(command.__doc__ or "").params}
    parser = new_parser(prog=f"lorakit {verb}", usage="%(prog)s [flags]", description=summary(command))
    for first in parameters[:1]:
        many = any(get_origin(kind) is Sequence for kind in kinds_of(first.annotation))
        parser.usage = f"%(prog)s {first.name.upper()}{'...' * many} [flags]"
        count = "+" if many else None if first.default is first.empty else "?"
        parser.add_argument(first.name, nargs=count, help=helps[first.name])
    listings = {f"--{name}": summary(listing) for name, listing in LISTINGS.get(verb, {}).items()}
    for flag, help_ in (_SWITCHES | listings).items():
        parser.add_argument(flag, action="store_true", default=SUPPRESS, help=help_)
    for parameter in (each for each in parameters[1:] if each.name not in _PYTHON_ONLY):
        flag = f"--{parameter.name}"
        if parameter.kind is parameter.VAR_KEYWORD:
            _add_recipe_keys(parser)
        elif parameter.annotation is bool:
            parser.add_argument(flag, action="store_true", default=SUPPRESS, help=helps[parameter.name])
        else:
            # Plain str, or else the prompt "null" would be read as no prompt.
            kind = str if str in kinds_of(parameter.annotation) else parameter.annotation
            needed = (
                {"required": True} if parameter.default is parameter.empty else {"default": parameter.default}
            )
            parser.add_argument(flag, type=kind, help=helps[parameter.name], **needed)
    return parser


def _add_recipe_keys(parser: ArgumentParser) -> None:
    # Not a plain switch, because jsonargparse gives a flag of this name an empty value.
    help_ = "Print the whole recipe, with its defaults, and stop."
    parser.add_argument("--print_config", nargs="?", metavar="", default=SUPPRESS, help=help_)
    parser.add_class_arguments(Recipe)
    for action in parser._actions:
        # jsonargparse's extras would mislead: `--model gpt2` reads a file, and `--tokens.add+` appends to
        # the default, not to the recipe's list.
        if any(key.startswith(f"{action.dest}.") for key in KEYS):
            action.help = SUPPRESS
        action.option_strings = [flag for flag in action.option_strings if not flag.endswith("+")]
