"""Runs give the values that 870beae gave. A step holds one example, so its tokens and loss show the order."""

import json
import shutil
from pathlib import Path

import pytest

import lorakit
from tests.runs import metrics

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
UNBROKEN = json.loads((FIXTURES / "v1-stopped/unbroken.json").read_bytes())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1-stopped", tmp_path / "copy"))
    for model in ("base", "instruct"):
        shutil.copytree(FIXTURES / "v1/base", model)
    shutil.copy("chat_template.jinja", "instruct")


def assert_as_released(output, released):
    assert (
        json.loads(Path(output, "lorakit.json").read_bytes())["data_fingerprint"] == released["fingerprint"]
    )
    assert metrics(output, "tokens") == released["tokens"]
    assert metrics(output, "loss") == pytest.approx(released["loss"], abs=2e-4)
    assert metrics(output, "eval_loss") == pytest.approx(released["eval_loss"], abs=2e-4)


@pytest.mark.parametrize("name", ["text", "lines", "pairs", "people"])
def test_a_new_run_has_the_released_split_order_and_fingerprint(name, monkeypatch):
    monkeypatch.setattr("lorakit.training.defaults.rows_together", lambda data: 1)  # All that has changed.
    seen = lorakit.preview(f"{name}.yaml")
    assert seen.format == UNBROKEN[name]["format"]
    assert [seen.examples, seen.tokens, seen.eval_examples, seen.eval_tokens] == UNBROKEN[name]["split"]
    assert_as_released(lorakit.fit(f"{name}.yaml", output="new").output, UNBROKEN[name])


def test_tokens_that_cannot_be_made_again_are_not_blamed_on_the_data_alone():
    with pytest.raises(lorakit.UserError, match=r"kept no tokens.*the release that began it"):
        lorakit.fit("lines.yaml", data={"eval_fraction": 0.5})


@pytest.mark.parametrize("name", UNBROKEN)
def test_a_stopped_run_resumes_and_ends_as_it_would_have(name):
    first_steps = metrics(name, "seconds")
    result = lorakit.fit(f"{name}.yaml")
    assert len(first_steps) == 3 and metrics(name, "seconds")[:3] == first_steps
    assert_as_released(name, UNBROKEN[name])
    assert lorakit.evaluate(name).loss == pytest.approx(result.eval_loss, abs=1e-4)
    assert lorakit.fit(f"{name}.yaml") == result
