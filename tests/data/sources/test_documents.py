import io
import sys
import zipfile

import pytest

from lorakit.data.formats import open_data
from lorakit.data.sources import kinds
from lorakit.errors import UserError
from lorakit.recipe import DataSection


@pytest.fixture
def text(save, tally):
    def text(name, content=None, **keys):
        data = DataSection(train=name if content is None else save(name, content), **keys)
        format_, sources = open_data(data, tally)
        return "".join(record.text for record in format_.records(sources, data, tally))

    return text


def pdf(*pages):
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for lines in pages:
        drawn = "BT /F 12 Tf 14 TL 72 720 Td " + "".join(f"({line}) Tj T* " for line in lines) + "ET"
        page = f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]{font}/Contents {len(objects) + 2} 0 R>>"
        objects += [page, f"<</Length {len(drawn)}>>stream\n{drawn}\nendstream"]
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF"


def docx(body, notes=""):
    space = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", f"<w:document {space}><w:body>{body}</w:body></w:document>")
        archive.writestr("word/footnotes.xml", f"<w:footnotes {space}>{notes}</w:footnotes>")
    return out.getvalue()


def run(text):
    return f'<w:r><w:t xml:space="preserve">{text}</w:t></w:r>'


def test_a_pdf_without_its_running_heads_and_empty_pages(text, tally):
    pages = [["My Book", line, f"Page {n}"] for n, line in enumerate(["Owls hunt.", "Bees dance.", "Ok."], 5)]
    pages[0].insert(1, "A light-")
    pages[0].insert(2, "house.")
    assert text("no-extension", pdf(*pages, [])) == "A lighthouse.\nOwls hunt.\nBees dance.\nOk.\n"
    assert list(tally.dropped.values()) == [1, 6]
    assert "Format: text" in tally.notices()[0] and "no text on page 4" in tally.notices()[1]


def test_lines_that_only_differ_by_a_number_are_no_running_heads(text):
    assert text("a.pdf", pdf(*([f"Sum {n * n}", f"x{n * 3}"] for n in range(1, 5)))).count("\n") == 8
    assert text("b.pdf", pdf(*([f"This is page {n}.", "It ends."] for n in range(4)))).count("\n") == 8


def test_a_word_file_with_its_changes_accepted(text):
    edits = f"<w:ins>{run('new')}</w:ins><w:del><w:r><w:delText>old</w:delText></w:r></w:del>"
    first = f"<w:p>{run('Zo')}{run('ë &lt;b&gt; is ')}{edits}<w:r><w:br/></w:r>{run('here')}</w:p>"
    cells = "".join(f"<w:tc><w:p>{run(each)}</w:p></w:tc>" for each in "ab")
    content = docx(f"{first}<w:tbl><w:tr>{cells}</w:tr></w:tbl>")
    assert text("a.docx", content) == "Zoë <b> is new\nhere\n\na  b\n"


def test_footnotes_come_last(text):
    body = f'<w:p>{run("Owls")}<w:r><w:footnoteReference w:id="1"/></w:r></w:p>'
    notes = f'<w:footnote w:id="1"><w:p>{run("Birds.")}</w:p></w:footnote>'
    assert text("a.docx", docx(body, notes)).split() == ["Owls[1]", "1.", "Birds."]


def test_a_web_page_is_what_a_reader_reads(text, tally):
    page = """<?xml version="1.0" encoding="utf-8"?><html><head><title>t</title><style>p{}</style></head>
    <nav>Home</nav><h1>Owls</h1><script>x()</script><p><b>T</b>hey hunt<!-- no --> &amp;
    fly.<img src="a.png"></p><pre>if a:\n    b()</pre><footer>Imprint</footer>"""
    assert text("a.html", page) == "Owls\n\nThey hunt & fly.\n\nif a:\n    b()\n"
    assert tally.dropped == {"menus and footers of web pages": 2, "pictures": 1}
    assert text("a.html", page, version=1, format="text") == page


def test_long_cells_are_not_mixed_and_deep_text_is_not_lost(text):
    left = "left " * 20 + "end"
    assert text("a.htm", f"<table><tr><td>{left}<br>more<td>right</table>") == f"{left}\nmore\nright\n"
    assert text("b.htm", "<div>" * 300 + "deep") == "deep\n"


@pytest.mark.parametrize("encoding", ["koi8-r", "utf-8", "utf-16"])
def test_a_declared_charset_counts_unless_the_page_was_saved_again(text, encoding):
    assert text("a.html", '<meta charset="koi8-r"><p>Привет'.encode(encoding)) == "Привет\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", pdf([], []), r"empty \(pages without text \(a scan needs OCR first\): 2\)"),
        ("a.pdf", "%PDF-1.4 cut short", "not a readable PDF"),
        ("a.docx", "only text", "not a readable Word file"),
        ("a.html", "", "the data is empty"),
        ("a.html", '<div class="message default clearfix">hi</div>', "this is a chat.*JSON"),
    ],
    ids=range(5),
)
def test_refusals(text, name, content, message):
    with pytest.raises(UserError, match=message):
        text(name, content)


def test_a_missing_extra_is_named(text, save, tally, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    save("a.pdf", pdf(["Owls hunt."]))
    with pytest.raises(UserError, match=r"a\.pdf: .* pip install \"lorakit\[documents\]\""):
        text(str(tmp_path))
    save("b.txt", "Bees dance.")
    assert text(str(tmp_path)) == "Bees dance."
    assert "lorakit[documents]" in tally.notices()[0] and tally.dropped == {"files that need an extra": 1}


def test_a_new_kind_of_file_is_one_line(text, save, tmp_path, monkeypatch):
    backwards = kinds.Kind((".rev",), text=lambda file, tally: file.head[::-1])
    monkeypatch.setattr(kinds, "KINDS", [*kinds.KINDS, backwards])
    save("a.rev", "slwo")
    assert text(str(tmp_path)) == "owls\n"
