"""Cells in rows and columns, from a CSV file or a sheet: where the header is, and the rows below it."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator

from lorakit.data.columns import KNOWN_NAMES, named_columns
from lorakit.data.records import Origin, Row, plain
from lorakit.data.tally import Tally
from lorakit.errors import UserError
from lorakit.recipe import DataSection

MAX_TITLE_ROWS = 20

Cells = list[str]

_NAME = re.compile(r"[^\W\d][\w ()./-]{0,40}")


def named_rows(
    rows: Iterator[tuple[Cells, Origin]], sample: list[Cells], name: str, data: DataSection, tally: Tally
) -> Iterator[Row]:
    """`rows` has no empty rows. `sample` is the top of the table with them."""
    named, content = named_columns(data), [cells for cells in sample if filled(cells)]
    position = header_position(content, named)
    if not named and data.version != 1:
        position = _first_row_of_names(sample, position)
    rows = itertools.islice(rows, position, None)
    if (first := next(rows, None)) is None:
        return
    header, origin = first
    names = _column_names(header, named or KNOWN_NAMES, origin)
    if position:
        tally.remark(f"{name}: the header is on {origin.unit} {origin.line}. What is above it was skipped.")
    if len(names) == 1 and not named and plain(names[0]) not in KNOWN_NAMES:
        tally.remark(f"{name} has no header, it seems. If {names[0][:40]!r} is one, set data.text_column.")
        names, rows = ["text"], itertools.chain([first], rows)
    has_index = plain(names[0]) not in named and _has_index(header, content[position + 1 :])
    if has_index:
        tally.remark(f"{name}: the first column only numbers the rows, and is left out.")

    for cells, origin in rows:
        if cells == header and len(names) > 1:
            tally.dropped["repeated header rows"] += 1
            continue
        if filled(cells[len(names) :]):
            raise UserError(
                f"{origin}: {len(cells)} cells, but the header has {len(names)}. Name every column. "
                "In a CSV file, put quotes around a cell that holds the delimiter, or set data.delimiter."
            )
        if len(cells) < len(names):
            tally.counted["Rows with fewer cells than the header, whose last cells were taken as empty"] += 1
        columns = enumerate(zip(names, itertools.chain(cells, itertools.repeat("")), strict=False), 1)
        kept = itertools.islice(columns, has_index, None)
        yield Row({key or f"column {n}": cell for n, (key, cell) in kept if key or cell.strip()}, origin)


def header_position(rows: list[Cells], named: frozenset[str]) -> int:
    """The row with the wanted names, or else the first that is as full as the table's body."""
    if not rows:
        return 0
    top = range(min(len(rows), MAX_TITLE_ROWS))
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    full = next((i for i in top if filled(rows[i]) > 1 and len(rows[i]) >= width > 1), None)
    # Below a full row, a lone known name is more likely a cell that says "text".
    needed = [1 if named or full is None or i <= full else 2 for i in top]
    found = [matches(rows[i], named or KNOWN_NAMES) for i in top]
    candidates = [i for i in top if found[i] >= needed[i]]
    return max(candidates, key=lambda i: (found[i], filled(rows[i])), default=full or 0)


def _first_row_of_names(sample: list[Cells], position: int) -> int:
    """Corrects `header_position` by the first row that names every column."""
    places = [place for place, cells in enumerate(sample) if filled(cells)]
    rows = [sample[place] for place in places]
    width = max(map(filled, rows), default=0)

    def names_all(i: int) -> bool:
        names = sum(bool(_NAME.fullmatch(cell)) for cell in rows[i])
        # The labels of the rows may have no name. A title that starts in column B has a header below it.
        labels = not rows[i][0] and rows[position][0] and not matches(rows[position], KNOWN_NAMES)
        return names + bool(labels or _has_index(rows[i], rows[i + 1 :])) >= width > 1

    first = next(filter(names_all, range(min(len(rows), MAX_TITLE_ROWS))), position)
    if first < position:  # Only an empty row ends a table, so that a second one can start below it.
        return first if places[position] - places[first] == position - first else position
    # Above the names of the columns may stand the names of their groups.
    is_better = first > position and matches(rows[first], KNOWN_NAMES) > matches(rows[position], KNOWN_NAMES)
    return first if is_better else position


def _has_index(header: Cells, body: list[Cells]) -> bool:
    """pandas and R write the rows' numbers first, in a column without a name."""
    numbers = [cells[0] for cells in body[:MAX_TITLE_ROWS] if cells != header]
    return header[0] in ("", "Unnamed: 0") and bool(numbers) and all(map(str.isdigit, numbers))


def _column_names(header: Cells, wanted: frozenset[str], origin: Origin) -> list[str]:
    """Of two with the same name, the earlier counts as having none."""
    names = [name.strip() for name in header]
    for name, count in Counter(map(plain, names)).items():
        if count > 1 and name in wanted:
            raise UserError(f"{origin}: {count} columns are called {name!r}. Rename all but one.")
    last = {name: index for index, name in enumerate(names)}
    return [name if last[name] == index else "" for index, name in enumerate(names)]


def filled(cells: Cells) -> int:
    """How many cells are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def matches(cells: Cells, names: frozenset[str]) -> int:
    return len(names.intersection(plain(cell.strip(' "')) for cell in cells if len(cell) < 200))
