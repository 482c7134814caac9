import dataclasses
import errno
import os
import shutil
import signal
import subprocess
import sys

import pytest
from filelock import FileLock

import lorakit
from lorakit import UserError
from tests.runs import (
    NAMES,
    Workspace,
    assert_same_weights,
    checkpoints,
    lines,
    metrics,
    snapshot,
    stop_in_step,
)

RANDOM = {
    "tokens": {"add": NAMES},
    "lora": {"dropout": 0.2},
    "train.max_steps": 6,
    "train.keep_checkpoints": 9,
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny):
    return Workspace(tmp_path_factory.mktemp("finished"), tiny).fit()


@pytest.fixture
def done(work, finished):
    """The output holds the finished run of the workspace's recipe."""
    shutil.copytree(finished.output, work.output)
    return dataclasses.replace(finished, output=str(work.output))


@pytest.mark.parametrize(
    ("step", "number", "extra"),
    [
        (3, signal.SIGINT, {}),
        pytest.param(
            4, signal.SIGINT, {"model.quantize": "int8", "train.precision": "auto"}, marks=pytest.mark.slow
        ),
        (4, signal.SIGTERM, {"train.method": "full"}),
        (4, getattr(signal, "SIGBREAK", signal.SIGTERM), {"train.optimizer": "muon"}),
    ],
)
def test_a_stopped_run_ends_bit_equal(work, step, number, extra):
    work.fit("unbroken", **RANDOM, **extra)
    stop_in_step(work, step, number, **RANDOM, **extra)
    assert checkpoints(work.output)[-1] == step
    # Samples draw random numbers too, and must not take them from training.
    work.fit(**RANDOM, **extra, report={"sample_tokens": 3})
    assert_same_weights(work.output, work.folder / "unbroken")
    assert metrics(work.output, "loss") == metrics(work.folder / "unbroken", "loss")


def cut(path):
    os.truncate(path, 20)


