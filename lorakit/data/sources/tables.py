"""Cells in rows and columns: CSV and TSV as people save them, and where any table has its header.

Every cell stays the text that was typed.
"""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from lorakit.data.columns import KNOWN_NAMES, named_columns
from lorakit.data.records import LosslessStats, Origin, Row, Stats, plain
from lorakit.errors import UserError
from lorakit.recipe import DataSection
from lorakit.system.text_file import MAX_RECORD_CHARACTERS, TextFile

Cells = list[str]
Dialect = dict[str, Any]
"""Options of csv.reader."""

DELIMITERS = ",\t;|"
TITLE_ROWS = 20
"""How far down a header is looked for."""

_NAME = re.compile(r"[^\W\d][\w ()./-]{0,40}")
_NO_CELL = re.compile(r"```(?:csv|tsv)?|(?i:sep)=.?")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^\n]*"\s*(,|\]\s*$)')
# Of a chat, each in order of preference. The first three speakers are sure signs of one.
SPEAKER_COLUMNS = (
    "speaker", "sender", "sender name", "author", "from", "user", "username", "name", "role", "character",
)  # fmt: skip
MESSAGE_COLUMNS = ("text", "message", "content", "body", "utterance", "line")
_SPEAKER = ("name", "user", "username", "user name", "speaker", "author", "sender", "display name", "message")
_SPEAKER_NAMES = frozenset(name + plural for name in _SPEAKER for plural in ("", "s"))


def read_csv(file: TextFile, data: DataSection, stats: Stats) -> Iterator[Row]:
    dialect = _detect_dialect(file, data.delimiter, named_columns(data), stats)
    rows = _rows(file, dialect, is_lossless=isinstance(stats, LosslessStats))
    yield from named_rows(rows, _sample(file, dialect), file.name, data, stats)


def looks_like_json(head: str) -> bool:
    return bool(_JSON_START.match(head))


@lru_cache(maxsize=1)
def json_keys(head: str) -> set[str]:
    """The keys at any depth, if `head` is the start of JSON."""
    return set(re.findall(r'"([\w ]+)"\s*:', head)) if re.match(r'\s*(\[\s*)?\{\s*"', head) else set()


def speaker_columns(names: Collection[str], data: DataSection, surely_chat: bool) -> tuple[str, str] | None:
    """The speaker's and the text's. Unless it is `surely_chat`, an author beside a text is not enough."""
    speaker = first_of([plain(data.speaker_column)] if data.speaker_column else SPEAKER_COLUMNS, names)
    text = first_of([plain(data.text_column)] if data.text_column else MESSAGE_COLUMNS, names)
    is_likely = (speaker in SPEAKER_COLUMNS[:3] or text == "message") and "completion" not in names
    return (speaker, text) if speaker and text and (surely_chat or is_likely) else None


def first_of(wanted: Iterable[str], names: Collection[str]) -> str:
    return next((name for name in wanted if name in names), "")


def may_be_chat(file: TextFile, data: DataSection) -> bool:
    """False for a CSV file whose header names no speaker, so that the messengers need not be asked."""
    if not file.name.lower().endswith((".csv", ".tsv")) or not file.path.is_file() or json_keys(file.head):
        return True
    signs = frozenset([*SPEAKER_COLUMNS, "contents"])  # Discord's package has no column for its one speaker.
    names = column_names(file, signs, data.delimiter)
    return bool(data.speaker_column or signs & names or re.search(r"\d[:.]\d\d", " ".join(names)))


def column_names(file: TextFile, wanted: frozenset[str], delimiter: str | None = None) -> set[str]:
    """The plain names in a CSV file's header, or of JSON's keys. It costs only the file's start."""
    if keys := json_keys(file.head):
        return set(map(plain, keys))
    sample = _sample(file, {"delimiter": _best_delimiter(file, delimiter, wanted)})
    position = find_header(sample, wanted)
    return set() if position is None else {plain(cell.strip(' "')) for cell in sample[position]}


def starts_with_header(file: TextFile, named: frozenset[str]) -> bool:
    """Whether a file that is not called a table begins like one, as Excel's "Unicode Text" does."""
    if named and (named & column_names(file, named) or "\t" in "".join(_head_lines(file)[:TITLE_ROWS])):
        return True
    # Without a name from the recipe, only the very first line may say so: prose has such words too.
    first = [cell.strip('"') for cell in re.split(f"[{DELIMITERS}]", file.head.partition("\n")[0])]
    are_words = all(re.fullmatch(r"\w*( \w+)?", cell) for cell in first)
    return len(first) > 1 and are_words and matches(first, KNOWN_NAMES) > 0


