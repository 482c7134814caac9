"""Greedy generation with an adapter, beside llama.cpp: python -m benchmarks.generation"""

import argparse
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import lorakit
from benchmarks.sides import Side, measure
from benchmarks.studies import print_table
from benchmarks.workloads import GPT2_LARGE
from lorakit.system.hardware import choose_hardware

PROMPT, TOKENS = "The history of the lighthouse begins in the year", 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GPT2_LARGE)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        adapter = new_adapter(options.model, Path(folder, "adapter"))
        sides: dict[str, Callable[[], float]] = {}
        sides["lorakit, fp32"] = partial(ours, adapter, quantize="none")
        sides["lorakit"] = partial(ours, adapter)
        if shutil.which("llama-bench"):
            lorakit.merge(adapter, output=Path(folder, "merged"), format="gguf", dtype="q8_0")
            sides["llama.cpp, merged, q8_0"] = partial(llama_cpp, *Path(folder, "merged").glob("*.gguf"))
        rounds = [[run() for run in sides.values()] for _ in range(options.rounds)]
    rates = dict(zip(sides, zip(*rounds, strict=True), strict=True))
    first = median(next(iter(rates.values())))
    print(f"{options.model} on {choose_hardware('cpu').describe()}, {options.rounds} rounds.\n")
    print_table(
        ["Side", "Tokens/s (range)", "Ratio"],
        (
            [
                label,
                f"{median(each):.1f} ({min(each):.1f} to {max(each):.1f})",
                f"{median(each) / first:.2f}x",
            ]
            for label, each in rates.items()
        ),
    )


def new_adapter(model: str, folder: Path) -> Path:
    """Untrained, as its values cost no time."""
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def ours(adapter: Path, **options: str) -> float:
    asked = {"model": adapter, "prompt": PROMPT, "max_new_tokens": TOKENS, **options}
    side = Side("lorakit", "lorakit-generate")
    return 1 / fmean(measure(side, {"generate": asked, "train.device": "cpu"}, []).step_seconds[2:])


def llama_cpp(model: Path) -> float:
    flags = f"-p 0 -n {TOKENS} -r 1 -t {torch.get_num_threads()} -o json".split()
    done = subprocess.run(["llama-bench", "-m", model, *flags], capture_output=True, check=True)
    return json.loads(done.stdout)[0]["avg_ts"]


if __name__ == "__main__":
    main()
