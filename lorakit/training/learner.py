"""A job's model, loaded, and the three things a run does with it: learn, be scored, and write samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lorakit.data.example import Example
from lorakit.errors import RunError
from lorakit.evaluation.loss import summed_loss
from lorakit.generation.sampling import Sampling, continue_texts
from lorakit.model.fast_path import PACKING, FastPath
from lorakit.system.processes import Processes
from lorakit.training.job import Job
from lorakit.training.sizing import Sizing
from lorakit.training.steps import Steps


class Learner:
    def __init__(self, job: Job, sizing: Sizing, processes: Processes) -> None:
        self.job, self.sizing, self.processes = job, sizing, processes
        self.model = job.load_model()
        if sizing.checkpointing:
            self.model.activation_checkpointing_enable()
        self.path = FastPath(self.model, job.hardware)
        self.steps = Steps(job.corpus.train, job.recipe.train.batch_size, job.recipe.train.seed, processes)

    @property
    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def micro_batches(self, examples: list[Example]) -> list[list[Example]]:
        return list(self.sizing.limit.split(examples, padded=PACKING not in self.path.in_use))

    def review(self) -> dict[str, Any]:
        """The held-out loss and the samples, as far as the recipe has them."""
        review: dict[str, Any] = {}
        if held_out := self.job.corpus.eval:
            share = map(held_out.__getitem__, range(self.processes.rank, len(held_out), self.processes.count))
            [total] = self.processes.sum(summed_loss(self.path, share, self.sizing.limit))
            review["eval_loss"] = total / held_out.target_count
        return review | {"samples": self.samples()}

    def samples(self) -> dict[str, str]:
        """Drawn from generators of their own, so training's random state is left alone."""
        recipe, corpus = self.job.recipe, self.job.corpus
        prompts = recipe.report.prompts or corpus.sample_prompts
        if not (recipe.report.sample_tokens and self.processes.is_first):
            return {}
        sampling = Sampling(recipe.report.sample_tokens, temperature=0.7, top_p=0.95, seed=recipe.train.seed)
        with self.path.paused(), self.job.hardware.autocast():
            texts = continue_texts(self.model, corpus.template, prompts, sampling, notify=lambda _: None)
        return dict(zip(prompts, texts, strict=True))


@contextmanager
def explaining_exhausted_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = ("out of memory", "can't allocate memory", "not enough memory")
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not any(
            s in str(error) for s in signs
        ):
            raise
        raise RunError(
            "The memory ran out. Close other programs, or add --train.micro_batch_size 1 "
            "--train.gradient_checkpointing true: the run goes on from its last checkpoint."
        ) from error