def read_speakers(path: Path, encoding: str | None, stats: Stats) -> list[str]:
    """The names in the first column of a table, with or without a header."""
    file = TextFile(path, encoding, stats.remark)
    dialect = _detect_dialect(file, None, _SPEAKER_NAMES, Stats())
    sample, rows = _sample(file, dialect), [cells for cells, _ in _rows(file, dialect)]
    # A row is skipped on good evidence only: a spare token does no harm, and a missing one does.
    start = 0
    if any(sample):
        top = _table_top(sample, _SPEAKER_NAMES)
        above, cells = sample[top - 1] if top else [], sample[top]
        is_header = matches(cells, _SPEAKER_NAMES) and not any(map(str.isdigit, cells))
        if not above or above[0].startswith("# ") or (is_header and filled(cells) > 1):
            start = sum(map(bool, sample[:top])) + bool(is_header)
    if start:
        stats.remark(f"{path.name}: the rows above {start + 1} were skipped as a title or header.")
    # A sheet's table need not start in column A.
    column = min((next(i for i, cell in enumerate(row) if cell.strip()) for row in rows[start:]), default=0)
    if not (names := [cells[column].strip() for cells in rows[start:] if cells[column].strip()]):
        raise UserError(f"{path}: lists no speakers. Put one name in the first column of each row.")
    return names


# The header. A `sample` is the top of a table, in which an empty row is [].


def named_rows(
    rows: Iterator[tuple[Cells, Origin]], sample: list[Cells], name: str, data: DataSection, stats: Stats
) -> Iterator[Row]:
    """Gives the cells of a CSV file or a sheet their columns' names. Only lossless `rows` have empty ones."""
    if not any(sample):
        return
    below_header, rows = rows, (row for row in rows if filled(row[0]))
    named = named_columns(data)
    position = find_header(sample, named, data.header)
    header: Cells = []
    has_index = False
    if position is None:
        width = _usual_width(sample)
        names = ["text"] if width == 1 and "column 1" not in named else numbered_columns(width)
        if data.header == "auto":
            stats.remark(f"{name} has no header, it seems. data.header overrides that.")
            titles = itertools.takewhile(lambda cells: filled(cells) < min(2, width), sample)
            # Unless they stand apart or lack cells, they may be rows whose other cells are empty.
            if (top := list(titles)) and (not top[-1] or len(top[-1]) < width):
                stats.dropped["titles above a table"] += len(
                    list(itertools.islice(rows, sum(map(bool, top))))
                )
    else:
        above = sum(map(bool, sample[:position]))
        header, origin = next(itertools.islice(rows, above, None))
        names = _distinct_names(header, named or KNOWN_NAMES, origin)
        if above:
            stats.remark(
                f"{name}: the header is on {origin.unit} {origin.line}. What is above it was skipped."
            )
            stats.dropped["rows above a header"] += above
        if data.header == "auto" and not matches(header, named | KNOWN_NAMES):
            shown = ", ".join(names)[:80]
            stats.remark(f"{name}: {shown!r} is taken as the header. If it is data, set data.header: false.")
        has_index = plain(names[0]) not in named and _has_index(sample[position:])
        if has_index:
            stats.remark(f"{name}: the first column only numbers the rows, and is left out.")

    keys = [name or number for name, number in zip(names, numbered_columns(len(names)), strict=True)]
    unnamed = [key for key, name in zip(keys, names, strict=True) if not name]
    is_lossless = isinstance(stats, LosslessStats)
    for cells, origin in below_header:
        stored, problem = None, ""
        is_header = cells == header and len(names) > 1
        is_too_wide = len(cells) > len(names) and filled(cells[len(names) :])
        if is_lossless:
            if len(cells) < 2 <= len(names) and not filled(cells):  # With one column, it is an empty cell.
                stats.dropped["blank lines between the rows"] += 1
                continue
            stored = [*itertools.zip_longest(header or keys, cells, fillvalue="")]
            problem = "repeats the header" if is_header else "too many cells" if is_too_wide else ""
            cells = [cell.replace("\r\n", "\n").replace("\r", "\n") for cell in cells]
        elif is_header:
            stats.dropped["repeated header rows"] += 1
            continue
        elif is_too_wide:
            raise UserError(
                f"{origin}: {len(cells)} cells, but the {'header' if header else 'table'} has {len(names)}. "
                "Name every column. In a CSV file, put quotes around a cell that holds the delimiter, or set "
                "data.delimiter."
            )
        if len(cells) < len(names):
            what = "Rows with fewer cells than the header, whose last cells were taken as empty"
            stats.counted[what] += bool(cells)
            cells = cells + [""] * (len(names) - len(cells))
        row: dict[str, Any] = dict(itertools.islice(zip(keys, cells, strict=False), has_index, None))
        for key in unnamed:
            if key in row and not row[key].strip():
                del row[key]
        yield Row(row, origin, stored, problem)


