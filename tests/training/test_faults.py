import errno
import itertools
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import SafetensorError

import lorakit
from lorakit import RunError, UserError
from lorakit.cli import main
from lorakit.system import disk
from lorakit.training.objectives import SFTLoss
from tests.runs import Workspace, assert_same_weights, checkpoints, metrics, weights

pytestmark = pytest.mark.slow

EVERY_STEP = {"max_steps": 5, "save_steps": 1, "keep_checkpoints": 1}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny):
    return Path(
        Workspace(tmp_path_factory.mktemp("unbroken"), tiny)
        .fit(train=EVERY_STEP | {"keep_checkpoints": 9})
        .output
    )


@pytest.fixture
def done(work, unbroken):
    shutil.copytree(unbroken, work.output)
    return work


def spoil_steps(patch, steps, spoil):
    """Runs `spoil` on the loss of those steps. Each step of the tiny runs is one micro-batch."""
    real, counter = SFTLoss.loss, itertools.count(1)

    def loss(self, *arguments, **options):
        result = real(self, *arguments, **options)
        if result.requires_grad and next(counter) in steps:
            return spoil(result)
        return result

    patch.setattr(SFTLoss, "loss", loss)


def test_a_lasting_nan_stops_the_run_and_keeps_the_last_good_state(work, unbroken, monkeypatch, capsys):
    spoil_steps(monkeypatch, range(3, 99), lambda loss: loss * torch.nan)
    flags = [word for key, value in EVERY_STEP.items() for word in (f"--train.{key}", str(value))]
    assert main(["fit", str(work.recipe), *flags]) == 1
    assert "checkpoint-2. Start again with --overwrite and a lower --train.lr" in capsys.readouterr().err
    assert checkpoints(work.output)[-1] == 2
    assert_same_weights(work.output / "run/checkpoint-2", unbroken / "run/checkpoint-2")
    assert not (work.output / "adapter_model.safetensors").exists()


def test_a_single_nan_is_skipped_and_shown(work, monkeypatch, capsys):
    spoil_steps(monkeypatch, [2], lambda loss: loss * torch.nan)
    work.fit()
    assert "Step 2 was skipped" in capsys.readouterr().err
    assert [loss is None for loss in metrics(work.output, "loss")] == [False, True, False, False]
    assert all(tensor.isfinite().all() for tensor in weights(work.output).values())


def test_a_run_of_nothing_but_nan_is_no_result(work, monkeypatch):
    spoil_steps(monkeypatch, [1, 2], lambda loss: loss * torch.nan)
    with pytest.raises(RunError, match="NaN"):
        work.fit(train={"max_steps": 2})


def test_running_out_of_memory_names_the_remedy(work, monkeypatch):
    spoil_steps(monkeypatch, [3], lambda loss: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RunError, match=r"memory ran out.*micro_batch_size"):
        work.fit(train=EVERY_STEP)
    assert work.fit(train={**EVERY_STEP, "micro_batch_size": 1}).steps == 5


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("torch.save", RuntimeError("PytorchStreamWriter failed writing file data/0: file write failed")),
        (
            "peft.peft_model.safe_save_file",
            SafetensorError("I/O error: No space left on device (os error 28)"),
        ),
        ("os.fsync", OSError(errno.ENOSPC, "No space left on device")),
        ("shutil.copyfile", OSError(errno.ENOSPC, "No space left on device")),
    ],
)
def test_a_full_disk_keeps_the_last_checkpoint_and_the_run_goes_on(work, unbroken, target, error):
    module, _, name = target.rpartition(".")
    real = getattr(__import__(module, fromlist=[name]), name)

    def failing(*arguments, **options):
        if max(checkpoints(work.output), default=0) >= 3:
            raise error
        return real(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError, match=r"disk .* is full"):
        patch.setattr(target, failing)
        work.fit(train=EVERY_STEP)
    assert checkpoints(work.output)[-1] >= 3
    assert not list(work.output.rglob(".*staging"))
    work.fit(train=EVERY_STEP)
    assert_same_weights(work.output, unbroken)


def test_a_crash_while_publishing_is_refused_by_readers_and_mended_by_fit(work, done):
    real = Path.replace

    def crashing(self, target):
        if self.name == "adapter_model.safetensors":
            raise KeyboardInterrupt
        return real(self, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", crashing)
        work.fit(overwrite=True, lora={"rank": 2})
    with pytest.raises(UserError, match="half written"):
        lorakit.load(work.output)
    work.fit(overwrite=True, lora={"rank": 2})
    assert lorakit.load(work.output)[0].peft_config["default"].r == 2


def hold_open(patch, is_held):
    """Refuses those renames, as Windows does while a program has the file open."""
    real = Path.replace

    def replace(self, target):
        if is_held(self):
            raise PermissionError(errno.EACCES, "Access is denied")
        return real(self, target)

    patch.setattr(Path, "replace", replace)
    patch.setattr(disk, "_PAUSES", (0,))
    patch.setattr(disk, "gc", SimpleNamespace(collect=lambda: None))


def test_files_that_a_virus_scanner_holds_for_a_moment_are_waited_for(work, done, monkeypatch):
    every_other = itertools.cycle([True, False])
    hold_open(monkeypatch, lambda path: work.output in path.parents and next(every_other))
    assert work.fit(overwrite=True, train=EVERY_STEP).steps == 5
    assert checkpoints(work.output)[-1] == 5


def test_an_old_checkpoint_in_use_does_not_stop_the_run(work, monkeypatch):
    hold_open(monkeypatch, lambda path: path == work.output / "run/checkpoint-1")
    assert work.fit(train=EVERY_STEP).steps == 5
    assert checkpoints(work.output)[0] == 1


def test_a_result_in_use_is_named_and_replaced_by_the_same_command(work, done):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError, match=r"safetensors.*Close"):
        hold_open(patch, lambda path: path.suffix == ".safetensors")
        work.fit(train={"max_steps": 6})
    assert work.fit(train={"max_steps": 6}).steps == 6


def test_a_replacement_that_was_stopped_while_moving_in_is_still_ours(work, done):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError, match="Close"):
        hold_open(patch, lambda path: path.parent == work.output / "run.new" and path.is_dir())
        work.fit(overwrite=True)
    assert (work.output / "run.new/.lorakit-run").exists()
    work.fit(overwrite=True)
    assert not (work.output / "run.new").exists()
