"""A table goes in, and comes out whole with the model's answers beside it."""

import csv
import datetime
import json
import math
import signal
import subprocess
import sys
from dataclasses import replace
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import lorakit
from lorakit import RunError, UserError
from lorakit.cli import main
from lorakit.data.answers import AnswerConfig
from lorakit.inference.generate import Answerer
from lorakit.inference.predict import Predictor
from tests.data.test_schema import learned

LABELS = AnswerConfig("labels", 8, True, ("dog", "fox"))
NEW = ["prediction", "confidence", "prediction_problem"]
FORMATS = [".csv", ".tsv", ".xlsx", ".jsonl", ".parquet"]


@pytest.fixture(scope="module")
def loaded(sorter):
    return lorakit.load(sorter.output, device="cpu")


@pytest.fixture
def asked_as(loaded, monkeypatch, tmp_path):
    """The sorter, as if its training had found these answers, row keys or recipe."""
    monkeypatch.chdir(tmp_path)

    def change(answers=LABELS, recipe=None, **row_keys):
        model, manifest = type(loaded)(loaded), loaded.saved.manifest
        template = replace(manifest.template, row_keys=row_keys)
        manifest = replace(manifest, answers=answers, template=template, recipe=recipe or manifest.recipe)
        model.saved, model.quantize = replace(loaded.saved, manifest=manifest), "none"
        return model

    return change


@pytest.fixture
def model(asked_as):
    return asked_as()


@pytest.fixture
def asked(monkeypatch, tokenizer):
    """The text of each prompt that is answered."""
    seen, real = [], Answerer.request

    def request(self, prompt, config, given=None):
        seen.extend([tokenizer.decode(prompt.ids)] if given is None else [])
        return real(self, prompt, config, given)

    monkeypatch.setattr(Answerer, "request", request)
    return seen


