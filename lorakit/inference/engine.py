"""The engine behind every answer: continuous batching over packed rows.

Each step is one forward pass. It takes the tokens that each running request has not put through the model
yet: a part of its prompt, the token that it chose, and those that its constraint forced after that one. A
request that ends gives its place to a waiting one. Beams share the slots of what they have in common.
If the cache fills up, the newest requests give their slots back, and wait to be computed again.
"""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from lorakit.inference.beams import BeamSearch
from lorakit.inference.kv_cache import KVCache, Pass
from lorakit.inference.request import Request
from lorakit.model import has_int8_kernel
from lorakit.model.embeddings import rows_in_place
from lorakit.model.logprobs import NO_LIMIT, Model, Replacement, base_of, replaced, rope_limit
from lorakit.model.packing import packed_layers, token_bytes

CACHE_BYTES = 2**30
MOST_RUNNING = 128
STEP_TOKENS = 256
"""In one pass. More would make no matmul faster, and the logits larger."""
_SPARE_TOKENS = 12
"""Up to so many, a pass mostly waits for the weights to be read, so a guess costs little."""
_LONGEST_GUESS = 5

_ONE_AT_A_TIME = threading.RLock()
"""The patches are swapped on a model that threads may share, and numba's own pool serves one caller."""


@dataclass
class _Running:
    request: Request
    search: BeamSearch | None
    slots: list[int] = field(default_factory=list)
    branches: list[list[int]] = field(default_factory=list)
    """Each beam's slots, which follow the prompt's."""

    @property
    def tokens(self) -> list[int]:
        return [*self.request.prompt, *self.request.ids]

    def slots_to_come(self, usual: float = NO_LIMIT) -> int:
        """For an answer of the usual length. Most beams die out, and the rest share most of their tokens."""
        length = int(min(self.request.budget, max(usual, 2 * len(self.request.ids))))
        return len(self.request.prompt) + length * (2 if self.search else 1) - len(self.slots)

    def sequences(self, new: list[int]) -> list[tuple[list[int], list[int], int]]:
        """Its part in a pass: slots, new tokens, and how many of those need logits."""
        if self.branches:
            return [(self.slots + own, [token], 1) for own, token in zip(self.branches, new, strict=True)]
        # A position's logits are needed if the token after it is not settled yet.
        return [(self.slots, new, max(0, len(self.slots) - len(self.tokens) + 1))]


