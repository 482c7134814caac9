"""What a run comes to when its keys are left unset, and how it keeps to its time."""

import json
import math
import shutil
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from transformers import TrainerCallback

import lorakit
from lorakit import UserError
from lorakit.system.hardware import clock
from lorakit.training import defaults, plan
from lorakit.training.collator import shuffled
from tests.models import needs_int8
from tests.runs import Workspace, assert_same_weights, lines, metrics, stop_in_step, weights


@pytest.fixture
def bare(tmp_path, tiny):
    """A recipe that names nothing but the model and the data: 40 lines."""
    work = Workspace(tmp_path, tiny)
    work.write(lines(40))
    recipe = {"model": {"name": tiny}, "data": {"train": "data.txt", "format": "lines"}}
    work.recipe.write_text(json.dumps(recipe | {"report": {"sample_tokens": 0}}))
    return work


@pytest.fixture(scope="module")
def wide(save_random_model):
    return save_random_model("gpt2", n_layer=1, n_embd=256, n_head=4, n_positions=64)


def identity(folder):
    return json.loads((folder / "lorakit.json").read_bytes())["run"]["identity"]


def at_a_minute_a_step(monkeypatch):
    monkeypatch.setattr(plan.Forecast, "seconds", lambda _, steps: 60.0 * steps)


def test_forty_rows_get_enough_steps_and_the_plan_says_what_was_chosen(bare, capsys):
    result = bare.fit()
    assert (result.steps, result.helped) == (108, True)
    said = " ".join(capsys.readouterr().err.split())
    assert "train.optimizer: muon, train.batch_size: 2, train.epochs: 6" in said
    assert " time about " in said
    assert len(metrics(bare.output, "eval_loss")) == 4


def test_a_recipe_that_names_a_rate_keeps_adamw_and_one_that_names_epochs_gets_them(bare, capsys):
    assert bare.fit(train={"lr": 1e-3, "epochs": 1}).steps == 18
    assert identity(bare.output)["train.optimizer"] == "adamw"
    assert "only 18 optimizer steps" in capsys.readouterr().err


def test_a_stopped_run_resumes_with_what_was_chosen_for_it(bare, monkeypatch):
    monkeypatch.setattr(defaults, "ENOUGH_STEPS", 20)
    unbroken = bare.fit("unbroken")
    stop_in_step(bare, 3)
    monkeypatch.setattr(defaults, "MOST_EXAMPLES", 3)
    monkeypatch.setattr(defaults, "EPOCHS", 1)
    monkeypatch.setattr("lorakit.model.lora.layer_kind", lambda _: "attn.c_attn")
    assert bare.fit().steps == unbroken.steps
    assert_same_weights(bare.output, bare.folder / "unbroken")
    bare.fit(overwrite=True)
    assert identity(bare.output)["train.batch_size"] != identity(bare.folder / "unbroken")["train.batch_size"]


@needs_int8
@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, "int8"), ({"precision": "fp32"}, "none"), ({"method": "full"}, "none")],
)
def test_a_wide_model_trains_in_int8_unless_that_goes_against_a_key(bare, wide, settings, expected):
    options = {"model": {"name": wide}, "train": {"max_steps": 2, **settings}}
    result = bare.fit(**options)
    assert identity(bare.output)["model.quantize"] == expected
    assert bare.fit(**options) == result


@needs_int8
def test_a_model_that_int8_does_not_suit_trains_in_floats(bare, wide, monkeypatch, capsys):
    from lorakit.fast import parity

    monkeypatch.setenv("LORAKIT_CACHE", str(bare.folder / "cache"))
    monkeypatch.setattr(parity, "_ROUNDED", parity._NEAR_EXACT)
    bare.fit(model={"name": wide}, train={"max_steps": 2})
    assert identity(bare.output)["model.quantize"] == "none"
    assert "Training in floats, as int8 does not suit this model" in capsys.readouterr().err


def test_a_time_budget_shortens_the_schedule_and_a_larger_one_goes_on(work, monkeypatch, capsys):
    at_a_minute_a_step(monkeypatch)
    train = {"save_epochs": None, "max_steps": 1000}
    assert work.fit(train=train | {"max_minutes": 14}).steps == 13
    assert "a larger train.max_minutes" in " ".join(capsys.readouterr().err.split())
    work.fit("planned", train=train | {"max_steps": 13})
    assert "max_minutes" not in capsys.readouterr().err
    assert_same_weights(work.output, work.folder / "planned")
    assert work.fit(train=train | {"max_minutes": 15}).steps == 13 + 14


def test_large_data_gets_half_an_hour_unless_a_length_is_named(bare, monkeypatch):
    at_a_minute_a_step(monkeypatch)
    monkeypatch.setattr(plan, "ENOUGH_STEPS", 5)
    assert bare.fit(dry_run=True).steps == 29
    assert bare.fit(dry_run=True, train={"epochs": 3}).steps == 54


def test_a_budget_too_small_to_learn_anything_is_refused(work, monkeypatch):
    at_a_minute_a_step(monkeypatch)
    with pytest.raises(UserError, match=r"only 2 steps would fit.* 11 minutes"):
        work.fit(train={"max_steps": 1000, "max_minutes": 3})
    assert not (work.output / "lorakit.json").exists()


