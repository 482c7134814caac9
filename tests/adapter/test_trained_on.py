"""A run remembers what it was trained on: resuming, eval and further training never read the sources."""

import json
import shutil

import pytest
from datasets import Dataset, DatasetDict

import lorakit
from lorakit import UserError
from lorakit.cli import main
from tests.runs import assert_same_weights, lines, metrics, stop_in_step, weights


def pairs(numbers):
    return [{"prompt": f"{n} {['fox', 'dog'][n % 2]}", "completion": ["fox", "dog"][n % 2]} for n in numbers]


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def held_out_prompts(output):
    lorakit.evaluate(output, predictions=(file := output / "run/held-out.jsonl"))
    return {json.loads(line)["prompt"] for line in file.read_text().splitlines()}


def test_a_stopped_run_resumes_bit_for_bit_without_its_cache_and_its_sources(work, monkeypatch):
    work.fit("unbroken")
    stop_in_step(work, 2)
    monkeypatch.setenv("LORAKIT_CACHE", str(work.folder / "an empty cache"))
    copy = shutil.copytree(work.output, work.folder / "copy")
    work.fit(copy, data={"train": work.data.rename(work.folder / "renamed.txt")})
    assert_same_weights(copy, work.folder / "unbroken")
    work.fit()
    assert_same_weights(work.output, work.folder / "unbroken")
    assert metrics(work.output, "eval_loss") == metrics(work.folder / "unbroken", "eval_loss")


def test_a_changed_source_is_noticed_though_another_is_gone(work):
    (other := work.folder / "other.txt").write_text("hi there\n")
    data = {"train": [work.data, other]}
    stop_in_step(work, 2, data=data)
    other.unlink()
    work.write(lines(30))
    with pytest.raises(UserError, match=r"other\.txt"):
        work.fit(data=data)


def test_eval_measures_what_was_held_out_whatever_becomes_of_the_file(work, monkeypatch):
    trained = work.fit()
    monkeypatch.setenv("LORAKIT_CACHE", str(work.folder / "an empty cache"))
    work.write(lines(30))
    result = lorakit.evaluate(work.output)
    assert result.loss == pytest.approx(trained.eval_loss, abs=1e-5)
    assert (result.held_out, result.examples, result.seen_examples) == (True, 2, 0)

    shutil.rmtree(work.output / "run")
    with pytest.raises(UserError, match="--data FILE"):
        lorakit.evaluate(work.output)
    assert lorakit.evaluate(work.output, work.data).held_out is None


def test_eval_tells_seen_rows_from_unseen_ones(sorter, tmp_path, capsys):
    known = list(map(json.loads, sorter.data.read_text().splitlines()))
    # Nothing tells these answers, so only a score that counts the seen rows could be good.
    new = [{"prompt": f"{n} fox fox", "completion": "dog"} for n in range(50, 60)]
    file, answers = write_rows(tmp_path / "all.jsonl", [*known, *new]), tmp_path / "answers.jsonl"
    flags = ["--data", str(file), "--predictions", str(answers), "--metrics", "exact_match", "--json"]
    assert main(["eval", str(sorter.output), *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["held_out"], result["seen_examples"], result["examples"]) == (True, 36, 22)
    assert result["seen_scores"] == {"exact_match": 1} and result["scores"] == {"exact_match": 12 / 22}
    assert result["seen_loss"] < result["loss"]
    assert sum(json.loads(line)["seen"] for line in answers.read_text().splitlines()) == 36


def test_data_that_was_all_trained_on_is_not_called_held_out(work, capsys):
    work.fit(data={"eval_fraction": 0})
    capsys.readouterr()
    assert lorakit.evaluate(work.output, work.data).held_out is False
    assert main(["eval", str(work.output), "--data", str(work.data)]) == 0
    assert "held-out" not in "".join(capsys.readouterr()).lower()


def test_the_training_file_is_not_held_out_for_being_read_otherwise(work):
    file = write_rows(work.folder / "rows.jsonl", pairs(range(10)))
    work.fit(data={"train": file, "format": "pairs", "prompt_template": "Q: {{ prompt }}"})
    assert lorakit.evaluate(work.output, file, prompt_column="prompt").held_out is False


def test_a_seen_passage_is_found_wherever_the_text_is_cut(work):
    book, settings = lines(60), {"format": "text", "max_length": 64, "eval_fraction": 0}
    work.write(book)
    work.fit(data=settings, train={"max_steps": 1})
    work.write(["So", *book])
    assert lorakit.evaluate(work.output, work.data).held_out is False


@pytest.mark.parametrize("stored_as", ["files", "data set"])
def test_eval_takes_the_test_split(sorter, tmp_path, stored_as):
    splits = {"train": pairs(range(60, 67)), "test": pairs(range(70, 73))}
    if stored_as == "files":
        for name, rows in splits.items():
            write_rows(tmp_path / f"{name}.jsonl", rows)
    else:
        DatasetDict({name: Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(tmp_path)
    assert lorakit.evaluate(sorter.output, tmp_path).examples == 3
    assert lorakit.evaluate(sorter.output, tmp_path, split="train").examples == 7


def test_training_further_holds_out_only_rows_that_are_new_to_the_weights(tiny, tmp_path):
    def fit(count, start, output, seed):
        file = write_rows(tmp_path / "rows.jsonl", pairs(range(count)))
        train, data = {"max_steps": 1, "seed": seed, "precision": "fp32"}, {"eval_fraction": 0.25}
        settings = {"data": data, "train": train, "report": {"sample_tokens": 0, "metrics": []}}
        lorakit.fit(file, model={"name": start}, **settings, output=tmp_path / output)
        return held_out_prompts(tmp_path / output)

    first = fit(20, tiny, "first", 0)
    second = fit(40, tmp_path / "first", "second", 1)
    shutil.rmtree(tmp_path / "first")  # The second run has kept what the first saw.
    merged = lorakit.merge(tmp_path / "second").output
    third = fit(48, merged, "third", 2)
    assert (len(first), len(second), len(third)) == (5, 10, 12) and first < second < third
    assert all(int(prompt.split()[0]) >= 20 for prompt in second - first)
    assert all(int(prompt.split()[0]) >= 40 for prompt in third - second)


def test_a_run_that_ends_worse_keeps_the_model_before_its_first_step(work, save_random_model, capsys):
    even = save_random_model("gpt2", n_layer=1, n_embd=64, n_head=2)  # It finds all tokens equally likely.
    unrelated = {"model": {"name": even}, "data": {"eval": ["XYZQ!1234567890" * 5]}}
    result = work.fit(**unrelated)
    assert (result.helped, result.kept_step, result.perplexity) == (False, 0, result.base_perplexity)
    assert "Training did not help" in capsys.readouterr().err
    assert not any(tensor.any() for name, tensor in weights(work.output).items() if "lora_B" in name)
    assert lorakit.evaluate(work.output).loss == pytest.approx(result.eval_loss, abs=1e-5)
    assert work.fit(**unrelated) == result

    last = work.fit(**unrelated, train={"keep_best": False})
    assert (last.helped, last.kept_step) == (False, 4)
    assert work.fit("sound").helped is True
