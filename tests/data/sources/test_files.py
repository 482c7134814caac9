"""Files as people save them, through every reader, to records."""

import csv
import gzip
import io
import json
import re
import sys
import textwrap

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import lorakit
from lorakit.errors import UserError
from tests.reading import preview

PAIRS = [("What is 2, plus 2?", "NA"), ("Zoë; a\tb", 'He said "hi"\nand left'), ("agent", "007")]
OBJECTS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSON_LINES = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in OBJECTS)


def table(rows=PAIRS, header=("prompt", "completion"), **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *rows])
    return out.getvalue()


SAVED = {
    "plain.csv": table(),
    "UPPER.CSV": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "excel-unicode.txt": table(delimiter="\t"),
    "declared.csv": "sep=^\n" + table(delimiter="^"),
    "title.csv": "My data, exported today\n\n" + table(delimiter=";"),
    "padded-title.csv": "My data,\n,\n" + table(),
    "header-case.csv": table(header=(" Prompt", "COMPLETION ")),
    "empty-rows.csv": table([PAIRS[0], (), ("", ""), *PAIRS[1:], ("", "")]),
    "index.csv": table([(n, *pair) for n, pair in enumerate(PAIRS)], ("", "prompt", "completion")),
    "joined.csv": table(PAIRS[:1]) + "\ufeff" + table(PAIRS[1:]),
    "lines.jsonl": JSON_LINES + "\n\n",
    "fenced.csv": f"```csv\n{table()}```\n",
    "fenced.jsonl": f"```json\n// three rows\n{JSON_LINES}```\n",
    "lines.json": JSON_LINES,
    "lines.txt": JSON_LINES,
    "list.jsonl": json.dumps(OBJECTS, indent=2),
    "list.csv": json.dumps(OBJECTS),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_pairs(read, name):
    for encoding, line_end in (("utf-8-sig", "\r\n"), ("utf-16", "\n"), ("cp1252", "\r")):
        text = SAVED[name].replace("\ufeff", "") if encoding == "cp1252" else SAVED[name]
        assert read(name, text.replace("\n", line_end).encode(encoding)).texts == PAIRS
    assert read(f"{name}.gz", gzip.compress(SAVED[name].encode())).texts == PAIRS


CELLS = st.text('ab ,;|\t"\né', min_size=1).filter(str.strip)


@settings(max_examples=20)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6), st.sampled_from(",;\t|"))
def test_any_cells_come_back_as_written(tmp_path_factory, rows, delimiter):
    # A quoted cell with a tab and a line break looks just like two rows with bare quotes.
    assume(not any({delimiter, "\n"} <= set(cell) and delimiter == "\t" for row in rows for cell in row))
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(table(rows, delimiter=delimiter).encode())
    assert preview(path).texts == rows


@pytest.mark.parametrize(
    "cells",
    [
        ['"Hello" on a sign', 'a 5" nail', "x"],
        ['"it opens', "plain", 'it closes"'],
        ['"whole"', 'say "a" now'],
    ],
)
def test_bare_quotes_in_tsv_are_text(read, cells):
    assert read("a.tsv", "text\tnote\n" + "".join(f"{cell}\tk\n" for cell in cells)).texts == cells


