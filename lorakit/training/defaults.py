"""What a run's unset keys come to. benchmarks/README.md has the sweeps behind these rules.

A run stores what was chosen for it, and resumes with that, whatever the rules are by then.
"""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from lorakit.data.dataset import Split, TokenizedData
from lorakit.data.detect import detect
from lorakit.recipe import Recipe

logger = logging.getLogger(__name__)

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_TELLING_ROWS = 2000
STEP_TOKENS = 400
"""Fewer make a CPU's matmuls slower, and more make fewer steps in the same time."""
MOST_EXAMPLES = 16
EPOCHS, MOST_EPOCHS = 3, 10
ENOUGH_STEPS = 100
HIGHEST_RATE = 1e-2
SMALL_MODEL = 110_000_000
"""Weights in the blocks. gpt2 has 85 million, and SmolLM2-135M has 106."""
MINUTES = 30
_STEPS_BETWEEN_EVALUATIONS = 25


def with_base(recipe: Recipe, began_with: str | None = None) -> Recipe:
    """Settles `model.name: auto`. A run that `began_with` a default base keeps it."""
    if recipe.model.name != "auto":
        return recipe
    # These keys mean something only to a certain base.
    is_about_gpt2 = recipe.model.revision or recipe.lora.targets or recipe.train.method == "scratch"
    if began_with in (GPT2, SMOLLM2):
        name = began_with
    elif is_about_gpt2 or not _writes_answers(recipe):
        name = GPT2
    else:
        name = SMOLLM2
        logger.info(f"The base is {name}, which learns to write answers sooner. Set model.name for another.")
    return settled(recipe, {"model.name": name})


def _writes_answers(recipe: Recipe) -> bool:
    """As against going on with a text or choosing a label, at which gpt2's speed wins."""
    spec = detect(recipe)
    if not spec.format.has_roles or spec.data.answers == "labels":
        return False
    from lorakit.data.answer_kinds import LabelCounter, plain_answer
    from lorakit.data.transforms import Reading, read

    rows, labels = read(spec.sources, Reading(spec, recipe)), LabelCounter(())
    first = [*islice(rows, _TELLING_ROWS)]
    if any(row.tools or any(message.extras for message in row.messages) for row in first):
        return False  # SmolLM2's chat template has no place for tools.
    return not (all(labels.add(row, plain_answer(row)) for row in chain(first, rows)) and labels.is_closed)


def choose(recipe: Recipe, data: TokenizedData, processes: int = 1) -> dict[str, Any]:
    """By recipe key. `model.quantize` waits for the parity check, and `train.lr` for the run's length."""
    train, examples = recipe.train, len(data.train)
    is_usual = train.method == "lora" and data.objective == "sft"
    # A rate means something else to each optimizer.
    optimizer = "muon" if is_usual and not train.lr else "adamw"

    # A long prompt with a short answer teaches little, so a step needs several all the same.
    tokens = min(
        data.train.token_count / examples - shared_tokens(data.train), 3 * data.train.target_count / examples
    )
    batch_size = 2 ** round(math.log2(max(1, STEP_TOKENS / max(1, tokens)))) if is_usual else MOST_EXAMPLES
    # On small data, smaller steps come first: they take no longer, and repeat no example more often.
    batch_size = min(batch_size, MOST_EXAMPLES, max(2, examples * (train.epochs or EPOCHS) // ENOUGH_STEPS))
    batch_size = train.batch_size or batch_size * processes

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


def shared_tokens(split: Split) -> int:
    """The tokens that all examples begin with, such as a system prompt. A step computes them once."""
    rows = [split.dataset[row]["input_ids"].tolist() for row in range(0, len(split), len(split) // 8 + 1)]
    return len(os.path.commonprefix(rows)) if len(rows) > 1 else 0  # noqa: RUF071 (they are no paths)


def rate(recipe: Recipe, steps: int, block_weights: int) -> dict[str, float]:
    """Muon moves each weight by one size. The noise in that adds up as the root of steps and of weights."""
    if recipe.train.optimizer != "muon" or recipe.train.objective != "sft":
        return {}
    excess = max(1, steps / ENOUGH_STEPS) * max(1, block_weights / SMALL_MODEL)
    return {"train.lr": float(f"{HIGHEST_RATE / math.sqrt(excess):.2g}")}


def rows_together(data: TokenizedData) -> int:
    """Of those that share a prompt, which is then computed once. More would leave a step too few prompts."""
    return 2 if data.template.config.has_answers else 1


def unset(recipe: Recipe, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `chosen` that the recipe leaves open. Whoever names a length gets that, and no budget."""
    train = recipe.train
    of_length = ("train.epochs", "train.max_minutes", "train.eval_steps")
    own = {
        f"{name}.{key}": value
        for name in ("model", "train")
        for key, value in vars(getattr(recipe, name)).items()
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
