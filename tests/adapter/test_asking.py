"""An adapter knows how it is asked, and so does all that is made from it."""

import json
import re
import shutil
from pathlib import Path

import gguf
import pytest
from transformers import AutoModelForCausalLM, GenerationConfig

import lorakit
from lorakit import UserError
from lorakit.data.schema import violation
from tests.runs import Workspace, metrics, stop_in_step


def saved(folder, name="lorakit.json"):
    content = json.loads(Path(folder, name).read_bytes())
    return content.get("answers", content) if name == "lorakit.json" else content


def edit(folder, **answers):
    file = Path(folder, "lorakit.json")
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"answers": saved(folder) | answers}))


def with_pairs(folder, model, answers, prompts=None):
    work = Workspace(folder, model)
    work.data = folder / "pairs.jsonl"
    rows = zip(prompts or [f"row {n}" for n in range(len(answers))], answers, strict=True)
    work.write([json.dumps({"prompt": prompt, "completion": answer}) for prompt, answer in rows])
    recipe = json.loads(work.recipe.read_text()) | {"data": {"train": work.data.name, "eval_fraction": 0}}
    recipe["train"] |= {"max_steps": 2, "save_epochs": None}
    work.recipe.write_text(json.dumps(recipe))
    return work


@pytest.mark.slow
def test_long_and_repetitive_answers_come_out_whole_whatever_the_base_prefers(
    tmp_path, save_random_model, monkeypatch, capsys
):
    base = save_random_model(
        "llama",
        num_hidden_layers=2,
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=2,
        initializer_range=0.15,
    )
    GenerationConfig(no_repeat_ngram_size=2, repetition_penalty=5.0, do_sample=True, top_k=3).save_pretrained(
        base
    )
    answer = "la " * 5 + "".join(map(str, range(10, 140))) + "."
    wait = " the train is late" * 20
    rows = {"sing": answer, f"fox{wait}?": "fox", f"dog{wait}?": "dog"}
    work = with_pairs(tmp_path, base, [*rows.values()], [*rows])
    adapter = work.fit(train={"max_steps": 200}, lora={"rank": 16}).output
    assert [lorakit.generate(adapter, prompt).texts[0] for prompt in rows] == [*rows.values()]

    merged = lorakit.merge(adapter).output
    model, tokenizer = lorakit.load(adapter, device="cpu")
    inputs = tokenizer("sing\n", return_tensors="pt")
    for loaded in (model, AutoModelForCausalLM.from_pretrained(merged)):
        assert tokenizer.decode(loaded.generate(**inputs)[0], skip_special_tokens=True) == f"sing\n{answer}"
    monkeypatch.chdir(adapter)
    code = re.findall(r"```python\n(.*?)```", Path("README.md").read_text("utf-8"), re.DOTALL)[0]
    exec(code.replace("Hello", "sing"), {})
    assert answer in capsys.readouterr().out
    modelfile = Path(lorakit.merge(merged, format="gguf").output, "Modelfile")
    limit = re.search(r"num_predict (\d+)", modelfile.read_text("utf-8"))
    assert int(limit[1]) > len(tokenizer(answer).input_ids) > 256


def test_exports_of_a_classifier_are_greedy_and_have_its_labels(sorter, tmp_path):
    adapter = shutil.copytree(sorter.output, tmp_path / "adapter")
    edit(adapter, calibration=[0.5, 1.0])
    merged, file = lorakit.merge(adapter).output, lorakit.merge(adapter, format="gguf").output
    for folder in (adapter, merged, file, lorakit.share(merged).output):
        assert saved(folder, "labels.json") == ["dog", "fox"] and saved(folder) == saved(adapter)
    assert "one of 2 labels in `labels.json`" in Path(merged, "README.md").read_text("utf-8")
    for config in (GenerationConfig.from_pretrained(merged), lorakit.load(adapter)[0].generation_config):
        assert (config.do_sample, config.max_new_tokens) == (False, saved(adapter)["max_tokens"])
    assert "top_k 0\nPARAMETER temperature 0\n" in Path(file, "Modelfile").read_text("utf-8")
    assert gguf.GGUFReader(Path(file, "model.gguf")).fields["general.sampling.temp"].contents() == 0


def test_a_model_of_lines_is_sampled(trained):
    config = lorakit.load(trained.output)[0].generation_config
    assert (config.do_sample, config.temperature, config.top_p, config.top_k) == (True, 0.8, 0.95, 0)


