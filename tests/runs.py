"""Small training runs, and ways to look at what they wrote."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

import lorakit
from lorakit.errors import Interrupted

NAMES = ["<Ann>", "<José>", "<Old Pete 🐔>"]
WORDS = ["hello", "world", "the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog", "train"]


def lines(count=12, *, names=()):
    """Lines of uneven length, no two alike."""
    starts = [f"{name} " for name in names] or [""]
    return [
        starts[n % len(starts)] + " ".join(WORDS[(n + k * (1 + n // 11)) % 11] for k in range(2 + n % 7))
        for n in range(count)
    ]


class Workspace:
    """A folder with a data file and a recipe for the tiny model."""

    def __init__(self, folder, model):
        self.folder, self.output = folder, folder / "out"
        self.data, self.recipe = folder / "data.txt", folder / "recipe.yaml"
        self.write(lines(names=NAMES))
        recipe = {
            "model": {"name": model},
            "data": {"train": "data.txt", "format": "lines", "eval_fraction": 0.2},
            "train": {"max_steps": 4, "batch_size": 4, "device": "cpu", "precision": "fp32", "lr": 0.01},
            "report": {"sample_tokens": 0},
            "output": "out",
        }
        self.recipe.write_text(json.dumps(recipe))

    def write(self, texts):
        self.data.write_text("\n".join(texts) + "\n", encoding="utf-8")

    def fit(self, output="out", **settings):
        return lorakit.fit(self.recipe, output=self.folder / output, **settings)


def weights(folder):
    [file] = Path(folder).glob("*.safetensors")
    return load_file(file)


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=tolerance)


def metrics(folder, key):
    rows = map(json.loads, (Path(folder) / "run/metrics.jsonl").read_bytes().splitlines())
    return [row[key] for row in rows if key in row]


def checkpoints(folder):
    return sorted(int(path.name.partition("-")[2]) for path in Path(folder).glob("run/checkpoint-*"))


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def python(*arguments, timeout=120, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def stop_in_step(work, step, number=signal.SIGINT, **settings):
    class Signalling(TrainerCallback):
        def on_step_begin(self, args, state, *rest, **parts):
            if state.global_step + 1 == step:
                signal.raise_signal(number)

    with pytest.raises(Interrupted, match="same command") as stop:
        work.fit(callbacks=[Signalling()], **settings)
    assert stop.value.signal_number == number
