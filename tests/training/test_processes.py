import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lorakit import UserError
from tests.runs import NAMES, assert_same_weights, checkpoints, metrics

LAUNCHERS = {
    "torchrun": "torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}",
    "accelerate": "accelerate.commands.accelerate_cli launch --multi_gpu --num_processes 2 "
    "--main_process_port {port}",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launched_fit(launcher, work, settings):
    launch = ["-m", *LAUNCHERS[launcher].format(port=free_port()).split()] if launcher else []
    flags = [f"--{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    return [*launch, "-m", "lorakit", "fit", str(work.recipe), *flags, "--json"]


def fit_in_two_processes(launcher, work, settings):
    """The result and what was said. Neither launcher starts on Windows: see docs/training.md."""
    each_own = [{}]
    if sys.platform == "win32":
        both = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
        launcher, each_own = None, [both | {"RANK": n, "LOCAL_RANK": n} for n in "01"]
    command = [sys.executable, *launched_fit(launcher, work, settings)]

    def run(own):
        return subprocess.run(
            command, capture_output=True, encoding="utf-8", env=os.environ | own, timeout=300
        )

    with ThreadPoolExecutor() as pool:
        done = list(pool.map(run, each_own))
    said = "".join(each.stderr for each in done)
    assert not any(each.returncode for each in done), said
    return json.loads("".join(each.stdout for each in done)), said


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_ctrl_c_under_torchrun_saves_the_step(work):
    command = launched_fit("torchrun", work, {"train.max_steps": 10**6, "train.save_epochs": None})
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as run:
        watchdog = threading.Timer(120, run.terminate)
        watchdog.start()
        try:
            next(line for line in run.stderr if line.startswith("step 1/"))
            run.send_signal(signal.SIGINT)
            shown = run.communicate(timeout=60)[1]
        finally:
            watchdog.cancel()
            run.terminate()
    assert "Run the same command again to resume" in shown
    assert checkpoints(work.output) == [len(metrics(work.output, "loss"))]


@pytest.mark.slow
def test_two_processes_train_what_one_trains(work):
    """test_dpo.py does the same under torchrun."""
    # Ten examples in steps of three: an epoch's last step leaves one process without any.
    settings = {"tokens.add": NAMES, "train.batch_size": 3, "train.max_steps": 6, "train.micro_batch_size": 1}
    alone = work.fit("alone", **settings)
    together, said = fit_in_two_processes("accelerate", work, settings)

    assert said.count("in each of 2 processes") == 1
    assert len(list(work.output.glob("run/checkpoint-6/rng_state_*"))) == 2
    assert together["tokens"] == alone.tokens
    assert together["eval_loss"] == pytest.approx(alone.eval_loss, abs=1e-4)
    assert metrics(work.output, "loss") == pytest.approx(metrics(alone.output, "loss"), abs=1e-4)
    assert_same_weights(work.output, alone.output, tolerance=1e-3)


def test_the_recipes_precision_wins_over_accelerates(work, monkeypatch):
    work.fit("plain")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    work.fit()
    assert_same_weights(work.output, work.folder / "plain")


@pytest.mark.parametrize("plugin", ["FSDP", "DeepSpeed"])
def test_accelerates_sharding_is_refused(work, monkeypatch, plugin):
    monkeypatch.setenv(f"ACCELERATE_USE_{plugin.upper()}", "true")
    with pytest.raises(UserError, match=f"{plugin}.*--multi_gpu"):
        work.fit()