@pytest.mark.slow
def test_the_keys_change_a_stopped_or_finished_run_without_training(tmp_path, tiny):
    work = with_pairs(tmp_path, tiny, ['{"x-a": 1}', '{"x-a": 2}'] * 3)
    stop_in_step(work, 1)
    work.fit(data={"answers": "labels"})
    steps = metrics(work.output, "seconds")
    assert len(saved(work.output, "labels.json")) == 2
    work.fit()
    assert [*saved(work.output, "schema.json")["properties"]] == ["x-a"]
    assert not (work.output / "labels.json").exists()
    for schema in ({"type": "object"}, {"type": "object", "required": ["x-a"]}):
        (tmp_path / "own.json").write_text(json.dumps(schema))
        work.fit(data={"schema": tmp_path / "own.json"})
        assert saved(work.output, "schema.json") == schema
    with pytest.raises(UserError, match="line 1: the answer does not meet"):
        (tmp_path / "own.json").write_text('{"type": "array"}')
        work.fit(data={"schema": tmp_path / "own.json"})
    assert metrics(work.output, "seconds") == steps


def test_further_training_and_mixing_keep_earlier_labels(sorter, trained, tmp_path):
    work = with_pairs(tmp_path, str(sorter.output), ["cat", "cat", "cat", "fox"])
    further = work.fit().output
    assert saved(further)["labels"] == ["cat", "dog", "fox"]
    both = lorakit.mix([sorter.output, further], output=tmp_path / "both").output
    assert saved(both)["labels"] == ["cat", "dog", "fox"] and saved(both)["calibration"] is None
    assert saved(lorakit.mix([further, trained.output], output=tmp_path / "free").output)["kind"] == "text"

    work = with_pairs(tmp_path, further, ["[1]", "[2]"])
    assert lorakit.preview(work.recipe).answers.startswith("free text")


@pytest.mark.slow
def test_further_training_keeps_the_earlier_schema(tmp_path, tiny):
    first = with_pairs(tmp_path, tiny, ['{"a": 1}']).fit("first").output
    schema = saved(with_pairs(tmp_path, first, ['{"b":"c"}']).fit().output)["schema"]
    assert [violation(schema, text) is None for text in ('{"a": 5}', '{"b": "d"}', '{"a": "d"}')] == [
        True,
        True,
        False,
    ]
    assert schema["x-spelling"]["colon"] == [":", ": "]


@pytest.mark.slow
def test_private_words_reach_no_export_and_share_finds_values(tmp_path, tiny):
    work = with_pairs(tmp_path, tiny, ["ask Zorblax", "ann.lee@gmail.com"] * 3)
    adapter = work.fit(chat={"private_words": ["Zorblax"], "scrub": False}).output
    assert lorakit.generate(adapter, "row").texts[0] in ("ask Zorblax", "ann.lee@gmail.com")
    for folder in (adapter, lorakit.merge(adapter).output):
        assert not any(b"Zorblax" in file.read_bytes() for file in Path(folder).iterdir() if file.is_file())
    with pytest.raises(UserError, match=r"labels\.json holds the e-mail address from pairs\.jsonl, line 2"):
        lorakit.share(work.fit("plain").output)


def test_a_given_schema_is_scrubbed_as_the_answers_are(tmp_path, tiny):
    work = with_pairs(tmp_path, tiny, ['["Zorblax"]', '["other"]'])
    (tmp_path / "own.json").write_text('{"type": "array", "items": {"enum": ["Zorblax", "other"]}}')
    adapter = work.fit(chat={"private_words": ["Zorblax"]}, data={"schema": tmp_path / "own.json"}).output
    first, second = saved(adapter, "schema.json")["items"]["enum"]
    assert "Zorblax" not in first and second == "other"


DAMAGE = [
    {"labels": []},
    {"labels": [""]},
    {"labels": [*map(str, range(10_001))]},
    {"kind": "json"},
    {"max_tokens": 0},
    {"calibration": [float("nan"), 0]},
    {"kind": "json", "labels": [], "schema": {"a": json.loads("[" * 400 + "]" * 400)}},
]


@pytest.mark.parametrize("answers", DAMAGE)
def test_answers_that_make_no_sense_are_refused(sorter, tmp_path, answers):
    adapter = shutil.copytree(sorter.output, tmp_path / "adapter", ignore=shutil.ignore_patterns("run"))
    edit(adapter, **answers)
    with pytest.raises(UserError, match=r"lorakit\.json: cannot read the manifest"):
        lorakit.load(adapter)
