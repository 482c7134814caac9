"""One prompt on its way to an answer: its settings, and how each next token is chosen from the logits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from lorakit.errors import UserError

Scores = NDArray[np.float32]
"""A logit for each token of the vocabulary."""

_MAX_BEAMS = 64
_all_tokens = cache(np.arange)


@dataclass(frozen=True)
class GenerationConfig:
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    num_beams: int = 1
    """Above 1, beam search takes the place of sampling."""
    length_penalty: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0

    def __post_init__(self) -> None:
        rules = {
            "max_new_tokens must be at least 1": self.max_new_tokens >= 1,
            "temperature must be 0 (greedy) or above": 0 <= self.temperature < math.inf,
            "top_p must be above 0 and at most 1": 0 < self.top_p <= 1,
            f"num_beams must be from 1 to {_MAX_BEAMS}": 1 <= self.num_beams <= _MAX_BEAMS,
            "length_penalty must be from -10 to 10": abs(self.length_penalty) <= 10,
            "length_penalty weighs beams, so it needs num_beams above 1": (
                self.num_beams > 1 or self.length_penalty == 1
            ),
            "repetition_penalty must be above 0": 0 < self.repetition_penalty < math.inf,
            "no_repeat_ngram_size must be 0 (off) or above": self.no_repeat_ngram_size >= 0,
            "seed must be at least 0 and below 2**63": 0 <= (self.seed or 0) < 2**63,
        }
        for rule, holds in rules.items():
            if not holds:
                raise UserError(f"{rule}.")


class Constraint(Protocol):
    """What one answer may be. It follows the answer token by token, up to a stop token."""

    def allowed(self) -> NDArray[np.integer]:
        """The tokens that may come next. A stop token is among them only where the answer may end."""

    def forced(self) -> Sequence[int]:
        """The tokens that must come next, if any. They need no logits."""

    def push(self, token: int) -> None: ...

    def ending(self) -> Sequence[int]:
        """Tokens that make an answer valid which was cut here, if there are any."""

    def copy(self) -> Self: ...


@dataclass(eq=False)
class Request:
    """Its answer depends on nothing but its own fields: each has its own random numbers."""

    prompt: Sequence[int]
    config: GenerationConfig
    stop_ids: Sequence[int]
    constraint: Constraint | None = None
    given: Sequence[int] = ()
    """An answer with its stop token, to take the probability of. Then nothing is chosen."""
    top_logprobs: int = 0
    on_tokens: Callable[["Request"], None] | None = None
    """Called whenever the answer has grown or ended. It may cancel the request."""

    ids: list[int] = field(default_factory=list, init=False)
    """The answer so far, without a stop token."""
    logprobs: list[float] = field(default_factory=list, init=False)
    """Of each token and of the stop, among the tokens that were allowed, before any temperature."""
    alternatives: list[dict[int, float]] = field(default_factory=list, init=False)
    """For each of those, the likeliest tokens, if `top_logprobs` asks for them."""
    finish_reason: Literal["stop", "length", "cancelled"] | None = field(default=None, init=False)
    budget: int = field(default=0, init=False)
    """The most tokens that it may write: max_new_tokens, or what the model's context leaves."""

    def start(self, context_length: int) -> None:
        self.budget = min(len(self.given) or self.config.max_new_tokens, context_length - len(self.prompt))
        self._random = np.random.default_rng(self.config.seed)
        if self.budget <= 0:
            self.finish_reason = "length"
        elif self.config.num_beams == 1:
            self._take_forced()

    def cancel(self) -> None:
        """From any thread. The engine frees its place at the next step."""
        self.finish_reason = self.finish_reason or "cancelled"

    def finish_with(self, ids: list[int], constraint: Constraint | None) -> None:
        """The answer that a search has found, and the constraint that has followed it."""
        self.ids, self.constraint = ids, constraint
        self.finish_reason = self.finish_reason or ("length" if len(ids) == self.budget else "stop")

    def choose(self, logits: Scores) -> None:
        """Adds the next token, and those that must follow it."""
        tokens, scores = self.candidates(logits, self.ids, self.constraint)
        logprobs = scores - scores.max()
        logprobs -= np.log(np.exp(logprobs).sum())
        if self.given:
            token = self.given[len(self.ids)]
            logprob = logprobs[tokens == token].max(initial=-np.inf)
        else:
            place = self._draw(logprobs) if self.config.temperature else logprobs.argmax()
            token, logprob = int(tokens[place]), logprobs[place]
        count = min(self.top_logprobs, len(tokens))
        top = (
            sorted(np.argpartition(-logprobs, count - 1)[:count], key=lambda n: -logprobs[n]) if count else []
        )
        self._take(token, float(logprob), {int(tokens[n]): float(logprobs[n]) for n in top})
        self._take_forced()

    def candidates(
        self, logits: Scores, written: Sequence[int], constraint: Constraint | None
    ) -> tuple[NDArray[np.integer], Scores]:
        """The tokens that may follow `written`, and their scores. An n-gram may quote the prompt."""
        penalty, size = self.config.repetition_penalty, self.config.no_repeat_ngram_size
        tokens = constraint.allowed() if constraint else _all_tokens(len(logits))
        ending = written[len(written) - size + 1 :]
        starts = range(len(written) - size + 1) if size else ()
        repeats = [written[n + size - 1] for n in starts if written[n : n + size - 1] == ending]
        if penalty == 1 and not repeats:
            return tokens, logits[tokens] if constraint else logits
        history, logits = [*self.prompt, *written], logits.copy()
        logits[history] *= np.where(logits[history] < 0, penalty, 1 / penalty)
        fresh = tokens[~np.isin(tokens, repeats)]
        tokens = fresh if len(fresh) else tokens  # A valid answer comes first.
        return tokens, logits[tokens]

    def _draw(self, logprobs: Scores) -> int:
        """Nucleus sampling."""
        weights = np.exp((logprobs - logprobs.max()).astype(float) / max(self.config.temperature, 1e-6))
        probs, top_p = weights / weights.sum(), self.config.top_p
        # Tokens below this cannot add up to the rest, and sorting them all would take longer than the model.
        likely = np.flatnonzero(probs >= (1 - top_p) / len(probs))
        if top_p < 1:
            likely = likely[np.argsort(-probs[likely])]
        sums = probs[likely].cumsum()
        sums = sums[: np.searchsorted(sums, top_p) + 1]
        return int(likely[np.searchsorted(sums[:-1], self._random.random() * sums[-1], "right")])

    def _take_forced(self) -> None:
        while not self.finish_reason and self.constraint and (forced := self.constraint.forced()):
            for token in forced:
                wanted = self.given[len(self.ids) :][:1] or [token]
                self._take(wanted[0], 0.0 if wanted[0] == token else -math.inf, {token: 0.0})
                if self.finish_reason:
                    break
        if len(self.ids) >= self.budget:
            self.finish_reason = self.finish_reason or "length"

    def _take(self, token: int, logprob: float, alternatives: dict[int, float]) -> None:
        if token in self.stop_ids or logprob == -math.inf:  # A given answer may be an impossible one.
            self.finish_reason = self.finish_reason or "stop"
        elif len(self.ids) >= self.budget:
            self.finish_reason = self.finish_reason or "length"
            return
        else:
            self.ids.append(token)
            if self.constraint:
                self.constraint.push(token)
        self.logprobs.append(logprob)
        if self.top_logprobs:
            self.alternatives.append(alternatives)
