"""What a program can rely on, read from outside as that program would."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re

import lorakit
from lorakit.cli import main

VERBS = ("fit", "preview", "init", "eval", "generate", "chat", "merge", "mix", "share")


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main(arguments)
    return out.getvalue()


def arguments(function):
    """Each argument with its default. One that can be passed by place also has that place."""
    described = []
    for place, each in enumerate(inspect.signature(getattr(lorakit, function)).parameters.values()):
        where = f"{place}: " if each.kind is each.POSITIONAL_OR_KEYWORD else ""
        described.append(where + str(each.replace(annotation=each.empty)))
    return described


def flags(verb):
    return sorted(set(re.findall(r"^  (?:-h, )?(--[\w.]+)", printed(verb, "--help"), re.MULTILINE)))


def recipe_keys():
    """Each key with the words that it takes, if it has a fixed set of them."""
    keys = {}
    for name, section in json.loads(printed("--print_schema"))["properties"].items():
        entries = {f"{name}.{key}": each for key, each in section.get("properties", {}).items()}
        for key, entry in (entries or {name: section}).items():
            keys[key] = entry.get("items", entry).get("enum", [])
    return keys


def fields(result_class):
    module, _, name = result_class.rpartition(".")
    return [field.name for field in dataclasses.fields(getattr(importlib.import_module(module), name))]
