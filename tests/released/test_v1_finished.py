import shutil
from pathlib import Path

import pytest

import lorakit
from tests.runs import metrics

FIXTURE = Path(__file__).parents[1] / "fixtures/v1"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The adapter names its base as ./base, so that the fixture can lie anywhere."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "v1"))
    return Path("adapter")


def test_the_adapter_scores_as_it_did_and_merges(stored):
    recorded = metrics(stored, "eval_loss")[-1]
    assert lorakit.evaluate(stored, "held-out.txt").loss == pytest.approx(recorded, abs=1e-4)
    assert lorakit.merge(stored).max_logit_difference < 1e-4


def test_the_recipe_finds_its_run_finished_and_goes_on_from_the_checkpoint(stored):
    losses = metrics(stored, "loss")
    assert lorakit.fit("recipe.yaml").steps == 4
    assert lorakit.fit("recipe.yaml", train={"max_steps": 6}).steps == 6
    assert metrics(stored, "loss")[:4] == losses
