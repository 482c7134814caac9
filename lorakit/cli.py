"""The command line. Each verb's flags and help come from its function's signature and docstring."""

import inspect
import io
import os
import re
import sys
from argparse import SUPPRESS, ArgumentError
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import docstring_parser
from jsonargparse import ArgumentParser

from lorakit.commands.chat import chat
from lorakit.commands.evaluate import evaluate
from lorakit.commands.fit import fit
from lorakit.commands.generate import generate
from lorakit.commands.init import init
from lorakit.commands.merge import merge
from lorakit.commands.preview import preview, print_records
from lorakit.commands.share import share
from lorakit.display.console import harmless, write
from lorakit.display.results import show_json, show_result
from lorakit.errors import Interrupted, RunError, UserError, did_you_mean
from lorakit.recipe import Recipe
from lorakit.recipe_file import KEYS, dump_recipe, expected, kinds_of, load_recipe, new_parser, suggest_key

VERBS: dict[str, Callable[..., Any]] = {
    "fit": fit,
    "preview": preview,
    "init": init,
    "eval": evaluate,
    "generate": generate,
    "chat": chat,
    "merge": merge,
    "share": share,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a mistake in the input, 1 for a run that failed."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # Not every console has emoji.
    debug = "--debug" in arguments
    if not debug:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        _run(arguments)
    except (UserError, RunError) as error:
        if debug:
            raise
        _last_words(f"lorakit: {error}")
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as stop:
        _last_words(str(stop) or "Stopped.")
        return 128 + (stop.signal_number if isinstance(stop, Interrupted) else 2)
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _run(arguments: list[str]) -> None:
    verb = arguments[0] if arguments else "--help"
    if verb in ("-h", "--help", "--version"):
        write(f"lorakit {version('lorakit')}\n" if verb == "--version" else _overview())
        return
    if verb not in VERBS:
        raise UserError(f"{verb} is not a command.{did_you_mean(verb, VERBS)} There are {', '.join(VERBS)}.")
    command = VERBS[verb]
    options = _parse(verb, arguments[1:])
    as_json, _ = options.pop("json", False), options.pop("debug", False)
    if "print_config" in options:
        settings = {key: value for key, value in options.items() if key in KEYS}
        write(dump_recipe(load_recipe(options.get("source"), settings, needs_data=False)))
    elif options.pop("records", False):
        print_records(**options)
    else:
        shows_itself = "show" in inspect.signature(command).parameters
        result = command(**options, **({"show": not as_json} if shows_itself else {}))
        if as_json:
            show_json(result)
        elif not shows_itself:
            show_result(result)


def _overview() -> str:
    verbs = "".join(f"  {verb:<10}{_summary(command)}\n" for verb, command in VERBS.items())
    return (
        "usage: lorakit COMMAND ...\n\nFast LoRA fine-tuning of GPT-2 family models.\n\n"
        f"{verbs}\nTo begin: lorakit fit my-text.txt\nFor a command's flags: lorakit COMMAND --help\n"
    )


def _summary(command: Callable[..., Any]) -> str:
    return (inspect.getdoc(command) or "").partition("\n")[0]


def _parse(verb: str, arguments: list[str]) -> dict[str, Any]:
    """Only what was typed, so that a recipe's values are not buried under the flags' defaults."""
    parser = _parser(verb)
    flags = [flag for action in parser._actions if action.help != SUPPRESS for flag in action.option_strings]
    for name in (argument.partition("=")[0] for argument in arguments):
        if re.fullmatch(r"--[\w.+-]+", name) and name not in flags:
            near = suggest_key(name[2:]) if "--train.lr" in flags else ""
            near = near.replace("mean ", "mean --").replace(" or ", " or --") or did_you_mean(name, flags)
            raise UserError(f"{name} is not a flag of {verb}.{near} See `lorakit {verb} --help`.")
    try:
        return dict(parser.parse_args(arguments, defaults=False).items())
    except ArgumentError as error:
        raise UserError(f"{_shortened(str(error), verb)} See `lorakit {verb} --help`.") from error


def _shortened(message: str, verb: str) -> str:
    """jsonargparse explains a wrong type in up to eight lines of Python type names."""
    types = {name: each.annotation for name, each in inspect.signature(VERBS[verb]).parameters.items()}
    types |= {key: declared.type for key, declared in KEYS.items()}
    if (key := re.match(r'Parser key "([\w.]+)"', message)) and key[1] in types:
        return f"--{key[1]} must be {expected(types[key[1]])}."
    return message.partition("\n")[0].rstrip(".") + "."


def _parser(verb: str) -> ArgumentParser:
    command = VERBS[verb]
    first, *others = inspect.signature(command).parameters.values()
    helps = {each.arg_name: each.description for each in docstring_parser.parse(command.__doc__ or "").params}
    parser = new_parser(
        prog=f"lorakit {verb}", usage=f"%(prog)s {first.name.upper()} [flags]", description=_summary(command)
    )
    parser.add_argument(
        first.name, nargs=None if first.default is first.empty else "?", help=helps[first.name]
    )
    parser.add_argument(
        "--json", action="store_true", default=SUPPRESS, help="Print the result as one JSON object."
    )
    parser.add_argument(
        "--debug", action="store_true", default=SUPPRESS, help="Show tracebacks and the libraries' warnings."
    )
    if command is preview:
        parser.add_argument("--records", action="store_true", default=SUPPRESS, help=_summary(print_records))
    for parameter in others:
        flag, help_ = f"--{parameter.name}", helps.get(parameter.name)
        if parameter.kind is parameter.VAR_KEYWORD:
            parser.add_argument(
                "--print_config",
                nargs="?",  # jsonargparse gives a flag of this name an empty value.
                metavar="",
                default=SUPPRESS,
                help="Print the whole recipe, with its defaults, and stop.",
            )
            _add_recipe_keys(parser)
        elif parameter.annotation is bool and parameter.name != "show":
            parser.add_argument(flag, action="store_true", default=SUPPRESS, help=help_)
        elif parameter.name != "show":
            # Plain str, or else the prompt "null" would be read as no prompt.
            kind = str if str in kinds_of(parameter.annotation) else parameter.annotation
            parser.add_argument(flag, type=kind, default=parameter.default, help=help_)
    return parser


def _add_recipe_keys(parser: ArgumentParser) -> None:
    parser.add_class_arguments(Recipe)
    for action in parser._actions:
        # jsonargparse's extras would mislead: `--model gpt2` reads a file, and `--tokens.add+` appends to
        # the default, not to the recipe's list.
        if any(key.startswith(f"{action.dest}.") for key in KEYS):
            action.help = SUPPRESS
        action.option_strings = [flag for flag in action.option_strings if not flag.endswith("+")]


def _last_words(message: str) -> None:
    """From every process: under torchrun, the first may know nothing of another's trouble."""
    print(harmless(message), file=sys.stderr)
