"""DPO beside TRL's DPOTrainer, and by learning rate: python -m benchmarks.dpo DATA [--sweep]"""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.sides import Side, measure
from benchmarks.speed import OURS
from benchmarks.studies import arguments, print_table, train
from benchmarks.workloads import first_examples, tokenized
from lorakit.recipe_file import load_recipe
from lorakit.system.hardware import choose_hardware

REPLIES = {
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data.train": Path(__file__).parents[1] / "recipes/data/replies.csv",
    "data.system": "You work in a shop.",
    "data.eval_fraction": 0.25,
    "train.batch_size": 8,
}
RATES = (2e-5, 1e-4, 5e-4, 2e-3, 5e-3)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--sweep", action="store_true", help="compare learning rates, not speed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    options = parser.parse_args()
    if options.sweep:
        sweep(options.data, options.runs)
    else:
        speed(options.rounds, options.steps)


def speed(rounds: int, steps: int) -> None:
    hardware = choose_hardware("cpu")
    settings = REPLIES | {"lora.rank": 8, "lora.alpha": 16, "data.eval_fraction": 0}
    settings |= {"train.device": "cpu", "train.max_steps": steps + 1}
    pairs = pairs_for_trl(settings)
    precision = {"train.precision": hardware.precision}
    sides = [
        Side("TRL", "trl-dpo", precision),
        Side("TRL, reference computed beforehand", "trl-dpo", precision | {"precompute": True}),
        *OURS,
    ]
    seconds, peaks = defaultdict(list), defaultdict(list)
    for side in sides * rounds:
        run = measure(side, settings, pairs)
        seconds[side.label].append(sum(run.step_seconds[1:]) / steps)
        peaks[side.label].append(run.peak_bytes / 2**30)
    print(f"{hardware.describe()}, in {hardware.precision}. {rounds} rounds of {steps} timed steps.\n")
    print_table(
        ["Side", "Seconds a step (range)", "Against TRL", "Against its second row", "Peak GiB"],
        [
            [
                label,
                f"{median(own):.2f} ({min(own):.2f} to {max(own):.2f})",
                *(f"{median(seconds[peer.label]) / median(own):.2f}x" for peer in sides[:2]),
                f"{max(peaks[label]):.2f}",
            ]
            for label, own in seconds.items()
        ],
    )


def pairs_for_trl(settings: dict[str, Any]) -> list[dict[str, list[int]]]:
    """The ids that lorakit trains on, in its order."""
    recipe = load_recipe(None, settings)
    pairs = first_examples(recipe, tokenized(recipe), recipe.train.max_steps)
    return [
        {
            "prompt_ids": pair["input_ids"][: pair["loss_mask"].argmax()].tolist(),
            "chosen_ids": pair["input_ids"][pair["loss_mask"]].tolist(),
            "rejected_ids": pair["rejected"]["input_ids"][pair["rejected"]["loss_mask"]].tolist(),
        }
        for pair in pairs
    ]


def sweep(data: Path, runs: Path) -> None:
    tasks = {
        "replies": REPLIES | {"train.epochs": 2},
        "facts": {
            "data.train": mismatched(data),
            "data.eval_fraction": 0.25,
            "train.batch_size": 4,
            "train.epochs": 1,
        },
    }
    rows = []
    for lr in RATES:
        rows.append([f"{lr:g}"])
        for name, task in tasks.items():
            result = train(runs / f"dpo-{name}-{lr:g}", task | {"train.lr": lr})
            accuracy, change = (
                result.scores["preference_accuracy"],
                result.perplexity / result.base_perplexity,
            )
            rows[-1] += [f"{result.eval_loss:.3f}", f"{accuracy:.0%}", f"{change:,.2f}x"]
    measures = ("loss", "accuracy", "perplexity")
    print_table(["Rate", *(f"{name}: {measure}" for name in tasks for measure in measures)], rows)


def mismatched(data: Path) -> list[dict[str, str]]:
    """E2E's facts with their own description, and with that of another restaurant."""
    with (data / "e2e/devset.csv").open(encoding="utf-8", newline="") as lines:
        described = list({row["mr"]: row["ref"] for row in csv.DictReader(lines)}.items())[::3]
    return [
        {"prompt": facts, "chosen": text, "rejected": described[n - 7][1]}
        for n, (facts, text) in enumerate(described)
    ]


if __name__ == "__main__":
    main()
