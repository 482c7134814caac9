import csv
import json

import pytest

import lorakit
from lorakit import UserError
from lorakit.cli import main
from lorakit.data.template import without_reasoning
from lorakit.inference.confidence import calibration_error
from tests.inference.test_metrics import RIGHT, SAID, score
from tests.runs import WORDS, lines


def test_reasoning_is_no_part_of_an_answer():
    assert list(map(without_reasoning, ["<think>a</think>\n b", "<think>a", " b "])) == ["b", "", "b"]


def test_labels_are_scored_unasked_and_eval_agrees(sorter, capsys):
    result = sorter.result
    assert result.base_scores["exact_match"] < 0.8 < result.scores["exact_match"]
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


def pairs(words, numbers, answer=str):
    return [{"prompt": f"{n} {word} {word}", "completion": answer(word)} for n in numbers for word in words]


def read(file):
    return list(map(json.loads, file.read_bytes().splitlines()))


def test_fit_stores_the_calibration_that_eval_uses(sorter, tmp_path):
    assert json.loads((sorter.output / "lorakit.json").read_bytes())["answers"]["calibration"] != [1, 0]
    result = lorakit.evaluate(sorter.output, predictions=tmp_path / "out.jsonl")
    written, at_the_end = read(tmp_path / "out.jsonl"), read(sorter.output / "run/answers.jsonl")
    confidences = [line["confidence"] for line in written]
    assert confidences == pytest.approx([line["confidence"] for line in at_the_end], abs=1e-4)
    assert result.calibration_error == calibration_error(confidences, [line["score"] for line in written])
    assert (result.invalid_answers, result.cut_answers) == (0, 0)
    # Twelve answers prove nothing, and clean data has no suspects.
    assert [level["threshold"] for level in result.coverage] == [None, None]
    assert (sorter.result.suspects, sorter.result.baseline_accuracy) == (0, 1)
    assert not (sorter.output / "run/suspects.csv").exists()


def test_free_answers_may_be_invalid_or_cut_and_beams_have_no_confidence(sorter):
    result = lorakit.evaluate(sorter.output, answers="text", max_new_tokens=1, base=False)
    assert result.invalid_answers == result.cut_answers == result.scored_prompts == 12
    assert (result.base_scores, result.base_perplexity) == ({}, None)
    result = lorakit.evaluate(sorter.output, num_beams=2, length_penalty=0.9, base=False)
    assert result.scores == sorter.result.scores and result.calibration_error is None


def test_unasked_the_base_gets_a_sample_and_the_model_is_scored_on_that_too(sorter, tmp_path):
    rows = pairs(["fox", "dog"], range(100, 190)) + pairs(["fox"], range(200, 230), lambda _: "dog")
    result = lorakit.evaluate(sorter.output, rows, predictions=tmp_path / "out.jsonl")
    written = read(tmp_path / "out.jsonl")
    sampled = [row for row, line in zip(rows, written, strict=True) if "base_prediction" in line]
    alone = lorakit.evaluate(sorter.output, sampled)
    assert (result.scored_prompts, result.base_prompts, result.base_examples) == (210, 50, 50)
    assert (result.sample_scores, result.base_scores) == (alone.scores, alone.base_scores)
    assert (result.sample_perplexity, result.base_perplexity) == pytest.approx(
        (alone.perplexity, alone.base_perplexity), rel=1e-4
    )
    assert result.to_text().count("on a sample of 50, where the model has") == 2
    whole = lorakit.evaluate(sorter.output, rows, base=True)
    assert (whole.base_prompts, whole.sample_scores, whole.sample_perplexity) == (210, {}, None)


@pytest.mark.parametrize("spelled", [list, json.dumps, str])
def test_a_list_in_one_row_is_several_references(sorter, spelled):
    listed = pairs(["fox", "dog"], range(50, 53), lambda word: spelled(["cat", word]))
    apart = [row | {"completion": text} for row in listed for text in ("cat", row["prompt"][-3:])]
    one, other = (lorakit.evaluate(sorter.output, rows, base=False) for rows in (listed, apart))
    assert (one.scores, one.loss) == (other.scores, other.loss) and one.scores["exact_match"] > 0.8


