"""transformers' Trainer, given our batches, our loss and our files through its documented hooks.

The Trainer keeps the loop. For each step it calls `training_step`, clips the gradient to a norm of 1, steps
the optimizer and the learning rate's schedule, and asks the callbacks whether to evaluate, save or stop.
"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainingArguments

from lorakit.adapter.write import save_weights
from lorakit.errors import UserError
from lorakit.inference.generate import Answerer, generation_config
from lorakit.model.logprobs import Batch, Patches, to_device, token_logprobs
from lorakit.model.memory import MemoryPlan
from lorakit.recipe import Recipe, TrainSection
from lorakit.system import processes
from lorakit.training.collator import MicroBatchSize, StepLoader, collator_for
from lorakit.training.objectives import Objective, validation_metrics
from lorakit.training.run import Run
from lorakit.training.user_collator import UserCollator


class LoraTrainer(Trainer):
    def __init__(
        self,
        patches: Patches,
        objective: Objective,
        memory: MemoryPlan,
        run: Run,
        users_collator: UserCollator | None = None,
    ) -> None:
        self.patches, self.objective, self.memory, self.run = patches, objective, memory, run
        data, recipe = run.data, run.recipe
        self.data = data
        collator = collator_for(data.template.tokenizer.pretrained, packs=patches.packs)
        collator = objective.collator(partial(users_collator, collator) if users_collator else collator)
        size = MicroBatchSize(patches.packs, memory.tokens, memory.examples, memory.shares_prompts)
        self.loader = StepLoader(
            data.train,
            recipe.train.examples_per_step,
            recipe.train.seed,
            size,
            collator,
            run.state.rows_together,
        )
        self._modules = list(patches.model.modules())
        if memory.gradient_checkpointing:
            patches.model.gradient_checkpointing_enable()
        # Every process has read these itself. DDP would send them round, and widen those kept in their file.
        frozen = [name for name, param in patches.model.named_parameters() if not param.requires_grad]
        patches.model._ddp_params_and_buffers_to_ignore = frozen
        validation = data.validation.dataset if data.validation else None
        super().__init__(patches.model, self._arguments(), collator, data.train.dataset, validation)
        self.remove_callback(PrinterCallback)

    @property
    def recipe(self) -> Recipe:
        return self.run.recipe

    def training_step(self, model: nn.Module, inputs: list[Batch], num_items_in_batch: Any = None) -> Tensor:
        """Accumulates the gradient of a step's mean loss over its micro-batches. Returns that loss."""
        self._seed_dropout()
        # A process with no example must still join the exchange of gradients, with a share of zero.
        micro_batches, share = inputs or self.loader.spare(), bool(inputs)
        own = share * np.sum([self.objective.count(batch) for batch in micro_batches], axis=0)
        counts = processes.total(*np.ravel(own).tolist())
        # In one process this is 1 / count. Several average their gradients, and we need the sum.
        weights = to_device(torch.tensor([share * processes.count() / max(n, 1) for n in counts]), model)

        if not all(module.training for module in self._modules):  # Looking is far quicker than setting.
            model.train()
        step_loss = torch.zeros((), device=self.args.device)
        with self.patches.applied():
            for batch in micro_batches:
                # The processes exchange gradients once, in the last backward pass.
                with nullcontext() if batch is micro_batches[-1] else self.accelerator.no_sync(model):
                    loss = (self.compute_loss(model, batch) * weights).sum()
                    self.accelerator.backward(loss)
                step_loss += loss.detach()
        return step_loss.nan_to_num(0, 0, 0)  # The Trainer's running total would stay NaN for good.

    def compute_loss(self, model: nn.Module, inputs: Batch, *_: Any, **options: Any) -> Tensor:
        """One micro-batch's summed loss. The patches must be applied."""
        logprobs = token_logprobs(model, inputs, self.patches.head)
        return self.objective.loss(logprobs, inputs)

    def evaluate(self, *_: Any, **options: Any) -> dict[str, Any]:
        """The objective's mean over the validation split. Callbacks may add to these metrics."""
        metrics: dict[str, Any] = {}
        if self.data.validation:
            new_tokens = self.run.state.new_tokens
            means = validation_metrics(self.patches, self.objective, self.eval_batches(), new_tokens)
            metrics = {f"eval_{name}": mean for name, mean in means.items()}
            self.log(dict(metrics))
        self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def eval_batches(self) -> Iterator[Batch]:
        """This process's share of the validation split."""
        held_out = self.run.validation.dataset if self.run.validation else []
        rows = range(processes.rank(), len(held_out), processes.count())
        return self.loader.micro_batch_size.collate((held_out[row] for row in rows), self.data_collator)

    def samples(self) -> dict[str, str]:
        """Answers to a few fixed prompts. They are drawn by generators of their own, and change no step."""
        report, template = self.recipe.report, self.data.template
        if not report.sample_tokens or processes.rank() != 0:
            return {}
        answers = self.data.answers
        length = report.sample_tokens if answers.kind == "text" else None  # Half an object is no sample.
        config = generation_config(answers, max_new_tokens=length, seed=self.args.seed)
        prompts = template.prompts(report.prompts) or [prompt for prompt, _ in self.data.samples.values()]
        with self.patches.hardware.autocast():
            replies = Answerer(self.model, template, answers).stream(prompts, config)
            return {prompt.text: reply.text for prompt, reply in zip(prompts, replies, strict=True)}

    def get_train_dataloader(self) -> DataLoader[int]:
        """The Trainer only counts an epoch's steps by this. A step's examples depend on its number alone."""
        return DataLoader(range(len(self.loader)))  # type: ignore[arg-type]

    def get_batch_samples(self, *_: Any) -> tuple[list[list[Batch]], None]:
        return [self.loader.micro_batches(self.state.global_step)], None

    def create_optimizer(self, *parts: Any) -> Any:
        if self.recipe.train.optimizer == "muon":
            from lorakit.training.optimizer import Muon

            self.optimizer = Muon(self.model, self.args.learning_rate, self.args.weight_decay)
        return super().create_optimizer(*parts)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        # A plain function, because LambdaLR would save a callable object's attributes in the checkpoint.
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: lr_factor(self.recipe.train, self.run.state.total_steps, step)
        )
        return self.lr_scheduler

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        """A checkpoint's weights. The Trainer adds the optimizer's state, and `Recording` the rest."""
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        if self.args.should_save:
            save_weights(self.model, Path(output_dir))
            self.objective.save(Path(output_dir))

    def _seed_dropout(self) -> None:
        """Seeded by its number, a step draws the same dropout whatever ran before it."""
        entropy = [self.args.seed, self.state.global_step, processes.rank()]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def _arguments(self) -> TrainingArguments:
        train, hardware = self.recipe.train, self.patches.hardware
        arguments = _Arguments(
            output_dir=str(self.run.checkpoints.staging),
            run_name=Path(self.recipe.output).name,
            max_steps=self.run.state.total_steps,
            per_device_train_batch_size=train.batch_size,
            learning_rate=train.peak_lr,
            weight_decay=train.weight_decay,
            seed=train.seed,
            use_cpu=hardware.device.type == "cpu",
            fp16=hardware.precision == "fp16",  # For its gradient scaler; the patches do the casting.
            optim="adamw_torch_fused",  # It can skip a step without asking the host: see `Pacing`.
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",  # Our callbacks decide when.
            disable_tqdm=True,
            report_to=list(self.recipe.report.to),
            ddp_find_unused_parameters=False,
            ddp_broadcast_buffers=False,
        )
        # It would otherwise be that of the user's `accelerate config`, whatever the recipe says.
        arguments.mixed_precision = "fp16" if arguments.fp16 else "no"
        return arguments


class _Arguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        """Seeing several GPUs, a lone process would otherwise cut each packed row between them."""
        return min(1, super().n_gpu)


def lr_factor(train: TrainSection, total_steps: int, step: int) -> float:
    """The share of the peak rate for the update after `step` steps. No update gets zero: all data counts."""
    warmup_steps = math.ceil(train.warmup * total_steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    done = (step - warmup_steps) / max(1, total_steps - warmup_steps)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.schedule]


def check_environment(trackers: Sequence[str]) -> None:
    """The Trainer would miss a tracker only once the weights have loaded, and would obey a plugin."""
    if missing := [name for name in trackers if find_spec(name) is None]:
        raise UserError(f"report.to: {missing[0]} is not installed. Run `pip install {missing[0]}`.")
    for plugin in ("FSDP", "DeepSpeed"):  # Our loss and our files need whole weights in every process.
        if os.environ.get(f"ACCELERATE_USE_{plugin.upper()}", "").lower() == "true":
            raise UserError(
                f"accelerate is set to use {plugin}, which lorakit cannot train with. "
                "Start it with `accelerate launch --multi_gpu`, or with torchrun."
            )
