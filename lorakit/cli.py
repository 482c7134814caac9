"""The command line. A verb's flags and help come from its function, and from the Recipe."""

import argparse
import errno
import inspect
import io
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from importlib.metadata import version
from pkgutil import resolve_name
from types import NoneType
from typing import Any, NoReturn, TextIO, get_origin

import docstring_parser
import shtab

import lorakit
from lorakit.console import harmless, no_warnings, showing_results, write
from lorakit.errors import Interrupted, RunError, UserError, did_you_mean
from lorakit.recipe import TEMPLATE_KEYS, Recipe
from lorakit.recipe_file import (
    KEYS,
    SECTIONS,
    alternatives,
    choices,
    dump_recipe,
    load_recipe,
    read_list,
    recipe_schema,
    suggest_key,
)

VERBS = ("fit", "preview", "init", "eval", "compare", "generate", "chat", "merge", "mix", "share", "doctor")
_WRITES_FILES = ("fit", "init", "merge", "mix", "share")
_PYTHON_ONLY = ("callbacks", "data_collator")
_LISTINGS = {
    "preview": {
        "--records": "lorakit.commands.preview:print_records",
        "--examples": "lorakit.commands.preview:print_examples",
    }
}
"""Switches that run another function in place of the verb's."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a mistake in the input, 1 for a run that failed."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Not every console has emoji, but a file or a pipe should get them whatever the locale.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    debug, logger = "--debug" in arguments, logging.getLogger("lorakit")
    level = logger.level
    logger.setLevel(logging.DEBUG if debug else level)
    try:
        with no_warnings():
            _run(arguments)
        sys.stdout.flush()
    except (UserError, RunError) as error:
        if debug:
            raise
        _last_words(f"lorakit: {error}")
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as stop:
        _last_words(str(stop) or "Stopped.")
        return 128 + (stop.signal_number if isinstance(stop, Interrupted) else 2)
    except OSError as error:
        if not _is_closed_pipe(error):
            raise
        _silence(sys.stdout)
        _silence(sys.stderr)
        # The reader has had enough, as `head` does. That is a failure only where files were to be written.
        return int(arguments[0] in _WRITES_FILES)
    finally:
        logger.setLevel(level)
    return 0


def _run(arguments: list[str]) -> None:
    try:
        options = parse(arguments)
    except SystemExit:  # The help or the version has been printed.
        return
    verb, as_json, _ = arguments[0], options.pop("json", False), options.pop("debug", False)
    if shell := options.get("print_completion"):
        print(shtab.complete(_whole_parser(), shell))
    elif verb not in VERBS:
        print(json.dumps(recipe_schema(), indent=2))
    elif listing := options.pop("listing", None):
        with showing_results():
            listing(**options)
    else:
        with nullcontext() if as_json else showing_results():
            result = function_of(verb)(**options)
        with showing_results():
            write(result.to_json() if as_json else result.to_text())


def _print_config(source: str | None = None, **options: Any) -> None:
    """Print the whole recipe, with its defaults, and stop."""
    settings = {key: value for key, value in options.items() if key in KEYS}
    write(dump_recipe(load_recipe(source, settings, needs_data=False)))


def function_of(verb: str) -> Callable[..., Any]:
    return getattr(lorakit, "evaluate" if verb == "eval" else verb)


def parse(arguments: list[str]) -> dict[str, Any]:
    """Only what was typed, so that no default buries a recipe's value. The command checks the values."""
    verb = arguments[0]
    if verb in VERBS:
        parser, arguments = verb_parser(verb), arguments[1:]  # Imports no other verb.
    elif verb.startswith("-"):
        parser = _whole_parser()
    else:
        raise UserError(f"{verb} is not a command.{did_you_mean(verb, VERBS)} There are {', '.join(VERBS)}.")
    options, unknown = parser.parse_known_args(arguments)
    if unknown and (flag := unknown[0].partition("=")[0]).startswith("--"):
        near = suggest_key(flag[2:], prefix="--") if "--print_config" in parser.flags() else ""
        parser.error(f"{flag} is not a flag of {parser.prog}.{near or did_you_mean(flag, parser.flags())}")
    if unknown:
        parser.error(f"{unknown[0]} follows no flag. Put quotes around a value that has spaces.")
    return vars(options)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        stop = "" if message.endswith((".", "?")) else "."
        raise UserError(f"{message}{stop} See `{self.prog} --help`.")

    def flags(self) -> dict[str, argparse.Action]:
        return self._option_string_actions


