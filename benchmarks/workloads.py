"""The workloads, as lorakit settings, and as the very same examples for the peers."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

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
SHAPES: dict[str, dict[str, Any]] = {
    # google/gemma-3-270m
    "gemma3": {
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "num_hidden_layers": 18,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
        "max_position_embeddings": 32_768,
    },
    # Qwen/Qwen3-0.6B
    "qwen3": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 1e6,
        "max_position_embeddings": 40_960,
        "tie_word_embeddings": True,
    },
    # LiquidAI/LFM2-350M. The model makes 4,608 of that inner width.
    "lfm2": {
        "model_type": "lfm2",
        "vocab_size": 65_536,
        "num_hidden_layers": 16,
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
}
"""The instruct workload on random weights in these shapes, with SmolLM2's tokenizer."""
NAMES = ("pairs", "blocks", "large", "instruct", *SHAPES)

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
    if name in ("instruct", *SHAPES):
        system = (data / "e2e/system.txt").read_text(encoding="utf-8").strip()
        model = _random_model(name, SHAPES[name], SMOLLM2, torch.bfloat16) if name in SHAPES else SMOLLM2
        return {**common, **pairs, "model.name": model, "data.system": system, "train.batch_size": 8}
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
    """Where gpt2-large cannot be had, random weights of its shape."""
    with suppress(UserError):
        if find_model(ModelSection(name=GPT2_LARGE)).weight_files:
            return GPT2_LARGE
    shape = {"model_type": "gpt2", "n_layer": 36, "n_embd": 1280, "n_head": 20}
    return _random_model("gpt2-large", shape, GPT2, torch.float32)


def _random_model(name: str, shape: dict[str, Any], tokenizer_of: str, dtype: torch.dtype) -> str:
    """Its folder, which is made once. Speed and memory hardly depend on the weights."""
    folder = Path(f"adapters/random-{name}").absolute()
    if not (folder / "tokenizer.json").exists():
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_of)
        ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
        # The row of a padding token would start as zeros, and so count as one that needs training.
        config = AutoConfig.for_model(**shape, **ends, pad_token_id=None)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)
