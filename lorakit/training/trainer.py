"""transformers' Trainer, given our steps, our loss and our files through its documented hooks."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations import TensorBoardCallback

from lorakit.adapter.save import describe, save_model
from lorakit.errors import UserError
from lorakit.system.allocator import close_gaps
from lorakit.training.learner import Learner
from lorakit.training.run_folder import TENSORBOARD, RunFolder
from lorakit.training.schedule import lr_factor
from lorakit.training.steps import Step, Steps


class _Arguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        """Seeing several GPUs, a lone process would otherwise cut each packed row between them."""
        return min(1, super().n_gpu)


def check_trackers(names: Sequence[str]) -> None:
    """The Trainer would find this out too, but only after the weights have loaded."""
    if missing := [name for name in names if find_spec(name) is None]:
        raise UserError(f"report.to: {missing[0]} is not installed. Run `pip install {missing[0]}`.")


def check_launcher() -> None:
    """The Trainer would obey these, but our loss and our files need whole weights in every process."""
    for plugin in ("FSDP", "DeepSpeed"):
        if os.environ.get(f"ACCELERATE_USE_{plugin.upper()}", "").lower() == "true":
            raise UserError(
                f"accelerate is set to use {plugin}, which lorakit cannot train with. "
                "Start it with `accelerate launch --multi_gpu`, or with torchrun."
            )


class LoraTrainer(Trainer):
    def __init__(
        self, learner: Learner, total_steps: int, folder: RunFolder, callbacks: Sequence[TrainerCallback]
    ) -> None:
        self.learner = learner
        recipe, hardware = learner.job.recipe, learner.job.hardware
        arguments = _Arguments(
            output_dir=str(folder.checkpoints.staging),
            run_name=Path(recipe.output).name,
            max_steps=total_steps,
            per_device_train_batch_size=recipe.train.batch_size,
            learning_rate=recipe.train.peak_lr,
            weight_decay=recipe.train.weight_decay,
            seed=recipe.train.seed,
            use_cpu=hardware.device.type == "cpu",
            fp16=hardware.precision == "fp16",  # For its gradient scaler; FastPath does the casting.
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",  # The Supervisor decides when.
            disable_tqdm=True,
            report_to=list(recipe.report.to),
            ddp_find_unused_parameters=False,
            ddp_broadcast_buffers=False,
        )
        # It would otherwise be that of the user's `accelerate config`, whatever the recipe says.
        arguments.mixed_precision = "fp16" if arguments.fp16 else "no"
        super().__init__(
            learner.model, arguments, train_dataset=learner.job.corpus.train, callbacks=callbacks
        )
        self.remove_callback(PrinterCallback)
        for callback in self.callback_handler.callbacks:
            # It would write into output_dir, which is emptied when the run ends.
            if isinstance(callback, TensorBoardCallback) and callback.logging_dir is None:
                callback.logging_dir = str(folder.path / TENSORBOARD)

    def get_train_dataloader(self) -> Steps:
        return self.learner.steps

    def get_resumed_dataloader(self, dataloader: Steps, num_batches: int) -> Steps:
        return dataloader.skipping(num_batches)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        factor = partial(lr_factor, self.learner.job.recipe.train, num_training_steps)
        # A plain function, because LambdaLR would save a callable object's attributes in the checkpoint.
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: factor(step))
        return self.lr_scheduler

    def training_step(self, model: nn.Module, inputs: Step, num_items_in_batch: Any = None) -> torch.Tensor:
        """The gradient of the mean loss over all of a step's learned tokens, however the step is cut."""
        learner, processes = self.learner, self.learner.processes
        # Seeded by its number, a step draws the same dropout whatever ran before it.
        entropy = [self.args.seed, self.state.global_step, processes.rank]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        if self.state.global_step % 20 == 19:
            close_gaps()  # Micro-batches of ever new sizes leave gaps that would add up over a long run.
        model.train()
        # Gradients are averaged over the processes, and what we need is their sum.
        weight = processes.count / inputs["target_count"]
        micro_batches = learner.micro_batches(inputs["examples"])
        if not micro_batches:
            # A process with no example must still join the exchange of gradients.
            micro_batches, weight = [[learner.job.corpus.train[0]]], 0.0

        step_loss = torch.zeros((), device=self.args.device)
        for examples in micro_batches:
            with nullcontext() if examples is micro_batches[-1] else self.accelerator.no_sync(model):
                loss = learner.path.loss(examples, wrapped=model).total * weight
                self.accelerator.backward(loss)
            step_loss += loss.detach()
        return step_loss.nan_to_num(0, 0, 0)  # The Trainer's running total would stay NaN for good.

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        review = self.learner.review()
        if "eval_loss" in review:
            self.log({"eval_loss": review["eval_loss"]})
        self.callback_handler.on_evaluate(self.args, self.state, self.control, review)
        return review

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        job = self.learner.job
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        if self.args.should_save:
            save_model(self.learner.model, job.tokenizer, Path(output_dir))
            describe(Path(output_dir), job.manifest(), job.corpus.template)
