"""Which optimizer needs the fewest steps: python -m benchmarks.optimizers DATA

Every entry is a whole run with its own schedule. One model serves all the runs of a task, in int8.
"""

import argparse
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from benchmarks.studies import arguments, print_table, tasks
from benchmarks.workloads import GPT2, SMOLLM2
from lorakit.adapter.open import new_tokens, open_saved
from lorakit.data.prepare import prepare
from lorakit.fast.patches import patch_names
from lorakit.model import Speedups
from lorakit.model.load import ModelSpec, build_model, meta_model, patch
from lorakit.model.logprobs import token_logprobs
from lorakit.model.lora import lora_config
from lorakit.recipe_file import load_recipe
from lorakit.training.collator import collator_for, step_indices
from lorakit.training.optimizer import Muon
from lorakit.training.trainer import lr_factor

RUNS = ["adamw:2e-3:56", "muon:5e-3:40", "adamw:2e-3:40", "adamw:5e-3:40"]


class Study:
    def __init__(self, settings: dict[str, Any]) -> None:
        recipe = load_recipe(None, settings)
        start = open_saved(recipe.model)
        known = len(start.tokenizer)
        self.data = prepare(recipe, start.tokenizer, start.source.position_limit, start.template_config)
        new_ids = range(known, len(start.tokenizer))
        spec = ModelSpec(start.source, new_tokens=new_tokens(self.data.template, new_ids), train=True)
        spec = replace(spec, lora=lora_config(recipe.lora, meta_model(spec), new_ids))
        self.recipe, self.model = recipe, build_model(spec, quantize="int8")
        self.patches = patch(self.model, Speedups("fp32", patch_names()))
        self.collator = collator_for(start.tokenizer, packs=True)
        self.trained = {name: param for name, param in self.model.named_parameters() if param.requires_grad}
        self.first = {name: param.detach().clone() for name, param in self.trained.items()}

    def run(self, kind: str, lr: float, steps: int, seed: int) -> float:
        """The held-out loss at the end. The seed decides A's start and the examples' order."""
        torch.manual_seed(seed)
        for name, param in self.trained.items():
            param.data.copy_(self.first[name])
            if "lora_A" in name:
                param.data.uniform_(-1, 1).div_(param.shape[1] ** 0.5)
        order = (
            step_indices(len(self.data.train), self.recipe.train.batch_size, seed, n) for n in range(steps)
        )
        batches = [[self.data.train.dataset[int(i)] for i in indices] for indices in order]
        adamw = torch.optim.AdamW(self.trained.values(), lr, weight_decay=0)
        optimizer = {"adamw": adamw, "muon": Muon(self.model, lr, 0)}[kind]
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda n: lr_factor(self.recipe.train, steps, n)
        )
        for batch in batches:
            self.model.zero_grad()
            with self.patches.applied():
                self._loss(batch).backward()
            torch.nn.utils.clip_grad_norm_(self.trained.values(), 1.0)
            optimizer.step()
            schedule.step()
        held_out = list(self.data.validation.dataset)[: 10 * self.recipe.train.batch_size]
        with torch.no_grad(), self.patches.applied():
            return float(self._loss(held_out))

    def _loss(self, examples: list[Any]) -> Tensor:
        return -torch.cat(token_logprobs(self.model, self.collator(examples), self.patches.head)).mean()


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", default=[GPT2, SMOLLM2])
    parser.add_argument("--tasks", nargs="+", default=["pairs", "blocks", "dms", "instruct"])
    parser.add_argument("--optimizers", nargs="+", default=RUNS, help="each as KIND:RATE:STEPS")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    rows = [
        [f"{task}, {Path(model).name}", *cells(options, model, task)]
        for model in options.models
        for task in options.tasks
    ]
    print_table(["Task", *options.optimizers], rows)


def cells(options: argparse.Namespace, model: str, task: str) -> Iterator[str]:
    """The mean loss, and in how many seeds it is at most that of the first column."""
    file, known = options.runs / f"optimizers-{task}-{Path(model).name}.json", {}
    with suppress(FileNotFoundError):
        known = json.loads(file.read_text())
    study, first = None, None
    for run in options.optimizers:
        kind, lr, steps = run.split(":")
        losses = known.setdefault(run, [])
        for seed in range(len(losses), options.seeds):
            study = study or Study(tasks(options.data.absolute())[task] | {"model.name": model})
            losses.append(study.run(kind, float(lr), int(steps), seed))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(known))
        losses = losses[: options.seeds]
        wins = f" ({sum(map(float.__le__, losses, first))})" if first else ""
        first = first or losses
        yield f"{fmean(losses):.3f}{wins}"


if __name__ == "__main__":
    main()
