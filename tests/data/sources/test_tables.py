"""Where a table's header is, and the shapes that JSON and Parquet give to rows."""

import io
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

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


def test_a_run_from_before_keeps_its_header(rows):
    assert rows("a.csv", "en,fr\nquestion,answer\na,b\n", version=1) == [{"question": "a", "answer": "b"}]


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
    assert rows("a.parquet", out.getvalue()) == [row | {"image": {"bytes": b"", "path": "a.png"}}]
