import io
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest

from lorakit.errors import UserError
from tests.reading import zipped

PAIRS = [("prompt", "completion"), ("Zoë?", "two\nlines"), ("agent", "007")]
ROWS = [dict(zip(PAIRS[0], each, strict=True)) for each in PAIRS[1:]]
SHOWN = [
    (7, "General", "7"),
    (7.0, "General", "7"),
    (0.1 + 0.2, "General", "0.3"),
    (1e-7, "General", "0.0000001"),
    (4915112345678, "General", "4915112345678"),
    (2.5, "0", "3"),
    (2.5, "0.00", "2.50"),
    (2.5, "0.0##", "2.5"),
    (123, "00000", "00123"),
    (0.155, "0.0%", "15.5%"),
    (5, '0"%"', "5%"),
    (-1234.5, '"$"#,##0.00;[Red]("$"#,##0.00)', "-$1,234.50"),
    (3, "#,##0.00\\ [$€-407]", "3.00 €"),
    (3, '_($* #,##0_);_($* (#,##0);_($* "-"_);_(@_)', "$3"),
    (0.25, "# ?/?", "0.25"),
    (12000, "0.00E+00", "12000"),
    (5551234, "000-0000", "5551234"),
    (True, "General", "TRUE"),
    (date(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
    (datetime(2024, 3, 1, 9, 5), "m/d/yy h:mm", "2024-03-01 09:05"),
    (time(9, 5, 7), "h:mm:ss", "09:05:07"),
    (timedelta(hours=26), "[h]:mm:ss", "26:00:00"),
    ("a_x000D_\nb", "@", "a\nb"),
]


def workbook(edit=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    edit(book)
    book.save(out := io.BytesIO())
    return out.getvalue()


def test_cells_are_the_text_that_they_show(rows):
    def set_formats(book):
        for (cell,), (_, number_format, _) in zip(book["a"].iter_rows(min_row=2), SHOWN, strict=True):
            cell.number_format = number_format

    content = workbook(set_formats, a=[["text"], *([value] for value, _, _ in SHOWN)])
    assert [row["text"] for row in rows("a.xlsx", content)] == [shown for _, _, shown in SHOWN]


def test_a_table_below_a_title_and_beside_an_empty_column(rows):
    moved = [["My data"], [], *([None, *row] for row in PAIRS), [], [None, None]]
    assert rows("a.XLSX", workbook(a=moved)) == ROWS


def test_one_sheet_is_read_and_the_others_are_named(rows, read):
    def hide(book):
        book["Old"].sheet_state = "hidden"

    content = workbook(hide, Notes=[["Read me"]], Old=[PAIRS[0], ("a", "b")], Data=PAIRS, Empty=[])
    assert rows("a.xlsx", content) == ROWS
    found = read("a.xlsx", content)
    assert "'Data' is read, and not 'Notes', 'Old'" in found.told
    assert found.dropped == {"sheets that were not read": 2}
    assert rows("a.xlsx", content, sheet="Old") == [{"prompt": "a", "completion": "b"}]
    with pytest.raises(UserError, match="Did you mean Data"):
        rows("a.xlsx", content, sheet="data")


def test_a_label_merged_over_rows_belongs_to_each(rows):
    content = workbook(lambda book: book["a"].merge_cells("B2:B4"), a=[*PAIRS, ["third"], ["fourth"]])
    assert [row["completion"] for row in rows("a.xlsx", content)] == [*["two\nlines"] * 3, ""]


def test_errors_and_formulas_without_a_result_are_counted(read):
    found = read("a.xlsx", workbook(a=[*PAIRS[:2], ("a", "=1+1"), ("b", "#N/A")]))
    assert found.texts == PAIRS[1:2]
    assert "Cells with an error or a formula never computed, taken as empty: 2." in found.told


def test_hidden_rows_are_left_out_and_counted(read):
    def hide(book):
        book["a"].row_dimensions[1].hidden = book["a"].row_dimensions[2].hidden = True

    found = read("a.xlsx", workbook(hide, a=PAIRS))
    assert found.texts == PAIRS[2:]
    assert found.dropped == {"rows that are hidden or filtered out": 1}


def test_a_title_with_a_note_at_the_far_right_is_no_header(rows):
    table = [
        ("Returns", None, "printed today"),
        ("Complaint", "Week", "Remedy"),
        ("it is worn", 1, "a new one"),
    ]
    assert rows("a.xlsx", workbook(a=table)) == [
        {"Complaint": "it is worn", "Week": "1", "Remedy": "a new one"}
    ]


def with_row(xml):
    """As a program may write it, after the last row of PAIRS."""
    with zipfile.ZipFile(io.BytesIO(workbook(a=PAIRS))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    sheet = "xl/worksheets/sheet1.xml"
    return zipped(members | {sheet: members[sheet].replace(b"</sheetData>", f"{xml}</sheetData>".encode())})


@pytest.mark.parametrize(
    "row",
    [
        '<row r="4"><c><v>1</v></c><c s="55"><v>2</v></c></row>',
        '<row r="4"><c><v>1</v></c><c><v>2</v></c><c r="XFD4" s="0"/></row>',
        '<row r="9999999999"><c><v>1</v></c><c><v>2</v></c></row>',
    ],
    ids=["a style that it lacks", "an empty cell in the last column", "a far row"],
)
def test_odd_rows_are_read(read, row):
    assert read("a.xlsx", with_row(row)).texts == [*PAIRS[1:], ("1", "2")]


def test_text_in_the_last_column_is_refused_by_its_row(read):
    with pytest.raises(UserError, match="row 4: 16384 cells, but the header has 2"):
        read("a.xlsx", with_row('<row r="4"><c><v>1</v></c><c r="XFD4"><v>2</v></c></row>'))


def test_a_row_out_of_order_is_refused(read):
    with pytest.raises(UserError, match="row 5 of the sheet a is stored after row 9"):
        read("a.xlsx", with_row('<row r="9"><c><v>1</v></c></row><row r="5"><c><v>1</v></c></row>'))


def test_refusals(rows):
    with pytest.raises(UserError, match=r"a\.xlsx: not a readable Excel file"):
        rows("a.xlsx", b"\xd0\xcf\x11\xe0 locked")
    with pytest.raises(UserError, match=r"old or locked Excel.*\.xlsx"):
        rows("a.xls", b"\xd0\xcf\x11\xe0 old")
    with pytest.raises(UserError, match=r"sheet a, row 104: 3 cells, but the header has 2"):
        rows("a.xlsx", workbook(a=[*PAIRS, *[("a", "b")] * 100, ("a", "b", "c")]))
    content = workbook(a=PAIRS)
    size = content.index(b"PK\x01\x02") + 24  # What the zip's directory declares of its first member.
    with pytest.raises(UserError, match=r"passes the limit|unpacks to more"):
        rows("a.xlsx", content[:size] + (2**29).to_bytes(4, "little") + content[size + 4 :])


def test_a_sheet_with_speakers_is_a_chat(read):
    said = [
        ("Sender", "Message", "Date"),
        ("Bo", 2, datetime(2025, 1, 1, 10)),
        ("Ann", "1?", datetime(2025, 1, 1, 9)),
    ]
    assert read("a.xlsx", workbook(a=said)).texts == [("Ann", "1?"), ("Bo", "2")]