def saved(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def table(path):
    """Its header and its rows."""
    if path.suffix == ".xlsx":
        return [list(row) for row in openpyxl.load_workbook(path).active.values]
    if path.suffix in (".csv", ".tsv"):
        with path.open(encoding="utf-8-sig", newline="") as stream:
            return list(csv.reader(stream, delimiter="," if path.suffix == ".csv" else "\t"))
    is_json = path.suffix == ".jsonl"
    rows = [*map(json.loads, path.read_bytes().splitlines())] if is_json else pq.read_table(path).to_pylist()
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def test_the_command_writes_a_table_beside_itself_and_sums_up(sorter, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "new.csv", "id,prompt,completion\n1,11 fox fox,fox\n2,,dog\n3,12 dog dog,fox\n")
    assert main(["predict", str(sorter.output), "new.csv"]) == 0
    header, *rows = table(tmp_path / "new-predictions.csv")
    assert header == ["id", "prompt", "completion", *NEW[:2], "answer_probability", NEW[2]]
    assert [(row[0], row[3], row[6]) for row in rows] == [
        ("1", "fox", ""),
        ("2", "", "empty"),
        ("3", "dog", ""),
    ]
    summary = " ".join(capsys.readouterr().out.split())
    assert (
        summary
        == "rows 3 marked 1: empty accuracy 50.0% of the 2 that have an answer output new-predictions.csv"
    )
    assert main(["predict", str(sorter.output), "new.csv"]) == 2
    assert "--overwrite" in capsys.readouterr().err

    assert main(["predict", str(sorter.output), "new.csv", "new.csv", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert ([row["prediction"] for row in result["rows"]], result["output"]) == (["fox", "", "dog"], None)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["new-predictions.csv", "new.csv"]


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_cell_of_a_csv_file_is_unchanged(model, tmp_path, suffix):
    text = ";zip;prompt;note;note;prediction\r\n0;007;11 fox fox; é ;1.50;mine\r\n"
    text += '1;-5;12 dog dog;"a\r\nb";#N/A;03/04/24\r\n'
    file = saved(tmp_path / "in.csv", text, "utf-16")
    result = lorakit.predict(model, file, output=tmp_path / f"out{suffix}")
    header, *rows = table(tmp_path / f"out{suffix}")
    second = "note.1" if suffix in (".jsonl", ".parquet") else "note"
    assert [name or "" for name in header] == [
        "",
        "zip",
        "prompt",
        "note",
        second,
        "prediction",
        "prediction_2",
        *NEW[1:],
    ]
    assert [row[:7] for row in rows] == [
        ["0", "007", "11 fox fox", " é ", "1.50", "mine", "fox"],
        ["1", "-5", "12 dog dog", "a\r\nb", "#N/A", "03/04/24", "dog"],
    ]
    assert [row["confidence"] for row in result.rows] == [float(row[7]) for row in rows]


def test_json_lines_keep_their_own_keys_and_spelling(model, tmp_path):
    lines = [
        '{"prompt": "11 fox fox", "price": 1.50, "tags": {"a": [1, null]}, "id": 9007199254740993}',
        '{"prompt": "12 dog dog", "price": 2, "half": "\\ud83d", "id": 0.5, "none": {}}',
    ]
    file = saved(tmp_path / "in.jsonl", "\n".join(lines))
    for suffix in FORMATS:
        rows = lorakit.predict(model, file, output=f"out{suffix}").rows
    assert (rows[0]["price"], rows[0]["tags"], "tags" in rows[1]) == (1.5, {"a": [1, None]}, False)
    for line, written in zip(lines, (tmp_path / "out.jsonl").read_text().splitlines(), strict=True):
        assert written.startswith(line[:-1] + ', "prediction": ')
    assert table(tmp_path / "out.csv")[1][1:4] == ["1.50", '{"a": [1, null]}', "9007199254740993"]
    assert table(tmp_path / "out.xlsx")[1][1:4] == [1.5, '{"a": [1, null]}', "9007199254740993"]
    assert table(tmp_path / "out.parquet")[1][1:4] == [1.5, {"a": [1, None]}, "9007199254740993"]


def test_parquet_keeps_its_types(model, tmp_path):
    columns = {
        "prompt": pa.array(["11 fox fox", None]).dictionary_encode(),
        "small": pa.array([None, 3], pa.int8()),
        "when": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "UTC")),
        "price": pa.array([Decimal("1.50"), None]),
        "nested": pa.array([{"a": None, "b": [1]}, {"a": "x", "b": []}]),
        "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int32())),
        "blob": pa.array([b"\xff", b""]),
        "text": pa.array(["", None], pa.large_string()),
    }
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    for suffix in FORMATS:
        lorakit.predict(model, "in.parquet", output=f"out{suffix}")
    assert pq.read_table("out.parquet").select([*columns]).equals(pq.read_table("in.parquet"))
    assert table(tmp_path / "out.csv")[1][3:7] == ["1.50", '{"a": null, "b": [1]}', '[["k", 1]]', "/w=="]


def test_a_workbook_keeps_its_values_formats_and_hidden_rows(model, tmp_path, capsys):
    book, day = openpyxl.Workbook(), datetime.datetime(2024, 3, 4)
    rows = [["prompt", "zip", "day"], ["11 fox fox", 7, day], [None] * 3, ["12 dog dog", "#N/A", "=1+1"]]
    for row in rows:
        book.active.append(row)
    book.active["B2"].number_format, book.active.row_dimensions[4].hidden = "00000", True
    book.save("in.xlsx")
    for suffix in FORMATS:
        result = lorakit.predict(model, "in.xlsx", output=f"out{suffix}")
    assert [row["prediction"] for row in result.rows] == ["fox", "", "dog"]
    assert [row[:3] for row in table(tmp_path / "out.xlsx")] == rows
    assert openpyxl.load_workbook("out.xlsx").active["B2"].number_format == "00000"
    assert table(tmp_path / "out.csv")[1][1] == "00007"
    assert [row[1] for row in table(tmp_path / "out.jsonl")[1:]] == [7, None, "#N/A"]
    assert "hidden or filtered out, and were kept: 1." in capsys.readouterr().err


def test_no_cell_becomes_a_formula(model, tmp_path):
    formulas, harmless = ["=1+1", "+cmd|x", "-2+a!b", "@SUM(1)", "\t=1"], ["-5", "-", "a=b"]
    harmless += ["@name hello", "- a bullet", "+44 20-7946"]
    rows = [{"prompt": "11 fox fox", "=name": cell} for cell in [*formulas, *harmless, "\x1b_x0041_"]]
    for name in ("out.csv", "out.xlsx"):
        lorakit.predict(model, rows, output=name)
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbfprompt,'=name,")
    assert [row[1] for row in table(tmp_path / "out.csv")[1:-1]] == [
        *(f"'{cell}" for cell in formulas),
        *harmless,
    ]
    cells = openpyxl.load_workbook("out.xlsx").active["B"]
    assert [cell.value for cell in cells] == ["=name", *formulas, *harmless, "_x001B__x005F_x0041_"]
    assert {cell.data_type for cell in cells} == {"s"}


@pytest.mark.parametrize(
    ("name", "text", "problems"),
    [
        ("a.txt", f"11 fox fox\n\n \n{' the' * 200}\n", ["", "empty", "empty", "too long"]),
        ("a.csv", 'prompt\n11 fox fox\n\n""\n', ["", "empty", "empty"]),
        (
            "a.csv",
            "id,prompt\n1,11 fox fox\n\n,\n2\n3,a,b\nid,prompt\n",
            ["", "empty", "empty", "too many", "repeats"],
        ),
        (
            "a.jsonl",
            '{"prompt": "11 fox fox"}\n{"prompt": "a\nnull\n{"prompt": null}\n'
            '{"id": 1, "x": 2}\n{"prompt": {"a": 1}}\n{',
            ["", "not a JSON", "not a JSON", "empty", "malformed", "malformed", "not a JSON"],
        ),
    ],
    ids=["lines", "one column", "table", "json"],
)
def test_no_row_vanishes(model, tmp_path, name, text, problems):
    result = lorakit.predict(model, saved(tmp_path / name, text), output="out.csv")
    assert len(table(tmp_path / "out.csv")) - 1 == result.row_count == len(problems)
    assert [row["prediction"] for row in result.rows] == ["fox", *[""] * (len(problems) - 1)]
    assert all(map(str.startswith, (row["prediction_problem"] for row in result.rows), problems))
    assert sum(result.marked.values()) == len(problems) - 1


def test_the_probabilities_are_the_models_own(asked_as, loaded):
    rows = [{"prompt": "11 fox fox", "completion": answer} for answer in (" FOX", "Dog", "cat", "")]
    right, wrong, unknown, without = (result := lorakit.predict(asked_as(), rows)).rows
    assert (
        right["answer_probability"]
        == right["confidence"]
        == pytest.approx(1 - wrong["answer_probability"], abs=1e-5)
    )
    assert (unknown["answer_probability"], without["answer_probability"]) == (0, None)
    assert (result.scored_rows, result.accuracy) == (3, 1 / 3)

    calibrated = replace(LABELS, calibration=(0.5, -1.0))
    row = lorakit.predict(asked_as(calibrated), rows).rows[1]
    for name in ("confidence", "answer_probability"):
        assert row[name] == pytest.approx(calibrated.confidence(math.log(wrong[name])), rel=1e-2)

    stock, tokenizer = loaded
    prompt, answer = tokenizer(["11 fox fox\n", "Dog" + tokenizer.eos_token]).input_ids
    with torch.no_grad():
        logprobs = stock(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    free = lorakit.predict(asked_as(AnswerConfig()), rows).rows[1]["answer_probability"]
    assert math.log(free) == pytest.approx(float(logprobs[range(len(answer)), answer].sum()), abs=1e-3)


def test_a_model_of_which_nothing_is_known_is_asked_greedily(asked_as):
    model, prompts = asked_as(AnswerConfig(max_tokens=5)), ["hello", "the sky", "we walk"]
    greedy = lorakit.generate(model, prompts=prompts, temperature=0).texts
    assert [row["prediction"] for row in lorakit.predict(model, prompts).rows] == [*map(str.strip, greedy)]


def test_json_answers_get_a_column_for_each_key(asked_as, tmp_path):
    def option(**values):
        properties = {key: {"const": value} for key, value in values.items()}
        return {
            "type": "object",
            "properties": properties,
            "required": [*values],
            "additionalProperties": False,
        }

    schema = {"anyOf": [{"$ref": "#/$defs/a"}, option(n=[2], b="@x")], "$defs": {"a": option(n=[1], a="@x")}}
    model = asked_as(AnswerConfig("json", 60, True, schema=schema))
    [row] = lorakit.predict(model, ["11 fox fox"], output="out.csv").rows
    fields = {key.partition(".")[2]: value for key, value in row.items() if "." in key}
    assert fields == {"a": None, "b": None} | json.loads(row["prediction"])
    written = dict(zip(*table(tmp_path / "out.csv"), strict=True))
    assert (written["prediction.n"], written["prediction.a"] + written["prediction.b"]) == (
        str(fields["n"]),
        "'@x",
    )

    respelled = json.dumps(json.loads(row["prediction"]), indent=1, sort_keys=True)
    assert lorakit.predict(model, [{"prompt": "11 fox fox", "completion": respelled}]).accuracy == 1
    assert lorakit.predict(model, ["11 fox fox"], max_new_tokens=2).marked == {"the answer was cut": 1}


def test_an_answer_is_scored_whatever_its_spelling(asked_as):
    schema = learned((str(n), f' {{"b":"é","a":"{"xy"[n % 2]}"}}') for n in range(40))
    answers = [json.dumps({"a": letter, "b": "é"}, indent=2) for letter in "xy"]
    model = asked_as(AnswerConfig("json", 60, True, schema=schema))
    rows = lorakit.predict(model, [{"prompt": "11 fox fox", "completion": text} for text in answers]).rows
    assert all(row["answer_probability"] > 0 for row in rows)


def test_labels_that_differ_only_in_case_are_told_apart(asked_as):
    rows = [{"prompt": "11 fox fox", "completion": answer} for answer in ("Fox", "fox")]
    assert lorakit.predict(asked_as(replace(LABELS, labels=("Fox", "fox"))), rows).accuracy == 0.5


def test_rows_are_scrubbed_if_training_did_so_unasked(work, asked):
    def node(role, text, parent):
        return {"parent": parent, "message": {"author": {"role": role}, "content": {"parts": [text]}}}

    nodes = {"a": node("user", "write to a@b.org", None), "b": node("assistant", "done", "a")}
    export = [{"title": "mail", "mapping": nodes, "current_node": "b"}]
    file = saved(work.folder / "conversations.json", json.dumps(export))
    output = work.fit(data={"train": str(file), "format": "auto", "eval_fraction": 0}).output
    lorakit.predict(output, ["call c@d.org"], max_new_tokens=1)
    assert "call [email]" in asked[-1]


def test_rows_are_read_as_in_training(asked_as, asked, tmp_path):
    recipe = {"chat": {"private_words": ["Ann"]}}
    model = asked_as(recipe=recipe, prompt_template="On {{ body }}?", completion_column="kind")
    rows = [{"body": "Ann, a@b.org", "reasoning": "so", "kind": "fox"}, {"body": " ", "kind": "dog"}]
    result = lorakit.predict(model, rows)
    assert (result.rows[0]["body"], result.scored_rows, result.marked) == ("Ann, a@b.org", 1, {"empty": 1})
    lorakit.predict(model, [{"id": 1, "mail": "a"}], prompt_column="mail")
    lorakit.predict(model, ["b"])
    lorakit.predict(model, saved(tmp_path / "a.txt", "c, d\n"))
    lorakit.predict(model, saved(tmp_path / "b.txt", "id\tbody\n1\te\n", "utf-16"))
    assert asked == [f"On {text}?\n" for text in ("[private], [email]", "a", "b", "c, d", "e")]
    with pytest.raises(UserError, match=r"made from 'body'.*--prompt_column"):
        lorakit.predict(model, [{"id": 1, "mail": "a"}])


def test_python_gives_rows_in_many_ways(model):
    from datasets import Dataset

    frame = pd.DataFrame({"prompt": ["11 fox fox", None], "day": pd.to_datetime(["2024-03-04", None])})
    for rows in (
        frame,
        frame["prompt"],
        iter(frame["prompt"]),
        frame.to_dict("list"),
        Dataset.from_pandas(frame),
    ):
        assert [row["prediction"] for row in lorakit.predict(model, rows).rows] == ["fox", ""]
    for suffix in FORMATS:
        rows = lorakit.predict(model, frame, output=f"out{suffix}").rows
        assert [row["day"] for row in rows] == [datetime.datetime(2024, 3, 4), None]


def test_globs_and_folders_are_answered_whole(model, tmp_path):
    (tmp_path / "in").mkdir()
    saved(tmp_path / "in/train.csv", "prompt,a\n11 fox fox,1\n")
    saved(tmp_path / "in/test.csv", "b,prompt\n2,12 dog dog\n")
    for rows in ("in", "in/*.csv"):
        lorakit.predict(model, rows, output="out.csv", overwrite=True)
        expected = [
            ["b", "prompt", "a", "prediction"],
            ["2", "12 dog dog", "", "dog"],
            ["", "11 fox fox", "1", "fox"],
        ]
        assert [row[:4] for row in table(tmp_path / "out.csv")] == expected
        assert lorakit.generate(model, prompts=rows).texts == ["dog", "fox"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("prompt\na\n", {"output": "out.xls"}, "must end in"),
        ("prompt\na\n", {"output": "in.csv", "overwrite": True}, "also the input"),
        ("prompt\na\n", {"output": "in.csv/out.csv"}, "cannot be written"),
        ("prompt\na\n", {"completion_column": "label"}, "no column 'label'"),
        ("prompt,id\n", {}, "holds no rows"),
        ('prompt\na\n"b\nc\n', {}, "line 3: a quote"),
        (f"prompt,long\na,b\na,{'x' * 40_000}\n", {"output": "out.xlsx"}, "Row 2 passes Excel's limit"),
    ],
    ids=range(7),
)
def test_mistakes_are_refused_before_any_answer(model, asked, tmp_path, text, options, message):
    with pytest.raises(UserError, match=message):
        lorakit.predict(model, saved(tmp_path / "in.csv", text), **options)
    assert ([file.name for file in tmp_path.iterdir()], asked) == (["in.csv"], [])


@pytest.fixture
def in_third_batch(monkeypatch):
    """Does something there, once. A batch has 32 rows."""
    monkeypatch.setattr("lorakit.inference.predict.MOST_BATCH_ROWS", 1)

    def arrange(action):
        real, actions = Predictor._answer, iter([bool, bool, action])
        monkeypatch.setattr(Predictor, "_answer", lambda *given: (next(actions, bool)(), real(*given))[1])

    return arrange


def interrupt():
    raise KeyboardInterrupt


def numbered(count):
    return "prompt\n" + "".join(f"{n} fox dog\n" for n in range(count))


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_a_stopped_command_goes_on_to_the_same_file(asked_as, asked, in_third_batch, tmp_path, suffix):
    sampled, file = (
        asked_as(AnswerConfig(max_tokens=3, is_found=True)),
        saved(tmp_path / "in.csv", numbered(70)),
    )
    in_third_batch(interrupt)
    with pytest.raises(KeyboardInterrupt, match="after 64 rows"):
        lorakit.predict(sampled, file, output=f"out{suffix}")
    [journal] = tmp_path.glob("*out*/*")
    journal.write_text(journal.read_text() + '["torn')
    lorakit.predict(sampled, file, output=f"out{suffix}")
    assert len(asked) == 70
    lorakit.predict(sampled, file, output=f"whole{suffix}")
    assert table(tmp_path / f"out{suffix}") == table(tmp_path / f"whole{suffix}")
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(("row", "options", "again"), [("", {"max_new_tokens": 7}, 70), ("40 ", {}, 38)])
def test_nothing_is_taken_over_once_it_has_changed(
    model, asked, in_third_batch, tmp_path, row, options, again
):
    in_third_batch(interrupt)
    with pytest.raises(KeyboardInterrupt):
        lorakit.predict(model, saved(tmp_path / "in.csv", numbered(70)), output="out.csv")
    saved(tmp_path / "in.csv", numbered(70).replace(row, row * 2))
    lorakit.predict(model, "in.csv", output="out.csv", **options)
    assert len(asked) == 64 + again


@pytest.mark.parametrize("name", ["in.csv", "out.csv"])
def test_a_file_that_is_saved_meanwhile_is_not_mixed_in_or_replaced(model, in_third_batch, tmp_path, name):
    in_third_batch(lambda: saved(tmp_path / name, numbered(71)))
    with pytest.raises(RunError, match="changed meanwhile"):
        lorakit.predict(model, saved(tmp_path / "in.csv", numbered(70)), output="out.csv")
    assert {file.read_text() for file in tmp_path.glob("out.csv")} <= {numbered(71)}


KILLED = """
import os, signal, sys
from lorakit.cli import main
from lorakit.inference.predict import Journal

keep = Journal.keep
Journal.keep = lambda self, new: os.kill(os.getpid(), signal.SIGKILL) if self.row_count else keep(self, new)
main(sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGKILL.")
def test_a_killed_command_goes_on_and_leaves_nothing(sorter, asked, tmp_path):
    file = saved(tmp_path / "in.csv", numbered(300))
    command = ["predict", str(sorter.output), str(file), "--output", str(tmp_path / "out.xlsx")]
    assert subprocess.run([sys.executable, "-c", KILLED, *command]).returncode == -signal.SIGKILL
    assert not (tmp_path / "out.xlsx").exists()
    assert main(command) == 0
    assert (len(asked), len(table(tmp_path / "out.xlsx")), len(list(tmp_path.iterdir()))) == (
        300 - 256,
        301,
        2,
    )


@pytest.mark.parametrize("suffix", [*FORMATS, ".out"])
def test_generate_writes_by_extension_and_keeps_an_empty_cell(model, tmp_path, suffix):
    file = saved(tmp_path / "in.csv", "prompt,reasoning,completion\n11 fox fox,so,fox\n,,\n12 dog dog,,\n")
    assert lorakit.generate(model, prompts=file, output=f"out{suffix}").texts == ["fox", "", "dog"]
    written = (tmp_path / f"out{suffix}").rename(f"new{suffix.replace('.out', '.jsonl')}")
    rows = [[cell or "" for cell in row[:2]] for row in table(written)]
    assert rows == [["prompt", "prediction"], ["11 fox fox", "fox"], ["", ""], ["12 dog dog", "dog"]]


def test_generate_keeps_what_was_answered_before_ctrl_c(model, tmp_path, monkeypatch):
    monkeypatch.setattr("lorakit.console.Progress.update", lambda self, done: done == 2 and interrupt())
    with pytest.raises(KeyboardInterrupt):
        lorakit.generate(model, prompts=["11 fox fox", "12 dog dog", "13 fox fox"], output="out.csv")
    assert [row[1] for row in table(tmp_path / "out.csv")] == ["prediction", "fox", "dog"]
