"""Files with markup: a workbook as a table, and PDF, Word, HTML and subtitles as running text."""

import datetime
import html
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import Any, BinaryIO

from lorakit.data.columns import KNOWN_NAMES, named_columns
from lorakit.data.records import LosslessStats, Origin, Row, SheetCell, Stats
from lorakit.data.sources.files import parsing
from lorakit.data.sources.tables import TITLE_ROWS, Cells, filled, matches, named_rows
from lorakit.errors import UserError, did_you_mean
from lorakit.recipe import DataSection
from lorakit.system.text_file import TextFile, open_bytes, refuse_larger


@contextmanager
def _open_zipped(file: TextFile, what: str) -> Iterator[BinaryIO]:
    """Excel and Word files are zips, whose markup is held in memory."""
    with open_bytes(file.path) as binary, parsing(file.path, what):
        members = zipfile.ZipFile(binary).infolist()
        refuse_larger(file.path, sum(info.file_size for info in members if "/media/" not in info.filename))
        yield binary


# Workbooks: one sheet is a table, and each cell is the text that it shows.

MAX_SHEET_ROWS = 2**20

# Such as 0.00, #,##0 "kg", 00000, 0% and $0.00. Fractions and exponents do not match.
_NUMBER_FORMAT = re.compile(r'((?:"[^"]*"|[^#0?"])*)([#,]*)(0+)(?:\.(0*)(#*))?((?:"[^"]*"|[^#0?",])*)')
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


def read_workbook(
    file: TextFile, data: DataSection, stats: Stats, with_hidden: bool = False
) -> Iterator[Row]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # About styles and features that hold no text.
    with _open_zipped(file, "Excel file") as binary:
        book = openpyxl.load_workbook(binary, read_only=True, data_only=True)
        tops = {sheet.title: _sample(sheet) for sheet in book.worksheets}
        if not (samples := {name: top for name, top in tops.items() if top}):
            return
        name = _chosen_sheet(file, book, samples, data)
        if others := [repr(other) for other in samples if other != name]:
            stats.remark(
                f"{file.name}: the sheet {name!r} is read, and not {', '.join(others)}. "
                "data.sheet names another."
            )
            stats.dropped["sheets that were not read"] += len(others)

        # A hidden row may still be the header, so it is left out last.
        hidden: set[int] = set()
        # A stray cell in column XFD must not make every row 16,384 cells wide.
        width = max((len(cells) for cells in samples[name] if len(cells) - filled(cells) < 1000), default=1)
        source = f"{file.path}, sheet {name}"
        rows = (
            (_padded(cells, width), Origin(source, number, "row"))
            for number, cells in _sheet_rows(book[name], hidden, stats)
        )
        sample = [cells and _padded(cells, width) for cells in samples[name]]
        for row in named_rows(rows, sample, file.name, data, stats):
            if isinstance(stats, LosslessStats):
                stats.counted["Rows that are hidden or filtered out, and were kept"] += (
                    row.origin.line in hidden
                )
                stored = [
                    (key, cell if isinstance(cell, SheetCell) else None) for key, cell in row.stored or ()
                ]
                yield row._replace(stored=stored)
            elif row.origin.line in hidden and not with_hidden:
                stats.dropped["rows that are hidden or filtered out"] += 1
            else:
                yield row


def _sample(sheet: Any) -> list[Cells]:
    """The top of a sheet, with [] wherever rows are empty."""
    sample: list[Cells] = []
    last = 0
    for number, cells in itertools.islice(_sheet_rows(sheet, set(), Stats()), 100):
        sample += [cells] if number == last + 1 else [[], cells]
        last = number
    return sample


