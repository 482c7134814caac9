"""lorakit as a library: callbacks, collators, loaded models and notebooks."""

import json
import re
import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from datasets import Dataset
from nbclient import NotebookClient
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    EarlyStoppingCallback,
    TrainerCallback,
)

import lorakit
from lorakit import PaddingCollator, UserError
from lorakit.adapter.open import SavedModel
from tests.models import needs_int8
from tests.runs import Workspace, assert_same_weights, checkpoints, metrics

NOTEBOOK = Path(__file__).parents[2] / "examples/classify.ipynb"
GREEDY = {"temperature": 0, "max_new_tokens": 5}


class Recorder(TrainerCallback):
    def __init__(self, stop_at=None):
        self.stop_at, self.losses, self.evaluated = stop_at, [], []

    def on_log(self, args, state, control, logs, **_):
        self.losses += [logs["loss"]] if "loss" in logs else []

    def on_evaluate(self, args, state, control, metrics, **_):
        self.evaluated.append(metrics["eval_loss"])

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == self.stop_at


@pytest.fixture(scope="module")
def plain(tmp_path_factory, tiny):
    return Workspace(tmp_path_factory.mktemp("plain"), tiny).fit()


def test_a_callback_sees_the_run_and_leaves_it_as_it_was(work, plain):
    work.fit(callbacks=[recorder := Recorder(), TrainerCallback])
    assert recorder.losses == metrics(work.output, "loss")
    assert recorder.evaluated == metrics(work.output, "eval_loss")[1:]
    assert_same_weights(work.output, plain.output)


def test_a_callback_can_end_the_run_with_a_result(work):
    result = work.fit(callbacks=[Recorder(stop_at=2)])
    assert (result.steps, result.kept_step, checkpoints(work.output)) == (2, 2, [2])
    impatient = EarlyStoppingCallback(early_stopping_threshold=100)
    assert work.fit("early", train={"max_steps": 30, "eval_steps": 1}, callbacks=[impatient]).steps == 2


def test_stock_collators_train_the_same_as_ours(work, plain, tokenizer):
    tokenizer.pad_token = tokenizer.eos_token
    for n, collator in enumerate(
        [PaddingCollator(tokenizer), DataCollatorForSeq2Seq(tokenizer), DataCollatorWithFlattening()]
    ):
        assert_same_weights(work.fit(f"out{n}", data_collator=collator).output, plain.output)


def test_a_collator_that_changes_the_labels_is_reported_and_part_of_the_run(work, plain, tokenizer, capsys):
    tokenizer.pad_token = tokenizer.eos_token
    result = work.fit(data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False))
    assert "the model will not learn to stop" in capsys.readouterr().err
    assert result.base_perplexity != pytest.approx(plain.base_perplexity, rel=1e-3)
    with pytest.raises(UserError, match="data_collator gives other ids or labels"):
        work.fit(train={"max_steps": 6})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: {"input_ids": batch["input_ids"]}, "must return a dict with input_ids and labels"),
        (lambda batch: batch | {"labels": batch["input_ids"]}, "puts labels on padding"),
        (lambda batch: batch | {"labels": batch["labels"].roll(-1)}, "shifts its labels"),
        (lambda batch: batch | {"labels": batch["labels"].clamp(max=-100)}, "leaves nothing to learn"),
        (lambda batch: batch | {"weights": batch["labels"]}, "returns weights, which would have no effect"),
        (lambda batch: {key: batch[key] for key in ("input_ids", "labels")}, "where its padding is"),
        (lambda batch: 1 / 0, "failed .ZeroDivisionError"),
    ],
)
def test_a_collator_that_would_train_the_wrong_thing_is_refused(work, tokenizer, change, message):
    with pytest.raises(UserError, match=message):
        work.fit(data_collator=lambda examples: change(PaddingCollator(tokenizer)(examples)))
    assert not work.output.exists()


def test_a_loaded_model_is_prompted_again_without_loading(sorter, monkeypatch):
    frame = pd.read_json(sorter.data, lines=True)[:4]
    expected = lorakit.generate(sorter.output, prompts=list(frame["prompt"]), **GREEDY).texts
    loaded = lorakit.load(sorter.output)
    monkeypatch.delattr(SavedModel, "load")
    for rows in (frame, frame["prompt"], frame.to_dict("records"), Dataset.from_pandas(frame)):
        assert lorakit.generate(loaded, prompts=rows, **GREEDY).texts == expected
    assert lorakit.chat(loaded, lines=[frame["prompt"][0]], **GREEDY).messages[-1].text == expected[0]
    with pytest.raises(UserError, match="scale cannot change a model that is loaded"):
        lorakit.generate(loaded, "a", scale=0.5)


@needs_int8
def test_an_int8_base_gives_the_same_labels(sorter):
    texts = [
        lorakit.generate(sorter.output, prompts=sorter.data, quantize=each, **GREEDY).texts
        for each in ("none", "int8")
    ]
    assert texts[0] == texts[1] and len(set(texts[0])) == 2
    first = json.loads(sorter.data.read_text().splitlines()[0])["prompt"]
    assert (
        lorakit.chat(sorter.output, lines=[first], quantize="int8", **GREEDY).messages[-1].text == texts[0][0]
    )
    exact, rounded = (lorakit.evaluate(sorter.output, quantize=each) for each in ("none", "int8"))
    assert rounded.scores == exact.scores != {}


@pytest.mark.parametrize(
    "call",
    [
        lambda secret: lorakit.fit(pd.DataFrame({"a": [271828], "b": [271828]})),
        lambda secret: lorakit.fit([secret], callbacks=[secret]),
        lambda secret: lorakit.fit([secret], report={"metrics": ["blue"]}),
        lambda secret: lorakit.evaluate("m", [secret], metrics=["blue"]),
        lambda secret: lorakit.generate([secret]),
    ],
)
def test_a_wrong_argument_prints_no_rows(call, tmp_path, tiny, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny, "openai-community/gpt2")
    with pytest.raises(UserError) as error:
        call("pin 271828")
    assert "271828" not in str(error.value) + "".join(capsys.readouterr())


@pytest.mark.slow
def test_the_notebook_runs_and_shows_only_its_own_output(save_random_model, tmp_path):
    model = save_random_model("gpt2", n_layer=1, n_embd=16, n_head=1)
    shutil.copytree(
        model, tmp_path / "examples/HuggingFaceTB/SmolLM2-135M-Instruct"
    )  # It goes before the Hub.
    shutil.copytree(NOTEBOOK.parents[1] / "recipes", tmp_path / "recipes")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    NotebookClient(notebook, timeout=240, resources={"metadata": {"path": tmp_path / "examples"}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(each.get("text", "") for each in outputs)
    assert not [each for each in outputs if each.get("name") == "stderr"]
    assert not re.search(r"\x1b|it/s|Warning", printed)
    pages = [each.data.get("text/html", "") for each in outputs if "data" in each]
    assert re.search(r"\r\|█+\| step (\d+)/\1 ", printed)
    assert any("accuracy" in page for page in pages)
