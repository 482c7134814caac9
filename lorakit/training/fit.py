"""A run from start to end: data, model, trainer, adapter. Whatever can be refused is, before weights load."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from transformers import TrainerCallback

from lorakit.adapter.open import new_tokens, open_saved
from lorakit.adapter.trained_on import data_for, earlier_data
from lorakit.inference.task import task_for
from lorakit.model.embeddings import untrained_ids
from lorakit.model.files import check_float
from lorakit.model.load import ModelSpec, build_model, choose_device, meta_model, patch, scratch_config
from lorakit.model.lora import lora_config
from lorakit.recipe import Recipe
from lorakit.results import DryRunResult, FitResult
from lorakit.system import processes
from lorakit.system.allocator import let_go
from lorakit.system.hardware import clock, explaining_exhausted_memory, limit_threads
from lorakit.training.callbacks import train
from lorakit.training.collator import Collator
from lorakit.training.defaults import with_base
from lorakit.training.finish import finish
from lorakit.training.objectives import objective_for
from lorakit.training.plan import deadline, dry_run_result, fit_into_budget, make_plan, show_plan
from lorakit.training.run import Run, earlier_base
from lorakit.training.trainer import LoraTrainer, check_environment
from lorakit.training.user_collator import checked_collator

logger = logging.getLogger(__name__)


def fit(
    recipe: Recipe,
    *,
    overwrite: bool,
    dry_run: bool,
    began: float,
    callbacks: Sequence[TrainerCallback] = (),
    data_collator: Collator | None = None,
) -> FitResult | DryRunResult:
    limit_threads()
    check_environment(recipe.report.to)
    device = choose_device(recipe.train.device, recipe.model.quantize)
    processes.join(device)

    # 1. What training starts from: its tokenizer and its shape, but no weights yet.
    began -= clock.left_out
    if recipe.model.name == "auto":
        recipe = with_base(recipe, None if dry_run else earlier_base(recipe, overwrite))
    with clock.stopped():  # It may download the model.
        start = open_saved(recipe.model)
    known_tokens, is_new = len(start.tokenizer), recipe.train.method == "scratch"
    if start.lora and not is_new:
        recipe = replace(recipe, lora=start.shape_for(recipe))

    with (
        Run.open(recipe.output, start, overwrite=overwrite, dry_run=dry_run) as run,
        explaining_exhausted_memory(),
    ):
        # 2. The data, as token ids with a loss mask. A run that resumes has kept its own.
        learned = [] if is_new else earlier_data(start)
        data = data_for(recipe, start, learned, run.earlier(recipe))
        for notice in data.notices:
            logger.info(notice)
        recipe = replace(recipe, train=replace(recipe.train, objective=data.objective))
        objective, task = objective_for(recipe), task_for(data, data.answers, recipe.report.metrics)
        users_collator = checked_collator(data_collator, data) if data_collator else None

        # 3. The output folder may hold this very run already: stopped, or finished.
        run.begin(recipe, data, users_collator.identity if users_collator else None)
        if run.result:
            return run.result

        # 4. What is trained: LoRA's matrices, and the rows of the tokens that are new to the model.
        spec = model_spec(run, device, added=range(known_tokens, len(start.tokenizer)))

        if not run.state.is_complete:
            # 5. The model, with every speed-up that trains as fp32 does, and a micro-batch that fits.
            with clock.stopped():
                speedups, memory = make_plan(spec, run)
            patches = patch(build_model(spec, speedups.precision, run.recipe.model.quantize), speedups)

            # 6. The training loop.
            trainer = LoraTrainer(patches, objective, memory, run, users_collator)
            layers = meta_model(spec)  # A quantized layer no longer shows its size.
            expected = fit_into_budget(trainer, layers, began, dry_run=dry_run)
            show_plan(trainer, spec, layers, expected)
            if dry_run and expected:
                return dry_run_result(trainer, expected)
            processes.on_first(lambda: run.prepare_folder(learned))
            train(trainer, deadline(trainer, began, expected), callbacks)
            del patches, trainer, expected
            let_go()  # Scoring needs their memory.

        # 7. The best checkpoint is scored, and becomes the adapter.
        return processes.on_first(lambda: finish(run, spec, task))


def model_spec(run: Run, device: torch.device, added: range) -> ModelSpec:
    """The `added` tokens get new rows. LoRA trains those, and any that the base has but never learned."""
    recipe, start, state = run.recipe, run.start, run.state
    rows, method = new_tokens(run.data.template, added), recipe.train.method
    spec = ModelSpec(start.source, device, len(start.tokenizer), rows, train=True, seed=recipe.train.seed)
    if method == "scratch":
        state.new_tokens = [*added]
        return replace(spec, scratch=scratch_config(recipe.scratch, start.tokenizer))
    if not run.checkpoint:
        special = [id_ for id_ in start.tokenizer.added_tokens_decoder if id_ not in added]
        state.new_tokens = [*added, *untrained_ids(start.source, special, run.data.target_ids())]
    layers, trained_rows = meta_model(spec), [*dict.fromkeys([*added, *state.new_tokens])]
    if method == "full":
        check_float(start.source, "train.method: full")
        return spec
    if not start.lora:
        config = lora_config(recipe.lora, layers, trained_rows)
        if run.checkpoint:  # It goes on with the layers that it began with.
            config.target_modules = config.from_pretrained(str(run.checkpoint)).target_modules
        return replace(spec, lora=config)
    spec = replace(spec, lora=start.config_for(recipe.lora, layers, trained_rows))
    start.check_start(spec, known_tokens=added.start)
    return spec