def _chosen_sheet(file: TextFile, book: Any, samples: dict[str, list[Cells]], data: DataSection) -> str:
    """Without data.sheet: the first that is in view and has the wanted columns, or else the fullest."""
    if data.sheet and len(samples) > 1:
        if data.sheet not in samples:
            raise UserError(
                f"{file.path}: no sheet {data.sheet!r} has data."
                f"{did_you_mean(data.sheet, samples)} "
                f"Set data.sheet to one of {', '.join(map(repr, samples))}."
            )
        return data.sheet

    def promise(name: str) -> tuple[bool, int, int]:
        found = max(
            matches(cells, named_columns(data) or KNOWN_NAMES) for cells in samples[name][:TITLE_ROWS]
        )
        return book[name].sheet_state == "visible", found, 0 if found else sum(map(filled, samples[name]))

    return max(samples, key=promise)


def _sheet_rows(sheet: Any, hidden: set[int], stats: Stats) -> Iterator[tuple[int, Cells]]:
    """The numbered rows with content, each up to its last cell with content. Adds to the `hidden` numbers.

    openpyxl's public way to stream fills in every missing row and cell, and does not say what is hidden.
    """
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> tuple[int, str]:
            cell = ReadOnlyCell(sheet, **super().parse_cell(element))
            has_style = cell._style_id in range(len(book._cell_styles))  # Scripts name ones that they lack.
            value, number_format = cell.value, cell.number_format if has_style else "General"
            formula = element.find(FORMULA_TAG) if cell.data_type == "n" and value is None else None
            if cell.data_type == "e" or formula is not None:
                stats.counted["Cells with an error or a formula never computed, taken as empty"] += 1
                text, value = "", value or f"={formula.text or ''}"  # type: ignore[union-attr]
            else:
                text = _shown(value, number_format)
            if is_lossless and value is not None:
                text = SheetCell(text)
                text.value, text.number_format = value, number_format
            return cell.column, text

    book, merges, last = sheet.parent, _vertical_merges(sheet), 0
    is_lossless, last_filled = isinstance(stats, LosslessStats), 0
    spanning: dict[int, tuple[int, str]] = {}  # By column: the last row of a merge, and its text.
    with sheet._get_source() as xml:
        formats = book._date_formats, book._timedelta_formats
        parser = Parser(xml, sheet._shared_strings, True, book.epoch, *formats)
        for number, stored in parser.parse():
            if number <= last:
                raise ValueError(f"row {number} of the sheet {sheet.title} is stored after row {last}")
            last, texts = (
                number,
                {column: text for column, text in stored if text or isinstance(text, SheetCell)},
            )
            if parser.row_dimensions.pop(str(number), {}).get("hidden") in ("1", "true"):
                hidden.add(number)
            # A label that spans several rows belongs to each, but is stored in the first.
            spanning = {column: span for column, span in spanning.items() if span[0] >= number}
            spanning |= {column: (end, texts.get(column, "")) for column, end in merges.get(number, ())}
            texts |= {column: text for column, (_, text) in spanning.items() if text}
            cells = [texts.get(column, "") for column in range(1, max(texts, default=0) + 1)]
            if filled(cells) or (cells and last_filled):
                if last_filled and number <= MAX_SHEET_ROWS:
                    yield from ((empty, []) for empty in range(last_filled + 1, number))
                last_filled = number if is_lossless else 0
                yield number, cells


def _vertical_merges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By first row: the column and the last row. They are stored below the rows, too late for streaming."""
    from openpyxl.utils import range_boundaries

    merges: dict[int, list[tuple[int, int]]] = {}
    with sheet._get_source() as xml:
        for cell_range in _MERGED.findall(xml.read()):
            column, first, _, last = range_boundaries(cell_range.decode())
            merges.setdefault(first, []).append((column, last))
    return merges


def _padded(cells: Cells, width: int) -> Cells:
    return cells + [""] * (width - len(cells))


def _shown(value: object, number_format: str) -> str:
    """Dates are ISO 8601, as their look in Excel depends on the computer's region."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(
            Decimal(f"{value:.15g}") if isinstance(value, float) else Decimal(value), number_format
        )
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, datetime.datetime | datetime.time):
        text = str(value.replace(microsecond=0))
        if isinstance(value, datetime.datetime) and "h" not in number_format.lower():
            return text.removesuffix(" 00:00:00")
        return text if "s" in number_format.lower() else text[:-3]
    # A line end is stored with its carriage return spelled out.
    return re.sub(r"(_x000D_|\r)\n?", "\n", str(value))


