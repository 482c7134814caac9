"""Rows from memory, wherever a data file is taken."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest

import lorakit
from lorakit.errors import UserError
from lorakit.recipe import IN_MEMORY
from lorakit.recipe_file import load_recipe
from tests.runs import assert_same_weights, lines, snapshot

PAIRS = [{"prompt": f"hush {line}", "completion": n} for n, line in enumerate(lines())]
CHAT = [{"speaker": ["Ann", "Bo"][n % 2], "text": line} for n, line in enumerate(lines())]
TURNS = [
    {"messages": [{"role": "user", "content": line}, {"role": "assistant", "content": "hi"}]}
    for line in lines()
]
FORMS = [
    tuple,
    pd.DataFrame,
    lambda rows: {key: np.array([row[key] for row in rows]) for key in rows[0]},
    lambda rows: datasets.Dataset.from_list([rows[3], *rows]).select(range(1, len(rows) + 1)),
]


@pytest.fixture
def facts(tiny):
    def facts(source=None, **data):
        seen = lorakit.preview(source, model={"name": tiny}, data=data)
        return seen.format, seen.examples, seen.tokens, seen.target_tokens, seen.eval_tokens, seen.dropped

    return facts


@pytest.mark.parametrize("rows", [PAIRS, CHAT, TURNS], ids=["pairs", "chat", "turns"])
def test_every_form_reads_like_the_file(rows, save, facts):
    expected = facts(save("a.jsonl", "\n".join(map(json.dumps, rows))))
    assert [facts(form(rows)) for form in FORMS] == [expected] * len(FORMS)


def test_strings_are_lines_and_the_cache_knows_their_content(save, facts):
    file, held_out = save("a.txt", "\n".join(lines())), save("b.txt", "a lazy dog\na fox")
    assert facts(lines()) == facts(pd.Series(lines())) == facts(file) != facts(lines()[1:])
    assert facts(train=lines(), eval=["a lazy dog", "a fox"]) == facts(train=[file], eval=held_out)


def test_what_is_missing_is_counted_and_never_learned_as_nan(facts):
    frame = pd.DataFrame({"text": pd.Series(["a fox", None, float("nan"), pd.NA, pd.NaT], dtype=object)})
    assert facts(frame)[-1] == {"rows without text": 4}


def test_a_named_index_is_a_column(facts):
    assert facts(pd.DataFrame(PAIRS).set_index("prompt")) == facts(PAIRS)


def test_a_data_sets_transform_is_applied(facts):
    doubled = datasets.Dataset.from_dict({"text": lines()}).with_transform(
        lambda batch: {"text": [2 * text for text in batch["text"]]}
    )
    assert facts(doubled) == facts([2 * text for text in lines()])


@pytest.mark.parametrize(
    ("train", "are_rows"),
    [
        (["a fox", "see notes.txt", "an owl"], True),
        (["fox", "owl", "dog", "cat"], True),
        (["x" * 5000 + " \0"], True),
        (["missing one.csv", "missing two"], False),
        (["imdb"], True),
        (["yes", "no", "km/h"], True),
        (["missing.csv", "imdb"], False),
        (["a/b", "c/d", "*.txt", "/no/such folder"], False),
    ],
    ids=range(8),
)
def test_a_list_of_paths_is_still_that(train, are_rows):
    assert (load_recipe(None, {"data.train": train}).data.train == IN_MEMORY) == are_rows


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([31337, 31337], "row 1: this is of the type int"),
        (pd.DataFrame({"a": ["31337"], "b": ["31337"]}), "'a', 'b'"),
        (pd.DataFrame([["31337"] * 2], columns=["text"] * 2), "same name"),
        (pd.DataFrame(), "empty"),
        ({"text": "31337"}, "must hold columns"),
        ((text for text in ["31337"]), "type generator"),
        (b"31337", "type bytes"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["31337"]})), "one of its splits"),
    ],
    ids=range(8),
)
def test_a_wrong_argument_shows_no_row(facts, rows, message):
    with pytest.raises(UserError, match=message) as caught:
        facts(rows)
    assert "31337" not in str(caught.value)


def test_a_run_resumes_as_from_a_file_and_its_recipe_holds_no_row(work, save):
    def fit(output, train, steps):
        data = {"train": train, "format": "auto"}
        return work.fit(output, data=data, train={"max_steps": steps, "schedule": "constant", "warmup": 0})

    file = save("a.jsonl", "\n".join(map(json.dumps, PAIRS)))
    fit("file", file, 4)
    fit("out", PAIRS, 2)
    with pytest.raises(UserError, match=r"the data .* has changed"):
        fit("out", PAIRS[1:], 4)
    fit("out", pd.DataFrame(PAIRS), 4)
    assert_same_weights(work.output, work.folder / "file")
    files = snapshot(work.output)
    assert any(IN_MEMORY.encode() in content for content in files.values())
    # Only the kept prompts quote the rows.
    assert {path.name for path, content in files.items() if b"hush" in content} <= {
        "questions.jsonl",
        "summary.json",
    }

    assert lorakit.evaluate(work.output, PAIRS).loss == lorakit.evaluate(work.output, file).loss
    assert lorakit.evaluate(work.output).loss == lorakit.evaluate(work.folder / "file").loss
    save("splits/train.jsonl", json.dumps(PAIRS[0]))
    test = save("splits/test.jsonl", json.dumps(PAIRS[5]))
    assert lorakit.evaluate(work.output, work.folder / "splits") == lorakit.evaluate(work.output, test)

    assert lorakit.share(work.output).probed == 0