@pytest.mark.parametrize(
    ("name", "content", "keys", "expected"),
    [
        ("a.csv", "text\none, two\nthree, four\n", {}, ["one, two", "three, four"]),
        ("a.csv", "a red fox\na blue dog\n", {}, ["a red fox", "a blue dog"]),
        ("a.csv", 'id, text\n1, "a, b"\n', {}, ["a, b"]),
        ("a.csv", "a:b\n1:2\n", {"delimiter": ":", "text_column": "B"}, ["2"]),
        (
            "a.csv",
            "Made,today\nmr,ref\nx,y\n",
            {"prompt_column": "mr", "completion_column": "ref"},
            [("x", "y")],
        ),
        ("a.jsonl", '{"text": 1.50}\n{"Text": true}\n{"text": null}', {}, ["1.50", "true"]),
        ("a.jsonl", r'{"text": "cut \ud83d"}', {}, ["cut \ufffd"]),
        ("a.txt", "a fox\nan owl\n", {"text_column": "Idea"}, ["a fox", "an owl"]),
        ("a.txt", "id;idea\n1;an owl\n", {"text_column": "Idea"}, ["an owl"]),
        ("a.json", '["one", "two"]', {}, ["one", "two"]),
        ("a.txt", '{"text": "a"}', {"format": "text"}, ['{"text": "a"}']),
        ("a.csv", "message,kind\nhi,text\nyo,text\n", {}, [("hi", "text"), ("yo", "text")]),
        ("a.txt", " a\x0cb \n\nc", {"format": "lines"}, [" a\x0cb ", "c"]),
        (
            "alpaca.json",
            '[{"instruction": "Add", "input": "1 2", "output": "3"}, {"instruction": "Hi", "output": "Yo"}]',
            {},
            [("Add\n\n1 2", "3"), ("Hi", "Yo")],
        ),
    ],
)
def test_records(read, name, content, keys, expected):
    assert read(name, content, **keys).texts == expected


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.csv", "mr,ref\n1,2\n", {}, "'mr', 'ref'.*data.prompt_column and data.completion_column"),
        ("a.csv", "id,body\n1,x\n", {"text_column": "bodi"}, "Did you mean body.*are 'id', 'body'"),
        ("a.csv", "text,Text\nx,y\n", {}, "line 1: 2 columns are called 'text'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', {}, "a.csv, line 4: 3 cells, but the header has 2"),
        ("a.csv", 'id,text\n1,a\n2,"open\n3,b\n', {}, "line 3: a quote does not close"),
        ("a.csv", "text\nx\n", {"delimiter": "ab"}, "data.delimiter"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": oops}\n', {}, "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}\n', {}, "line 2: there is no column 'text'"),
        ("a.jsonl", '{"text": "a", "text": "b"}', {}, "line 1: a key occurs twice"),
        ("a.jsonl", '{"text": ["a"]}', {}, "holds a list"),
        ("a.json", '[\n{"text": "a"},\n', {}, "never closes"),
        ("a.json", "[true]", {}, "must be an object"),
        ("a.parquet", "not parquet", {}, "not a readable Parquet file"),
        ("a.csv", "text\nx\n", {"header": "maybe"}, "data.header"),
    ],
)
def test_mistakes_name_the_place_and_the_cause(read, name, content, keys, message):
    with pytest.raises(UserError, match=message):
        read(name, content, **keys)


def test_guesses_and_drops_are_told(read):
    found = read("a.csv", "Title\nid;Text\n1;café\n2;\n".encode("cp1252"))
    assert all(guess in found.told for guess in ("1;café", "Format: lines", "';'", "on line 2", "'Text'"))
    assert found.dropped == {"rows above a header": 1, "rows without text": 1}


def test_a_plain_table_enters_no_other_reader(save):
    path, entered = save("a.csv", table()), set()
    sys.setprofile(lambda frame, *_: entered.add(frame.f_globals.get("__name__", "")))
    try:
        preview(path)
    finally:
        sys.setprofile(None)
    assert "lorakit.data.sources.tables" in entered
    assert not [
        name for name in entered if re.match(r"lorakit\.(chats|data\.sources\.(json|arrow|office))", name)
    ]


PROSE = "It was late when the train came in. Nobody waited for it but a dog and the man who kept the lamps. "


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a red fox\nthe sea at night\nan owl\n", "lines"),
        ("a red fox\n\nthe sea at night\nan owl\n\n\n", "lines"),
        ("Q: why?\nQ: how?\nQ: when?\n", "lines"),
        ("<Ann> hi\n<Bo B> hello\n<Ann> bye\n", "text"),
        ("Ann: hi\nBo: hello\nAnn: bye\n", "text"),
        ("One line\nand another.\n\nA new verse\nends here.\n\nA third\nas well.\n", "text"),
        (textwrap.fill(PROSE * 20, 72), "text"),
        (f"{PROSE * 8}\n" * 3, "text"),
        ("hello world", "text"),
    ],
)
def test_auto_tells_running_text_from_a_list(read, content, expected):
    assert f"Format: {expected}," in read("a.txt", content).told


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet(read, pack):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([{**each, "image": b"\0"} for each in OBJECTS]), out)
    assert read("no-extension", pack(out.getvalue())).texts == PAIRS


def test_a_parquet_bomb_is_refused_unread(read):
    table = pa.table({"text": ["a" * 10**6] * 70})
    pq.write_table(table, out := io.BytesIO(), compression="zstd", use_dictionary=False)
    with pytest.raises(UserError, match="unpacks to more than 200 times"):
        read("a.parquet", out.getvalue())


def test_folders_globs_and_lists(tmp_path):
    folder = tmp_path / "my [data]"
    (folder / "more").mkdir(parents=True)
    for name in ("10.txt", "2.txt", "more/3.txt", ".hidden.txt", "cover.png"):
        (folder / name).write_text(name)
    assert preview(folder).texts == ["2.txt", "10.txt", "more/3.txt"]
    assert preview(folder).dropped == {"files of other kinds": 1}
    assert preview(folder / "*.txt").texts == ["2.txt", "10.txt"]
    (folder / "recipe.yaml").write_text('data: {train: [10.txt, "**/*.txt"]}')
    assert preview(folder / "recipe.yaml").texts == ["10.txt", "2.txt", "more/3.txt"]
    with pytest.raises(UserError, match=r"no such file or folder. Did you mean 10\.txt"):
        preview(folder / "10.text")
    with pytest.raises(UserError, match="no file matches"):
        preview(folder / "*.csv")