def _number(value: Decimal, number_format: str) -> str:
    # Left out: the format of negative numbers, colours, regions, and the marks for alignment.
    pattern = re.sub(r"\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].", r"\1", number_format.partition(";")[0])
    if not (parts := _NUMBER_FORMAT.fullmatch(pattern)):
        return f"{value:f}"
    before, grouping, whole, decimals, optional, after = parts.groups("")
    percent = "%" in re.sub(r'"[^"]*"|\\.', "", before + after)
    with localcontext(rounding=ROUND_HALF_UP):
        thousands = "," if "," in grouping else ""
        digits = f"{abs(value) * (100 if percent else 1):{thousands}.{len(decimals + optional)}f}"
    left, _, right = digits.partition(".")
    digits = f"{left.zfill(len(whole))}.{right.rstrip('0').ljust(len(decimals), '0')}".removesuffix(".")
    return re.sub(r'["\\]', "", f"{'-' if value < 0 else ''}{before}{digits}{after}").strip()


# Documents.

# "Question 7" or "Day 7" rises with the pages as "Page 7" does, but belongs to the text.
_HEADING = re.compile(
    r"(?!(?:p|pg|page|pag|p[aá]gina|s|seite|side|sida|sivu|str|strona|strana|sayfa|стр|страница|slide|folie)\b)"
    r"[^\W\d]+\.? ?#?\d{1,3}(?: ?[.:)]|$| \(| (?:of|/) )",
    re.IGNORECASE,
)
_CUE_TIMES = re.compile(r"^.*\d:\d\d[.,]\d+ *--> *\d+:\d\d.*\n?", re.MULTILINE)
_CHARSET = re.compile(r"""<(?:meta[^<>]+charset|\?xml[^<>]+encoding)=["']?([\w-]+)""", re.IGNORECASE)
# Of Telegram, DiscordChatExporter and Meta.
_CHAT_EXPORT = re.compile(r"""class=["']?(?:message default|chatlog__|[^<>"']*\b_a6-g\b)""")
_AROUND_THE_TEXT = (
    "//nav | //*[@role='navigation'] | //footer[not(ancestor::blockquote)] | //noscript | //template"
)


def read_pdf(file: TextFile, stats: Stats) -> str:
    import pypdfium2

    texts, size = [], 0
    with open_bytes(file.path) as binary, parsing(file.path, "PDF"), pypdfium2.PdfDocument(binary) as pdf:
        for page in pdf:
            with closing(page):
                texts.append(page.get_textpage().get_text_bounded())
            # An empty page costs time too, and a small file can list one page over and over.
            refuse_larger(file.path, size := size + max(len(texts[-1]), 4096))
    # PDFium marks the hyphen of a word that is broken over two lines.
    pages = [re.sub("[\x02\ufffe]", "", text).strip().splitlines() for text in texts]
    if empty := [str(number) for number, lines in enumerate(pages, 1) if not lines]:
        stats.remark(
            f"{file.name}: no text on page {', '.join(empty[:10])}{' and more' if empty[10:] else ''}."
        )
        stats.dropped["pages without text (a scan needs OCR first)"] += len(empty)
    # A page has its number once. If that is at the foot, what rises with it at the top is a heading.
    has_numbered_feet = _drop_running_heads(pages, -1, stats, may_be_numbered=True)
    _drop_running_heads(pages, 0, stats, may_be_numbered=not has_numbered_feet)
    return "\n".join(line.rstrip() for lines in pages for line in lines)


