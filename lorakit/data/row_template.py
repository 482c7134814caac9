"""data.system, data.prompt_template and data.completion_template: sandboxed Jinja over a row.

A row's values are only ever written out. They are never rendered again.
"""

import json
from functools import lru_cache
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lorakit.data.records import Origin, Row, plain, with_numbers
from lorakit.errors import UserError
from lorakit.system.text_file import MAX_RECORD_CHARACTERS


class _Missing(StrictUndefined):
    """A field that some rows lack may be tested with `if`, but not written."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def getattr(self, obj: Any, attribute: str) -> Any:
        """`order.items` is the field, where there is one, and not the method."""
        return (
            obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)
        )

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """A template may come with someone else's adapter, and must not fill the memory."""
        if operator == "**" or any(isinstance(side, str | list | tuple) for side in (left, right)):
            raise ValueError("only numbers can be multiplied; `| int` or `| float` makes one of a cell")
        return left * right


def _json(value: Any, indent: int | None = None) -> str:
    """Jinja's own is for HTML: it sorts the keys, and escapes quotes and accents."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)


def _written(value: Any) -> Any:
    if callable(value) and not isinstance(value, Undefined):
        raise ValueError(f"there is no field {getattr(value, '__name__', '')!r}")
    return _json(value) if isinstance(value, list | dict | bool) else "" if value is None else value


_ENVIRONMENT = _Environment(undefined=_Missing, keep_trailing_newline=True, finalize=_written)
_ENVIRONMENT.filters["tojson"] = _json
_ENVIRONMENT.globals = {"range": _ENVIRONMENT.globals["range"]}


class RowTemplate:
    def __init__(self, key: str, source: str) -> None:
        self.key = key
        try:
            tree = _ENVIRONMENT.parse(source)
            self._template = _ENVIRONMENT.from_string(source)
        except (TemplateSyntaxError, RecursionError) as error:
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
        variables = meta.find_undeclared_variables(tree) - {"row"}
        self.names = [*sorted(variables), *(name for name in in_row if isinstance(name, str))]
        self.is_fixed = not (self.names or self.takes_all)

    def columns(self, row: Row) -> set[str]:
        wanted = set(map(plain, self.names))
        return {column for column in row.cells if self.takes_all or plain(column) in wanted}

    def render(self, row: Row) -> str:
        cells = {column: with_numbers(row.cells[column]) for column in self.columns(row)}
        by_plain_name = {plain(column): cell for column, cell in cells.items()}
        cells = {
            name: by_plain_name[plain(name)] for name in self.names if plain(name) in by_plain_name
        } | cells
        pieces, length = [], 0
        try:
            for piece in self._template.generate({"row": cells} | cells):
                pieces.append(piece)
                if (length := length + len(piece) + 1) > MAX_RECORD_CHARACTERS:
                    raise ValueError(f"it writes more than the limit of {MAX_RECORD_CHARACTERS:,} characters")
        except UndefinedError as error:
            raise UserError(
                f"{row.origin}: data.{self.key} asks for what this row lacks ({error}). The columns are "
                f"{row.listed()}. For a field that only some rows have, write {{{{ name | default('') }}}}."
            ) from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise UserError(f"{row.origin}: data.{self.key} failed ({error}). Mend the template.") from None
        return "".join(pieces)

    def around(self, text: str) -> str:
        """What someone typed, in the place of the template's one column. With several, as it was typed."""
        if len(set(self.names)) != 1 or self.takes_all:
            return text
        try:
            marked, filled = (self.render(Row({self.names[0]: each}, Origin("", 0))) for each in ("\0", text))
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