def test_a_damaged_checkpoint_is_skipped(work, capsys):
    work.fit("unbroken", **RANDOM)
    stop_in_step(work, 5, **RANDOM)
    for name, damage in [
        ("optimizer.pt", os.unlink),
        ("adapter_model.safetensors", cut),
        ("lorakit.json", cut),
    ]:
        output = shutil.copytree(work.output, work.folder / f"{damage.__name__}-{name}")
        damage(output / "run/checkpoint-5" / name)
        work.fit(output, **RANDOM)
        assert f"checkpoint-5: {name} is missing or damaged" in capsys.readouterr().err
        assert_same_weights(output, work.folder / "unbroken")


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_at_once():
    script = """
import signal
from lorakit.system.processes import StopRequest
with StopRequest().deferring_signals():
    for count in (1, 2):
        signal.raise_signal(signal.SIGINT)
        print("after", count, flush=True)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (130, "after 1\n")


def test_ctrl_c_saves_the_step_when_it_also_ends_the_pipe(work, monkeypatch):
    def broken(*_):
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    real = os.write
    monkeypatch.setattr(os, "write", lambda number, data: (broken if number == 2 else real)(number, data))
    monkeypatch.setattr("lorakit.display.terminal.TrainingProgress._show", broken)
    stop_in_step(work, 3)
    assert checkpoints(work.output) == [3]


def test_a_finished_run_says_so_and_does_nothing(work, done, capsys):
    before = snapshot(work.output)
    assert work.fit() == done
    assert snapshot(work.output) == before
    assert "finished already. Raise train.max_steps" in capsys.readouterr().err


def test_more_steps_go_on_with_the_optimizer_state(work, capsys):
    flat = {"schedule": "constant", "warmup": 0, "keep_best": False}
    work.fit("straight", train={**flat, "max_steps": 7})
    work.fit(train=flat)
    assert work.fit(train={**flat, "max_steps": 7}).steps == 7
    assert_same_weights(work.output, work.folder / "straight")
    assert "schedule is laid out afresh over 7 steps" in capsys.readouterr().err


def test_a_lengthened_schedule_leaves_zero(work, done):
    work.fit(train={"max_steps": 8})
    work.fit("straight", train={"max_steps": 8})
    assert metrics(work.output, "lr")[4:] == metrics(work.folder / "straight", "lr")[4:]


@pytest.mark.parametrize("is_finished", [True, False])
def test_another_run_is_refused_with_the_difference(work, save_random_model, request, is_finished):
    request.getfixturevalue("done") if is_finished else stop_in_step(work, 3)
    before = snapshot(work.output)
    changes = {
        "lora.rank was 8 and is now 4": {"lora.rank": 4},
        "the model that it starts from has changed": {
            "model.name": save_random_model("gpt2", n_layer=1, n_embd=8, n_head=1)
        },
        "the data .* has changed": {"data.max_length": 5},
        "steps, and can only go on to more": {"train.max_steps": 2},
    }
    for message, settings in changes.items():
        with pytest.raises(UserError, match=f"{message}.*--output.*--overwrite"):
            work.fit(**settings)
    work.write(lines(13))
    with pytest.raises(UserError, match="the data"):
        work.fit()
    assert snapshot(work.output) == before


def test_overwrite_replaces_only_our_files_and_only_at_the_end(work, done):
    theirs = [work.output / "notes.txt", work.output / "run/plot.png"]
    for path in theirs:
        path.write_text("mine")
    before = snapshot(work.output)
    other = {"overwrite": True, "train": {"method": "full", "max_steps": 5}}
    stop_in_step(work, 2, **other)
    assert before.items() <= snapshot(work.output).items()

    work.fit(**other)
    work.fit("unbroken", **other)
    assert_same_weights(work.output, work.folder / "unbroken")
    assert checkpoints(work.output) == checkpoints(work.folder / "unbroken")
    assert not (work.output / "adapter_config.json").exists()
    assert not (work.output / "run.new").exists()
    assert [path.read_text() for path in theirs] == ["mine", "mine"]


def test_a_finished_run_without_checkpoints_is_not_started_over(work, done):
    shutil.rmtree(work.output / "run")
    with pytest.raises(UserError, match=r"--model\.name"):
        work.fit(train={"max_steps": 8})


def test_a_run_cannot_end_on_a_step_that_was_never_evaluated(work):
    stop_in_step(work, 2)
    with pytest.raises(UserError, match="can only go on to more"):
        work.fit(train={"max_steps": 2})


def test_the_output_cannot_hold_the_model_to_start_from(work):
    work.fit(train={"method": "full"})
    before = snapshot(work.output)
    for start in (work.output, work.output / "run/checkpoint-4"):
        with pytest.raises(UserError, match="holds the model to start from"):
            work.fit(model={"name": start}, overwrite=True)
    assert snapshot(work.output) == before


def test_a_merge_cannot_take_the_folder_of_an_unfinished_run(work):
    stop_in_step(work, 2)
    with pytest.raises(UserError, match="never replaces"):
        lorakit.merge(work.output / "run/checkpoint-2", output=work.output, overwrite=True)
    assert work.fit().steps == 4


def test_another_tools_run_folder_is_left_alone(work):
    (work.output / "run/checkpoint-4").mkdir(parents=True)
    (work.output / "run/metrics.jsonl").write_text("theirs")
    with pytest.raises(UserError, match="not written by lorakit"):
        work.fit(overwrite=True)
    assert (work.output / "run/metrics.jsonl").read_text() == "theirs"


def test_an_edited_model_card_stays(work, done):
    card = work.output / "README.md"
    first = card.read_text("utf-8")
    work.fit(train={"max_steps": 5})
    assert card.read_text("utf-8") != first
    card.write_text("mine")
    for steps in (6, 7):
        work.fit(train={"max_steps": steps})
        assert card.read_text() == "mine"


def test_a_folder_of_data_can_hold_the_output(work):
    settings = {"data": {"train": work.folder}}
    assert work.fit(**settings) == work.fit(**settings)


def test_two_runs_cannot_write_one_folder(work):
    work.output.mkdir()
    with FileLock(work.output / ".lorakit-lock"), pytest.raises(UserError, match="Another lorakit process"):
        work.fit()


def overfitting(work, **train):
    """Held-out loss falls at first, as the model learns which tokens occur at all, and then rises."""
    (work.folder / "held.txt").write_text("<Ann> dog lazy the\n<Ann> fox world\n")
    settings = {
        "max_steps": 30,
        "lr": 0.03,
        "schedule": "constant",
        "eval_steps": 1,
        "save_epochs": None,
        **train,
    }
    return work.fit(tokens={"add": NAMES}, data={"eval": work.folder / "held.txt"}, train=settings)


def test_the_best_checkpoint_is_kept_and_becomes_the_adapter(work, capsys):
    result = overfitting(work, save_steps=29, keep_checkpoints=2)
    losses = metrics(work.output, "eval_loss")
    best = losses.index(min(losses))
    assert 0 < best < 29
    assert (result.kept_step, result.eval_loss) == (best, min(losses))
    assert checkpoints(work.output) == [best, 29, 30]
    assert_same_weights(work.output, work.output / f"run/checkpoint-{best}")
    assert f"overfits after step {best}" in capsys.readouterr().err
    assert overfitting(work, save_steps=29, keep_best=False).kept_step == 30
    assert_same_weights(work.output, work.output / "run/checkpoint-30")


def test_patience_stops_early(work):
    result = overfitting(work, patience=3)
    assert result.steps == result.kept_step + 3 < 30
    assert overfitting(work, patience=3) == result
    assert overfitting(work, patience=4).steps > result.steps


def test_checkpoints_by_the_clock_and_by_epochs(work):
    work.fit(train={"save_minutes": 1e-9, "save_epochs": None, "keep_checkpoints": 9})
    assert checkpoints(work.output) == [1, 2, 3, 4]
    work.fit("epochs", train={"epochs": 5, "save_epochs": 2, "keep_checkpoints": 9})
    assert checkpoints(work.folder / "epochs") == [6, 12, 15]


def test_any_checkpoint_generates_evaluates_and_merges(trained, tmp_path):
    checkpoint = trained.output / "run/checkpoint-3"
    assert lorakit.evaluate(checkpoint).loss == pytest.approx(
        metrics(trained.output, "eval_loss")[1], abs=1e-5
    )
    merged = lorakit.merge(checkpoint, output=tmp_path).output
    texts = [lorakit.generate(model, "<Ann>", temperature=0).texts for model in (checkpoint, merged)]
    assert texts[0] == texts[1] != [""]
