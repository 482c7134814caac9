"""The model's answers to a few fixed prompts, at each evaluation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import TrainerCallback

from lorakit.data.records import Prompt
from lorakit.data.template import Template
from lorakit.inference.generate import GenerationConfig, generate_texts
from lorakit.recipe import Recipe
from lorakit.system import processes
from lorakit.system.hardware import Hardware


def write_samples(
    model: nn.Module, template: Template, data_prompts: list[Prompt], recipe: Recipe, hardware: Hardware
) -> dict[str, str]:
    """Drawn from generators of their own, so training's random state is left alone."""
    if not recipe.report.sample_tokens or processes.rank() != 0:
        return {}
    sampling = GenerationConfig(
        recipe.report.sample_tokens, temperature=0.7, top_p=0.95, seed=recipe.train.seed
    )
    prompts = template.prompts(recipe.report.prompts) or data_prompts
    with hardware.autocast():
        texts = generate_texts(model, template, prompts, sampling, quiet=True)
    return {prompt.text: text for prompt, text in zip(prompts, texts, strict=True)}


@dataclass
class Samples(TrainerCallback):
    write: Callable[[], dict[str, str]]

    def on_evaluate(self, *_: Any, metrics: dict[str, Any], **parts: Any) -> None:
        metrics["samples"] = self.write()
