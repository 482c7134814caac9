import json
import shutil
from pathlib import Path

import pytest

import lorakit
from lorakit import UserError
from lorakit.cli import main
from tests.display.test_report import NASTY, Page
from tests.evaluation.test_scores import pairs
from tests.runs import Workspace, lines


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny):
    work = Workspace(tmp_path_factory.mktemp("compare"), tiny)
    shown = {"prompts": [NASTY], "sample_tokens": 2}
    work.slow = work.fit("slow", train={"lr": 1e-4}, report=shown)
    work.fast = work.fit("fast", lora={"rank": 2}, report=shown)
    return work


def test_it_shows_what_differs_and_names_the_best(runs, tmp_path, capsys):
    names = [runs.slow.output, runs.fast.output]
    assert main(["compare", *names, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["best"] == runs.fast.output and runs.fast.eval_loss < runs.slow.eval_loss
    assert [(run["output"], run["eval_loss"], run["settings"]) for run in result["runs"]] == [
        (runs.slow.output, runs.slow.eval_loss, {"lora.rank": 8, "train.lr": 1e-4}),
        (runs.fast.output, runs.fast.eval_loss, {"lora.rank": 2, "train.lr": 0.01}),
    ]
    for _ in range(2):
        assert main(["compare", *names, "--output", str(tmp_path / "page.html")]) == 0
    assert ["train.lr", "0.0001", "0.01"] in map(str.split, capsys.readouterr().out.splitlines())
    page = Page(tmp_path / "page.html")
    assert "fast is best" in page.text and "<script>alert(1)" in page.text
    assert page.tags.count("polyline") == 4 and "script" not in page.tags


def test_only_runs_with_the_same_held_out_data_are_ranked(runs):
    other = runs.fit("seed", train={"seed": 1})
    result = lorakit.compare([runs.slow.output, other.output])
    assert (
        result.best is None
        and "held out on different data, or on none, and cannot be ranked" in result.verdict
    )

    held_out = {"eval": lines(30)[-5:]}
    little, much = (runs.fit(f"n{n}", data={"train": lines(n), **held_out}) for n in (4, 12))
    assert (
        lorakit.compare([little.output, much.output]).best
        == min(little, much, key=lambda r: r.eval_loss).output
    )


def test_other_tokenizers_are_ranked_by_their_score(sorter, tiny_llama, tmp_path):
    other = sorter.fit(tmp_path / "llama", model={"name": tiny_llama}, train={"max_steps": 1})
    result = lorakit.compare([other.output, sorter.output], output=tmp_path / "page.html")
    assert (result.best, result.ranked_by) == (str(sorter.output), "exact_match")
    assert "Expected" in Page(tmp_path / "page.html").text


def test_runs_of_the_first_release_are_compared(tmp_path):
    released = Path(__file__).parents[1] / "fixtures/v1/adapter"
    copies = [shutil.copytree(released, tmp_path / name) for name in "ab"]
    result = lorakit.compare(copies, output=tmp_path / "page.html")
    assert result.ranked_by == "eval_loss" and result.runs[0].settings == {}


def test_mistakes_are_named_and_no_other_file_is_replaced(runs, tiny):
    good = runs.slow.output
    for names, message in [
        ([good, good + "/"], "two different"),
        ([good, tiny], "not the output"),
        ([good, "x"], "not the output"),
    ]:
        with pytest.raises(UserError, match=message):
            lorakit.compare(names)
    with pytest.raises(UserError, match="exists already"):
        lorakit.compare([good, runs.fast.output], output=Path(good, "run/report.html"))


def test_with_data_both_answer_the_same_unseen_rows_and_chance_is_no_gain(sorter, tmp_path, capsys):
    old = sorter.fit(tmp_path / "old", train={"max_steps": 1, "lr": 1e-6}).output
    rows = pairs(["fox", "dog"], range(20, 64))
    new_rows = [row for row in rows if row["prompt"] not in sorter.data.read_text()]
    result = lorakit.compare([old, sorter.output], data=new_rows, output=tmp_path / "page.html")
    scores = [lorakit.evaluate(name, new_rows, base=False).scores for name in (old, sorter.output)]
    assert [run.scores for run in result.runs] == scores and result.best == str(sorter.output)
    gain = round(60 * (scores[1]["exact_match"] - scores[0]["exact_match"]))
    assert [(c.name, c.gained - c.lost, c.is_clear) for c in result.changes] == [
        ("dog", gain, True),
        ("fox", gain, True),
    ]
    assert "better in" in result.to_text() and "better in" in Page(tmp_path / "page.html").text

    few = lorakit.compare([sorter.output, old], data=rows[:20] + new_rows[:2])
    assert few.best is None and "no more than chance" in few.verdict
    assert not any(change.is_clear for change in few.changes)
    assert "left out, as a model was trained on them" in capsys.readouterr().err