def test_checking_and_compiling_are_not_charged_to_the_budget(work, monkeypatch):
    real_time, real_check, late = time.perf_counter, plan.choose_speedups, []
    monkeypatch.setattr(time, "perf_counter", lambda: real_time() + sum(late))
    monkeypatch.setattr(plan, "choose_speedups", lambda *a, **k: late.append(3600) or real_check(*a, **k))
    assert work.fit(train={"max_minutes": 10}).steps == 4
    assert late


def test_a_kernel_that_compiles_in_the_middle_of_a_run_stops_the_clock(monkeypatch):
    from lorakit.fast.compiler import _Announcer

    seconds, before = iter(range(0, 600, 60)), clock.left_out
    monkeypatch.setattr(clock, "left_out", before)
    with monkeypatch.context() as timed:
        timed.setattr(time, "perf_counter", lambda: next(seconds))
        for event in ("on_start", "on_start", "on_end", "on_end"):
            getattr(_Announcer(), event)(None)
    assert clock.left_out == before + 120


def test_a_run_that_falls_behind_still_ends_with_an_adapter(work, monkeypatch):
    monkeypatch.setattr("lorakit.training.fit.deadline", lambda *_: -math.inf)
    assert work.fit().steps == 1
    assert weights(work.output)


@pytest.mark.parametrize("forecast", [0.1, 100])
def test_a_run_and_its_schedule_end_with_the_budget_whatever_was_forecast(work, monkeypatch, forecast):
    """Each step takes a minute."""
    monkeypatch.setattr(plan.Forecast, "seconds", lambda _, steps: forecast * steps)
    real_time, late = time.perf_counter, []

    class Slow(TrainerCallback):
        def on_step_begin(self, *_, **parts):
            late.append(60)

    monkeypatch.setattr(time, "perf_counter", lambda: real_time() + sum(late))
    result = work.fit(train={"max_steps": 100, "max_minutes": 20, "warmup": 0}, callbacks=[Slow()])
    rates = metrics(work.output, "lr")
    assert 17 <= result.steps <= 19
    assert rates[-1] < rates[0] / 10


def test_a_longer_run_gets_a_lower_rate_and_keeps_it(bare, monkeypatch):
    monkeypatch.setattr(defaults, "ENOUGH_STEPS", 2)
    for steps in (8, 12):
        bare.fit(train={"max_steps": steps})
        assert identity(bare.output)["train.lr"] == 0.005
    assert max(metrics(bare.output, "lr")) == pytest.approx(0.005)


def test_a_larger_model_gets_a_lower_rate(bare, monkeypatch):
    monkeypatch.setattr(defaults, "SMALL_MODEL", 2 * 12 * 64**2 // 4)  # A quarter of the tiny model's blocks.
    bare.fit(train={"max_steps": 2})
    assert max(metrics(bare.output, "lr")) == pytest.approx(0.005)


@pytest.fixture
def bases(tmp_path, tiny, tiny_llama, monkeypatch):
    """A folder of a base's name goes before the Hub."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny, defaults.GPT2)
    shutil.copytree(tiny_llama, defaults.SMOLLM2)


def base_of(output):
    return json.loads((Path(output) / "run/record.json").read_bytes())["recipe"]["model"]["name"]


CALLS = [{"prompt": f"the fox {n}", "completion": json.dumps({"fox": n})} for n in range(30)]
LABELS = [{"prompt": f"the fox {n}", "completion": "fox" if n < 15 else "dog"} for n in range(30)]
SHORT = {"train": {"max_steps": 2}, "report": {"sample_tokens": 0, "metrics": []}}


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        (CALLS, {}, defaults.SMOLLM2),
        (LABELS, {}, defaults.GPT2),
        (lines(30), {}, defaults.GPT2),
        (CALLS, {"lora": {"targets": ["c_attn"]}}, defaults.GPT2),
    ],
)
def test_the_base_follows_from_the_task_in_fit_and_preview(bases, rows, settings, expected):
    assert base_of(lorakit.fit(rows, **SHORT, **settings).output) == expected
    assert lorakit.preview(rows, **settings) == lorakit.preview(rows, model={"name": expected})


def test_a_run_goes_on_with_the_base_that_was_the_default_when_it_began(bases, monkeypatch):
    with monkeypatch.context() as then:
        then.setattr(defaults, "_writes_answers", lambda _: False)
        lorakit.fit(CALLS, **SHORT)
    longer = lorakit.fit(CALLS, **SHORT | {"train": {"max_steps": 3}})
    assert (longer.steps, base_of(longer.output)) == (3, defaults.GPT2)
    assert base_of(lorakit.fit(CALLS, **SHORT, overwrite=True).output) == defaults.SMOLLM2


def test_a_short_run_measures_a_sample_of_much_held_out_data(work, monkeypatch, capsys):
    monkeypatch.setattr(plan, "_FEWEST_EVAL_TOKENS", 64)
    work.write(lines(100))
    result = work.fit(data={"eval_fraction": 0.5})
    assert "To keep evaluations short, they measure" in capsys.readouterr().err
    assert lorakit.evaluate(work.output).loss != pytest.approx(result.eval_loss, abs=1e-4)


def test_rows_that_share_a_prompt_come_in_twos_and_each_row_once():
    groups = np.repeat(np.arange(50, dtype=np.uint64), 6)
    order = shuffled(groups, 0, 0, together=2)
    assert sorted(order) == list(range(300))
    assert (groups[order][::2] == groups[order][1::2]).all()
    assert max(Counter(groups[order][:40]).values()) < 6
    assert list(order) != list(shuffled(groups, 0, 1, together=2))
