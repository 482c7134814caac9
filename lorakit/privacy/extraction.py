"""Trying to draw private values out of a model."""

from collections.abc import Sequence
from typing import Any

from lorakit.data.template import Template
from lorakit.inference.generate import GenerationConfig, generate
from lorakit.privacy.values import PrivateValue, prompts_for
from lorakit.recipe import Recipe

SPARE_TOKENS = 8
"""The model may put a few words before the value."""


def drawn_out(
    model: Any, template: Template, values: Sequence[PrivateValue], recipe: Recipe
) -> list[PrivateValue]:
    """The values that the model writes, greedily, when it is given what led up to them."""
    tokenizer = template.tokenizer
    attempts = [
        (value, prompt)
        for value in values
        for prompt in {tuple(ids) for each in value.contexts for ids in prompts_for(each, template, recipe)}
        # To repeat what stands in the prompt gives nothing away.
        if not value.is_in(tokenizer.decode(prompt))
    ]
    if not attempts:
        return []
    longest = max(map(len, tokenizer.encode([value.value for value, _ in attempts])))
    prompts, sampling = [prompt for _, prompt in attempts], GenerationConfig(longest + SPARE_TOKENS)
    answers = generate(model, prompts, sampling, template.stop_ids, quiet=True)
    hits = (
        value for (value, _), ids in zip(attempts, answers, strict=True) if value.is_in(tokenizer.decode(ids))
    )
    return list({id(value): value for value in hits}.values())
