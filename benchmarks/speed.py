"""lorakit beside its peers, as a table for docs/performance.md: python -m benchmarks.speed DATA"""

import argparse
import os
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from statistics import median

from benchmarks.limit import matmul_limit
from benchmarks.sides import ONLY_AVX2, Measurement, Side, measure
from benchmarks.studies import print_table
from benchmarks.workloads import NAMES, examples_for_peers, tokenized, workload
from lorakit.model.files import find_model
from lorakit.model.load import ModelSpec, meta_model
from lorakit.model.lora import lora_config
from lorakit.model.memory import plan_memory
from lorakit.recipe_file import load_recipe
from lorakit.system.hardware import Hardware, choose_hardware
from lorakit.training.defaults import shared_tokens

OURS = [
    Side("lorakit, floats", "lorakit", {"model.quantize": "none"}),
    Side("lorakit", "lorakit", {"model.quantize": "int8"}),
]
LEANEST = Side(
    "lorakit, int8, gradient checkpointing",
    "lorakit",
    {"model.quantize": "int8", "train.gradient_checkpointing": True},
)
WARM_UP = 2
"""Steps. torch.compile compiles again when it first meets another shape."""
HEADER = ["Side", "Tokens/s (range)", "Ratio", "Of the limit", "Peak GiB", "Estimated", "Start-up s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with e2e/ and shakespeare/")
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed, after two that are not")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--avx2", action="store_true", help="hold every side to AVX2")
    parser.add_argument("--released", type=Path, help="a checkout of an earlier lorakit, as a further side")
    parser.add_argument("--unsloth", help="the python of an environment with Unsloth, as a further peer")
    parser.add_argument("--sides", default="", help="only those whose label has this regular expression")
    options = parser.parse_args()
    if options.avx2 and not ONLY_AVX2.items() <= os.environ.items():
        sys.exit(subprocess.call([sys.executable, *sys.orig_argv[1:]], env=os.environ | ONLY_AVX2))

    hardware = choose_hardware(options.device, "fp32" if options.avx2 else "auto")
    sides = peers(hardware, options.unsloth) + OURS
    if options.released:
        sides += [
            replace(side, label=f"released {side.label}", checkout=options.released.absolute())
            for side in OURS
        ]
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft", "trl"))
    print(f"{hardware.describe()}; {libraries}. {options.rounds} rounds of {options.steps} timed steps.")
    for name in options.workloads:
        settings = workload(name, options.data.absolute())
        settings |= {"train.device": options.device, "train.max_steps": WARM_UP + options.steps}
        chosen = [
            side
            for side in ([*sides, LEANEST] if name == "large" else sides)
            if re.search(options.sides, side.label)
        ]
        compare(name, settings, chosen, hardware, options.rounds)


def peers(hardware: Hardware, unsloth: str | None) -> list[Side]:
    kinds = [
        ("peft + Trainer", "peft", {}),
        ("peft + Trainer + torch.compile", "peft", {"compile": True}),
        ("TRL", "trl", {}),
    ]
    own_environment = [Side("Unsloth", "unsloth", {"train.precision": hardware.precision}, python=unsloth)]
    return (own_environment if unsloth else []) + [
        Side(f"{label}, {precision}", library, {"train.precision": precision, **settings})
        for label, library, settings in kinds
        for precision in dict.fromkeys(["fp32", hardware.precision])
    ]


def compare(name: str, settings: dict, sides: list[Side], hardware: Hardware, rounds: int) -> None:
    rows = examples_for_peers(settings, settings["train.max_steps"])
    timed_rows = rows[WARM_UP * settings["train.batch_size"] :]
    tokens = sum(len(row["input_ids"]) for row in timed_rows)

    runs: dict[str, list[Measurement]] = defaultdict(list)
    for _ in range(rounds):
        for side in sides:
            runs[side.label].append(measure(side, settings, rows))
            print(name, side.label, runs[side.label][-1], file=sys.stderr)
    rates = {label: [tokens / sum(run.step_seconds[WARM_UP:]) for run in own] for label, own in runs.items()}
    others = [side for side in sides if side.library != "lorakit"] or sides[-1:]
    baseline = max((side.label for side in others), key=lambda label: median(rates[label]))
    limits = matmul_limit(settings, timed_rows, hardware)

    def cells(side: Side) -> list[str]:
        own, rate = rates[side.label], median(rates[side.label])
        limit = limits.get(side.settings.get("model.quantize", "none"))
        return [
            side.label + (" (the baseline)" if side.label == baseline else ""),
            f"{rate:,.0f} ({min(own):,.0f} to {max(own):,.0f})",
            f"{rate / median(rates[baseline]):.2f}x",
            f"{rate / limit:.0%}" if limit else "",
            f"{max(run.peak_bytes for run in runs[side.label]) / 2**30:.2f}",
            f"{estimate(settings | side.settings, hardware) / 2**30:.2f}" if side in [*OURS, LEANEST] else "",
            f"{median(run.start_up_seconds for run in runs[side.label]):.0f}",
        ]

    in_words = ", ".join(
        f"{rate:,.0f} tokens/s in {kind.replace('none', hardware.precision)}" for kind, rate in limits.items()
    )
    print(f"\n**{name}**, on {settings['model.name']}. The limit: {in_words}.\n")
    print_table(HEADER, [cells(side) for side in sides])
    sys.stdout.flush()


def estimate(settings: dict, hardware: Hardware) -> int:
    recipe = load_recipe(None, settings)
    spec = ModelSpec(find_model(recipe.model), hardware.device, train=True)
    spec = replace(spec, lora=lora_config(recipe.lora, meta_model(spec), []))
    split = tokenized(recipe).train
    plan = plan_memory(spec, recipe.train, split.lengths, recipe.model.quantize, shared=shared_tokens(split))
    return plan.estimate


if __name__ == "__main__":
    main()
