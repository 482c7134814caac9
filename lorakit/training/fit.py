"""A run from start to end: data, model, trainer, adapter. Whatever can be refused is, before weights load."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from transformers import TrainerCallback

from lorakit.adapter import continuing
from lorakit.adapter.save import describe_checkpoint
from lorakit.adapter.saved import SavedModel, new_tokens, open_saved
from lorakit.console import notice
from lorakit.data.dataset import Split
from lorakit.data.prepare import prepare
from lorakit.display import TrainingProgress
from lorakit.evaluation.task import task_for
from lorakit.model.files import check_float
from lorakit.model.load import ModelSpec, build_model, meta_model, scratch_config
from lorakit.model.lora import lora_config
from lorakit.model.memory import MemoryPlan, plan_memory
from lorakit.model.speedups import Speedups, choose_device, choose_speedups, patch
from lorakit.recipe import Recipe
from lorakit.results import DryRunResult, FitResult
from lorakit.system import processes
from lorakit.system.hardware import choose_hardware, explaining_exhausted_memory, limit_threads
from lorakit.system.signals import StopRequest
from lorakit.training import callbacks, timing
from lorakit.training.arguments import check_environment, trackers, training_arguments
from lorakit.training.batches import (
    BatchSampler,
    Collator,
    MicroBatchSize,
    StepLoader,
    collator_for,
    parity_sample,
)
from lorakit.training.finish import finish, new_manifest
from lorakit.training.objectives import objective_for
from lorakit.training.plan import show_plan
from lorakit.training.resume import Run, check_output, new_state, open_run
from lorakit.training.samples import Samples, write_samples
from lorakit.training.schedule import ResumeSchedule
from lorakit.training.scoring import Scoring
from lorakit.training.state import RunState
from lorakit.training.trainer import LoraTrainer
from lorakit.training.user_callbacks import UserCallbacks
from lorakit.training.user_collator import UserCollator


def fit(
    recipe: Recipe,
    *,
    overwrite: bool,
    dry_run: bool,
    began: float,
    user_callbacks: Sequence[TrainerCallback] = (),
    data_collator: Collator | None = None,
) -> FitResult | DryRunResult:
    limit_threads()
    hardware = choose_hardware(
        choose_device(recipe.train.device, recipe.model.quantize).type, recipe.train.precision
    )
    check_environment(recipe.report.to)

    # 1. What training starts from: its tokenizer and its shape, but no weights yet.
    start = open_saved(recipe.model)
    check_output(recipe.output, start.source, writing=not dry_run)

    # 2. The data, as token ids with a loss mask. It may add tokens, such as a chat's speakers.
    known_tokens = len(start.tokenizer)
    data = prepare(recipe, start.tokenizer, start.source.position_limit, start.template_config)
    new_ids = range(known_tokens, len(start.tokenizer))
    notice(*data.notices)

    # 3. What is trained, on which examples in each step, and by which loss.
    recipe, spec = choose_model(recipe, start, hardware.device, new_tokens(data.template, new_ids))
    sampler = BatchSampler(len(data.train), recipe.train.batch_size, recipe.train.seed)
    recipe = replace(recipe, train=replace(recipe.train, objective=data.objective))
    objective = objective_for(recipe)
    scoring = Scoring(task_for(data, recipe.report.metrics), recipe.model, spec)
    manifest = new_manifest(recipe, start.source, data)
    user_collator = UserCollator(data_collator, data, start)
    wanted = new_state(recipe, start.source, data, objective, user_collator.identity, len(sampler))

    # 4. The output folder may hold this very run already: stopped, or finished.
    processes.join(hardware.device)
    with open_run(recipe, wanted, overwrite=overwrite, dry_run=dry_run) as run, explaining_exhausted_memory():
        if run.result:
            return run.result
        if not run.state.is_complete:
            # 5. The model, with every speed-up that trains as fp32 does, and a micro-batch that fits.
            if spec.lora and start.lora:
                continuing.check_start(start, known_tokens, spec)
            speedups, sizing = choose_plan(recipe, spec, data.train, run.state)
            model = build_model(spec, speedups.precision, recipe.model.quantize)
            patches = patch(model, speedups)
            hardware = patches.hardware
            if sizing.gradient_checkpointing:
                model.gradient_checkpointing_enable()
            collator = user_collator.before(collator_for(start.tokenizer, packs=patches.packs))
            collator = objective.collator(collator)

            # 6. The training loop.
            trainer = LoraTrainer(
                model,
                training_arguments(recipe, hardware, run.folder, run.state.total_steps),
                loader=StepLoader(
                    data.train,
                    sampler,
                    MicroBatchSize(sizing.tokens, sizing.examples, sizing.shares_prompts),
                    collator,
                ),
                eval_dataset=data.validation.dataset if data.validation else None,
                objective=objective,
                patches=patches,
                schedule=recipe.train,
            )
            samples = partial(write_samples, model, data.template, data.sample_prompts, recipe, hardware)
            forecast = partial(timing.forecast, trainer, data, samples)
            deadline = timing.fit_into_budget(trainer, run, forecast, began, enforced=not dry_run)
            show_plan(recipe, hardware, data, trainer, meta_model(spec), sizing, len(new_ids))
            if dry_run:
                return timing.dry_run_result(forecast(), recipe.train, run.state, sizing, hardware)
            describe = partial(describe_checkpoint, manifest, data.template)
            theirs = UserCallbacks(user_callbacks, trainer, run, start.tokenizer)
            train(trainer, run, recipe, Samples(samples), theirs, describe, deadline)
            del model, patches, trainer, samples, forecast  # Scoring needs their memory.

        # 7. The best checkpoint is scored, and becomes the adapter.
        return processes.on_first(
            lambda: finish(run, recipe, hardware, data, manifest, scoring, bool(new_ids))
        )


def choose_model(
    recipe: Recipe, start: SavedModel, device: torch.device, new_rows: dict[int, list[int]]
) -> tuple[Recipe, ModelSpec]:
    """The recipe with the adapter's real shape, and the model to train."""
    spec = ModelSpec(start.source, device, len(start.tokenizer), new_rows, train=True, seed=recipe.train.seed)
    if recipe.train.method == "scratch":
        return recipe, replace(spec, scratch=scratch_config(recipe.scratch, start.tokenizer))
    layers, lora = meta_model(spec), None
    if recipe.train.method == "full":
        check_float(start.source, "train.method: full")
    if start.lora:
        recipe, lora = continuing.continued(recipe, start, layers, list(new_rows))
    elif recipe.train.method == "lora":
        lora = lora_config(recipe.lora, layers, list(new_rows))
    return recipe, replace(spec, lora=lora)


