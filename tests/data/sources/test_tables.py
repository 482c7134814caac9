"""Where a table's header is, and the shapes that JSON and Arrow give to rows."""

import io
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.reading import preview

FRAME = pd.DataFrame({"tweet": ["one, two", "three"], "text": ["a", "b"]})
TURNS = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "No."}]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "en,fr\nhouse,maison\nquestion,answer\n",
            [("en", "fr"), ("house", "maison"), ("question", "answer")],
        ),
        ("en,fr\nprompt,reply\n", [("en", "fr"), ("prompt", "reply")]),
        ("Title,Words\nBy,Ann\n\nprompt,reply\na,b\n", [("prompt", "reply"), ("a", "b")]),
        ("Exported,2025-01-31\nprompt,reply\na,b\n", [("prompt", "reply"), ("a", "b")]),
        ("Details,,Values\nid,text,score\n1,a,2\n", [("id", "text", "score"), ("1", "a", "2")]),
        (",tweet\n0,a\n1,b\n", [("tweet",), ("a",), ("b",)]),
        (",tweet\nx1,a b\n", [("column 1", "tweet"), ("x1", "a b")]),
        (",Title\nid,text\n1,a\n", [("id", "text"), ("1", "a")]),
        ("Unnamed: 0,tweet\n7,a\n", [("tweet",), ("a",)]),
        (",text,,\nx,a,,y\n", [("column 1", "text", "column 4"), ("x", "a", "y")]),
        ("n,text,n\n1,a,2\n", [("column 1", "text", "n"), ("1", "a", "2")]),
    ],
)
def test_the_header_is_found_and_no_cell_is_lost(rows, content, expected):
    assert rows("a.csv", content) == [dict(zip(expected[0], each, strict=True)) for each in expected[1:]]


@pytest.mark.parametrize(
    "table",
    [
        [("real", "your kettle"), ("junk", "win big"), ("real", "your lamp")],
        [("Good night.", "Bonne nuit."), ("I am cold.", "J'ai froid."), ("Sit down.", "Assieds-toi.")],
        [("7", "owl"), ("12", "question"), ("3", "fox")],
        [("Why is it so?", "question"), ("It is so.", "statement"), ("Why not?", "question")],
        [("Why is it so?", "ask"), ("It is so.", "say"), ("Is it?", "question"), ("why", "question")],
    ],
)
@pytest.mark.parametrize("name", ["a.tsv", "a.json"])
def test_a_table_without_a_header_loses_no_row(rows, table, name):
    content = json.dumps(table) if name == "a.json" else "".join("\t".join(row) + "\n" for row in table)
    assert rows(name, content) == [{"column 1": first, "column 2": second} for first, second in table]


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("a.txt", "Good night.\tBonne nuit.\nWhy?\tPourquoi ?\n", {"format": "pairs"}),
        ("a.csv", "Good night.,Bonne nuit.\nWhy?,Pourquoi ?\n", {}),
        ("a.jsonl", '["Good night.", "Bonne nuit."]\n["Why?", "Pourquoi ?"]\n', {}),
    ],
)
def test_two_columns_without_names_are_pairs(read, name, content, keys):
    found = read(name, content, **keys)
    assert found.texts == [("Good night.", "Bonne nuit."), ("Why?", "Pourquoi ?")]
    assert "Learning 'column 2' from 'column 1'" in found.told


def test_a_label_is_not_taken_for_a_prompt(read):
    assert read("a.csv", "real,your kettle\njunk,win big\nreal,your lamp\n").texts[1] == ("win big", "junk")


@pytest.mark.parametrize("title", ["My rows\n", "My rows,\n,\n", "# Exported today\n# By Ann\n"])
def test_a_title_above_a_table_without_a_header_is_no_row(read, title):
    found = read("a.csv", f"{title}real,your kettle\njunk,win big\nreal,your lamp\n", text_column="column 1")
    assert found.texts == ["real", "junk", "real"]
    assert found.dropped == {"titles above a table": 2 if "#" in title else 1}