@pytest.mark.parametrize("mark", [".lorakit-lock", "lorakit.json", ".lorakit-run"])
def test_a_folders_own_output_is_not_data_even_once_its_lock_is_gone(tmp_path, mark):
    (tmp_path / "a.txt").write_text("mine")
    (tmp_path / "out").mkdir()
    for name in (mark, "metrics.jsonl"):
        (tmp_path / "out" / name).write_text('"not mine"')
    assert preview(tmp_path).texts == ["mine"]
    assert (found := preview(tmp_path / "**/*.*")).texts == ["mine"]
    assert not found.dropped
    assert preview(tmp_path / "out/*.jsonl").texts == ["not mine"]


def test_folders_that_a_glob_passes_over_are_counted(tmp_path):
    (tmp_path / "more").mkdir()
    for name in ("a.txt", "more/b.txt"):
        (tmp_path / name).write_text(name)
    assert (found := preview(tmp_path / "*")).texts == ["a.txt"]
    assert found.dropped == {"folders that a glob matched": 1}
    assert (found := preview(tmp_path / "**")).texts == ["a.txt", "more/b.txt"]
    assert not found.dropped


@pytest.mark.skipif(sys.platform == "win32", reason="making a link needs special rights")
def test_a_linked_folder_is_counted(tmp_path):
    for name in ("data", "elsewhere"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(name)
    (tmp_path / "data" / "more").symlink_to(tmp_path / "elsewhere")
    assert (found := preview(tmp_path / "data")).texts == ["data"]
    assert found.dropped == {"links to folders or to nothing": 1}


def test_a_column_that_the_format_does_not_use_is_announced(read):
    found = read("a.csv", "q,text\nwhy,so\n", format="lines", prompt_column="q")
    assert found.texts == ["so"] and "data.prompt_column is not used" in found.told


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    return datasets


def test_a_folder_laid_out_like_a_hub_repository(tmp_path, datasets):
    folder = tmp_path / "prompts"
    folder.mkdir()
    splits = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    (folder / "README.md").write_text(
        f"---\nconfigs: {[{'config_name': 'short', 'data_files': splits}]}\n---\n"
    )
    for split in ("train", "test"):
        (folder / f"{split}.jsonl").write_text(json.dumps({"Idea": f"{split} idea", "n": 1}))

    assert preview(folder, config="short", text_column="Idea").texts == ["train idea"]
    assert preview(folder, split="test", text_column="Idea").texts == ["test idea"]
    with pytest.raises(UserError, match=r"nope.*train.*test"):
        preview(folder, split="nope")


def test_a_saved_data_set(tmp_path, datasets):
    datasets.DatasetDict(train=datasets.Dataset.from_list(OBJECTS)).save_to_disk(tmp_path / "saved")
    assert preview(tmp_path / "saved").texts == PAIRS


def test_a_data_set_without_splits_is_never_its_own_held_out_split(tmp_path, datasets, tiny):
    datasets.Dataset.from_list(OBJECTS).save_to_disk(saved := str(tmp_path / "saved"))
    assert preview(saved).texts == PAIRS
    with pytest.raises(UserError, match=r"no splits. Remove data\.eval_split"):
        lorakit.preview(saved, model={"name": tiny}, data={"eval_split": "test"})
    with pytest.raises(UserError, match=r"no splits. Remove data\.split"):
        preview(saved, split="train[:1]")


def test_the_cache_sees_a_data_set_change_whatever_the_environment(tmp_path, datasets, monkeypatch, tiny):
    monkeypatch.setattr(datasets.config, "IN_MEMORY_MAX_SIZE", 2**30)
    for count in (2, 3):
        datasets.Dataset.from_list(OBJECTS[:count]).save_to_disk(saved := str(tmp_path / "saved"))
        assert lorakit.preview(saved, model={"name": tiny}, data={"eval_fraction": 0}).examples == count


def test_a_hub_id_goes_to_load_dataset_and_its_failure_is_explained(datasets, monkeypatch):
    def offline(path, name, *, split, **_):
        raise ConnectionError(f"cannot reach {path} {name} {split}")

    monkeypatch.setattr(datasets, "load_dataset", offline)
    with pytest.raises(UserError, match=r"cannot reach someone/poems short extra.*network"):
        preview("someone/poems", config="short", split="extra")
