"""The command line. A verb's flags and help come from its function's signature and docstring."""

import argparse
import errno
import inspect
import io
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from importlib.metadata import version
from pkgutil import resolve_name
from types import NoneType
from typing import Any, NoReturn, TextIO, get_origin

import docstring_parser
import shtab

import lorakit
from lorakit.console import harmless, no_warnings, showing_results, write
from lorakit.display import show_json, show_result
from lorakit.errors import Interrupted, RunError, UserError, alternatives, choices, did_you_mean
from lorakit.recipe import TEMPLATE_KEYS
from lorakit.recipe_file import (
    KEYS,
    SECTIONS,
    descriptions,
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
    except SystemExit:  # argparse has printed the help or the version.
        return
    verb, listing = options.pop("verb", None), options.pop("listing", None)
    if not verb:
        print(_about_lorakit(options))
        return
    as_json = options.pop("json", False)
    options.pop("debug", None)
    if listing:
        with showing_results():
            listing(**options)
        return
    with nullcontext() if as_json else showing_results():
        result = function_of(verb)(**options)
    with showing_results():
        (show_json if as_json else show_result)(result)


def _about_lorakit(options: dict[str, Any]) -> str:
    if shell := options.get("print_completion"):
        return shtab.complete(build_parser(VERBS)[0], shell)
    if "print_schema" in options:
        return json.dumps(recipe_schema(), indent=2)
    return build_parser(VERBS)[0].format_help()


def _print_config(source: str | None = None, **options: Any) -> None:
    """Print the whole recipe, with its defaults, and stop."""
    settings = {key: value for key, value in options.items() if key in KEYS}
    write(dump_recipe(load_recipe(source, settings, needs_data=False)))


def function_of(verb: str) -> Callable[..., Any]:
    return getattr(lorakit, "evaluate" if verb == "eval" else verb)


def parse(arguments: list[str]) -> dict[str, Any]:
    """Only what was typed, so that no default buries a recipe's value. The command converts the text."""
    verb = arguments[0]
    if verb not in VERBS and not verb.startswith("-"):
        raise UserError(f"{verb} is not a command.{did_you_mean(verb, VERBS)} There are {', '.join(VERBS)}.")
    parser, by_verb = build_parser([verb] if verb in VERBS else VERBS)  # Imports no other verb.
    options, unknown = parser.parse_known_args(arguments)
    parser = by_verb.get(verb, parser)
    for word in unknown:
        if word.startswith("--"):
            flag = word.partition("=")[0]
            flags = [known for action in parser._actions for known in action.option_strings]
            near = suggest_key(flag[2:], prefix="--") if "--print_config" in flags else ""
            parser.error(f"{flag} is not a flag of {parser.prog}.{near or did_you_mean(flag, flags)}")
    if unknown:
        parser.error(f"{unknown[0]} follows no flag. Put quotes around a value that has spaces")
    return vars(options)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        stop = "" if message.endswith((".", "?")) else "."
        raise UserError(f"{message}{stop} See `{self.prog} --help`.")


def build_parser(verbs: Iterable[str]) -> tuple[_Parser, dict[str, _Parser]]:
    """The whole parser, and its part for each verb."""
    parser = _Parser(
        prog="lorakit",
        usage="lorakit COMMAND ...",
        description="Fast LoRA fine-tuning of GPT-2 family models.",
        epilog="Begin with `lorakit fit my-text.txt`. Each command has its own --help.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(title="commands", dest="verb", metavar="COMMAND", prog="lorakit")
    parser.add_argument("--version", action="version", version=f"lorakit {version('lorakit')}")
    parser.add_argument(
        "--print_completion", choices=shtab.SUPPORTED_SHELLS, help="Print a shell's completion script."
    )
    parser.add_argument(
        "--print_schema", action="store_true", help="Print the JSON schema of recipes, for your editor."
    )
    for verb in verbs:
        about = _summary(function_of(verb))
        _add_arguments(
            commands.add_parser(
                verb, help=about, description=about, argument_default=argparse.SUPPRESS, allow_abbrev=False
            ),
            verb,
        )
    return parser, commands.choices


def _summary(function: Callable[..., Any]) -> str:
    return (inspect.getdoc(function) or "").partition("\n")[0]


def _add_arguments(parser: _Parser, verb: str) -> None:
    function = function_of(verb)
    helps = {
        arg.arg_name: arg.description or "" for arg in docstring_parser.parse(function.__doc__ or "").params
    }
    parser.usage = "%(prog)s [flags]"
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    parser.add_argument("--debug", action="store_true", help="Show tracebacks and the libraries' warnings.")
    listings = {flag: resolve_name(name) for flag, name in _LISTINGS.get(verb, {}).items()}

    for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        is_required = parameter.default is parameter.empty
        if place == 0:
            is_list = any(get_origin(kind) is Sequence for kind in alternatives(parameter.annotation))
            parser.usage = f"%(prog)s {name.upper()}{'...' if is_list else ''} [flags]"
            count = "+" if is_list else None if is_required else "?"
            action: Any = parser.add_argument(
                name, nargs=count, metavar=name.upper(), help=_help(helps[name])
            )
            action.complete = shtab.FILE
        elif parameter.kind is parameter.VAR_KEYWORD:
            listings["--print_config"] = _print_config
            _add_recipe_keys(parser)
        elif parameter.annotation is bool:
            parser.add_argument(f"--{name}", action="store_true", help=_help(helps[name]))
        elif name not in _PYTHON_ONLY:
            help_ = _help(helps[name], parameter.default)
            parser.add_argument(
                f"--{name}", action=_Value, annotation=parameter.annotation, required=is_required, help=help_
            )

    if listings:
        only_one = parser.add_mutually_exclusive_group()
        for flag, listing in listings.items():
            only_one.add_argument(
                flag, dest="listing", action="store_const", const=listing, help=_summary(listing)
            )


def _add_recipe_keys(parser: _Parser) -> None:
    groups = {name: parser.add_argument_group(name, descriptions()[name]) for name in SECTIONS}
    for key, declared in KEYS.items():
        group = groups.get(key.partition(".")[0], parser)
        help_ = _help(descriptions()[key], declared.default)
        group.add_argument(f"--{key}", action=_Value, annotation=declared.type, help=help_)


def _help(text: str, default: Any = None) -> str:
    if isinstance(default, str | int | float) and default != "":
        text += f" Default: {default if isinstance(default, str) else json.dumps(default)}."
    return " ".join(text.split()).replace("%", "%%")


class _Suggestions(list[str]):
    """Choices for help and completion. argparse is to let all through, as the command checks the value."""

    def __contains__(self, value: object) -> bool:
        return True


class _Value(argparse.Action):
    """A flag's text, in which only `null`, a list's brackets and a template's escapes are syntax."""

    def __init__(self, *, annotation: Any, **options: Any) -> None:
        super().__init__(**options)
        self._kinds = alternatives(annotation)
        self._takes_list = any(get_origin(kind) is list for kind in self._kinds)
        words = choices(annotation)
        if bool in self._kinds:
            words += ["true", "false"]
        if words:
            self.choices = _Suggestions(words)
        elif {int, float} & {*self._kinds}:
            self.metavar = "N"
        else:
            self.metavar, self.complete = "TEXT" if str in self._kinds else "LIST", shtab.FILE

    def __call__(self, parser: Any, given: argparse.Namespace, text: Any, flag: str | None = None) -> None:
        if self._takes_list and self.dest in given:
            parser.error(f"""{flag} is given twice. Give one list, written like '["a", "b"]'""")
        setattr(given, self.dest, self._read(text))

    def _read(self, text: str) -> Any:
        # A verb's own text flags have no null, which may be the prompt.
        if text == "null" and NoneType in self._kinds and (self.dest in KEYS or str not in self._kinds):
            return None
        if self.dest in (f"data.{name}" for name in TEMPLATE_KEYS):
            # It is copied from a recipe, perhaps with its quotes, and no shell makes a line break of \n.
            with suppress(ValueError):
                if text.startswith('"'):
                    return json.loads(text, strict=False)
            return text.replace("\\n", "\n")
        return read_list(text) if self._takes_list else text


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
