import json
from itertools import zip_longest

import numpy as np
import pytest
import sacrebleu

import lorakit
from lorakit import UserError
from lorakit.cli import main
from lorakit.evaluation.scores import interval, scorer_for
from lorakit.evaluation.task import without_reasoning
from tests.runs import lines

SAID = ["the fox jumps over the dog", "a train is late", "hello"]
RIGHT = [
    ["the fox jumps over the lazy dog", "a fox jumps"],
    ["the train is late again"],
    ["hello", "hi", "hey"],
]


def score(name, predictions, references):
    return scorer_for(name, predictions, references).score(np.arange(len(predictions)))


@pytest.mark.parametrize(
    ("name", "predictions", "references", "expected"),
    [
        ("exact_match", ["a", "B", "c", "d."], [["a"], ["b"], ["x", "c"], ["d"]], 0.5),
        ("f1_macro", ["a", "a", "b", "junk"], [["a"], ["b"], ["b"], ["b"]], (2 / 3 + 1 / 2) / 2),
        ("rouge_l", ["один два три", "x"], [["один три"], ["y", "x"]], 0.9),
        ("valid_json", ['{"a": 1}', "{'a': 1}", "NaN", "[1] and"], [[""]] * 4, 0.25),
        ("bleu", SAID, RIGHT, sacrebleu.corpus_bleu(SAID, list(zip_longest(*RIGHT))).score),
        ("chrf", SAID, RIGHT, sacrebleu.corpus_chrf(SAID, list(zip_longest(*RIGHT))).score),
    ],
)
def test_a_metric_gives_the_known_value(name, predictions, references, expected):
    assert score(name, predictions, references) == pytest.approx(expected) and expected > 0


def test_few_prompts_give_a_wide_interval_even_if_all_are_right():
    def ends(right, count):
        return interval(
            scorer_for("exact_match", ["a"] * right + ["b"] * (count - right), [["a"]] * count), count
        )

    assert ends(24, 24) == pytest.approx([0.88, 1], abs=0.01)
    assert ends(12, 24) == pytest.approx([0.3, 0.7], abs=0.03)
    assert ends(500, 1000) == pytest.approx([0.47, 0.53], abs=0.005)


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
