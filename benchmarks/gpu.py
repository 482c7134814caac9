"""The GPU tests, then lorakit beside peft + Trainer, in one table: python -m benchmarks.gpu

It needs no network and no data: the weights are random, and the text is the recipes' own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Tokenizer

from benchmarks.sides import HERE, Side, SideFailed, measure
from benchmarks.studies import table
from benchmarks.workloads import examples_for_peers
from lorakit.errors import UserError
from lorakit.system.hardware import choose_hardware

DATA, WARM_UP = HERE / "recipes/data", 2
SHAPES: dict[str, dict[str, Any]] = {
    "gpt2-large": {"model_type": "gpt2", "num_hidden_layers": 36, "n_embd": 1280, "n_head": 20},
    "instruct": {  # SmolLM2-135M
        "model_type": "llama",
        "num_hidden_layers": 30,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
}
WORKLOADS: dict[str, dict[str, Any]] = {
    "gpt2-large": {
        "data.train": DATA / "DMsParsedTrain.txt",
        "data.format": "text",
        "data.max_length": 256,
        "train.batch_size": 4,
    },
    "instruct": {
        "data.train": DATA / "tickets.csv",
        "data.system": (DATA / "lighthouse.txt").read_text(encoding="utf-8")[:500].strip(),
        "data.prompt_template": "{{ label }}: {{ subject }}",
        "data.completion_template": "{{ body }}",
        "train.batch_size": 16,
    },
}
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
HEADER = ["Workload", "Precision", "peft + Trainer, tokens/s", "GiB", "lorakit, tokens/s", "GiB", "Ratio"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu is a rehearsal")
    parser.add_argument("--layers", type=int, help="fewer than the real models have, for a rehearsal")
    parser.add_argument("--steps", type=int, default=8, help="timed, after two that are not")
    parser.add_argument("--minutes", type=float, default=9, help="whatever would end later is left out")
    parser.add_argument("--output", type=Path, default=Path("adapters/gpu.md"))
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    os.environ["HF_HUB_OFFLINE"] = "1"
    try:
        hardware = choose_hardware(options.device)
    except UserError as error:
        sys.exit(str(error))

    has_passed, summary = run_tests(20 * options.minutes)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))
    heading = f"{hardware.describe()}; {libraries}. Layers: {options.layers or 'all'}. Tests: {summary}\n\n"
    options.output.parent.mkdir(parents=True, exist_ok=True)
    precisions = {
        **{name: {"train.precision": name} for name in ("bf16", "fp16")},
        **{name: {"train.precision": hardware.precision, "model.quantize": name} for name in ("int8", "nf4")},
    }
    common = {"lora.rank": 8, "lora.alpha": 16, "data.eval_fraction": 0, "train.device": options.device}
    common["train.max_steps"] = WARM_UP + options.steps
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        models = {name: random_model(name, options.layers, Path(folder, name)) for name in SHAPES}
        for precision, changes in precisions.items():
            for name, model in models.items():
                cells = compare({"model.name": model, **common, **WORKLOADS[name], **changes}, deadline)
                rows.append([name, precision, *cells, *[""] * (5 - len(cells))])
                options.output.write_text(heading + table(HEADER, rows), encoding="utf-8")
    print(options.output.read_text(encoding="utf-8"))
    return int(not has_passed or any("failed" in row for row in rows))


def run_tests(seconds: float) -> tuple[bool, str]:
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-q", "--tb=short"]
    try:
        done = subprocess.run(command, cwd=HERE, stdout=subprocess.PIPE, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return False, "they ran out of time"
    print(done.stdout, file=sys.stderr)
    return not done.returncode, done.stdout.strip().rpartition("\n")[2] or "they did not start"


def random_model(name: str, layers: int | None, folder: Path) -> str:
    texts = (file.read_text(encoding="utf-8") for file in sorted(DATA.iterdir()))
    tokenizer = GPT2Tokenizer().train_new_from_iterator(texts, 8000, show_progress=False)
    tokenizer.chat_template = CHAT_TEMPLATE if name == "instruct" else None
    tokenizer.save_pretrained(folder)
    shape = SHAPES[name] | dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.eos_token_id)
    config = AutoConfig.for_model(**shape | ({"num_hidden_layers": layers} if layers else {}))
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def compare(settings: dict[str, Any], deadline: float) -> list[str]:
    if "model.quantize" in settings and not find_spec("bitsandbytes"):
        return ["skipped: no bitsandbytes"]
    try:
        choose_hardware(settings["train.device"], settings["train.precision"])
    except UserError:
        return ["skipped: the device lacks it"]
    rows = examples_for_peers(settings, settings["train.max_steps"])
    tokens = sum(len(row["input_ids"]) for row in rows[WARM_UP * settings["train.batch_size"] :])
    cells, rates = [], []
    for library in ("peft", "lorakit"):
        try:
            run = measure(Side(library, library), settings, rows, max(0, deadline - time.monotonic()))
            rates.append(tokens / sum(run.step_seconds[WARM_UP:]))
            cells += [f"{rates[-1]:,.0f}", f"{run.peak_bytes / 2**30:.2f}"]
        except subprocess.TimeoutExpired:
            cells += ["out of time", ""]
        except SideFailed as error:
            print(error, file=sys.stderr)
            cells += ["failed", ""]
    return cells + [f"{ours / rates[0]:.2f}x" for ours in rates[1:]]


if __name__ == "__main__":
    sys.exit(main())