def find_header(sample: list[Cells], named: frozenset[str], header: bool | str = "auto") -> int | None:
    """The row that names the columns, if any. `named` are the columns that the recipe asks for."""
    if header is False or not any(sample):
        return None
    top = _table_top(sample, named)
    cells = sample[top]
    if header is True or matches(cells, named):
        return top
    if matches(cells, KNOWN_NAMES):  # Unless it is a label beside a sentence: "Why not?", "question".
        labels = {row[-1] for row in sample[top + 1 :] if row and row != cells}
        return None if cells[-1] in labels and kind_of_cell(cells[0]) == "sentence" else top
    if named:  # Columns that are asked for by their place have no names.
        by_place = dict(zip(numbered_columns(len(cells)), cells, strict=True))
        return None if all(by_place.get(name, "").strip() for name in named) else top
    return None if len(cells) == 1 or is_data(sample[top:]) else top


def is_data(table: list[Cells]) -> bool:
    """Whether the first row is like those below it: by a shared label, numbers or sentences."""
    first, *body = filter(None, table)
    body = [cells for cells in body if cells != first]
    if first == [str(number) for number in range(len(first))]:  # What pandas calls unnamed columns.
        return False
    kinds = set()
    for index, cell in enumerate(first):
        column = [cells[index] for cells in body if cells[index:] and cells[index].strip()]
        if cell in column:
            return True
        if cell.strip():
            kinds.add((kind_of_cell(cell), Counter(map(kind_of_cell, column or [cell])).most_common(1)[0][0]))
    has_name_above_values = not kinds.isdisjoint({("name", "number"), ("name", "sentence")})
    # A form's questions are sentences above sentences too, but it has "Timestamp" above the times.
    return ("number", "number") in kinds or (("sentence", "sentence") in kinds and not has_name_above_values)


def _table_top(sample: list[Cells], named: frozenset[str]) -> int:
    """Where the table starts, below any title: at the wanted names, or else at its first full row."""
    places = [place for place, cells in enumerate(sample) if cells][:TITLE_ROWS]
    best = max(places, key=lambda place: (matches(sample[place], named), filled(sample[place])))
    if matches(sample[best], named):
        return best
    width, most_filled = _usual_width(sample), max(map(filled, sample))

    def names_every_column(place: int) -> bool:
        names = sum(bool(_NAME.fullmatch(cell)) for cell in sample[place])
        return names + _has_index(sample[place:]) >= most_filled > 1

    def known(place: int) -> int:
        return matches(sample[place], KNOWN_NAMES)

    # A header's corner is empty where the rows' labels have no name.
    full = [place for place in places if filled(sample[place]) + (not sample[place][0]) > 1]
    full = [place for place in full if len(sample[place]) >= width > 1]
    top = (full or places)[0]
    for place in places:
        # Below a header all is data, even "question,answer". Only an empty row lets a second table start.
        if place > top and names_every_column(top) and all(sample[top:place]):
            continue
        is_complete = names_every_column(place) and not is_data(sample[place:] + sample[top + 1 : place])
        if known(place) > known(top):
            # Below a full row, a lone known name is more likely a cell that says "text".
            if known(place) > 1 or is_complete or not full or place < full[0]:
                top = place
        elif (
            is_complete and not known(top) and top == (full or places)[0] < place and not all(sample[top][1:])
        ):
            top = place  # What came first has gaps: it is a title with a note beside it.
    return top


def kind_of_cell(cell: str) -> str:
    if not any(map(str.isalpha, cell)):
        return "number"
    is_name = len(cell) <= 40 and len(cell.split()) <= 4 and cell.strip()[-1] not in ".!?。！？"
    return "name" if is_name else "sentence"


def _usual_width(sample: list[Cells]) -> int:
    return Counter(len(cells) for cells in reversed(sample) if cells).most_common(1)[0][0]


def _has_index(table: list[Cells]) -> bool:
    """pandas and R write the rows' numbers first, in a column without a name."""
    header, *body = filter(None, table)
    numbers = [cells[0] for cells in body[:TITLE_ROWS] if cells != header]
    return header[0] in ("", "Unnamed: 0") and bool(numbers) and all(map(str.isdigit, numbers))


def _distinct_names(header: Cells, wanted: frozenset[str], origin: Origin) -> list[str]:
    """Of two columns with the same name, the earlier counts as having none."""
    names = [name.strip() for name in header]
    for name, count in Counter(map(plain, names)).items():
        if count > 1 and name in wanted:
            raise UserError(f"{origin}: {count} columns are called {name!r}. Rename all but one.")
    last = {name: index for index, name in enumerate(names)}
    return [name if last[name] == index else "" for index, name in enumerate(names)]


