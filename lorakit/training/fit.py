"""A run from start to end: data, model, trainer, adapter. Whatever can be refused is, before weights load."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel
from transformers import PreTrainedModel, TrainerCallback

from lorakit.adapter import continuing
from lorakit.adapter.save import describe_checkpoint
from lorakit.adapter.saved import SavedModel, add_token_rows, open_saved
from lorakit.console import notice
from lorakit.data.prepare import prepare
from lorakit.data.template import Template
from lorakit.display import TrainingProgress
from lorakit.evaluation.task import task_for
from lorakit.model.load import Storage, load_base, new_gpt2, skeleton, turn_off_dropout
from lorakit.model.lora import add_lora, lora_config
from lorakit.model.placement import place
from lorakit.model.support import check_float
from lorakit.recipe import Recipe
from lorakit.results import DryRunResult, FitResult
from lorakit.system import processes
from lorakit.system.hardware import Hardware
from lorakit.system.memory import explaining_exhausted_memory, limit_threads
from lorakit.system.signals import StopRequest
from lorakit.training import callbacks, timing
from lorakit.training.arguments import check_environment, trackers, training_arguments
from lorakit.training.arithmetic import load_checked
from lorakit.training.batches import BatchSampler, Collator, StepLoader, collator_for
from lorakit.training.finish import finish, new_manifest
from lorakit.training.objectives import objective_for
from lorakit.training.plan import show_plan
from lorakit.training.resume import Run, check_output, new_state, open_run
from lorakit.training.samples import Samples, write_samples
from lorakit.training.schedule import ResumeSchedule
from lorakit.training.scoring import Scoring
from lorakit.training.sizing import choose_sizing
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
    hardware = place(recipe.train.device, recipe.train.precision, recipe.model.quantize, notice)
    check_environment(recipe.report.to)

    # 1. What training starts from: its tokenizer and its shape, but no weights yet.
    start = open_saved(recipe.model, allow_pickle=True)
    check_output(recipe.output, start.source, writing=not dry_run)

    # 2. The data, as token ids with a loss mask. It may add tokens, such as a chat's speakers.
    known_tokens = len(start.tokenizer)
    data = prepare(recipe, start.tokenizer, start.source.position_limit, start.template_config)
    new_ids = range(known_tokens, len(start.tokenizer))
    notice(*data.notices)

    # 3. What is trained, on which examples in each step, and by which loss.
    recipe, layers, lora = choose_adapter(recipe, start, new_ids)
    load = partial(load_model, recipe, start, lora, data.template, new_ids)
    sampler = BatchSampler(len(data.train), recipe.train.batch_size, recipe.train.seed)
    recipe = replace(recipe, train=replace(recipe.train, objective=data.objective))
    objective = objective_for(recipe)
    scoring = Scoring(task_for(data, recipe.report.metrics), recipe.model, load)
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
            #    `load_checked` calls `load_model` below. `patches` holds that model and its speed-ups.
            if lora and start.lora:
                continuing.check_start(start, known_tokens, load)
            size = partial(
                choose_sizing, recipe, skeleton=layers, lora=lora, lengths=data.train.padded_lengths
            )
            patches, sizing = load_checked(recipe, hardware, start.source, data, run.state, load, size)
            model, hardware = patches.model, patches.hardware
            if sizing.gradient_checkpointing:
                model.gradient_checkpointing_enable()
            collator = user_collator.before(collator_for(start.tokenizer, packs=patches.packs))
            collator = objective.collator(collator)

            # 6. The training loop.
            trainer = LoraTrainer(
                model,
                training_arguments(recipe, hardware, run.folder, run.state.total_steps),
                loader=StepLoader(data.train, sampler, sizing.micro_batch_size, collator),
                eval_dataset=data.validation.dataset if data.validation else None,
                objective=objective,
                patches=patches,
                schedule=recipe.train,
            )
            samples = partial(write_samples, model, data.template, data.sample_prompts, recipe, hardware)
            forecast = partial(timing.forecast, trainer, data, samples)
            deadline = timing.fit_into_budget(trainer, run, forecast, began, enforced=not dry_run)
            show_plan(recipe, hardware, data, trainer, layers, sizing, len(new_ids))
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


def choose_adapter(
    recipe: Recipe, start: SavedModel, new_ids: Sequence[int]
) -> tuple[Recipe, PreTrainedModel, LoraConfig | None]:
    """The recipe with the adapter's real shape, the model without weights, and LoRA's settings if any."""
    if recipe.train.method == "scratch":
        with torch.device("meta"):
            return recipe, new_gpt2(recipe.scratch, start.tokenizer), None
    layers = skeleton(start.source)
    if recipe.train.method == "full":
        check_float(start.source, "train.method: full")
    if start.lora:
        recipe, lora = continuing.continued(recipe, start, layers, new_ids)
        return recipe, layers, lora
    return (
        recipe,
        layers,
        lora_config(recipe.lora, layers, new_ids) if recipe.train.method == "lora" else None,
    )


def load_model(
    recipe: Recipe,
    start: SavedModel,
    lora: LoraConfig | None,
    template: Template,
    new_ids: Sequence[int],
    hardware: Hardware,
    storage: Storage,
) -> PeftModel | PreTrainedModel:
    if recipe.train.method == "scratch":
        torch.manual_seed(recipe.train.seed)
        model = new_gpt2(recipe.scratch, start.tokenizer).to(hardware.device)
    else:
        model = load_base(start.source, hardware, storage if lora else "none", is_frozen=bool(lora))
        add_token_rows(model, template, new_ids)
    turn_off_dropout(model)
    if lora:
        torch.manual_seed(recipe.train.seed)
        model = add_lora(model, lora, start.source.revision)
        if start.lora:
            continuing.copy_weights(start, model)
    return model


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
