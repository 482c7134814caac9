"""Kill training again and again, and check that it ends as an unbroken run does: python -m benchmarks.soak

Runs are forked from this process, which has imported the libraries already, so it needs Linux or macOS.
"""

import argparse
import contextlib
import gc
import io
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
from accelerate import PartialState
from tqdm import tqdm
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

import lorakit
from lorakit.cli import main as lorakit_main

SAMPLE = Path(__file__).parents[1] / "recipes/data"
CASES = {"float": (1, "none"), "int8": (1, "int8"), "int8, two processes": (2, "int8")}
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
MOMENTS = ("at random", "in mid-save", "in mid-step")
PATIENCE_SECONDS = 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=120, help="at least so many, over all cases")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        warm_up(folder)
        for name, (processes, quantize) in CASES.items():
            soak = Soak(folder / name, processes, recipe(folder / "model", quantize, options.steps), rng)
            while soak.kills.total() < options.kills / len(CASES):
                soak.broken_run(options.kills // len(CASES))
            print(f"{name}: {soak.runs} runs ended bit-equal, after {soak.kills.total()} kills", flush=True)
            for (number, moment), count in sorted((+soak.kills).items()):
                print(f"  {number.name} {moment}: {count}")


class Soak:
    def __init__(self, folder: Path, processes: int, settings: dict[str, object], rng: random.Random) -> None:
        self.folder, self.processes, self.rng = folder, processes, rng
        self.kills: Counter[tuple[signal.Signals, str]] = Counter()
        self.runs = 0
        folder.mkdir()
        (folder / "recipe.yaml").write_text(json.dumps(settings))
        began = time.monotonic()
        self.finish(folder / "unbroken")
        self.seconds = time.monotonic() - began

    def broken_run(self, enough_kills: int) -> None:
        output = self.folder / f"broken-{self.runs}"
        while not (output / "lorakit.json").exists() and self.kills.total() <= enough_kills:
            self.interrupt(output)
        self.finish(output)
        if outcome(output) != outcome(self.folder / "unbroken"):
            sys.exit(f"{self.folder.name}: a broken run ended with other weights or losses.")
        self.runs += 1

    def interrupt(self, output: Path) -> None:
        number, moment = self.rng.choice(SIGNALS), self.rng.choice(MOMENTS)
        started, workers = time.time(), self.start(output)

        def written_since_start(*patterns: str) -> bool:
            try:
                return any(path.stat().st_mtime > started for each in patterns for path in output.glob(each))
            except FileNotFoundError:
                return False

        def wait_for(*patterns: str) -> None:
            while workers[0].is_alive() and not written_since_start(*patterns):
                if time.time() > started + PATIENCE_SECONDS:
                    sys.exit(f"A run hangs:\n{self.log.read_text()}")
                time.sleep(0.001)

        if moment == "at random":
            time.sleep(self.rng.uniform(0, self.seconds / 2))
        elif moment == "in mid-save":
            wait_for("run/.staging/checkpoint-*", ".lorakit-staging")
            time.sleep(self.rng.uniform(0, 0.02))
        else:
            wait_for("run/metrics.jsonl")
            time.sleep(self.rng.uniform(0, self.seconds / 8))
        for worker in filter(BaseProcess.is_alive, workers):
            os.kill(worker.pid or 0, number)
        statuses = wait(workers)
        # One of two may also fail because its partner has gone.
        if self.processes == 1 and statuses[0] not in (0, -number, 128 + number):
            sys.exit(f"A run failed by itself:\n{self.log.read_text()}")
        self.kills[number, moment] += any(statuses)

    def finish(self, output: Path) -> None:
        if any(wait(self.start(output))):
            sys.exit(f"A run failed by itself:\n{self.log.read_text()}")

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def start(self, output: Path) -> list[BaseProcess]:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.log.write_text("")

        def worker(rank: int) -> None:
            with self.log.open("a") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            if self.processes > 1:
                place = {"RANK": rank, "LOCAL_RANK": rank, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
                size = {"WORLD_SIZE": self.processes, "LOCAL_WORLD_SIZE": self.processes}
                os.environ.update({name: str(value) for name, value in (place | size).items()})
            sys.exit(lorakit_main(["fit", str(self.folder / "recipe.yaml"), "--output", str(output)]))

        return [fork(lambda rank=rank: worker(rank)) for rank in range(self.processes)]


def warm_up(folder: Path) -> None:
    """A run in this process imports all that the forked ones need. Threads would not survive the fork."""
    os.environ |= {"LORAKIT_CACHE": str(folder / "cache"), "TOKENIZERS_PARALLELISM": "false"}
    os.environ["NUMBA_THREADING_LAYER"] = "workqueue"  # With OpenMP, numba refuses to run after a fork.
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # Its own lock is shared by forks, and a killed run may die holding it.
    with contextlib.redirect_stderr(io.StringIO()):
        save_tiny_model(folder / "model")
        lorakit.fit(output=folder / "warm-up", **recipe(folder / "model", "none", steps=1))
        PartialState._reset_state()  # Or the forked runs would each take themselves for the only process.
    gc.freeze()


def recipe(model: Path, quantize: str, steps: int) -> dict[str, object]:
    return {
        "model": {"name": str(model), "quantize": quantize},
        "data": {"train": str(SAMPLE / "DMsParsedTest.txt"), "format": "text", "max_length": 32},
        "tokens": {"speakers": str(SAMPLE / "DMsParsedUsernames.txt")},
        "lora": {"dropout": 0.1},
        "train": {
            "max_steps": steps,
            "batch_size": 3,
            "micro_batch_size": 1,
            "save_steps": 3,
            "device": "cpu",
        },
        "report": {"sample_tokens": 2},
    }


def save_tiny_model(folder: Path) -> None:
    text = (SAMPLE / "DMsParsedTrain.txt").read_text("utf-8")
    tokenizer = GPT2Tokenizer().train_new_from_iterator([text], 500, show_progress=False)
    shape = {"n_layer": 2, "n_embd": 64, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), **shape)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def outcome(output: Path) -> tuple[bytes, list[object]]:
    rows = map(json.loads, (output / "run/metrics.jsonl").read_text().splitlines())
    return (output / "adapter_model.safetensors").read_bytes(), [{**row, "seconds": 0} for row in rows]


def fork(work: Callable[[], None]) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    process.start()
    return process


def wait(processes: list[BaseProcess]) -> list[int | None]:
    """Like torchrun, this kills those that outlive a failed partner."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while any(process.is_alive() for process in processes):
        if any(process.exitcode for process in processes):
            deadline = min(deadline, time.monotonic() + 2)
        if time.monotonic() > deadline:
            for process in processes:
                process.kill()
        time.sleep(0.01)
    return [process.exitcode for process in processes]


if __name__ == "__main__":
    main()
