"""The command line, on jsonargparse. A verb's flags and help come from its function, and from the Recipe."""

import argparse
import errno
import inspect
import io
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name
from types import NoneType
from typing import Any, NoReturn, TextIO, get_origin

import docstring_parser
import shtab
from jsonargparse import ArgumentParser, DefaultHelpFormatter, set_parsing_settings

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

VERBS = (
    "fit",
    "preview",
    "init",
    "eval",
    "compare",
    "predict",
    "generate",
    "chat",
    "serve",
    "merge",
    "mix",
    "share",
    "doctor",
)
_WRITES_FILES = ("fit", "init", "merge", "mix", "predict", "share")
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
        print(shtab.complete(_whole_parser(verb_parser.__wrapped__), shell))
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
        parser = _whole_parser(lambda verb: Parser())  # The overview needs no verb's flags.
    else:
        raise UserError(f"{verb} is not a command.{did_you_mean(verb, VERBS)} There are {', '.join(VERBS)}.")
    parser.check_flags([word.partition("=")[0] for word in arguments])
    return {key: parser.read(key, text) for key, text in parser.parse_args(arguments, defaults=False).items()}


class _Help(DefaultHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        """Without jsonargparse's note on the type, which is in Python's words."""
        default = default_of(action)
        return f"{action.help} Default: {default}." if default else action.help or ""


def default_of(action: argparse.Action) -> str:
    """As it would be typed. Nothing for a switch, or where only the help can say what the default is."""
    if action.nargs == 0 or not isinstance(action.default, str | int | float):
        return ""
    return action.default if isinstance(action.default, str) else json.dumps(action.default)


class _Suggestions(list[str]):
    """Choices for help and completion. The parser is to let all through, as the command checks the value."""

    def __contains__(self, value: object) -> bool:
        return True


class Parser(ArgumentParser):
    """Leaves values as text. jsonargparse would read them as YAML, where `# hi` is null and [SEP] a list."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=_Help, allow_abbrev=False, print_config=None, **options)
        self.kinds: dict[str, tuple[Any, ...]] = {}
        """The types that each flag with a value takes."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if stray := re.match(r"unrecognized arguments: (\S+)", message, re.IGNORECASE):
            message = f"{stray[1]} follows no flag. Put quotes around a value that has spaces"
        if missing := re.search(r"are required: (.*)", message):
            names = (f"--{name}" if name in self.kinds else name.upper() for name in missing[1].split(", "))
            message = f"{self.prog} needs {' and '.join(names)}"
        stop = "" if message.endswith((".", "?")) else "."
        raise UserError(f"{message}{stop} See `{self.prog} --help`.")

    def keep_text(self, action: Any, annotation: Any) -> None:
        action._check_type = lambda text: text
        action.option_strings = [f"--{action.dest}"]  # `--key+` would append to the default alone.
        kinds = self.kinds[action.dest] = alternatives(annotation)
        if words := choices(annotation) + (["true", "false"] if bool in kinds else []):
            action.metavar, action.choices = None, _Suggestions(words)
        elif {int, float} & {*kinds}:
            action.metavar = "N"
        else:
            action.metavar, action.complete = "TEXT" if str in kinds else "LIST", shtab.FILE

    def flags(self) -> dict[str, argparse.Action]:
        """Without the hidden one that jsonargparse adds."""
        shown = (action for action in self._actions if action.help != argparse.SUPPRESS)
        return {flag: action for action in shown for flag in action.option_strings}

    def check_flags(self, words: list[str]) -> None:
        known = self.flags()
        for flag in filter(re.compile(r"--[\w.+-]+").fullmatch, words):
            if flag not in known:
                near = suggest_key(flag[2:], prefix="--") if "--print_config" in known else ""
                self.error(f"{flag} is not a flag of {self.prog}.{near or did_you_mean(flag, known)}")
            if words.count(flag) > 1 and self._takes_list(flag[2:]):
                self.error(f"""{flag} is given twice. Give one list, written like '["a", "b"]'""")

    def read(self, key: str, text: Any) -> Any:
        """In a flag's text, only `null`, a list's brackets and a template's escapes are syntax."""
        kinds = self.kinds.get(key, ())
        if key == "rows":
            return [*map(Path, text)]  # A list of strings would be the prompts themselves.
        # A verb's own text flags have no null, which may be the prompt.
        if NoneType in kinds and text == "null" and (key in KEYS or str not in kinds):
            return None
        if key in (f"data.{name}" for name in TEMPLATE_KEYS):
            # It is copied from a recipe, perhaps with its quotes, and no shell makes a line break of \n.
            with suppress(ValueError):
                if text.startswith('"'):
                    return json.loads(text, strict=False)
            return text.replace("\\n", "\n")
        return read_list(text) if self._takes_list(key) else text

    def _takes_list(self, key: str) -> bool:
        return any(get_origin(kind) is list for kind in self.kinds.get(key, ()))


def _whole_parser(part: Callable[[str], Parser]) -> Parser:
    """`part` makes a verb's parser, anew, as it is changed here."""
    parser = Parser(
        prog="lorakit",
        usage="lorakit COMMAND ...",
        description="Fast LoRA fine-tuning of GPT-2 family models.",
        epilog="Begin with `lorakit fit my-text.txt`.",
        version=version("lorakit"),
    )
    parser.add_argument(
        "--print_completion", choices=shtab.SUPPORTED_SHELLS, help="Print a shell's completion script."
    )
    parser.add_argument("--print_schema", action="store_true", help="Print the JSON schema of recipes.")
    commands = parser.add_subcommands(
        required=False, dest="verb", title="commands", description="Each has its own --help."
    )
    for verb in VERBS:
        commands.add_subcommand(verb, part(verb), help=_summary(function_of(verb)))
    return parser


@cache
def verb_parser(verb: str) -> Parser:
    """Not by add_function_arguments, which runs the imports under TYPE_CHECKING, torch among them."""
    function = function_of(verb)
    helps = {arg.arg_name: arg.description for arg in docstring_parser.parse(function.__doc__ or "").params}
    parser = Parser(prog=f"lorakit {verb}", usage="%(prog)s [flags]", description=_summary(function))
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    parser.add_argument("--debug", action="store_true", help="Show tracebacks and the libraries' warnings.")
    for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        is_required = parameter.default is parameter.empty
        if place == 0:
            is_list = any(get_origin(kind) is Sequence for kind in alternatives(parameter.annotation))
            parser.usage = f"%(prog)s {name.upper()}{'...' if is_list else ''} [flags]"
            count = "+" if is_list else None if is_required else "?"
            parser.add_argument(
                name, nargs=count, metavar=name.upper(), help=helps[name]
            ).complete = shtab.FILE
        elif name == "rows":  # The shell may have expanded a glob.
            parser.usage = str(parser.usage).replace("[flags]", "ROWS... [flags]")
            parser.add_argument(name, nargs="+", metavar="ROWS", help=helps[name]).complete = shtab.FILE
        elif parameter.kind is parameter.VAR_KEYWORD and verb == "init":
            _add_section_flags(parser, "data")
        elif parameter.kind is parameter.VAR_KEYWORD:
            _add_recipe_flags(parser, verb)
        elif parameter.annotation is bool:
            parser.add_argument(f"--{name}", action="store_true", help=helps[name])
        elif name not in _PYTHON_ONLY:
            needed = {"required": True} if is_required else {"default": parameter.default}
            parser.keep_text(
                parser.add_argument(f"--{name}", type=str, help=helps[name], **needed), parameter.annotation
            )
    return parser


def _add_recipe_flags(parser: Parser, verb: str) -> None:
    only_one = parser.add_mutually_exclusive_group()
    for flag, name in (_LISTINGS.get(verb, {}) | {"--print_config": f"{__name__}:_print_config"}).items():
        listing = resolve_name(name)
        only_one.add_argument(
            flag, dest="listing", action="store_const", const=listing, help=_summary(listing)
        )
    set_parsing_settings(docstring_parse_attribute_docstrings=True)  # The string below a key is its help.
    parser.add_class_arguments(Recipe, as_group=False, skip=set(SECTIONS))
    parser.keep_text(parser.flags()["--output"], KEYS["output"].type)
    for name in SECTIONS:
        _add_section_flags(parser, name)


def _add_section_flags(parser: Parser, name: str) -> None:
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    # jsonargparse's own group would come with a flag that reads the section from a file.
    group = parser.add_argument_group(name, SECTIONS[name].__doc__)
    for key in group.add_class_arguments(SECTIONS[name], name, as_group=False, skip={"rows"}):
        parser.keep_text(parser.flags()[f"--{key}"], KEYS[key].type)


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