class Engine:
    """For one caller at a time, and for as long as the weights stay as they are."""

    def __init__(self, model: Model, cache_bytes: int = CACHE_BYTES) -> None:
        self.model, base, config = model, base_of(model), model.config.get_text_config()
        self.context_length: int = getattr(config, "max_position_embeddings", None) or NO_LIMIT
        self._waiting: deque[Request] = deque()
        self._running: list[_Running] = []
        self._lengths: deque[int] = deque(maxlen=MOST_RUNNING)
        """Of the latest answers."""
        self._has_kernel, self._rope_limit = has_int8_kernel(model), rope_limit(model)
        with _ONE_AT_A_TIME:
            self._patches = list(getattr(model.eval(), "generation_patches", list)())
            slot_bytes = token_bytes(base)
            self._packing = packed_layers(base, "lorakit_paged", Pass.attend, Pass.look_back)
        self._cache_bytes, self._cache = cache_bytes, KVCache(cache_bytes // max(1, slot_bytes))
        self.packs = bool(slot_bytes)
        """Else every request goes through transformers' own `generate`."""

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, request: Request) -> None:
        request.start(self.context_length)
        self._waiting.append(request)

    def run(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Each once it has finished, in the order given. Only a few hundred are held at a time."""
        pending, rest = deque[Request](), iter(requests)
        try:
            while True:
                while len(self._waiting) < MOST_RUNNING and len(pending) < 8 * MOST_RUNNING:
                    if not (request := next(rest, None)):
                        break
                    self.add(request)
                    pending.append(request)
                if not pending:
                    return
                self.step()
                while pending and pending[0].finish_reason:
                    yield pending.popleft()
        finally:
            for request in pending:
                request.cancel()

    def step(self) -> list[Request]:
        """One forward pass. Returns the requests that have left. If it raises, all are cancelled."""
        try:
            if self._running or not self._waiting or self._can_pack(self._waiting[0]):
                self._step_packed()
            else:
                self._step_stock()
        except BaseException:  # The cache may name slots that were never filled.
            for request in (*self._waiting, *(row.request for row in self._running)):
                request.cancel()
            self._waiting, self._running, self._cache = deque(), [], KVCache(self._cache.capacity)
            raise
        for row in self._running:
            if row.request.finish_reason:
                self._release(row)
                self._lengths.append(len(row.request.ids))
        # A stock batch, a prompt without room and a constraint with one choice end without having run.
        ended = [request for request in self._waiting if request.finish_reason]
        for request in ended:
            self._waiting.remove(request)
            if request.on_tokens:
                request.on_tokens(request)
        ended += [row.request for row in self._running if not row.slots]
        self._running = [row for row in self._running if row.slots]
        return ended

    def _can_pack(self, request: Request) -> bool:
        return self.packs and len(request.prompt) + request.budget <= self._rope_limit

    def _step_stock(self) -> None:
        from lorakit.inference import stock

        waiting = [each for each in self._waiting if not (each.finish_reason or self._can_pack(each))]
        if waiting:
            with self._patched():
                stock.generate(self.model, stock.next_batch(self.model, waiting, self._cache_bytes))

    def _step_packed(self) -> None:
        fed = self._schedule()
        if not fed:
            return
        parts = [row.sequences(tokens) for row, tokens in fed]
        sequences, inputs, wanted = map(list, zip(*chain.from_iterable(parts), strict=True))
        logits = self._forward(sequences, inputs, wanted)
        counts = [sum(count for _, _, count in part) for part in parts]
        for (row, tokens), own in zip(fed, logits.split(counts), strict=True):
            if not len(own):
                continue
            if row.search:
                self._fork(row, row.search.advance(own))
            else:
                self._choose(row, own, guess=tokens[len(tokens) - len(own) + 1 :])
            if row.request.on_tokens and not row.branches:
                row.request.on_tokens(row.request)

    def _choose(self, row: _Running, logits: Tensor, guess: list[int]) -> None:
        request, before, settled = row.request, len(row.request.ids), len(row.tokens)
        # A guess only saves a pass. Each token is chosen as it would be without.
        while not request.finish_reason and (new := request.ids[before:]) == guess[: len(new)]:
            request.choose(logits[len(new)].numpy())
        right = np.cumprod([a == b for a, b in zip(guess, request.ids[before:], strict=False)]).sum()
        self._cache.release(row.slots, keep=settled + int(right))

    def _fork(self, row: _Running, parents: list[int]) -> None:
        """Each new beam takes its parent's slots, and those that none takes are freed."""
        earlier = row.branches or [[]]
        row.branches = [self._cache.share(earlier[parent]) for parent in parents]
        for branch in earlier:
            self._cache.release(branch)

    def _release(self, row: _Running) -> None:
        self._fork(row, [])
        self._cache.release(row.slots)

    def _schedule(self) -> list[tuple[_Running, list[int]]]:
        """The tokens of each request in the next pass, with their slots made. The oldest go first."""
        fed: list[tuple[_Running, list[int]]] = []
        room = STEP_TOKENS
        for row in self._rows():
            fed.append((row, new := self._feed(row, room)))
            if (room := room - len(new)) <= 0:
                return fed
        for row, new in fed if (spare := _SPARE_TOKENS - (STEP_TOKENS - room)) > 0 else ():
            if not (row.request.given or row.search):
                guess = _guess(row.tokens)[: min(spare, row.slots_to_come() - 1)]
                self._cache.extend(row.slots, guess, 0)
                new += guess
                spare -= len(guess)
        return fed

    def _feed(self, row: _Running, room: int) -> list[int]:
        if row.search and row.branches:  # Beams are compared, so they go together whatever room is left.
            new = [beam.ids[-1] for beam in row.search.beams]
            for branch, token in zip(row.branches, new, strict=True):
                self._cache.extend(branch, [token], 0)
            return new
        request = row.request
        self._cache.reuse(row.slots, request.prompt)
        new = [*row.tokens[len(row.slots) :], *request.given[len(request.ids) : request.budget - 1]][:room]
        self._cache.extend(row.slots, new, len(request.prompt))
        return new

    def _rows(self) -> Iterator[_Running]:
        """Those that run, and then as many waiting ones as are asked for and could be finished in memory."""
        while self._running[1:] and self._cache.slots_in_use > self._cache.capacity:
            self._release(row := self._running.pop())
            self._waiting.appendleft(row.request)
        yield from [row for row in self._running if not row.request.finish_reason]
        usual = fmean(self._lengths or [NO_LIMIT])
        promised = self._cache.slots_in_use + sum(row.slots_to_come(usual) for row in self._running)
        while self._waiting and len(self._running) < MOST_RUNNING:
            if (request := self._waiting[0]).finish_reason or not self._can_pack(request):
                return
            row = _Running(request, BeamSearch(request) if request.config.num_beams > 1 else None)
            self._cache.reuse(row.slots, request.prompt)
            promised += row.slots_to_come(usual)
            if self._running and promised > self._cache.capacity:
                return self._cache.release(row.slots)
            self._waiting.popleft()
            self._running.append(row)
            yield row

    def _forward(self, sequences: list[list[int]], inputs: list[list[int]], wanted: list[int]) -> Tensor:
        """The logits of so many last tokens of each sequence."""
        counts, device = [*map(len, inputs)], self.model.device
        step, ends = Pass(self._cache, sequences, counts, device, self._has_kernel), np.cumsum(counts)
        positions = [
            np.arange(len(slots) - n, len(slots)) for slots, n in zip(sequences, counts, strict=True)
        ]
        places = np.concatenate([np.arange(end - n, end) for end, n in zip(ends, wanted, strict=True)])
        arguments = {
            "input_ids": np.concatenate(inputs)[None],
            "position_ids": np.concatenate(positions)[None],
            "logits_to_keep": places if len(places) else [0],
        }
        tensors = {
            name: torch.as_tensor(ids, dtype=torch.long, device=device) for name, ids in arguments.items()
        }
        with self._patched(*self._packing):
            logits = self.model(**tensors, packed=step, use_cache=False).logits
        return logits[0, : len(places)].float().cpu()

    @contextmanager
    def _patched(self, *more: Replacement) -> Iterator[None]:
        with _ONE_AT_A_TIME, torch.no_grad(), rows_in_place(self.model), replaced([*self._patches, *more]):
            yield


def _guess(tokens: Sequence[int]) -> list[int]:
    """What followed the last tokens where they stood before. Answers often quote their prompt."""
    earlier = [n for n in range(len(tokens) - 1) if tokens[n] == tokens[-1]]
    if not earlier:
        return []
    pairs = [n for n in earlier if n and tokens[n - 1] == tokens[-2]]
    place, length = (pairs[-1], _LONGEST_GUESS) if pairs else (earlier[-1], 2)
    return list(tokens[place + 1 : place + 1 + length])
