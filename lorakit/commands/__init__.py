"""One module per verb. These functions are the Python API.

Each imports torch inside its body, so that `--help` and a mistake in a recipe answer at once.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Sized
from numbers import Integral, Real
from types import NoneType
from typing import Any, Literal, ParamSpec, TypeVar, get_args, get_origin

from lorakit.console import no_warnings
from lorakit.errors import UserError, did_you_mean
from lorakit.recipe_file import expected, kinds_of

P = ParamSpec("P")
R = TypeVar("R")

_LISTS = (Sequence, Iterable, list)
_NAMES: dict[Any, str] = {
    Sized: "rows (a list of dicts or strings, a DataFrame or a Dataset)",
    Mapping: "a dict",
    Callable: "a function",
    **dict.fromkeys(_LISTS, "a list"),
}


def command(function: Callable[P, R]) -> Callable[P, R]:
    """Holds the arguments to their annotations, and keeps other libraries from warning."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            given = signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            near = (did_you_mean(key, signature.parameters) for key in keywords.keys() - signature.parameters)
            raise UserError(f"{function.__name__}: {error}.{next(near, '')}") from None
        for name, value in given.items():
            if not _fits(value, annotation := signature.parameters[name].annotation):
                raise UserError(f"{name} must be {_in_words(annotation)}{_instead(value, annotation)}.")
        with no_warnings():
            return function(*arguments, **keywords)

    return call


def _fits(value: Any, annotation: Any) -> bool:
    """As leniently as Python itself: numpy's numbers are numbers, and a generator is as good as a list."""
    if len(kinds := kinds_of(annotation)) > 1:
        return any(_fits(value, kind) for kind in kinds)
    kind = get_origin(annotation) or annotation
    if kind is Literal:
        return isinstance(value, str) and value in get_args(annotation)
    if kind in _LISTS:
        if isinstance(value, Mapping) or hasattr(value, "columns"):
            return False  # It would give its columns' names.
        items = value if isinstance(value, Collection) else ()
        return isinstance(value, Iterable) and all(_fits(each, get_args(annotation)[0]) for each in items)
    if kind is bool:
        return isinstance(value, Integral | None) or type(value).__name__ == "bool"
    return kind is Any or isinstance(value, {int: Integral, float: Real}.get(kind, kind))


def _in_words(annotation: Any) -> str:
    def one(kind: Any) -> str:
        origin = get_origin(kind) or kind
        if origin in _LISTS and Any not in get_args(kind):
            return "a list of strings"
        return _NAMES.get(origin) or getattr(kind, "IN_WORDS", None) or expected(kind)

    return " or ".join(one(kind) for kind in kinds_of(annotation) if kind is not NoneType)


def _instead(value: Any, annotation: Any) -> str:
    """Never the value itself, which may be the user's data."""
    if isinstance(value, str) and any(get_origin(kind) is Literal for kind in kinds_of(annotation)):
        return ""
    return f", and got the type {type(value).__name__}" + " with other items" * (
        isinstance(value, list) and _fits([], annotation)
    )