def numbered_columns(count: int) -> list[str]:
    return [f"column {number}" for number in range(1, count + 1)]


def filled(cells: Cells) -> int:
    """How many cells are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def matches(cells: Cells, names: frozenset[str]) -> int:
    return len(names.intersection(plain(cell.strip(' "')) for cell in cells if len(cell) < 200))


# CSV.


def _sample(file: TextFile, dialect: Dialect) -> list[Cells]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    return [cells if _has_content(cells) else [] for cells in csv.reader(_head_lines(file), **dialect)]


def _rows(file: TextFile, dialect: Dialect, *, is_lossless: bool = False) -> Iterator[tuple[Cells, Origin]]:
    """Each with its first line. If lossless, empty rows come too, and cells keep their line ends."""
    lines = file.lines(newline="" if is_lossless else None)
    reader, source, line = csv.reader(lines, strict=True, **dialect), str(file.path), 1
    try:
        for cells in reader:
            if _has_content(cells) or (is_lossless and not filled(cells)):
                yield cells, Origin(source, line)
            line = reader.line_num + 1
    except csv.Error:
        raise UserError(
            f"{Origin(source, line)}: a quote does not close at the end of its cell, or within "
            f'{MAX_RECORD_CHARACTERS:,} characters. Inside a quoted cell, write a quote as "".'
        ) from None


def _detect_dialect(file: TextFile, given: str | None, named: frozenset[str], stats: Stats) -> Dialect:
    dialect: Dialect = {"delimiter": (delimiter := _best_delimiter(file, given, named))}
    if not any(sample := _sample(file, dialect)):
        return dialect
    if not given and delimiter != _usual_delimiter(file) and max(map(len, sample)) > 1:
        stats.remark(f"{file.name}: cells are split at {delimiter!r}. data.delimiter overrides that.")
    header = sample[_table_top(sample, named)]
    dialect["skipinitialspace"] = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    if delimiter == "\t" and _has_bare_quotes(file, dialect, len(header)):
        stats.remark(f"{file.name}: its quotes do not enclose cells, so they were kept as text.")
        dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _best_delimiter(file: TextFile, given: str | None, named: frozenset[str]) -> str:
    def fit(delimiter: str) -> tuple[int, bool, float, int]:
        """How well it explains the file: by names, columns, evenness, and the rows that it covers."""
        if not any(sample := _sample(file, {"delimiter": delimiter})):
            return 0, False, 0, 0
        table = list(filter(None, sample[_table_top(sample, named) :]))
        evenness = sum(len(cells) == len(table[0]) for cells in table) / len(table)
        return matches(table[0], named or KNOWN_NAMES), len(table[0]) > 1, evenness, len(table)

    if given:
        given = "\t" if given.lower() in ("tab", "\\t") else given
        if len(given) != 1 or given in '"\r\n':
            raise UserError(f"data.delimiter: {given!r} cannot split cells. Give one character, or tab.")
        return given
    declared = re.match(r'"?sep=(.)"?[,;\t]*$', file.head, re.IGNORECASE | re.MULTILINE)
    return declared[1] if declared else max(dict.fromkeys(_usual_delimiter(file) + DELIMITERS), key=fit)


def _usual_delimiter(file: TextFile) -> str:
    return "\t" if re.search(r"\.(tsv|tab|txt)\b", file.name, re.IGNORECASE) else ","


def _has_bare_quotes(file: TextFile, dialect: Dialect, width: int) -> bool:
    """Scripts write TSV with no quoting at all, and spreadsheets quote it like CSV."""
    uneven = stray_quote = multiline = swallows_row = False
    for cells, _ in _rows(file, dialect | {"quoting": csv.QUOTE_NONE}):
        uneven |= len(cells) not in (1, width)
        stray_quote |= any('"' in cell and not cell.lstrip().startswith('"') for cell in cells)
    try:
        for cells, _ in _rows(file, dialect):
            multiline |= any("\n" in cell for cell in cells)
            swallows_row |= any("\n" in cell and cell.count("\t") >= width - 1 > 0 for cell in cells)
    except UserError:
        return True
    return not uneven and (swallows_row if multiline else stray_quote)


def _head_lines(file: TextFile) -> list[str]:
    return [line[0] for line in itertools.islice(re.finditer(r"[^\n]*\n|[^\n]+", file.head), 500)]


def _has_content(cells: Cells) -> bool:
    """Empty rows have none, nor has Excel's sep= line or the code fence around a chat model's answer."""
    return any(map(str.strip, cells)) and not (_NO_CELL.fullmatch(cells[0]) and filled(cells) == 1)