class Flag(argparse.Action):
    """A flag with a value. That stays text, but for `null`, a list's brackets and a template's escapes."""

    def __init__(self, annotation: Any, usual: object, meaning: str, **options: Any) -> None:
        """`usual` is the default, which is only shown."""
        super().__init__(**options)
        self.kinds, self.meaning, self.usual = alternatives(annotation), meaning, ""
        if isinstance(usual, str | int | float):
            self.usual = usual if isinstance(usual, str) else json.dumps(usual)
        self.help = (f"{meaning} Default: {self.usual}." if self.usual else meaning).replace("%", "%%")
        if words := choices(annotation) + (["true", "false"] if bool in self.kinds else []):
            self.choices = _Suggestions(words)
        elif {int, float} & {*self.kinds}:
            self.metavar = "N"
        else:
            self.metavar, self.complete = "TEXT" if str in self.kinds else "LIST", shtab.FILE

    def __call__(self, parser: Any, options: argparse.Namespace, text: Any, flag: str | None = None) -> None:
        # A verb's own text flags have no null, which may be the prompt.
        if text == "null" and NoneType in self.kinds and (self.dest in KEYS or str not in self.kinds):
            text = None
        elif self.dest.removeprefix("data.") in TEMPLATE_KEYS and self.dest in KEYS:
            text = _read_template(text)
        elif any(get_origin(kind) is list for kind in self.kinds):
            if self.dest in options:
                parser.error(f"""{flag} is given twice. Give one list, written like '["a", "b"]'""")
            text = read_list(text)
        setattr(options, self.dest, text)


class _Suggestions(list[str]):
    """Choices for help and completion. The parser is to let all through, as the command checks the value."""

    def __contains__(self, value: object) -> bool:
        return True


def _read_template(text: str) -> str:
    """It is copied from a recipe, perhaps with its quotes, and no shell makes a line break of \\n."""
    with suppress(ValueError):
        if text.startswith('"'):
            return json.loads(text, strict=False)
    return text.replace("\\n", "\n")


def _whole_parser() -> Parser:
    parser = Parser(
        prog="lorakit",
        usage="lorakit COMMAND ...",
        description="Fast LoRA fine-tuning of GPT-2 family models.",
        epilog="Begin with `lorakit fit my-text.txt`.",
    )
    parser.add_argument("--version", action="version", version=f"lorakit {version('lorakit')}")
    parser.add_argument(
        "--print_completion", choices=shtab.SUPPORTED_SHELLS, help="Print a shell's completion script."
    )
    parser.add_argument("--print_schema", action="store_true", help="Print the JSON schema of recipes.")
    commands = parser.add_subparsers(title="commands", description="Each has its own --help.")
    for verb in VERBS:
        commands.add_parser(verb, parents=[own := verb_parser(verb)], add_help=False, help=own.description)
    return parser


@cache
def verb_parser(verb: str) -> Parser:
    """The function's first parameter is given by its place, and each of the others is a flag."""
    function = function_of(verb)
    helps = _helps(function)
    parser = Parser(prog=f"lorakit {verb}", usage="%(prog)s [flags]", description=_summary(function))
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    parser.add_argument("--debug", action="store_true", help="Show tracebacks and the libraries' warnings.")
    for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        annotation, is_required = parameter.annotation, parameter.default is parameter.empty
        if place == 0:
            is_list = any(get_origin(kind) is Sequence for kind in alternatives(annotation))
            parser.usage = f"%(prog)s {name.upper()}{'...' if is_list else ''} [flags]"
            count: Any = "+" if is_list else None if is_required else "?"
            first = parser.add_argument(
                name, nargs=count, default=None, metavar=name.upper(), help=helps[name]
            )
            first.complete = shtab.FILE  # type: ignore[attr-defined]
        elif parameter.kind is parameter.VAR_KEYWORD:
            _add_recipe_flags(parser, verb)
        elif annotation is bool:
            parser.add_argument(f"--{name}", action="store_true", help=helps[name])
        elif name not in _PYTHON_ONLY:
            declared = {"annotation": annotation, "usual": parameter.default, "meaning": helps[name]}
            parser.add_argument(f"--{name}", action=Flag, required=is_required, **declared)
    return parser


def _add_recipe_flags(parser: Parser, verb: str) -> None:
    only_one = parser.add_mutually_exclusive_group()
    for flag, name in (_LISTINGS.get(verb, {}) | {"--print_config": f"{__name__}:_print_config"}).items():
        listing = resolve_name(name)
        only_one.add_argument(
            flag, dest="listing", action="store_const", const=listing, help=_summary(listing)
        )
    groups = {name: parser.add_argument_group(name, section.__doc__) for name, section in SECTIONS.items()}
    for key, field in KEYS.items():
        section = key.rpartition(".")[0]
        meaning = _helps(SECTIONS.get(section, Recipe))[field.name]
        groups.get(section, parser).add_argument(
            f"--{key}", action=Flag, annotation=field.type, usual=field.default, meaning=meaning
        )


@cache
def _helps(owner: object) -> dict[str, str]:
    """What a function's docstring says of its parameters, or the strings below a class's fields."""
    return {arg.arg_name: arg.description or "" for arg in docstring_parser.parse_from_object(owner).params}


def _summary(function: Callable[..., Any]) -> str:
    return (inspect.getdoc(function) or "").partition("\n")[0]


def _last_words(message: str) -> None:
    """From every process: under torchrun, the first may know nothing of another's trouble."""
    try:
        print(harmless(message), file=sys.stderr, flush=True)
    except OSError:
        _silence(sys.stderr)


def _is_closed_pipe(error: OSError) -> bool:
    as_windows_says_it = sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or as_windows_says_it


def _silence(stream: TextIO) -> None:
    """Or Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
