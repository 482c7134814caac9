import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lorakit import UserError
from lorakit.errors import Interrupted
from tests.runs import NAMES, assert_same_weights, checkpoints, metrics, python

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


SLOW_FIRST = """
import datetime, time, torch
from lorakit.system import processes

torch.distributed.distributed_c10d.default_pg_timeout = datetime.timedelta(seconds=1)
processes.join(torch.device("cpu"))
print(processes.on_first(lambda: time.sleep(2) or "scored"))
"""


@pytest.mark.slow
def test_the_others_wait_for_the_first_beyond_the_back_ends_own_timeout():
    both = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    environments = [os.environ | both | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    with ThreadPoolExecutor() as pool:
        assert all(
            "scored" in said for said in pool.map(lambda e: python("-c", SLOW_FIRST, env=e), environments)
        )


POOL_AFTER_A_FIT = """
import multiprocessing, lorakit

def fit(output):
    return lorakit.fit("recipe.yaml", output=output)

fit("first")
with multiprocessing.get_context("fork").Pool(2) as pool:
    print([result.steps for result in pool.map_async(fit, ["second", "third"]).get(timeout=60)])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_pool_of_forks_fits_after_its_parent_has(work):
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    assert python("-c", POOL_AFTER_A_FIT, cwd=work.folder, env=environment, timeout=280) == "[4, 4]\n"
    assert_same_weights(work.folder / "first", work.folder / "third", tolerance=1e-4)


def test_an_interruption_reaches_the_parent_process():
    sent = pickle.loads(pickle.dumps(Interrupted("saved", signal.SIGTERM)))
    assert (str(sent), sent.signal_number) == ("saved", signal.SIGTERM)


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
