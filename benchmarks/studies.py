"""What the studies share: four small tasks, and a way to run and tabulate them."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import lorakit
from lorakit.results import FitResult

MODEL = "distilbert/distilgpt2"


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder with e2e/, shakespeare/ and dms/")
    parser.add_argument(
        "--runs", type=Path, default=Path("adapters/studies"), help="finished runs are reused"
    )
    return parser


def tasks(data: Path) -> dict[str, dict[str, Any]]:
    """Each takes about 250 tokens a step, so that two cores get through many runs."""
    blocks = {"data.format": "text", "data.max_length": 128, "train.batch_size": 2}
    pairs = {
        "data.train": data / "e2e/devset.csv",
        "data.prompt_column": "mr",
        "data.completion_column": "ref",
        "data.eval_fraction": 0.015,
        "train.batch_size": 4,
    }
    return {
        "pairs": pairs,
        "instruct": {**pairs, "data.system": (data / "e2e/system.txt").read_text(encoding="utf-8").strip()},
        "blocks": {**blocks, "data.train": data / "shakespeare/input.txt", "data.eval_fraction": 0.008},
        "dms": {
            **blocks,
            "data.train": data / "dms/DMsParsedTrain.txt",
            "data.eval": data / "dms/DMsParsedTest.txt",
            "tokens.speakers": data / "dms/DMsParsedUsernames.txt",
        },
    }


def train(output: Path, settings: dict[str, Any]) -> FitResult:
    quiet = {"report.sample_tokens": 0, "train.save_epochs": None, "train.keep_best": False}
    return lorakit.fit(**{"model.name": MODEL, "output": output, **quiet, **settings})


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(table(header, rows), end="")
