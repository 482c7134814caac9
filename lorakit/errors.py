"""The errors that are shown to people as a message, without a traceback, and the check of a value's type."""

import difflib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, Sized
from contextlib import suppress
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

_TYPE_NAMES: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    os.PathLike: "a path",
    Sized: "rows (a list of dicts or strings, a DataFrame or a Dataset)",
    Mapping: "a dict",
    Callable: "a function",
}


class UserError(Exception):
    """A mistake in what lorakit was given. The message says where, what, and what to do."""


class RunError(Exception):
    """Work that had begun could not go on. The message gives the cause and the remedy."""


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, and its state is saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, with a leading space, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def checked(name: str, value: Any, annotation: Any) -> Any:
    """The value as that type, which text from a recipe or a flag is converted to: "2e-4" is a float."""
    if isinstance(value, str) and value.strip().lower() in choices(annotation):
        return value.strip().lower()  # People write AdamW and LoRA.
    origins = {get_origin(kind) for kind in alternatives(annotation)}
    if Sequence in origins and (isinstance(value, Iterator | Set) or getattr(value, "ndim", 0) == 1):
        value = list(value)  # A glob or a DataFrame's column is as good as a list.
    # To Python, True is the number 1, but `epochs=True` is a mistake.
    if not isinstance(value, bool) or {bool, Any} & {*alternatives(annotation)}:
        with suppress(ValueError):  # pydantic's own message would quote the user's rows.
            return validator(annotation).validate_python(value)
    if isinstance(value, str | int | float | None):
        got = repr(value)
    else:
        got = "this list" if isinstance(value, list) else f"the type {type(value).__name__}"
    raise UserError(f"{name} must be {in_words(annotation)}, not {got}.")


@cache
def validator(annotation: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter  # Here, because `--help` needs none.

    # pydantic takes no config for a bare dataclass.
    is_dataclass = hasattr(annotation, "__dataclass_fields__")
    return TypeAdapter(annotation, config=None if is_dataclass else ConfigDict(arbitrary_types_allowed=True))


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or else the one type."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def choices(annotation: Any) -> list[str]:
    """The words among the values that a type takes."""
    return [
        word for kind in alternatives(annotation) if get_origin(kind) is Literal for word in get_args(kind)
    ]


def in_words(annotation: Any) -> str:
    """What a type takes, for a message or the docs."""
    if len(kinds := alternatives(annotation)) > 1:
        return " or ".join(dict.fromkeys(in_words(kind) for kind in kinds if kind is not NoneType))
    kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if kind is Literal:
        return f"one of {', '.join(arguments)}" if len(arguments) > 1 else arguments[0]
    if kind in (list, Sequence, Iterable):
        items = "" if Any in arguments else f", of {in_words(arguments[0]).removeprefix('one of ')}"
        return f"a list in brackets{items}"
    return _TYPE_NAMES.get(kind) or getattr(kind, "IN_WORDS", kind.__name__)
