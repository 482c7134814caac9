import json
import socket

import pytest

from tests.runs import NAMES, assert_same_weights, metrics, python


def test_two_processes_train_what_one_trains(work):
    # Ten examples in steps of three: an epoch's last step leaves one process without any.
    settings = {"tokens.add": NAMES, "train.batch_size": 3, "train.max_steps": 6, "train.micro_batch_size": 1}
    alone = work.fit("alone", **settings)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
    ]
    flags = [f"--{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    together = json.loads(
        python(*torchrun, "-m", "lorakit", "fit", work.recipe, *flags, "--json", timeout=300)
    )

    assert together["tokens"] == alone.tokens
    assert together["eval_loss"] == pytest.approx(alone.eval_loss, abs=1e-4)
    assert metrics(work.output, "loss") == pytest.approx(metrics(alone.output, "loss"), abs=1e-4)
    assert_same_weights(work.output, alone.output, tolerance=1e-3)
