"""data.system, data.prompt_template and data.completion_template: sandboxed Jinja over a row.

A row's values are only ever written out. They are never rendered again. A template may come with someone
else's adapter, so it pays for all that it computes, from a budget of characters and time.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from functools import lru_cache, wraps
from typing import Any

from jinja2 import StrictUndefined, TemplateError, Undefined, UndefinedError, meta, nodes, pass_context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from lorakit.data.records import NOWHERE, Row, plain, with_numbers
from lorakit.errors import UserError
from lorakit.system.text_file import MAX_RECORD_CHARACTERS

MAX_SECONDS = 2
_BUDGET = 5 * MAX_RECORD_CHARACTERS
_ITEM_COST = 50
_TOO_MUCH = "it goes beyond the limit of the time and memory that one row may take"
_GROWING = {
    *("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "wordwrap", "tojson", "to_bytes", "round"),
    *("replace", "translate", "join", "batch", "slice", "urlize", "format", "format_map"),
}
"""Filters and methods whose result can be as large as the product of their arguments."""


class _Missing(StrictUndefined):
    """A field that some rows lack may be tested with `if`, but not written."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**", "%"])

    def getattr(self, obj: Any, attribute: str) -> Any:
        """`order.items` is the field, where there is one, and not the method."""
        return (
            obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)
        )

    def call(self, context: Any, function: Any, /, *arguments: Any, **keys: Any) -> Any:
        if (name := getattr(function, "__name__", "")) in _GROWING:
            owner = getattr(getattr(function, "__wrapped__", function), "__self__", "")
            _check_growth(name, [owner, *arguments, *(keys[key] for key in keys if not key.startswith("_"))])
        return super().call(context, function, *arguments, **keys)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_growth("format", [left, *(right if isinstance(right, tuple) else [right])])
            return left % right
        if operator == "**" or any(isinstance(side, Sized) or abs(side) > 1e100 for side in (left, right)):
            raise ValueError("only numbers can be multiplied; `| int` or `| float` makes one of a cell")
        return left * right


class _Budget:
    def __init__(self) -> None:
        self._left, self._deadline = _BUDGET, time.thread_time() + MAX_SECONDS

    def pay(self, value: Any) -> Any:
        self._left -= _size(value)
        if self._left < 0 or time.thread_time() > self._deadline:
            raise ValueError(_TOO_MUCH)
        return value


class _Metered(NodeTransformer):
    """Sends through the filter `pay` whatever a template builds, compares, loops over or writes."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **keys: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._paid(node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = list(map(self._paid, node.nodes))
        elif isinstance(node, nodes.CallBlock | nodes.FilterBlock) or getattr(node, "filter", None):
            raise TemplateError("blocks cannot be called or filtered")
        builds = nodes.BinExpr | nodes.Concat | nodes.Compare | nodes.Filter | nodes.Call | nodes.Literal
        is_built = isinstance(node, builds | nodes.Getitem) and getattr(node, "ctx", "load") == "load"
        return self._paid(node) if is_built else node

    def _paid(self, node: Any) -> nodes.Expr:
        return nodes.Filter(node, "pay", [], [], None, None, lineno=node.lineno)


def _size(value: object) -> int:
    if isinstance(value, dict):
        return _size([*value.items()])
    if isinstance(value, list | tuple):
        return _ITEM_COST + sum(map(_size, value))
    return _ITEM_COST * len(value) if isinstance(value, range) else _ITEM_COST + _length(value)


def _length(value: object) -> int:
    return len(value) if isinstance(value, Sized) and not isinstance(value, Undefined) else 0


def _check_growth(name: str, arguments: Sequence[Any]) -> None:
    """Before the call, as one call can fill the memory."""
    if name.startswith("format"):
        # A field's width has many digits, or comes from an argument.
        fields = re.findall(r"%[-#+ \d.*]*|\{[^}]*", re.sub(r"(?<=%)\(.*?\)|\{\{", "", str(arguments[0])))
        if any(re.search(r"\d{4}|\*|.\{", field) for field in fields):
            raise ValueError(_TOO_MUCH)
        sizes = [len(fields), _size(arguments[1:])]
    else:
        numbers = [abs(value) for value in arguments[1:] if isinstance(value, int)]
        # 10 ** digits is what rounding costs.
        sizes = [*(number**3 if name == "round" else number for number in numbers), *map(_extent, arguments)]
    *_, second, largest = sorted([1, 1, *sizes])
    if second * largest > 2 * _BUDGET:
        raise ValueError(_TOO_MUCH)


def _extent(value: object) -> int:
    return _size(value) // _ITEM_COST if isinstance(value, list | tuple | dict) else _length(value)


def _checked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def checked(*arguments: Any, **keys: Any) -> Any:
        # Jinja puts its own context first for some filters, and passes generators from others.
        start = int(hasattr(function, "jinja_pass_arg"))
        given = [list(value) if isinstance(value, Iterator) else value for value in arguments[start:]]
        _check_growth(name, [*given, *keys.values()])
        return function(*arguments[:start], *given, **keys)

    return checked


def _json(value: Any, indent: int | None = None) -> str:
    """Jinja's own is for HTML: it sorts the keys, and escapes quotes and accents."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)


