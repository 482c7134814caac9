"""transformers' Trainer, given our batches, our loss and our files through its documented hooks.

The Trainer keeps the loop. For each step it calls `training_step`, clips the gradient to a norm of 1, steps
the optimizer and the learning rate's schedule, and asks the callbacks whether to evaluate, save or stop.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from lorakit.adapter.save import save_weights
from lorakit.evaluation.loss import held_out_means
from lorakit.model.logprobs import Batch, to_device, token_logprobs
from lorakit.model.speedups import Patches
from lorakit.recipe import TrainSection
from lorakit.system import processes
from lorakit.training.batches import StepLoader
from lorakit.training.objectives import Objective
from lorakit.training.optimizer import Muon
from lorakit.training.schedule import lr_scheduler


class LoraTrainer(Trainer):
    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        *,
        loader: StepLoader,
        eval_dataset: Dataset | None,
        objective: Objective,
        patches: Patches,
        schedule: TrainSection,
    ) -> None:
        super().__init__(model, args, loader.collator, loader.split.dataset, eval_dataset)
        self.loader, self.objective, self.patches, self.schedule = loader, objective, patches, schedule
        self._modules = list(model.modules())

    def training_step(self, model: nn.Module, inputs: list[Batch], num_items_in_batch: Any = None) -> Tensor:
        """Accumulates the gradient of a step's mean loss over its micro-batches. Returns that loss."""
        self._seed_dropout()
        # A process with no example must still join the exchange of gradients, with a share of zero.
        micro_batches, share = inputs or self.loader.spare(), bool(inputs)
        own = share * np.sum([self.objective.count(batch) for batch in micro_batches], axis=0)
        counts = processes.total(*np.ravel(own).tolist())
        # In one process this is 1 / count. Several average their gradients, and we need the sum.
        weights = to_device(torch.tensor([share * processes.count() / max(n, 1) for n in counts]), model)

        if not all(each.training for each in self._modules):  # Looking is far quicker than setting.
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
        if self.eval_dataset is not None:
            means = held_out_means(self.model, self.patches, self.objective, self.eval_batches())
            metrics = {f"eval_{name}": mean for name, mean in means.items()}
            self.log(dict(metrics))
        self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def eval_batches(self) -> Iterator[Batch]:
        """This process's share of the validation split."""
        held_out = self.eval_dataset or []
        rows = range(processes.rank(), len(held_out), processes.count())
        return self.loader.micro_batch_size.collate((held_out[row] for row in rows), self.data_collator)

    def get_train_dataloader(self) -> DataLoader[int]:
        """The Trainer only counts an epoch's steps by this. A step's examples depend on its number alone."""
        return DataLoader(range(len(self.loader)))  # type: ignore[arg-type]

    def get_batch_samples(self, *_: Any) -> tuple[list[list[Batch]], None]:
        return [self.loader.micro_batches(self.state.global_step)], None

    def create_optimizer(self, *parts: Any) -> Any:
        if self.schedule.optimizer == "muon":
            self.optimizer = Muon(self.model, self.args.learning_rate, self.args.weight_decay)
        return super().create_optimizer(*parts)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        self.lr_scheduler = lr_scheduler(self.optimizer, self.schedule, num_training_steps)
        return self.lr_scheduler

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        """A checkpoint's weights. The Trainer adds the optimizer's state, and a callback seals the folder."""
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        if self.args.should_save:
            save_weights(self.model, Path(output_dir))
            self.objective.save(Path(output_dir))

    def _seed_dropout(self) -> None:
        """Seeded by its number, a step draws the same dropout whatever ran before it."""
        entropy = [self.args.seed, self.state.global_step, processes.rank()]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
