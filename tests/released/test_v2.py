"""What 72d5ac1 stored opens and resumes. A step holds one example, so its tokens and loss show the order."""

import json
import re
import shutil
import zlib
from pathlib import Path

import pytest

import lorakit
from tests.runs import metrics, weights

FIXTURE = Path(__file__).parents[1] / "fixtures/v2"
UNBROKEN = json.loads((FIXTURE / "unbroken.json").read_bytes())
EXPORTED = json.loads((FIXTURE / "exports/greedy.json").read_bytes())
QUICK = ("lines-scrub", "instruct-tools", "version-1", "people", "dpo-further")
RUNS = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in UNBROKEN]


def relocate(folder):
    """As if the release had written the files here: in place of /fixture, with the checksums that follow."""
    checksums = {}
    # A manifest has the checksums of the model's files, and a checkpoint has that of its manifest.
    last = {"lorakit.json": 1, "checksums.json": 2}
    files = [file for pattern in ("*.json", "README.md") for file in folder.rglob(pattern)]
    for file in sorted(files, key=lambda file: last.get(file.name, 0)):
        old = file.read_bytes()
        new = old.replace(b"/fixture", folder.as_posix().encode())
        if file.name in last:
            new = re.sub(rb"\d+", lambda number: checksums.get(number[0], number[0]), new)
        if new != old:
            file.write_bytes(new)
            checksums[b"%d" % zlib.crc32(old)] = b"%d" % zlib.crc32(new)


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """One for all tests. Each writes only to the run that it is about, or to a new folder."""
    folder = shutil.copytree(FIXTURE, tmp_path_factory.mktemp("released").resolve() / "v2")
    relocate(folder)
    return folder


@pytest.fixture(autouse=True)
def in_the_copy_with_an_empty_cache(copy, tmp_path, monkeypatch):
    monkeypatch.chdir(copy)
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "cache"))


def greedy(model):
    """The penalty keeps a barely trained model from repeating one token, whatever the prompt."""
    return lorakit.generate(model, "the train", temperature=0, max_new_tokens=8, repetition_penalty=3).texts[
        0
    ]


def assert_as_released(output, name):
    # Each CPU rounds int8's activations in its own way.
    released, tolerance = UNBROKEN[name], 0.05 if name == "int8" else 1e-3
    assert metrics(output, "tokens") == released["tokens"]
    assert metrics(output, "loss") == pytest.approx(released["loss"], abs=tolerance)
    assert metrics(output, "eval_loss") == pytest.approx(released["eval_loss"], abs=tolerance)
    assert lorakit.evaluate(output).loss == pytest.approx(released["evaluated"]["loss"], abs=tolerance)


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_resumes_and_ends_as_it_would_have(name):
    output = f"stopped/{name}"
    first_steps = metrics(output, "seconds")
    result = lorakit.fit(f"{name}.yaml", output=output)
    assert len(first_steps) == 3 and metrics(output, "seconds")[:3] == first_steps
    assert_as_released(output, name)
    assert lorakit.fit(f"{name}.yaml", output=output) == result
    assert json.loads(Path(output, "lorakit.json").read_bytes())["answers"]["is_found"]


def test_a_run_that_was_stopped_while_it_replaced_another_resumes():
    events = Path("stopped/replacing/run.new/metrics.jsonl").read_bytes().splitlines()
    first_steps = [event["seconds"] for event in map(json.loads, events) if "seconds" in event]
    assert greedy("stopped/replacing") == UNBROKEN["lines"]["greedy"]
    lorakit.fit("pairs.yaml", output="stopped/replacing", overwrite=True)
    assert metrics("stopped/replacing", "seconds")[:3] == first_steps
    assert_as_released("stopped/replacing", "pairs")


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_scores_and_answers_as_it_did_and_is_not_trained_again(name):
    output, released = f"finished/{name}", UNBROKEN[name]["evaluated"]
    result = lorakit.evaluate(output)
    assert result.loss == pytest.approx(released["loss"], abs=1e-4)
    assert result.tokens == released["tokens"] or "dpo" in name  # It counted the rejected answers too.
    assert {key: result.scores[key] for key in released["scores"]} == pytest.approx(
        released["scores"], abs=1e-3
    )
    assert greedy(output) == UNBROKEN[name]["greedy"]
    steps = metrics(output, "seconds")
    assert lorakit.fit(f"{name}.yaml").steps == 8
    assert metrics(output, "seconds") == steps


def test_a_finished_run_goes_on_from_its_checkpoint(tmp_path):
    output = shutil.copytree("finished/muon", tmp_path / "muon")
    steps = metrics(output, "seconds")
    assert lorakit.fit("muon.yaml", output=output, train={"max_steps": 10}).steps == 10
    assert metrics(output, "seconds")[:8] == steps


def test_a_finished_run_learns_how_it_is_asked_without_training(tmp_path):
    output = shutil.copytree("finished/pairs", tmp_path / "pairs")
    lorakit.fit("pairs.yaml", output=output, data={"answers": "labels"})
    assert json.loads((output / "labels.json").read_bytes())
    assert metrics(output, "seconds") == metrics("finished/pairs", "seconds")


def test_finished_runs_are_compared():
    result = lorakit.compare(["finished/lines", "finished/muon"])
    assert Path(result.best).name == "muon"
    assert result.runs[1].settings["train.optimizer"] == "muon"


@pytest.mark.parametrize("name", ["pairs-template", "instruct-tools", "people", "further"])
def test_a_finished_run_is_merged(name, tmp_path):
    merged = lorakit.merge(f"finished/{name}", output=tmp_path / "merged")
    assert greedy(merged.output) == UNBROKEN[name]["greedy"]


@pytest.mark.parametrize("name", ["lines-scrub", "people"])
def test_a_finished_run_is_shared(name, tmp_path):
    shared = lorakit.share(f"finished/{name}", output=tmp_path / "shared")
    assert shared.findings == []
    assert weights(shared.output).keys() == weights(f"finished/{name}").keys()
    if name == "lines-scrub":  # It learned its addresses, although the recipe says chat.scrub.
        assert shared.probed > 0


@pytest.mark.parametrize("name", EXPORTED)
def test_an_export_answers_as_it_did(name):
    assert greedy(f"exports/{name}") == EXPORTED[name]


@pytest.mark.parametrize("name", ["merged-people", "gguf-pairs", "gguf-tools"])
def test_an_export_is_shared_on_the_machine_that_made_it(name, tmp_path):
    shutil.copytree("origins", tmp_path / "cache/origins")
    shared = lorakit.share(f"exports/{name}", output=tmp_path / "shared")
    assert shared.findings == [] and shared.probed is not None