def test_json_is_scored_unasked_and_an_array_that_is_the_answer_stays_one(sorter, tmp_path):
    def call(word):
        return json.dumps([{"a": word}])

    rows = pairs(["fox", "dog"], range(10, 34), call)
    fitted = sorter.fit(tmp_path / "out", data={"train": rows}, train={"max_steps": 30})
    assert fitted.scores.keys() == {"json_match", "field_f1"} and fitted.suspects is None
    assert "[].a" in (tmp_path / "out/run/report.html").read_text("utf-8")
    new = pairs(["fox", "dog"], range(50, 53), lambda word: f'[{{"b":1,"a":"{word}"}}]')
    result = lorakit.evaluate(fitted.output, new, base=False, predictions=tmp_path / "out.jsonl")
    written = read(tmp_path / "out.jsonl")
    assert [line["references"] for line in written] == [[row["completion"]] for row in new]
    right = sum(line["prediction"] == call(line["prompt"][-3:]) for line in written)
    assert right and result.f1_by_key == {"[].b": 0, "[].a": right / 6}
    assert result.scores == {"json_match": 0, "field_f1": 2 * right / 18}


def test_many_labels_get_an_accuracy_a_readable_report_and_their_suspects(sorter, tmp_path):
    rows = [
        {"prompt": f"={WORDS[n]} {WORDS[k // 8]} {WORDS[k % 8].upper()} {n}", "completion": f" c{k}"}
        for k in range(64)
        for n in range(8, 11)
    ]
    rows = [row | {"prompt": f"{row['prompt']}{n}"} for row in rows for n in range(5)]
    swapped = {rows[n]["prompt"]: rows[n]["completion"] for n in range(0, len(rows), 97)}
    for n in range(0, len(rows), 97):
        rows[n]["completion"] = rows[n - 400]["completion"]
    result = sorter.fit(tmp_path, data={"train": rows}, train={"max_steps": 2})
    assert result.score_label("exact_match") == "accuracy" and result.invalid_answers == 0
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert "Most confused" in page and "Confusion matrix" not in page and "it beats this model" in page
    with (tmp_path / "run/suspects.csv").open(encoding="utf-8-sig") as file:
        listed = list(csv.DictReader(file))
    assert len(listed) == result.suspects > 2  # A model that has learned nothing confirms few.
    assert {row["prompt"].removeprefix("'") for row in listed} <= {*swapped}
    assert not any(row["prompt"].startswith("=") for row in listed)


def test_rows_that_the_model_has_learned_by_heart_are_still_suspects(sorter, tmp_path):
    def row(number, word, label):
        text = "the lazy dog jumps over you" if word == "dog" else "a quick brown fox is late"
        return {"prompt": f"{text} {number}", "completion": label}

    rows = [row(n, word, word) for n in range(10, 40) for word in ("fox", "dog")] + [
        row("?!?!", "fox", "dog")
    ]
    data = {"train": rows, "eval": [row(7, "dog", "dog"), row(7, "fox", "fox"), row(8, "dog", "fox")]}
    sorter.fit(tmp_path, data=data, train={"max_steps": 80, "keep_best": False})
    assert lorakit.generate(tmp_path, rows[-1]["prompt"]).texts == ["dog"]
    with (tmp_path / "run/suspects.csv").open(encoding="utf-8-sig") as file:
        listed = [(row["prompt"][-2:], row["likelier_label"], row["split"]) for row in csv.DictReader(file)]
    assert listed == [(" 8", "dog", "held out"), ("?!", "fox", "train")]


def test_of_a_column_of_answers_all_are_references_unless_a_template_joins_them(sorter, tmp_path):
    def references(model):
        lorakit.evaluate(model, rows[:1], base=False, predictions=tmp_path / "out.jsonl")
        return read(tmp_path / "out.jsonl")[0]["references"]

    rows = [{"question": f"{n} fox fox", "answers": ["cat", "fox"]} for n in range(50, 54)]
    assert references(sorter.output) == ["cat", "fox"]
    data = {"train": rows, "completion_template": "{{ answers | join('+') }}"}
    assert references(sorter.fit(tmp_path / "out", data=data, train={"max_steps": 1}).output) == ["cat+fox"]
