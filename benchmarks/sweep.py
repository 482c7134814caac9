"""Short runs, a line each: python -m benchmarks.sweep DATA < runs.txt

A line has a task, how many examples to train on, and any recipe keys: `SNIPS 560 train.lr=0.01 train.seed=1`.
The loss is in nats per byte of held-out answers or text, so that bases with other tokenizers can be compared.
No test split is read.
"""

import csv
import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainerCallback

from benchmarks.studies import arguments, train
from benchmarks.workloads import GPT2, tokenized
from lorakit.recipe_file import load_recipe
from lorakit.training.defaults import choose


def tasks(data: Path, scratch: Path) -> dict[str, dict[str, Any]]:
    """Each holds out few enough tokens for an evaluation to measure them all."""
    questions, descriptions = (
        shuffled_rows(data / "banking77/train.csv"),
        shuffled_rows(data / "e2e/devset.csv"),
    )
    calls = list(map(json.loads, (data / "snips/dev.jsonl").read_bytes().splitlines()))
    book = (data / "shakespeare/input.txt").read_bytes()
    scratch.mkdir(parents=True, exist_ok=True)
    (scratch / "start.txt").write_bytes(book[:-12_000])
    (scratch / "end.txt").write_bytes(book[-12_000:])
    return {
        "banking77": {"data.train": questions[150:], "data.eval": questions[:150]},
        "SNIPS": {"data.train": data / "snips/train.jsonl", "data.eval": calls[::8]},
        "E2E": {"data.train": data / "e2e/trainset.csv.gz", "data.eval": descriptions[:70]},
        "dms": {
            "data.train": data / "dms/DMsParsedTrain.txt",
            "data.eval": data / "dms/DMsParsedTest.txt",
            "data.format": "text",
            "tokens.speakers": data / "dms/DMsParsedUsernames.txt",
        },
        "Shakespeare": {
            "data.train": scratch / "start.txt",
            "data.eval": scratch / "end.txt",
            "data.format": "text",
        },
    }


def shuffled_rows(table: Path) -> list[dict[str, str]]:
    with table.open(encoding="utf-8", newline="") as file:
        random.Random(0).shuffle(rows := list(csv.DictReader(file)))
    return rows


class CpuClock(TrainerCallback):
    """Unlike the time of day, it hardly minds a neighbour on the machine."""

    seconds = 0.0

    def on_step_begin(self, *_: Any, **parts: Any) -> None:
        self.seconds -= time.process_time()

    def on_step_end(self, *_: Any, **parts: Any) -> None:
        self.seconds += time.process_time()


def run(settings: dict[str, Any], examples: int, output: Path) -> str:
    recipe = load_recipe(None, settings)
    data, clock = tokenized(recipe), CpuClock()
    batch_size = recipe.train.batch_size or choose(recipe, data)["train.batch_size"]
    fixed = {"train.batch_size": batch_size, "train.max_steps": examples // batch_size}
    result = train(output, settings | fixed | {"overwrite": True, "callbacks": [clock]})
    answers = [row["input_ids"][np.flatnonzero(row["loss_mask"])] for row in data.validation.dataset]
    text = "".join(data.template.tokenizer.pretrained.batch_decode(answers, skip_special_tokens=True))
    loss = result.eval_loss * data.validation.target_count / len(text.encode())
    return f"{loss:.4f} after {result.steps} steps and {clock.seconds:.0f} CPU seconds {result.scores or ''}"


def main() -> None:
    options = arguments(__doc__).parse_args()
    every = tasks(options.data.absolute(), options.runs.absolute())
    for line in filter(str.strip, sys.stdin):
        name, examples, *keys = line.split()
        settings = {"model.name": GPT2, "report.metrics": [], "train.optimizer": "muon", **every[name]}
        for key, _, value in (key.partition("=") for key in keys):
            settings[key] = value if value[0].isalpha() and value != "null" else json.loads(value)
        print(f"{line.strip()}: {run(settings, int(examples), options.runs / 'sweep')}", flush=True)


if __name__ == "__main__":
    main()
