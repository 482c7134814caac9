"""An objective is a class and a line in recipe.py."""

import dataclasses
import math

import pytest

from lorakit.errors import UserError
from lorakit.recipe import OBJECTIVES
from lorakit.recipe_file import load_recipe
from lorakit.training.fit import fit
from lorakit.training.objectives import Objective
from tests.runs import assert_same_weights, metrics


class MeanOfExamples(Objective):
    def loss(self, logprobs, batch):
        return -sum(each.mean() for each in logprobs)

    def count(self, batch):
        return int((batch["position_ids"] == 0).sum())


def fit_with(work, section, output="out", train=None, **keys):
    """The recipe's choices are fixed when it is imported, so these are put in after it is checked."""
    recipe = load_recipe(work.recipe, {"output": work.folder / output, "train": train or {}})
    recipe = dataclasses.replace(recipe, **{section: dataclasses.replace(getattr(recipe, section), **keys)})
    return fit(recipe, overwrite=False, dry_run=False, began=0)


def test_a_new_objective_trains_evaluates_and_is_part_of_the_runs_identity(work, monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "means", f"{__name__}:MeanOfExamples")
    usual, result = work.fit("usual"), fit_with(work, "train", objective="means")
    assert result.base_perplexity == pytest.approx(usual.base_perplexity)
    assert metrics(work.output, "eval_loss")[0] != pytest.approx(math.log(result.base_perplexity), abs=1e-3)
    fit_with(work, "train", "cut", objective="means", micro_batch_size=1)
    assert_same_weights(work.output, work.folder / "cut", tolerance=1e-3)
    with pytest.raises(UserError, match=r"train\.objective was means and is now sft"):
        work.fit()
