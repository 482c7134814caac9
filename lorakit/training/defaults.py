"""What a run's unset keys come to. benchmarks/README.md has the sweeps behind these rules.

A run stores what was chosen for it, and resumes with that, whatever the rules are by then.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lorakit.data.dataset import TokenizedData
from lorakit.recipe import Recipe
from lorakit.system import processes

STEP_TOKENS = 400
"""Fewer make a CPU's matmuls slower, and more make fewer steps in the same time."""
MOST_EXAMPLES = 16
EPOCHS, MOST_EPOCHS = 3, 10
ENOUGH_STEPS = 100
MINUTES = 30
_STEPS_BETWEEN_EVALUATIONS = 25


def choose(recipe: Recipe, data: TokenizedData) -> dict[str, Any]:
    """By recipe key. `model.quantize: auto` waits for the parity check."""
    train, examples = recipe.train, len(data.train)
    is_usual = train.method == "lora" and data.objective == "sft"
    # A rate means something else to each optimizer.
    optimizer = "muon" if is_usual and not train.lr else "adamw"

    # A prompt's shared start is computed once, so the learned tokens are the better guide.
    tokens = min(data.train.token_count, 3 * data.train.target_count) / examples
    batch_size = 2 ** round(math.log2(max(1, STEP_TOKENS / max(1, tokens)))) if is_usual else MOST_EXAMPLES
    # On small data, smaller steps come first: they take no longer, and repeat no example more often.
    batch_size = min(batch_size, MOST_EXAMPLES, max(2, examples * (train.epochs or EPOCHS) // ENOUGH_STEPS))
    batch_size = train.batch_size or batch_size * processes.count()

    steps = math.ceil(examples / batch_size)
    epochs = min(max(EPOCHS, math.ceil(ENOUGH_STEPS / steps)), MOST_EPOCHS)
    is_by_epoch = train.save_epochs == 1 and not (train.save_steps or train.patience)
    is_short = is_by_epoch and steps < _STEPS_BETWEEN_EVALUATIONS
    return {
        "train.optimizer": optimizer,
        "train.batch_size": batch_size,
        "train.epochs": epochs,
        "train.max_minutes": MINUTES,
        "train.eval_steps": steps * math.ceil(_STEPS_BETWEEN_EVALUATIONS / steps) if is_short else None,
    }


def rows_together(data: TokenizedData) -> int:
    """Of those that share a prompt, which is then computed once. More would leave a step too few prompts."""
    return 2 if data.template.config.has_answers else 1


def unset(recipe: Recipe, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `chosen` that the recipe leaves open. Whoever names a length gets that, and no budget."""
    train = recipe.train
    of_length = ("train.epochs", "train.max_minutes", "train.eval_steps")
    own = {"model.quantize": recipe.model.quantize} | {
        f"train.{key}": value for key, value in vars(train).items()
    }
    return {
        key: value
        for key, value in chosen.items()
        if own.get(key, key) in (None, "auto")
        and not (key in of_length and (train.epochs or train.max_steps))
    }


def settled(recipe: Recipe, chosen: Mapping[str, Any]) -> Recipe:
    for key, value in unset(recipe, chosen).items():
        section, _, name = key.partition(".")
        recipe = replace(recipe, **{section: replace(getattr(recipe, section), **{name: value})})
    return recipe
