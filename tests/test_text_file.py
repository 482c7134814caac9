import codecs
import gzip

import pytest

from lorakit.errors import UserError
from lorakit.system.text_file import TextFile, read_text

TEXT = "Zoë said “hi” to the waiter,\n\nand then she paid 5 € for the coffee at the café.\n"


@pytest.fixture
def read(tmp_path):
    def read(content, encoding=None, **options):
        (tmp_path / "a.txt").write_bytes(content)
        if encoding:
            return "".join(TextFile(tmp_path / "a.txt", encoding).text())
        return read_text(tmp_path / "a.txt", **{"max_bytes": 2**22, **options})

    return read


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("encoding", "guessed"),
    [
        *[(name, False) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")],
        *[(name, True) for name in ("utf-16-le", "utf-16-be", "cp1252")],
    ],
)
def test_every_way_of_saving_gives_the_same_text(read, encoding, guessed, line_end, pack):
    notices = []
    assert read(pack(TEXT.replace("\n", line_end).encode(encoding)), notify=notices.append) == TEXT
    assert [encoding in notice for notice in notices] == [True] * guessed


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Сегодня хорошая погода, и мы пойдём гулять в парк.", "cp1251"),
        ("Wczoraj była piękna pogoda, więc poszliśmy nad rzekę.", "cp1250"),
        ("今日は良い天気ですね。散歩に行きましょう。", "cp932"),
        ("Grüße aus Köln, schöne Straße", "cp1252"),
        ("¿Mañana? ¡Sí, señor!", "cp1252"),
    ],
)
def test_code_pages_are_told_apart(read, text, encoding):
    assert read(text.encode(encoding)) == text


def test_a_named_encoding_replaces_the_guess_but_not_a_mark(read):
    assert read("é".encode("mac-roman"), encoding="mac-roman") == "é"
    assert read(codecs.BOM_UTF16_BE + "é".encode("utf-16-be"), encoding="cp1252") == "é"


def test_an_accent_far_into_the_file_decides_the_encoding(read):
    assert read(b"plain\n" * 300_000 + b"caf\xe9").endswith("café")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("é é\né\n".encode() + b"\xff\n", {}, "line 3, byte 0xff: not valid utf-8"),
        ("é\n".encode() * 500_000 + b"\xff", {}, "line 500001, byte 0xff"),
        (b"PK\x03\x04 sheet", {}, "Excel"),
        (bytes(range(256)) * 4, {}, "binary data"),
        (gzip.compress(b"hello" * 100, mtime=0)[:-10], {}, "packed file is damaged"),
        (b"hello", {"max_bytes": 4}, "limit of 4 bytes"),
        (gzip.compress(b"a" * 1000, mtime=0), {"max_bytes": 999}, "limit of 999 bytes"),
        (b"hello", {"encoding": "zip"}, "not an encoding"),
        (b"hello!", {"encoding": "utf-16"}, "not (valid )?utf-16"),  # Python 3.13 names the byte.
    ],
    ids=range(9),
)
def test_refusals_give_the_cause(read, content, options, message):
    with pytest.raises(UserError, match=message):
        read(content, **options)


@pytest.mark.parametrize(("name", "message"), [("missing", "no such file"), ("", "is a folder")])
def test_what_is_not_a_file_is_refused(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / name, max_bytes=10)


def test_only_line_ends_end_lines(tmp_path):
    (tmp_path / "a.txt").write_bytes("a\x0cb\u2028c\r\nd\re".encode())
    assert list(TextFile(tmp_path / "a.txt").lines()) == ["a\x0cb\u2028c\n", "d\n", "e"]


@pytest.mark.parametrize("word", ["naïve", "Anaïs", "½ cup", "5 µg", "£5", "don’t"])
def test_english_with_one_accent_is_western(read, word):
    text = f"How do I change the name on my card?\nThe form says {word} at the top.\nWhere is the branch?\n"
    assert read(text.encode("cp1252")) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_stray_zero_byte_is_neither_utf16_nor_binary(read, encoding):
    assert read(f"{TEXT}\0{TEXT}".encode(encoding)) == f"{TEXT}\0{TEXT}"
