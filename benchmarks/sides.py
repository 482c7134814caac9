"""One side of a comparison, in a process of its own, which imports only what that side needs."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

HERE = Path(__file__).parents[1]
ONLY_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
}
"""The environment that holds torch and lorakit's kernels to the instructions of most laptops."""


@dataclass(frozen=True)
class Side:
    label: str
    library: Literal["lorakit", "lorakit-generate", "peft", "trl", "trl-dpo", "unsloth"]
    settings: dict[str, Any] = field(default_factory=dict)
    """lorakit's keys. A peer also reads them, and the keys `compile` and `precompute`."""
    checkout: Path = HERE
    """Where lorakit is imported from."""
    python: str = sys.executable


@dataclass(frozen=True)
class Measurement:
    step_seconds: list[float]
    start_up_seconds: float
    """From the start of the process to the end of the first step."""
    peak_bytes: int


class SideFailed(Exception):
    pass


def measure(
    side: Side, settings: dict[str, Any], rows: list[Any], timeout: float | None = None
) -> Measurement:
    """A peer trains on `rows`, and saves its adapter if the settings have an `output`."""
    with tempfile.TemporaryDirectory() as folder:
        task = Path(folder, "task.json")
        content = {"library": side.library, "settings": settings | side.settings, "rows": rows}
        task.write_text(json.dumps(content, default=str))
        began = time.time()
        environment = os.environ | {"PYTHONPATH": str(side.checkout)}
        command = [side.python, "-P", __file__, task]
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout)
        if done.returncode:
            raise SideFailed(f"{side.label} failed:\n{done.stderr}")
        result = json.loads(task.read_text())
    return Measurement(start_up_seconds=result.pop("first_step_ended") - began, **result)


def _run_lorakit(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    import lorakit

    quiet = {"report.sample_tokens": 0, "train.save_epochs": None, "train.save_minutes": None}
    lorakit.fit(output=folder / "adapter", **quiet, **settings)
    metrics = folder / "adapter/run/metrics.jsonl"
    seconds = [
        row["seconds"] for row in map(json.loads, metrics.read_text().splitlines()) if "seconds" in row
    ]
    return {
        "step_seconds": seconds,
        "first_step_ended": metrics.stat().st_mtime - sum(seconds[1:]),
    }


def _generate(settings: dict[str, Any]) -> dict[str, Any]:
    """Here a step is one token."""
    import lorakit
    from lorakit.inference.request import Request

    ends, choose = [], Request.choose

    def timed(*parts: Any) -> None:
        ends.append(time.time())
        choose(*parts)

    Request.choose = timed
    lorakit.generate(**settings["generate"], temperature=0, device=settings["train.device"])
    return {
        "step_seconds": [later - earlier for earlier, later in pairwise(ends)],
        "first_step_ended": ends[0],
    }


def _run_peer(library: str, settings: dict[str, Any], rows: list[Any], folder: Path) -> dict[str, Any]:
    """The script that people copy, at its best: no evaluation, saving or gradient checkpointing."""
    if library == "unsloth":
        import unsloth  # It has to come first.
    import torch
    import transformers
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **parts: Any) -> None:
            ends.extend([] if ends else [time.time()])

        def on_step_end(self, *_: Any, **parts: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.time())

    name, precision = settings["model.name"], settings["train.precision"]
    options = {}
    if (quantize := settings.get("model.quantize", "none")) != "none":
        options["device_map"] = {"": settings["train.device"]}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=quantize == "int8",
            load_in_4bit=quantize == "nf4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype={"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision),
        )
    rank, alpha = settings["lora.rank"], settings["lora.alpha"]
    torch.manual_seed(0)
    if library == "unsloth":
        plain = {"use_gradient_checkpointing": False}
        base, tokenizer = unsloth.FastLanguageModel.from_pretrained(name, load_in_4bit=False, **plain)
        model = unsloth.FastLanguageModel.get_peft_model(
            base, r=rank, lora_alpha=alpha, target_modules="all-linear", **plain
        )
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.eos_token
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
        lora = LoraConfig(
            task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules="all-linear", fan_in_fan_out=True
        )
        model = get_peft_model(base, lora)
    is_renamed = hasattr(transformers.TrainingArguments, "activation_checkpointing")
    arguments = {
        "output_dir": str(folder),
        "max_steps": settings["train.max_steps"],
        "per_device_train_batch_size": settings["train.batch_size"],
        "train_sampling_strategy": "sequential",
        "learning_rate": settings.get("train.lr", 2e-4),
        "use_cpu": settings["train.device"] == "cpu",
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "activation_checkpointing" if is_renamed else "gradient_checkpointing": False,
        "torch_compile": settings.get("compile", False),
        "save_strategy": "no",
        "report_to": [],
    }
    parts = {"model": model, "train_dataset": Dataset.from_list(rows), "callbacks": [Clock()]}
    if library in ("trl", "unsloth"):
        from trl import SFTConfig, SFTTrainer

        trainer = SFTTrainer(args=SFTConfig(**arguments), processing_class=tokenizer, **parts)
    elif library == "trl-dpo":
        from trl import DPOConfig, DPOTrainer

        class OnIds(DPOTrainer):
            def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
                return dataset

        config = DPOConfig(**arguments, precompute_ref_log_probs=settings.get("precompute", False))
        trainer = OnIds(args=config, processing_class=tokenizer, **parts)
    else:
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer = transformers.Trainer(
            args=transformers.TrainingArguments(**arguments), data_collator=collator, **parts
        )
    trainer.train()
    if "output" in settings:
        model.save_pretrained(settings["output"])
    return {
        "step_seconds": [later - earlier for earlier, later in pairwise(ends)],
        "first_step_ended": ends[1],
    }


def _hide_bf16() -> None:
    """torch still lists what the CPU has, and lorakit would take a bf16 that is now emulated."""
    import torch

    left = {name: has for name, has in torch.cpu.get_capabilities().items() if "bf16" not in name}
    torch.cpu.get_capabilities = lambda: left


def _main(file: Path) -> None:
    task = json.loads(file.read_text())
    settings = task["settings"]
    if ONLY_AVX2.items() <= os.environ.items():
        _hide_bf16()
    if task["library"] == "lorakit":
        result = _run_lorakit(settings, file.parent)
    elif task["library"] == "lorakit-generate":
        result = _generate(settings)
    else:
        os.chdir(file.parent)  # Unsloth leaves a cache where it runs.
        result = _run_peer(task["library"], settings, task["rows"], file.parent)

    # From this checkout, whichever has trained.
    sys.path.insert(0, str(HERE))
    for name in [name for name in sys.modules if name.partition(".")[0] == "lorakit"]:
        del sys.modules[name]
    from lorakit.system.hardware import choose_hardware, peak_memory

    result["peak_bytes"] = peak_memory(choose_hardware(settings["train.device"]).device)
    file.write_text(json.dumps(result))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
