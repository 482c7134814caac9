"""The running text of PDF, Word, HTML and subtitle files."""

import html
import re
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace

from lorakit.data.sources.files import parsing, refuse_huge_zip
from lorakit.data.tally import Tally
from lorakit.errors import UserError
from lorakit.system.text_file import TextFile, open_bytes, refuse_larger

MAX_PAGES = 20_000
LONG_CELL = 80
FEWEST_RUNNING_HEADS = 3

# "Question 7" or "Day 7" rises with the pages as "Page 7" does, but belongs to the text.
_HEADING = re.compile(
    r"(?!(?:p|pg|page|pag|p[aá]gina|s|seite|side|sida|sivu|str|strona|strana|sayfa|стр|страница|slide|folie)\b)"
    r"[^\W\d]+\.? ?#?\d{1,3}(?: ?[.:)]|$| \(| (?:of|/) )",
    re.IGNORECASE,
)
_CUE_TIMES = re.compile(r"^.*\d:\d\d[.,]\d+ *--> *\d+:\d\d.*\n?", re.MULTILINE)
_CHARSET = re.compile(rb"""<(?:meta[^<>]+charset|\?xml[^<>]+encoding)=["']?([\w-]+)""", re.IGNORECASE)
# Of Telegram, DiscordChatExporter and Meta.
_CHAT_EXPORT = re.compile(r"""class=["']?(?:message default|chatlog__|[^<>"']*\b_a6-g\b)""")
_AROUND_THE_TEXT = (
    "//nav | //*[@role='navigation'] | //footer[not(ancestor::blockquote)] | //noscript | //template"
)


def read_pdf(file: TextFile, tally: Tally) -> str:
    import pypdfium2

    with (
        open_bytes(file.path) as binary,
        parsing(file.path, "PDF"),
        closing(pypdfium2.PdfDocument(binary)) as pdf,
    ):
        if len(pdf) > MAX_PAGES:
            raise UserError(f"{file.path}: has more than the limit of {MAX_PAGES:,} pages. Split it.")
        texts = []
        for page in pdf:
            with closing(page):
                texts.append(page.get_textpage().get_text_bounded())
    # PDFium marks the hyphen of a word that is broken over two lines.
    pages = [re.sub("[\x02\ufffe]", "", text).strip().splitlines() for text in texts]
    if empty := [str(number) for number, lines in enumerate(pages, 1) if not lines]:
        tally.remark(
            f"{file.name}: no text on page {', '.join(empty[:10])}{' and more' if empty[10:] else ''}."
        )
        tally.dropped["pages without text (a scan needs OCR first)"] += len(empty)
    for edge in (0, -1):
        _drop_running_heads(pages, edge, tally)
    return "\n".join(line.rstrip() for lines in pages for line in lines)


def _drop_running_heads(pages: list[list[str]], edge: int, tally: Tally) -> None:
    """A first or last line that is no sentence, and recurs: with the page's number, or on a third of them."""

    def numbered(line: str, page: int) -> set[tuple[str, int, str]]:
        return {(line[: n.start()], int(n[0]) - page, line[n.end() :]) for n in re.finditer(r"\d+", line)}

    edges = {page: lines[edge] for page, lines in enumerate(pages) if lines[1:]}
    heads = {
        page: line
        for page, line in edges.items()
        if re.fullmatch(r".{0,80}[^.?!。:]", line.strip()) and not _HEADING.match(line.strip())
    }
    same = Counter(heads.values())
    alike = Counter(form for page, line in heads.items() for form in numbered(line, page))
    for page, line in heads.items():
        recurs = [alike[form] for form in numbered(line, page)]
        if 3 * same[line] >= len(edges):
            recurs.append(same[line])
        if max(recurs, default=0) >= FEWEST_RUNNING_HEADS:
            del pages[page][edge]
            tally.dropped["page numbers and running heads"] += 1


def read_word(file: TextFile, tally: Tally) -> str:
    """With tracked changes accepted and footnotes at the end, and without headers, footers and comments."""
    import mammoth

    unread_picture = mammoth.images.img_element(lambda _: {})
    with open_bytes(file.path) as binary, parsing(file.path, "Word file"):
        refuse_huge_zip(file.path, binary)
        page = mammoth.convert_to_html(binary, convert_image=unread_picture, include_embedded_style_map=False)
        return _text_of(re.sub(r'<a href="#(foot|end)note-ref-\d+">↑</a>', "", page.value), tally)


def read_html(file: TextFile, tally: Tally) -> str:
    refuse_larger(file.path)
    page = ""
    if not file.given_encoding and (declared := _CHARSET.search(file.start[:4096])):
        # Browsers read Latin-1 as cp1252. A page that was saved again often keeps a false declaration.
        charset = re.sub("(?i)^iso-8859-1$", "cp1252", declared[1].decode())
        with suppress(UserError):
            page = "".join(replace(file, given_encoding=charset).text()) if file.non_utf8_sample() else ""
    page = page or "".join(file.text())
    if _CHAT_EXPORT.search(page):
        raise UserError(
            f"{file.path}: this is a chat, and as a web page it would be learned unscrubbed. "
            "Export it again, with JSON as the format."
        )
    with parsing(file.path, "web page"):
        return _text_of(page, tally)


def read_subtitles(file: TextFile, tally: Tally) -> str:
    """SubRip and WebVTT: the speech, without the cues' numbers, times and styles."""
    refuse_larger(file.path)
    blocks = re.split(r"\n\s*\n", "".join(file.text()))
    speech = [cue.strip() for block in blocks for cue in _CUE_TIMES.split(block)[1:]]
    tally.dropped["time stamps of subtitles"] += len(speech)
    text = re.sub(r"<v(?:\.\S+)? ([^<>]+)>", r"\1: ", "\n".join(filter(None, speech)))
    return html.unescape(re.sub(r"</?\w[^<>\n]*>|\{\\[^{}\n]*\}", "", text))


def _text_of(markup: str, tally: Tally) -> str:
    import lxml.html
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.html_engine import Inscriptis
    from inscriptis.model.config import ParserConfig

    # Without huge_tree, lxml stops without a word at a long text or a deep element.
    parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    if (page := lxml.etree.fromstring(markup.encode() or b" ", parser)) is None:
        return ""
    for element in page.xpath(_AROUND_THE_TEXT):
        tally.dropped["menus and footers of web pages"] += bool(element.text_content().strip())
        element.drop_tree()
    tally.dropped["pictures"] += len(page.xpath("//img"))
    # Long cells are paragraphs. Side by side, their lines would be mixed.
    for table in page.xpath(f"//table[.//td[string-length(normalize-space()) > {LONG_CELL}]]"):
        for element in list(table.iter("table", "tr", "td", "th")):
            element.tag = "div"
    for element in page.xpath("//td/p | //th/p | //dt | //dd | //section | //caption | //summary"):
        element.tag = "div"
    text = Inscriptis(page, ParserConfig(css=CSS_PROFILES["strict"])).get_text()
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in text.split("\n")))
