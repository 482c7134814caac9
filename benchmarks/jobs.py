"""Whole jobs, from the command to a held-out loss: python -m benchmarks.jobs DATA --unsloth PYTHON

The first peer trains for --steps at its best learning rate, and its loss is the goal. Every other side gets
the shortest run that reaches it. Each length is a whole run with its own schedule.
"""

import csv
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import lorakit
from benchmarks.sides import Side, measure
from benchmarks.studies import arguments, print_table, train
from benchmarks.sweep import shuffled_rows
from benchmarks.workloads import GPT2, examples_for_peers
from lorakit.system.hardware import choose_hardware

PEER = {"train.device": "cpu", "train.batch_size": 16, "lora.rank": 8, "lora.alpha": 16}
RATES = (5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 16e-3)
LADDER = [round(10 * 2 ** (rung / 3)) for rung in range(25)]


@dataclass(frozen=True)
class Outcome:
    steps: int
    seconds: float
    """Of the whole process. lorakit's also reads the file, evaluates, samples and scores."""
    bits_per_byte: float
    score: float


@dataclass(frozen=True)
class Job:
    settings: dict[str, Any]
    metric: str
    folder: Path

    def run(self, side: Side, steps: int) -> Outcome:
        output = self.folder / f"{side.label} {steps}"
        settings = self.settings | {"train.max_steps": steps, "output": output}
        if side.library == "lorakit":
            flags = [f"--{key}={value}" for key, value in settings.items()]
            command = [sys.executable, "-P", "-m", "lorakit", "fit", "--overwrite", *flags]
            environment = os.environ | {"PYTHONPATH": str(side.checkout)}
            work = partial(subprocess.run, command, env=environment, check=True, capture_output=True)
        else:
            work = partial(measure, side, settings | PEER, examples_for_peers(settings | PEER, steps))
        began = time.perf_counter()
        work()
        outcome = Outcome(steps, time.perf_counter() - began, *self.judge(output))
        print(self.folder.name, side.label, outcome, file=sys.stderr)
        return outcome

    def judge(self, adapter: Path) -> tuple[float, float]:
        """Every side alike: the loss is exact, and the answers are held to no schema."""
        rows = self.settings["data.eval"]
        result = lorakit.evaluate(adapter, rows, metrics=[self.metric], answers="text", base=False)
        return result.bits_per_byte, result.scores[self.metric]

    def best_rate(self, steps: int) -> float:
        """Found with lorakit's AdamW, which takes the peers' very steps sooner."""

        @cache
        def loss(rung: int) -> float:
            settings = self.settings | PEER | {"train.max_steps": steps, "train.lr": RATES[rung]}
            result = train(self.folder / f"rate {RATES[rung]} {steps}", settings | {"report.metrics": []})
            print(self.folder.name, RATES[rung], result.eval_loss, file=sys.stderr)
            return result.eval_loss

        rung = len(RATES) // 2
        while (best := min(range(len(RATES))[max(0, rung - 1) : rung + 2], key=loss)) != rung:
            rung = best
        return RATES[rung]


def jobs(data: Path, runs: Path, model: str) -> dict[str, Job]:
    """All sides get one base and the same 100 development rows, where a bare run would hold out a tenth."""
    runs.mkdir(parents=True, exist_ok=True)
    with (runs / "e2e.csv").open("w", encoding="utf-8", newline="") as file:
        descriptions = shuffled_rows(data / "e2e/devset.csv")[:100]
        csv.writer(file).writerows([("mr", "ref"), *(row.values() for row in descriptions)])
    (runs / "snips.jsonl").write_bytes(b"\n".join((data / "snips/dev.jsonl").read_bytes().splitlines()[::7]))
    e2e = {"data.train": data / "e2e/trainset.csv.gz", "data.eval": runs / "e2e.csv"}
    e2e |= {"data.prompt_column": "mr", "data.completion_column": "ref"}
    snips = {"data.train": data / "snips/train.jsonl", "data.eval": runs / "snips.jsonl"}
    return {
        "E2E": Job(e2e | {"model.name": model}, "bleu_uncased", runs / "E2E"),
        "SNIPS": Job(snips | {"model.name": model}, "json_match", runs / "SNIPS"),
    }


def shortest(run: Callable[[int], Outcome], goal: float, steps: int) -> Outcome:
    """Searches the ladder from `steps`. If nothing reaches the goal, it gives the top."""
    rung = min(range(len(LADDER)), key=lambda rung: abs(LADDER[rung] - steps))
    if run(LADDER[rung]).bits_per_byte <= goal:
        while rung and run(LADDER[rung - 1]).bits_per_byte <= goal:
            rung -= 1
    while rung < len(LADDER) - 1 and run(LADDER[rung]).bits_per_byte > goal:
        rung += 1
    return run(LADDER[rung])


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--jobs", nargs="+", default=["E2E", "SNIPS"])
    parser.add_argument("--model", default=GPT2)
    parser.add_argument("--steps", type=int, default=200, help="of 16 examples")
    parser.add_argument("--lr", type=float, help="the peers' rate, from an earlier search")
    parser.add_argument("--unsloth", help="the python of an environment with Unsloth")
    parser.add_argument("--released", type=Path, help="a checkout of an earlier lorakit, as a further side")
    parser.add_argument("--sides", default="", help="only those whose label has this regular expression")
    options = parser.parse_args()
    every, rows = jobs(options.data.absolute(), options.runs.absolute(), options.model), []
    for name in options.jobs:
        job, steps = every[name], options.steps
        rate = options.lr or job.best_rate(steps)
        tuned = {"train.precision": choose_hardware("cpu").precision, "train.lr": rate}
        sides = [Side(f"peft + Trainer at {rate:g}", "peft", tuned), Side("lorakit", "lorakit")]
        if options.unsloth:
            sides.insert(0, Side(f"Unsloth at {rate:g}", "unsloth", tuned, python=options.unsloth))
        if options.released:
            sides.append(Side("released lorakit", "lorakit", checkout=options.released.absolute()))
        first, *others = (side for side in sides if re.search(options.sides, side.label))
        outcomes = {first.label: (goal := job.run(first, steps))}
        for side in others:
            outcomes[side.label] = shortest(cache(partial(job.run, side)), goal.bits_per_byte, steps)
        for label, end in outcomes.items():
            figures = [f"{end.seconds / 60:.1f}", f"{goal.seconds / end.seconds:.1f}x"]
            rows.append(
                [name, label, str(end.steps), *figures, f"{end.bits_per_byte:.4f}", f"{end.score:.3g}"]
            )
    print_table(["Job", "Side", "Steps", "Minutes", "Ratio", "Bits per byte", "Score"], rows)


if __name__ == "__main__":
    main()
