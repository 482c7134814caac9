"""The speakers file: a list of names, or a table that starts with them."""

from pathlib import Path

from lorakit.data.records import Origin, plain
from lorakit.data.sources.delimited import detect_dialect, read_cells
from lorakit.data.sources.grid import MAX_TITLE_ROWS, Cells, filled
from lorakit.data.tally import Tally
from lorakit.errors import UserError
from lorakit.system.text_file import TextFile, refuse_larger

MAX_SPEAKERS_BYTES = 2**23
_HEADERS = ("name", "user", "username", "user name", "speaker", "author", "sender", "display name", "message")
HEADER_NAMES = frozenset(name + plural for name in _HEADERS for plural in ("", "s"))


def read_speakers(path: Path, encoding: str | None, tally: Tally) -> list[str]:
    """The first column of a table, with or without a header."""
    refuse_larger(path, MAX_SPEAKERS_BYTES)
    file = TextFile(path, encoding, tally.remark)
    rows = list(read_cells(file, detect_dialect(file, None, HEADER_NAMES, Tally())))
    if start := _first_speaker_row(rows):
        tally.remark(
            f"{path.name}: all up to line {rows[start - 1][1].line} was skipped as a title or header."
        )
    # A sheet's table need not start in column A.
    column = min(
        (next(i for i, cell in enumerate(cells) if cell.strip()) for cells, _ in rows[start:]), default=0
    )
    names = [cells[column].strip() for cells, _ in rows[start:] if cells[column].strip()]
    if column:
        tally.remark(
            f"{path.name}: the first column is empty, so the names are taken from column {column + 1}."
        )
    if not names:
        raise UserError(f"{path}: lists no speakers. Put one name in the first column of each row.")
    return names


def _first_speaker_row(rows: list[tuple[Cells, Origin]]) -> int:
    """A row is skipped on good evidence only: a spare token does no harm, and a missing one does."""
    for index, (cells, origin) in enumerate(rows[:MAX_TITLE_ROWS]):
        above, above_origin = rows[index - 1]
        starts_table = index == 0 or origin.line > above_origin.line + 1 or above[0].startswith("# ")
        # Someone may be called "user", but a header has no number beside that.
        is_header = any(plain(cell) in HEADER_NAMES for cell in cells) and not any(map(str.isdigit, cells))
        if is_header and (starts_table or filled(cells) > 1):
            return index + 1
        if filled(cells) > 1:
            return index if starts_table else 0
    return 0