def _written(value: Any) -> Any:
    if callable(value) and not isinstance(value, Undefined):
        raise ValueError(f"there is no field {getattr(value, '__name__', '')!r}")
    return _json(value) if isinstance(value, list | dict | bool) else "" if value is None else value


_ENVIRONMENT = _Environment(undefined=_Missing, keep_trailing_newline=True, finalize=_written)
_ENVIRONMENT.filters |= {"tojson": _json, "pay": pass_context(lambda context, value: context["$"].pay(value))}
_ENVIRONMENT.filters |= {
    name: _checked(name, _ENVIRONMENT.filters[name]) for name in _GROWING & {*_ENVIRONMENT.filters}
}
_ENVIRONMENT.globals = {"range": _ENVIRONMENT.globals["range"]}


class RowTemplate:
    def __init__(self, key: str, source: str) -> None:
        self.key = key
        try:
            tree = _ENVIRONMENT.parse(source)
            metered = _Metered().visit(_ENVIRONMENT.parse(source)).set_environment(_ENVIRONMENT)
            self._template = _ENVIRONMENT.from_string(metered)
        except (TemplateError, RecursionError) as error:
            raise UserError(
                f"data.{key} is not valid Jinja ({error}). Write a column as {{{{ name }}}}, or as "
                '{{ row["Any name"] }}, and put other braces between {% raw %} and {% endraw %}.'
            ) from None
        in_row = [
            getattr(node.arg, "value", None) if isinstance(node, nodes.Getitem) else node.attr  # type: ignore[attr-defined]
            for node in tree.find_all((nodes.Getitem, nodes.Getattr))
            if node.node == nodes.Name("row", "load")  # type: ignore[attr-defined]
        ]
        names = [node.name for node in tree.find_all(nodes.Name)]
        self.takes_all = names.count("row") > len(in_row) or bool({None, "items", "values"} & {*in_row})
        """Whether it goes through the whole row."""
        variables = meta.find_undeclared_variables(metered) - {"row"}
        self.names = [*sorted(variables), *(name for name in in_row if isinstance(name, str))]
        self.is_fixed = not (self.names or self.takes_all)

    def columns(self, row: Row) -> list[str]:
        wanted = set(map(plain, self.names))
        return [column for column in row.cells if self.takes_all or plain(column) in wanted]

    def render(self, row: Row) -> str:
        cells = {column: with_numbers(row.cells[column]) for column in self.columns(row)}
        by_plain_name = {plain(column): cell for column, cell in cells.items()}
        cells = {
            name: by_plain_name[plain(name)] for name in self.names if plain(name) in by_plain_name
        } | cells
        try:
            text = self._template.render({"row": cells} | cells | {"$": _Budget()})
            if len(text) > MAX_RECORD_CHARACTERS:
                raise ValueError(f"it writes more than the limit of {MAX_RECORD_CHARACTERS:,} characters")
        except UndefinedError as error:
            raise UserError(
                f"{row.origin}: data.{self.key} asks for what this row lacks ({error}). The columns are "
                f"{row.listed()}. For a field that only some rows have, write {{{{ name | default('') }}}}."
            ) from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise UserError(f"{row.origin}: data.{self.key} failed ({error}). Mend the template.") from None
        return text

    def around(self, text: str) -> str:
        """What someone typed, in the place of the template's one column. With several, as it was typed."""
        if len(set(self.names)) != 1 or self.takes_all:
            return text
        try:
            marked, filled = (self.render(Row({self.names[0]: cell}, NOWHERE)) for cell in ("\0", text))
        except UserError:
            return text  # The column is a list or an object.
        before, _, after = marked.partition("\0")
        is_filled_in = (before or after).strip() and text.startswith(before) and text.endswith(after)
        return text if is_filled_in or "\0" not in marked else filled


@lru_cache(maxsize=64)
def row_template(key: str, source: str) -> RowTemplate:
    template = RowTemplate(key, source)
    if template.is_fixed and key != "system":
        raise UserError(
            f"data.{key} uses no column, so it is the same for all rows. Write one as {{{{ name }}}}."
        )
    return template
