"""Beam search, by the rules of transformers' `generate`, which is its twin in stock.py.

Each step keeps the likeliest continuations of all beams. One that ends is ranked by its log-probability,
divided by its length to the power of `length_penalty`.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from lorakit.inference.request import Constraint, Request


class Beam(NamedTuple):
    ids: list[int]
    logprob: float
    constraint: Constraint | None

    def then(self, token: int, logprob: float) -> "Beam":
        if constraint := self.constraint and self.constraint.copy():
            constraint.push(token)
        return Beam([*self.ids, token], logprob, constraint)


class BeamSearch:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.beams = [Beam([], 0.0, request.constraint)]
        """Those that go on, the likeliest first."""
        self._ended: list[tuple[float, Beam]] = []

    def advance(self, logits: Tensor) -> list[int]:
        """Takes a row for each beam, and gives the new beams' parents. It leaves no beam at the end."""
        request, width = self.request, self.request.config.num_beams
        length = len(self.beams[0].ids) + 1
        weight = length**-request.config.length_penalty
        beams, parents = list[Beam](), list[int]()
        for rank, (logprob, parent, token) in enumerate(self._likeliest(logits)):
            beam, stops = self.beams[parent], token in request.stop_ids
            if stops or length == request.budget:
                if rank < width:
                    self._ended.append((logprob * weight, beam if stops else beam.then(token, logprob)))
            elif len(beams) < width:
                beams.append(beam.then(token, logprob))
                parents.append(parent)
        self.beams, self._ended = beams, sorted(self._ended, key=lambda ended: -ended[0])[:width]
        # It goes on while its best beam, if it ended here, would be among the best that have ended.
        if beams and (len(self._ended) < width or beams[0].logprob * weight > self._ended[-1][0]):
            return parents
        best = self._ended[0][1]
        request.finish_with(best.ids, best.constraint)
        return []

    def _likeliest(self, logits: Tensor) -> list[tuple[float, int, int]]:
        """Log-probability, beam and token, the best first. Enough to go on with, even if every beam stops."""
        count = self.request.config.num_beams * (1 + len(self.request.stop_ids))
        best: list[tuple[float, int, int]] = []
        for parent, (beam, row) in enumerate(zip(self.beams, logits, strict=True)):
            tokens, scores = self.request.candidates(row.log_softmax(0).numpy(), beam.ids, beam.constraint)
            # Few tokens beat those found so far. Ranking them all would take as long as the model.
            if len(best) == count:
                floor = best[-1][0] - beam.logprob
            else:
                floor = np.partition(scores, place := max(0, len(scores) - count))[place]
            better = np.flatnonzero(~(scores < floor))
            for place in better[np.argsort(-scores[better])[:count]]:
                best.append((beam.logprob + float(scores[place]), parent, int(tokens[place])))
            best = sorted(best, key=lambda found: -found[0])[:count]
        return best
