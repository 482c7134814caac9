import io
import sys
import zipfile

import pytest

from lorakit.errors import UserError
from tests.reading import preview


@pytest.fixture
def text(read):
    return lambda name, content: "".join(read(name, content).texts)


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


def test_a_pdf_without_its_running_heads_and_empty_pages(read):
    pages = [["My Book", line, f"Page {n}"] for n, line in enumerate(["Owls hunt.", "Bees dance.", "Ok."], 5)]
    pages[0].insert(1, "A light-")
    pages[0].insert(2, "house.")
    found = read("no-extension", pdf(*pages, []))
    assert found.texts == ["A lighthouse.\nOwls hunt.\nBees dance.\nOk.\n"]
    assert list(found.dropped.values()) == [1, 6]
    assert "no text on page 4" in found.told


@pytest.mark.parametrize("heading", ["Question {}", "Day {}: the coast", "Exercise {} of 9", "Aufgabe {}.1"])
def test_numbered_headings_stay_though_they_rise_with_the_pages(text, heading):
    pages = [[heading.format(n), "Why is it so?"] for n in range(1, 5)]
    assert text("a.pdf", pdf(*pages)).splitlines() == [line for page in pages for line in page]


@pytest.mark.parametrize("heading", ["Question {}", "Case study {}"])
def test_a_page_has_its_number_once(text, heading):
    pages = [[heading.format(n), "Why is it so?", f"Seite {n}"] for n in range(1, 5)]
    assert text("a.pdf", pdf(*pages)).splitlines() == [line for page in pages for line in page[:2]]


def test_a_running_head_may_have_a_number_of_its_own(text):
    assert text("a.pdf", pdf(*[["Volume 12", "It is so."]] * 3)) == "It is so.\n" * 3


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.srt", "1\n0:00:00,1 --> 0:00:03,9\n<i>Ann: 1 < 2?</i>\n\n2\n0:00:04,1 --> 0:00:07,9\n7\nowls\n"),
        ("a.vtt", "WEBVTT\n\n0:00.1 --> 0:03.9 line:0\n<v Ann>1 &lt; 2?\n\n0:04.1 --> 0:07.9\n7\nowls"),
    ],
)  # fmt: skip
def test_subtitles_are_their_speech(read, name, content):
    found = read(name, content)
    assert found.texts == ["Ann: 1 < 2?\n7\nowls\n"]
    assert found.dropped == {"time stamps of subtitles": 2}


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


def test_a_web_page_is_what_a_reader_reads(read):
    page = """<?xml version="1.0" encoding="utf-8"?><html><head><title>t</title><style>p{}</style></head>
    <nav>Home</nav><h1>Owls</h1><script>x()</script><p><b>T</b>hey hunt<!-- no --> &amp;
    fly.<img src="a.png"></p><pre>if a:\n    b()</pre><footer>Imprint</footer>"""
    found = read("a.html", page)
    assert found.texts == ["Owls\n\nThey hunt & fly.\n\nif a:\n    b()\n"]
    assert found.dropped == {"menus and footers of web pages": 2, "pictures": 1}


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


def test_a_missing_extra_is_named(save, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    save("a.pdf", pdf(["Owls hunt."]))
    with pytest.raises(UserError, match=r"a\.pdf: .* pip install \"lorakit\[documents\]\""):
        preview(tmp_path)
    save("b.txt", "Bees dance.")
    found = preview(tmp_path)
    assert found.texts == ["Bees dance."]
    assert "lorakit[documents]" in found.told and found.dropped == {"files that need an extra": 1}
