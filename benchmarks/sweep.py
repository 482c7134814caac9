"""The loss after equal work, by optimizer, batch size and rate: python -m benchmarks.sweep DATA"""

import csv
import json
import random
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.studies import arguments, print_table, train
from benchmarks.workloads import GPT2


def tasks(data: Path) -> dict[str, tuple[dict[str, Any], int, int]]:
    """Each with the examples that make about 25,000 tokens, and its default batch size."""
    with (data / "e2e/devset.csv").open(encoding="utf-8", newline="") as file:
        random.Random(0).shuffle(descriptions := list(csv.DictReader(file)))
    calls = list(map(json.loads, (data / "snips/dev.jsonl").read_bytes().splitlines()[::5]))
    book = {"data.train": data / "shakespeare/input.txt", "data.eval_fraction": 0.015}
    chat = {
        "data.train": data / "dms/DMsParsedTrain.txt",
        "data.eval": data / "dms/DMsParsedTest.txt",
        "tokens.speakers": data / "dms/DMsParsedUsernames.txt",
    }
    return {
        "banking77": ({"data.train": data / "banking77/train.csv", "data.eval_fraction": 0.03}, 1280, 16),
        "SNIPS": ({"data.train": data / "snips/train.jsonl", "data.eval": calls}, 560, 8),
        "E2E": ({"data.train": data / "e2e/trainset.csv.gz", "data.eval": descriptions[:120]}, 480, 8),
        "dms": ({**chat, "data.format": "text"}, 96, 2),
        "Shakespeare": ({**book, "data.format": "text"}, 96, 2),
    }


SETTINGS = {
    "AdamW at 2e-3, 16 examples": {"train.optimizer": "adamw", "train.lr": 2e-3, "train.batch_size": 16},
    "Muon at 5e-3": {"train.optimizer": "muon", "train.lr": 5e-3},
    "Muon at 1e-2": {"train.optimizer": "muon", "train.lr": 1e-2},
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    every, rows = tasks(options.data), []
    for number, (label, changes) in enumerate(SETTINGS.items()):
        rows.append([label])
        for name, (task, examples, batch_size) in every.items():
            settings = {
                "model.name": GPT2,
                "report.metrics": [],
                "train.batch_size": batch_size,
                **task,
                **changes,
            }
            settings["train.max_steps"] = examples // settings["train.batch_size"]
            results = [
                train(options.runs / f"sweep-{number}-{name}-{seed}", settings | {"train.seed": seed})
                for seed in range(options.seeds)
            ]
            rows[-1].append(f"{fmean(result.eval_loss for result in results):.3f}")
    print_table(["Setting", *every], rows)


if __name__ == "__main__":
    main()
