"""One module per verb. These functions are the Python API.

Each imports torch inside its body, so that `--help` and a mistake in a recipe answer at once.
"""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from lorakit.console import no_warnings
from lorakit.errors import UserError, did_you_mean
from lorakit.recipe_file import checked

P = ParamSpec("P")
R = TypeVar("R")


def command(function: Callable[P, R]) -> Callable[P, R]:
    """Converts the arguments to their annotated types, and keeps other libraries from warning."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            given = signature.bind(*arguments, **keywords)
        except TypeError as error:
            near = (did_you_mean(key, signature.parameters) for key in keywords.keys() - signature.parameters)
            raise UserError(f"{function.__name__}: {error}.{next(near, '')}") from None
        for name, value in given.arguments.items():
            given.arguments[name] = checked(name, value, signature.parameters[name].annotation)
        with no_warnings():
            return function(*given.args, **given.kwargs)

    return call
