"""lorakit fit: from a recipe to an adapter."""

import time
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, Literal, overload

from lorakit.commands import command
from lorakit.recipe import Data
from lorakit.recipe_file import load_recipe
from lorakit.results import DryRunResult, FitResult
from lorakit.system.allocator import postponing, rare_collections

Source = Data | None
Callbacks = Sequence[Any] | None
Collator = Callable[..., Any] | None


@overload
def fit(
    source: Source = None,
    *,
    overwrite: bool = False,
    dry_run: Literal[False] = False,
    callbacks: Callbacks = None,
    data_collator: Collator = None,
    **settings: Any,
) -> FitResult: ...
@overload
def fit(
    source: Source = None,
    *,
    overwrite: bool = False,
    dry_run: Literal[True],
    callbacks: Callbacks = None,
    data_collator: Collator = None,
    **settings: Any,
) -> DryRunResult: ...
@command
@rare_collections()
def fit(
    source: Source = None,
    *,
    overwrite: bool = False,
    dry_run: bool = False,
    callbacks: Callbacks = None,
    data_collator: Collator = None,
    **settings: Any,
) -> FitResult | DryRunResult:
    """Train an adapter. Run again, it resumes where it stopped.

    Args:
        source: A recipe, or a data file to train on with the defaults. In Python, also rows in memory.
        overwrite: Replace a different run in the output folder, once the new one is whole.
        dry_run: Time a few steps, and report the expected time and memory. Writes no adapter.
        callbacks: transformers' TrainerCallback objects or classes.
        data_collator: Makes a batch's ids and labels from a list of examples.
        **settings: Recipe keys, which win over the recipe's, such as train={"epochs": 1}.
    """
    began = time.perf_counter()
    recipe = load_recipe(source, settings)

    with postponing("scipy.optimize", "linear_sum_assignment"):  # For the losses of object detectors.
        import_module("transformers.loss.loss_utils")
    import_module("peft")  # It imports whatever extras are installed, and those should meet no stand-in.
    with postponing("datasets"):
        from lorakit.training.fit import fit
        from lorakit.training.user_callbacks import instances

    callbacks = instances(callbacks) if callbacks else ()
    return fit(
        recipe,
        overwrite=overwrite,
        dry_run=dry_run,
        began=began,
        callbacks=callbacks,
        data_collator=data_collator,
    )
