"""The workloads, as lorakit settings, and as the very same examples for the peers."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from lorakit.data.prepare import TokenizedData, prepare
from lorakit.data.records import Example
from lorakit.data.template import TemplateConfig
from lorakit.errors import UserError
from lorakit.model.files import find_model
from lorakit.recipe import ModelSection, Recipe
from lorakit.recipe_file import load_recipe
from lorakit.training.collator import StepLoader
from lorakit.training.defaults import GPT2, SMOLLM2, rows_together

GPT2_LARGE = "openai-community/gpt2-large"
NAMES = ("pairs", "blocks", "large", "instruct")

Row = dict[str, list[int]]


def workload(name: str, data: Path) -> dict[str, Any]:
    common = {"model.name": GPT2, "lora.rank": 8, "lora.alpha": 16, "data.eval_fraction": 0}
    pairs = {
        "data.train": str(data / "e2e/devset.csv"),
        "data.prompt_column": "mr",
        "data.completion_column": "ref",
    }
    if name == "pairs":
        return {**common, **pairs, "train.batch_size": 16}
    if name == "instruct":
        system = (data / "e2e/system.txt").read_text(encoding="utf-8").strip()
        return {**common, **pairs, "model.name": SMOLLM2, "data.system": system, "train.batch_size": 8}
    blocks = {
        "data.train": str(data / "shakespeare/input.txt"),
        "data.format": "text",
        "data.max_length": 256,
    }
    if name == "blocks":
        return {**common, **blocks, "train.batch_size": 4}
    return {**common, **blocks, "train.batch_size": 1, "model.name": _large_model()}


def examples_for_peers(settings: dict[str, Any], steps: int) -> list[Row]:
    """What lorakit trains on in its first steps, in order."""
    recipe = load_recipe(None, settings)
    return list(map(_row, first_examples(recipe, tokenized(recipe), steps)))


def first_examples(recipe: Recipe, data: TokenizedData, steps: int) -> list[Example]:
    size, seed = recipe.train.examples_per_step, recipe.train.seed
    loader = StepLoader(data.train, size, seed, None, None, rows_together(data))
    return [data.train.dataset[int(index)] for step in range(steps) for index in loader.indices(step)]


def tokenized(recipe: Recipe) -> TokenizedData:
    source = find_model(recipe.model)
    return prepare(recipe, source.load_tokenizer(), source.position_limit, TemplateConfig())


def _row(example: Example) -> Row:
    labels = np.where(example["loss_mask"], example["input_ids"], -100)
    return {"input_ids": example["input_ids"].tolist(), "labels": labels.tolist()}


def _large_model() -> str:
    """Where gpt2-large cannot be had, random weights of its shape: speed and memory hardly depend on them."""
    with suppress(UserError):
        if find_model(ModelSection(name=GPT2_LARGE)).weight_files:
            return GPT2_LARGE
    folder = Path("adapters/random-gpt2-large").absolute()
    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        GPT2LMHeadModel(GPT2Config(n_layer=36, n_embd=1280, n_head=20)).save_pretrained(folder)
        AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return str(folder)
