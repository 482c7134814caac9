"""The time to reach the held-out loss of 200 usual steps: python -m benchmarks.time_to_loss DATA"""

import argparse
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from benchmarks.sides import Measurement, Side, measure
from benchmarks.studies import print_table
from benchmarks.workloads import GPT2, examples_for_peers, workload
from lorakit.recipe import TrainSection
from lorakit.system.hardware import choose_hardware

USUAL_LR, USUAL_STEPS, OUR_LR = 2e-4, 200, TrainSection().peak_lr
LADDER = (16, 24, 32, 48, 64, 96, 128, 200)
"""Each length is a whole run with its own schedule, as a user would ask for it."""
PEER = {"train.precision": choose_hardware("cpu").precision}
USUAL = Side(f"peft + Trainer at {USUAL_LR:g}", "peft", PEER | {"train.lr": USUAL_LR})
OTHERS = [
    Side("lorakit", "lorakit"),
    Side("lorakit, floats", "lorakit", {"model.quantize": "none"}),
    Side(f"peft + Trainer at {OUR_LR:g}", "peft", PEER | {"train.lr": OUR_LR}),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with e2e/")
    parser.add_argument("--model", default=GPT2)
    parser.add_argument("--batch_size", type=int, default=16)
    options = parser.parse_args()
    settings = workload("pairs", options.data.absolute())
    settings |= {"model.name": options.model, "data.eval_fraction": 0.015, "train.device": "cpu"}
    settings["train.batch_size"] = options.batch_size

    def run(side: Side, steps: int) -> Measurement:
        result = measure(side, settings | {"train.max_steps": steps}, *examples_for_peers(settings, steps))
        print(side.label, steps, result.eval_loss, sum(result.step_seconds), file=sys.stderr)
        return result

    usual = run(USUAL, USUAL_STEPS)
    results = {USUAL.label: usual}
    rung = 0
    for side in OTHERS:
        runs = cache(partial(run, side))
        rung = lowest_rung(runs, usual.eval_loss, start=rung)
        results[side.label] = runs(LADDER[rung])
    print_table(
        ["Side", "Steps", "Held-out loss", "Seconds in steps", "Ratio"],
        (
            [
                label,
                str(len(result.step_seconds)),
                f"{result.eval_loss:.3f}",
                f"{sum(result.step_seconds):.0f}",
                f"{sum(usual.step_seconds) / sum(result.step_seconds):.1f}x",
            ]
            for label, result in results.items()
        ),
    )


def lowest_rung(run: Callable[[int], Measurement], target: float, start: int) -> int:
    """The first that reaches the target, or else the top. Starting near it saves runs."""
    rung = start
    while rung < len(LADDER) - 1 and run(LADDER[rung]).eval_loss > target:
        rung += 1
    while rung and run(LADDER[rung - 1]).eval_loss <= target:
        rung -= 1
    return rung


if __name__ == "__main__":
    main()
