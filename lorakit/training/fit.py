"""A run from start to end: data, model, trainer, adapter. Whatever can be refused is, before weights load."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch
from transformers import TrainerCallback

from lorakit.adapter.manifest import Base, Manifest
from lorakit.adapter.open import SavedModel, new_tokens, open_saved
from lorakit.adapter.trained_on import data_to_resume, earlier_data, inherited_settings
from lorakit.data.dataset import TokenizedData
from lorakit.data.prepare import prepare
from lorakit.display.terminal import TrainingProgress
from lorakit.model.embeddings import untrained_ids
from lorakit.model.files import check_float
from lorakit.model.load import ModelSpec, build_model, choose_device, meta_model, patch, scratch_config
from lorakit.model.lora import lora_config
from lorakit.recipe import PREFERENCE_OBJECTIVES, Recipe
from lorakit.results import DryRunResult, FitResult
from lorakit.system import processes
from lorakit.system.file_names import RUN
from lorakit.system.hardware import explaining_exhausted_memory, limit_threads
from lorakit.training import plan as planning
from lorakit.training.callbacks import Pacing, Recording
from lorakit.training.collator import Collator
from lorakit.training.evaluate import task_for
from lorakit.training.objectives import objective_for
from lorakit.training.run import Run
from lorakit.training.trainer import LoraTrainer, check_environment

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
    start = open_saved(recipe.model)
    known_tokens = len(start.tokenizer)
    if start.lora and recipe.train.method != "scratch":
        recipe = replace(recipe, lora=start.shape_for(recipe))

    with Run.open(recipe, start, overwrite=overwrite, dry_run=dry_run) as run, explaining_exhausted_memory():
        # 2. The data, as token ids with a loss mask. A run that resumes has kept its own.
        learned = [] if recipe.train.method == "scratch" else earlier_data(start)
        stopped = run.earlier(recipe, start)
        data = stopped and data_to_resume(stopped, recipe, start, learned)
        data = data or prepare(
            recipe,
            start.tokenizer,
            start.source.position_limit,
            start.template_config,
            settings=inherited_settings(start.manifest),
            earlier=learned,
        )
        for notice in data.notices:
            logger.info(notice)
        recipe = replace(recipe, train=replace(recipe.train, objective=data.objective))
        objective, task = objective_for(recipe), task_for(data, recipe.report.metrics)
        users_collator = None
        if data_collator:
            from lorakit.training.user_collator import checked_collator

            users_collator = checked_collator(data_collator, data, start)

        # 3. The output folder may hold this very run already: stopped, or finished.
        run.start(recipe, start, data, users_collator and users_collator.identity)
        if run.result:
            return run.result

        # 4. What is trained: LoRA's matrices, and the rows of the tokens that are new to the model.
        added = range(known_tokens, len(start.tokenizer))
        if not run.checkpoint:
            run.state.new_tokens = [*added, *unlearned_tokens(recipe, start, data, added)]
        spec = model_spec(recipe, start, data, device, added, run.state.new_tokens)
        record = record_of(recipe, start, data, run)

        if not run.state.is_complete:
            # 5. The model, with every speed-up that trains as fp32 does, and a micro-batch that fits.
            if spec.lora and start.lora:
                start.check_start(spec, known_tokens)
            plan = planning.make_plan(spec, data, recipe, run.state)
            patches = patch(build_model(spec, plan.speedups.precision, recipe.model.quantize), plan.speedups)

            # 6. The training loop.
            trainer = LoraTrainer(patches, data, objective, recipe, plan.memory, run, users_collator)
            deadline = planning.fit_into_budget(trainer, run, began, enforced=not dry_run)
            planning.show_plan(trainer, spec, plan, run)
            if dry_run:
                return planning.dry_run_result(trainer, plan)
            reference = start if start.lora and data.objective in PREFERENCE_OBJECTIVES else None
            processes.on_first(lambda: run.keep([data, *learned], reference))
            with TrainingProgress(run.state.step, run.state.total_steps) as progress:
                trainer.add_callback(Recording(run, trainer, record, progress))
                trainer.add_callback(Pacing(run, trainer, deadline))
                if callbacks:
                    from lorakit.training.user_callbacks import UserCallbacks

                    trainer.add_callback(UserCallbacks(callbacks, trainer, run))
                trainer.train_to_the_end()
            del patches, trainer  # Scoring needs their memory.

        # 7. The best checkpoint is scored, and becomes the adapter.
        from lorakit.training.finish import finish

        return processes.on_first(lambda: finish(run, recipe, spec, data, record, task))


def unlearned_tokens(recipe: Recipe, start: SavedModel, data: TokenizedData, added: range) -> list[int]:
    """Special tokens that this run is to write, and that the base has a row for but never learned."""
    if recipe.train.method == "scratch":
        return []
    special = [id_ for id_ in start.tokenizer.added_tokens_decoder if id_ not in added]
    return untrained_ids(start.source, special, data.target_ids())


def model_spec(
    recipe: Recipe,
    start: SavedModel,
    data: TokenizedData,
    device: torch.device,
    added: Sequence[int],
    unlearned: Sequence[int],
) -> ModelSpec:
    """The `added` tokens get new rows. LoRA trains those, and the rows that the base left `unlearned`."""
    train, rows = recipe.train, new_tokens(data.template, added)
    spec = ModelSpec(start.source, device, len(start.tokenizer), rows, train=True, seed=train.seed)
    if train.method == "scratch":
        return replace(spec, scratch=scratch_config(recipe.scratch, start.tokenizer))
    layers, trained_rows = meta_model(spec), [*dict.fromkeys([*added, *unlearned])]
    if train.method == "full":
        check_float(start.source, "train.method: full")
        return spec
    if start.lora:
        return replace(spec, lora=start.config_for(recipe.lora, layers, trained_rows))
    return replace(spec, lora=lora_config(recipe.lora, layers, trained_rows))


def record_of(recipe: Recipe, start: SavedModel, data: TokenizedData, run: Run) -> Manifest:
    is_new = recipe.train.method == "scratch"
    return Manifest(
        base=None if is_new else Base.of(start.source),
        template=data.template.config,
        max_length=data.max_length,
        data_fingerprint=data.fingerprint,
        recipe=asdict(recipe),
        run={"identity": run.state.identity, "new_tokens": run.state.new_tokens},
        parts=[start.manifest] if start.manifest and not is_new else [],
        run_folder=str(Path(recipe.output, RUN)),
    )
