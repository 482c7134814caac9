"""Timing a little of a run to foresee the rest."""

import itertools
import time
from dataclasses import dataclass

from lorakit.training.learner import Learner

_TRIALS = 4
_ENOUGH_SECONDS = 15
_FORWARD_SHARE = 0.5
"""Of a training pass: with frozen weights, the backward pass takes as many products as the forward one."""


@dataclass(frozen=True)
class Forecast:
    tokens_per_second: float
    step_seconds: float
    review_seconds: float
    steps_per_review: float

    def seconds(self, steps: int) -> float:
        """Reviews included: one before the first step, and one after the last."""
        return steps * self.step_seconds + (2 + (steps - 1) // self.steps_per_review) * self.review_seconds

    def steps_within(self, seconds: float) -> int:
        # A tenth is kept back for saving, and for a machine that slows as it warms.
        per_step = self.step_seconds + self.review_seconds / self.steps_per_review
        return max(1, int((0.9 * seconds - 2 * self.review_seconds) / per_step))


def forecast(learner: Learner) -> Forecast:
    """Runs a few micro-batches forward and backward. No weight changes."""
    corpus, train, processes = learner.job.corpus, learner.job.recipe.train, learner.processes
    steps = (learner.steps.collate(step)["examples"] or [corpus.train[0]] for step in itertools.count())
    micro_batches = itertools.chain.from_iterable(map(learner.micro_batches, steps))
    trials: list[tuple[int, float]] = []
    learner.model.train()
    while len(trials) < 2 or (len(trials) < _TRIALS and sum(s for _, s in trials) < _ENOUGH_SECONDS):
        examples, started = next(micro_batches), time.perf_counter()
        loss = learner.path.loss(examples).total
        loss.backward()
        learner.trainable[0].grad.sum().item()  # type: ignore[union-attr]  # Waits for a GPU to finish.
        trials.append((sum(map(len, examples)), time.perf_counter() - started))
    learner.model.zero_grad()
    tokens, seconds = map(sum, zip(*trials[1:], strict=True))

    started = time.perf_counter()
    learner.samples()
    rate, sampling_seconds = processes.sum(tokens / seconds, time.perf_counter() - started)
    held_out_tokens = corpus.eval.token_count if corpus.eval else 0
    per_epoch = len(learner.steps)
    due = [every for every in (train.save_steps, (train.save_epochs or 0) * per_epoch) if every]
    return Forecast(
        tokens_per_second=rate,
        step_seconds=corpus.train.token_count / per_epoch / rate,
        review_seconds=held_out_tokens * _FORWARD_SHARE / rate + sampling_seconds,
        steps_per_review=train.eval_steps or min(due, default=float("inf")),
    )