def _drop_running_heads(pages: list[list[str]], edge: int, stats: Stats, *, may_be_numbered: bool) -> bool:
    """A first or last line that is no sentence, and recurs: with the page's number, or on a third of them.

    Returns whether any had the page's number.
    """

    def numbered(line: str, page: int) -> set[tuple[str, int, str]]:
        if _HEADING.match(line.strip()) or not may_be_numbered:
            return set()
        return {(line[: n.start()], int(n[0]) - page, line[n.end() :]) for n in re.finditer(r"\d+", line)}

    edges = {page: lines[edge] for page, lines in enumerate(pages) if lines[1:]}
    heads = {page: line for page, line in edges.items() if re.fullmatch(r".{0,80}[^.?!。:]", line.strip())}
    same = Counter(heads.values())
    alike = Counter(form for page, line in heads.items() for form in numbered(line, page))
    for page, line in heads.items():
        if same[line] >= max(3, len(edges) / 3) or any(alike[form] >= 3 for form in numbered(line, page)):
            del pages[page][edge]
            stats.dropped["page numbers and running heads"] += 1
    return max(alike.values(), default=0) >= 3


def read_word(file: TextFile, stats: Stats) -> str:
    """With tracked changes accepted and footnotes at the end, and without headers, footers and comments."""
    import mammoth

    unread_picture = mammoth.images.img_element(lambda _: {})
    with _open_zipped(file, "Word file") as binary:
        page = mammoth.convert_to_html(binary, convert_image=unread_picture, include_embedded_style_map=False)
        return _text_of(re.sub(r'<a href="#(foot|end)note-ref-\d+">↑</a>', "", page.value), stats)


def read_html(file: TextFile, stats: Stats) -> str:
    page, unannounced = "", TextFile(file.path)
    declared = None if file.given_encoding else _CHARSET.search(unannounced.head[:4096])
    # A page that was saved again as Unicode keeps its old declaration. Browsers read Latin-1 as cp1252.
    if declared and not unannounced.encoding.startswith("utf"):
        with suppress(UserError):
            page = TextFile(file.path, re.sub("(?i)^iso-8859-1$", "cp1252", declared[1])).read()
    page = page or file.read()
    if _CHAT_EXPORT.search(page):
        raise UserError(
            f"{file.path}: this is a chat, and as a web page it would be learned unscrubbed. "
            "Export it again, with JSON as the format."
        )
    with parsing(file.path, "web page"):
        return _text_of(page, stats)


def read_subtitles(file: TextFile, stats: Stats) -> str:
    """SubRip and WebVTT: the speech, without the cues' numbers, times and styles."""
    blocks = re.split(r"\n\s*\n", file.read())
    speech = [cue.strip() for block in blocks for cue in _CUE_TIMES.split(block)[1:]]
    stats.dropped["time stamps of subtitles"] += len(speech)
    text = re.sub(r"<v(?:\.\S+)? ([^<>]+)>", r"\1: ", "\n".join(filter(None, speech)))
    return html.unescape(re.sub(r"</?\w[^<>\n]*>|\{\\[^{}\n]*\}", "", text))


def _text_of(markup: str, stats: Stats) -> str:
    import lxml.html
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.html_engine import Inscriptis
    from inscriptis.model.config import ParserConfig

    # Without huge_tree, lxml stops without a word at a long text or a deep element.
    parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    if (page := lxml.etree.fromstring(markup.encode() or b" ", parser)) is None:
        return ""
    for element in page.xpath(_AROUND_THE_TEXT):
        stats.dropped["menus and footers of web pages"] += bool(element.text_content().strip())
        element.drop_tree()
    stats.dropped["pictures"] += len(page.xpath("//img"))
    # Long cells are paragraphs. Side by side, their lines would be mixed.
    for table in page.xpath("//table[.//td[string-length(normalize-space()) > 80]]"):
        for element in list(table.iter("table", "tr", "td", "th")):
            element.tag = "div"
    for element in page.xpath("//td/p | //th/p | //dt | //dd | //section | //caption | //summary"):
        element.tag = "div"
    text = Inscriptis(page, ParserConfig(css=CSS_PROFILES["strict"])).get_text()
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in text.split("\n")))
