import json
import signal
import socket
import subprocess
import sys

import pytest

from tests.runs import NAMES, assert_same_weights, checkpoints, metrics, python


def torchrun_fit(work, settings):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    place = ["--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    flags = [f"--{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    return ["-m", "torch.distributed.run", *place, "-m", "lorakit", "fit", str(work.recipe), *flags, "--json"]


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_ctrl_c_under_torchrun_saves_the_step(work):
    command = torchrun_fit(work, {"train.max_steps": 10**6, "train.save_epochs": None})
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as run:
        next(line for line in run.stderr if line.startswith("step 1/"))
        run.send_signal(signal.SIGINT)
        shown = run.stderr.read()
    assert "Run the same command again to go on" in shown
    assert checkpoints(work.output) == [len(metrics(work.output, "loss"))]


def test_two_processes_train_what_one_trains(work):
    # Ten examples in steps of three: an epoch's last step leaves one process without any.
    settings = {"tokens.add": NAMES, "train.batch_size": 3, "train.max_steps": 6, "train.micro_batch_size": 1}
    alone = work.fit("alone", **settings)
    together = json.loads(python(*torchrun_fit(work, settings), timeout=300))

    assert together["tokens"] == alone.tokens
    assert together["eval_loss"] == pytest.approx(alone.eval_loss, abs=1e-4)
    assert metrics(work.output, "loss") == pytest.approx(metrics(alone.output, "loss"), abs=1e-4)
    assert_same_weights(work.output, alone.output, tolerance=1e-3)