def choose_plan(recipe: Recipe, spec: ModelSpec, data: Split, state: RunState) -> tuple[Speedups, MemoryPlan]:
    """Every speed-up that trains as fp32 does, and a micro-batch that fits. `state` keeps both."""
    train, quantize, tokens = recipe.train, recipe.model.quantize, state.micro_batch_tokens
    # This refuses what cannot fit before any weights load.
    available = plan_memory(spec, train, data.padded_lengths, quantize, None, tokens).available
    stored = state.arithmetic if state.step else None
    speedups = processes.on_first(
        lambda: choose_speedups(spec, parity_sample(data), train.precision, quantize, stored)
    )
    memory = plan_memory(spec, train, data.padded_lengths, quantize, speedups, tokens, available)
    state.arithmetic, state.micro_batch_tokens = asdict(speedups), memory.tokens
    return speedups, memory


def train(
    trainer: LoraTrainer,
    run: Run,
    recipe: Recipe,
    samples: Samples,
    user_callbacks: UserCallbacks,
    describe: Callable[[Path], None],
    deadline: float,
) -> None:
    state, checkpoints, stop = run.state, run.folder.checkpoints, StopRequest()
    with (
        run.recording(recipe.train),
        trackers(trainer, run.folder),
        TrainingProgress(state.step, state.total_steps) as progress,
    ):
        # At each event they are called in this order, so each sees what those above it decided.
        for callback in (
            ResumeSchedule(),
            callbacks.TrimMemory(),
            callbacks.Stop(state, stop, deadline),
            callbacks.Intervals(state, recipe.train, len(trainer.loader)),
            callbacks.Divergence(checkpoints),
            samples,
            callbacks.SealCheckpoint(state, checkpoints, describe, recipe.train.keep_checkpoints),
            callbacks.History(state, trainer.loader, listeners=[run.log, progress.show]),
            callbacks.BestCheckpoint(state, recipe.train.patience),
            user_callbacks,
        ):
            trainer.add_callback(callback)
        resumed = checkpoints.path(state.step) if state.step else None
        trainer.objective.begin(trainer, resumed)
        if not resumed:
            trainer.evaluate()
        with stop.deferring_signals(announce=processes.rank() == 0):
            trainer.train(resume_from_checkpoint=resumed and str(resumed))
    if not state.is_complete:
        raise run.interrupted(stop.signal_number)