@pytest.mark.parametrize("header", ["0,1", "Timestamp,What did you think of the course?"])
def test_headers_that_look_like_data(rows, header):
    first, _ = rows("a.csv", f"{header}\n2024-01-31,It was long.\n2024-02-01,Fine.\n")
    assert set(first) == set(header.split(","))


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "cat,chat\ndog,chien\n"), ("a.json", '[["cat", "chat"], ["dog", "chien"]]')],
)
def test_the_recipe_says_what_the_rows_cannot(rows, read, name, content):
    assert rows(name, content, header="true") == [{"cat": "dog", "chat": "chien"}]
    assert len(rows(name, content, header="false")) == 2
    assert read(name, content, text_column="column 2").texts == ["chat", "chien"]


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table", "values", "list"])
def test_every_json_that_pandas_writes(rows, orient):
    if orient == "values":
        content = json.dumps([list(FRAME), *FRAME.values.tolist()])
    elif orient == "list":
        content = json.dumps(FRAME.to_dict("list"))
    else:
        content = FRAME.to_json(orient=orient, **{"index": False} if orient == "table" else {})
    assert rows("a.json", content) == FRAME.to_dict("records")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (f"{json.dumps(TURNS)}\n" * 2, {"messages": TURNS}),
        (f"{json.dumps(TURNS, indent=2)}\n" * 2, {"messages": TURNS}),
        ("```json\n" + f"{json.dumps(TURNS)}\n" * 2 + "```", {"messages": TURNS}),
        (json.dumps([TURNS, TURNS]), {"messages": TURNS}),
        ('["a", "b"]\n' * 2, {"column 1": "a", "column 2": "b"}),
        ('[{"text": "a"}]\n' * 2, {"text": "a"}),
    ],
)
def test_lists_as_records(rows, content, expected):
    assert rows("a.jsonl", content) == [expected] * 2


def test_parquet_has_every_column_and_no_binary_data(rows):
    row = {"id": 7, "tags": ["a"], "who": {"name": "Ann"}, "image": {"bytes": b"\x89PNG", "path": "a.png"}}
    pq.write_table(pa.Table.from_pylist([row]), out := io.BytesIO())
    assert rows("a.parquet", out.getvalue()) == [row | {"image": {"bytes": "b''", "path": "a.png"}}]


def test_each_question_of_squad_is_a_row(read):
    questions = [{"question": "When?", "answers": [{"text": "in May"}]}, {"question": "Why?", "answers": []}]
    found = read("a.json", json.dumps({"data": [{"paragraphs": [{"context": "In May.", "qas": questions}]}]}))
    [(prompt, completion)] = found.texts
    assert "When?" in prompt and "In May." in prompt and completion == "in May"
    assert sum(found.dropped.values()) == 1


def test_parquet_pads_no_object_with_the_keys_of_others(rows):
    records = [{"calls": [{"level": 3}, {"song": "rain"}]}, {"calls": None}]
    pq.write_table(pa.Table.from_pylist(records), out := io.BytesIO())
    assert rows("a.parquet", out.getvalue()) == records


@pytest.mark.parametrize("name", ["saved", "a.parquet"])
def test_the_features_of_a_data_set_are_decoded(tmp_path, name):
    from datasets import ClassLabel, Dataset, Features, Json, List

    labels = ClassLabel(names=["sad", "glad"])
    features = Features(fields=Json(), items=List(Json()), mood=labels, tags=List(labels))
    records = [
        {"fields": {"size": 4}, "items": [{"a": 1}, {"b": None}], "mood": n, "tags": [1]} for n in (0, 1, -1)
    ]
    dataset = Dataset.from_list(records, features=features)
    (dataset.save_to_disk if name == "saved" else dataset.to_parquet)(tmp_path / name)
    found = preview(
        tmp_path / name,
        prompt_template="{{ fields }} {{ items }} {{ tags[0] }} {{ mood == 1 }} {{ mood == 'sad' }}",
        completion_template="{{ mood }}",
    )
    start = '{"size": 4} [{"a": 1}, {"b": null}] glad'
    assert found.texts == [(f"{start} false true", "sad"), (f"{start} true false", "glad")]
