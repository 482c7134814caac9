import json

import pytest

import lorakit
from lorakit import UserError
from lorakit.cli import main
from lorakit.data.template import without_reasoning
from tests.inference.test_metrics import RIGHT, SAID, score
from tests.runs import lines


def test_reasoning_is_no_part_of_an_answer():
    assert list(map(without_reasoning, ["<think>a</think>\n b", "<think>a", " b "])) == ["b", "", "b"]


def test_labels_are_scored_unasked_and_eval_agrees(sorter, capsys):
    result = sorter.result
    assert result.base_scores == {"exact_match": 0} and result.scores["exact_match"] > 0.8
    assert lorakit.evaluate(sorter.output).scores == result.scores
    assert lorakit.evaluate(sorter.output, metrics=[]).scores == {}
    assert main(["eval", str(sorter.output)]) == 0
    assert "base accuracy" in capsys.readouterr().out


def test_rows_that_share_a_prompt_are_its_references(sorter, tmp_path, capsys):
    rows = [
        {"prompt": prompt, "completion": each}
        for prompt, own in zip(SAID, RIGHT, strict=True)
        for each in own
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = [
        "--data",
        tmp_path / "a.jsonl",
        "--metrics",
        "chrf,bleu",
        "--predictions",
        tmp_path / "out.jsonl",
    ]
    assert main(["eval", str(sorter.output), *map(str, flags), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    written = list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines()))
    assert [(each["prompt"], each["references"]) for each in written] == list(zip(SAID, RIGHT, strict=True))
    predictions = [each["prediction"] for each in written]
    assert predictions == lorakit.generate(sorter.output, prompts=SAID, temperature=0).texts
    assert result["scores"]["chrf"] == pytest.approx(score("chrf", predictions, RIGHT))
    assert result["base_scores"].keys() == {"chrf", "bleu"}
    assert "tok:13a" in result["score_settings"]["bleu"]


def test_what_cannot_be_scored_is_refused_before_training(work):
    with pytest.raises(UserError, match=r"blue is not a metric\. Did you mean bleu"):
        lorakit.evaluate("no-such-model", metrics=["blue"])
    with pytest.raises(UserError, match="Scores need prompts with answers"):
        work.fit(report={"metrics": ["bleu"]})
    rows = [{"prompt": line, "completion": line} for line in lines()]
    with pytest.raises(UserError, match="Scores need held-out data"):
        work.fit(data={"train": rows, "format": "pairs", "eval_fraction": 0}, report={"metrics": ["bleu"]})
    assert not work.output.exists()
