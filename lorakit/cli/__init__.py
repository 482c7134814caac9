"""The command line: runs a verb, shows its result, and turns errors into messages."""

import errno
import inspect
import io
import json
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.metadata import version
from typing import TextIO

from lorakit.cli.completion import completion_script
from lorakit.cli.flags import LISTINGS, Command, parse_flags, summary
from lorakit.commands.chat import chat
from lorakit.commands.compare import compare
from lorakit.commands.doctor import doctor
from lorakit.commands.evaluate import evaluate
from lorakit.commands.fit import fit
from lorakit.commands.generate import generate
from lorakit.commands.init import init
from lorakit.commands.merge import merge
from lorakit.commands.mix import mix
from lorakit.commands.preview import preview
from lorakit.commands.share import share
from lorakit.console import harmless, no_warnings, showing_results, write
from lorakit.display import show_json, show_result
from lorakit.errors import Interrupted, RunError, UserError, did_you_mean
from lorakit.recipe_file import KEYS, dump_recipe, load_recipe, recipe_schema

VERBS: dict[str, Command] = {
    "fit": fit,
    "preview": preview,
    "init": init,
    "eval": evaluate,
    "compare": compare,
    "generate": generate,
    "chat": chat,
    "merge": merge,
    "mix": mix,
    "share": share,
    "doctor": doctor,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a mistake in the input, 1 for a run that failed."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Not every console has emoji, but a file or a pipe should get them whatever the locale.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    debug = "--debug" in arguments
    try:
        with nullcontext() if debug else no_warnings():
            _run(arguments)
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
        return int(arguments[:1] in (["fit"], ["init"], ["merge"], ["mix"], ["share"]))
    return 0


def _run(arguments: list[str]) -> None:
    verb = arguments[0] if arguments else "--help"
    if about := _about_lorakit(verb, arguments[1:]):
        print(about, end="", flush=True)
        return
    if verb not in VERBS:
        raise UserError(f"{verb} is not a command.{did_you_mean(verb, VERBS)} There are {', '.join(VERBS)}.")
    command = inspect.unwrap(VERBS[verb])  # Or it would hide the warnings that --debug shows.
    options = parse_flags(verb, command, arguments[1:])
    as_json, _ = options.pop("json", False), options.pop("debug", False)
    listings = [listing for name, listing in LISTINGS.get(verb, {}).items() if options.pop(name, False)]
    if len(listings) > 1:
        raise UserError(f"Give one of --{' and --'.join(LISTINGS[verb])} at a time.")
    if "print_config" in options:
        settings = {key: value for key, value in options.items() if key in KEYS}
        with showing_results():
            write(dump_recipe(load_recipe(options.get("source"), settings, needs_data=False)))
    elif listings:
        listings[0](**options)
    else:
        with nullcontext() if as_json else showing_results():
            result = command(**options)
        with showing_results():
            (show_json if as_json else show_result)(result)


def _about_lorakit(flag: str, rest: list[str]) -> str | None:
    match flag.split("=") + rest:
        case ["-h" | "--help", *_]:
            return _overview()
        case ["--version", *_]:
            return f"lorakit {version('lorakit')}\n"
        case ["--print_schema", *_]:
            return json.dumps(recipe_schema(), indent=2) + "\n"
        case ["--print_completion", *shell]:
            return completion_script(" ".join(shell), VERBS)
    return None


def _overview() -> str:
    verbs = "".join(f"  {verb:<10}{summary(command)}\n" for verb, command in VERBS.items())
    return (
        "usage: lorakit COMMAND ...\n\nFast LoRA fine-tuning of GPT-2 family models.\n\n"
        f"{verbs}\n"
        "  --version                 Print the version.\n"
        "  --print_completion SHELL  Print a completion script, such as for bash or zsh.\n"
        "  --print_schema            Print the JSON schema of recipes, for your editor.\n"
        "\nTo begin: lorakit fit my-text.txt\nFor a command's flags: lorakit COMMAND --help\n"
    )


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
