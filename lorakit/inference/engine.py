"""The engine behind every answer: continuous batching over packed rows.

Each step is one forward pass. It takes the tokens that each running request has not put through the model
yet: a part of its prompt, the token that it chose, and those that its constraint forced after that one. A
request that ends gives its place to a waiting one. Beams share the slots of what they have in common.
"""

import inspect
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from lorakit.inference.beams import BeamSearch
from lorakit.inference.kv_cache import ATTENTION, KVCache, Pass
from lorakit.inference.request import Request
from lorakit.model import has_int8_kernel
from lorakit.model.embeddings import rows_in_place
from lorakit.model.logprobs import Model, Replacement, base_of, replaced

CACHE_BYTES = 2**30
MOST_RUNNING = 128
STEP_TOKENS = 256
"""In one pass. More would make no matmul faster, and the logits larger."""
_SPARE_TOKENS = 12
"""Up to so many, a pass mostly waits for the weights to be read, so a guess costs little."""
_LONGEST_GUESS = 5

_ONE_AT_A_TIME = threading.RLock()
"""The patches are swapped on a model that threads may share, and numba's own pool serves one caller."""
_SLOT_BYTES: WeakKeyDictionary[Model, int] = WeakKeyDictionary()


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

    @property
    def slots_to_come(self) -> int:
        """For beams an estimate: most die out, and the rest share most of their tokens."""
        return len(self.request.prompt) + self.request.budget * (2 if self.search else 1) - len(self.slots)

    def sequences(self, new: list[int]) -> list[tuple[list[int], list[int], int]]:
        """Its part in a pass: slots, new tokens, and how many of those need logits."""
        if self.branches:
            return [(self.slots + own, [token], 1) for own, token in zip(self.branches, new, strict=True)]
        # A position's logits are needed if the token after it is not settled yet.
        return [(self.slots, new, max(0, len(self.slots) - len(self.tokens) + 1))]


class Engine:
    """For one caller at a time, and for as long as the weights stay as they are."""

    def __init__(self, model: Model) -> None:
        self.model, self._config = model, model.config.get_text_config()
        self.context_length: int = getattr(self._config, "max_position_embeddings", None) or 2**31
        self._waiting: deque[Request] = deque()
        self._running: list[_Running] = []
        self._cache = KVCache()
        self._has_kernel = has_int8_kernel(model)
        with _ONE_AT_A_TIME:
            self._patches = list(getattr(model.eval(), "generation_patches", list)())
            if model not in _SLOT_BYTES:
                _SLOT_BYTES[model] = self._probe()
        self.packs = bool(_SLOT_BYTES[model])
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
            if self.packs:
                self._step_packed()
            else:
                self._step_stock()
        except BaseException:  # The cache may name slots that were never filled.
            for request in (*self._waiting, *(row.request for row in self._running)):
                request.cancel()
            self._waiting, self._running, self._cache = deque(), [], KVCache()
            raise
        for row in self._running:
            if row.request.finish_reason:
                self._fork(row, [])
                self._cache.release(row.slots)
        # A stock batch, a prompt without room and a constraint with one choice end without having run.
        ended = [request for request in self._waiting if request.finish_reason]
        for request in ended:
            self._waiting.remove(request)
            if request.on_tokens:
                request.on_tokens(request)
        ended += [row.request for row in self._running if not row.slots]
        self._running = [row for row in self._running if row.slots]
        return ended

    def _step_stock(self) -> None:
        from lorakit.inference import stock

        waiting = [request for request in self._waiting if not request.finish_reason]
        if waiting:
            with self._patched():
                stock.generate(self.model, stock.next_batch(self.model, waiting, CACHE_BYTES))

    def _step_packed(self) -> None:
        fed = self._schedule()
        if not fed:
            return
        parts = [row.sequences(tokens) for row, tokens in fed]
        sequences, inputs, wanted = map(list, zip(*chain.from_iterable(parts), strict=True))
        logits = self._forward(self._cache, sequences, inputs, wanted)[0]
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
                guess = _guess(row.tokens)[: min(spare, row.slots_to_come - 1)]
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
        running = [row for row in self._running if not row.request.finish_reason]
        # If beams have outgrown their estimate, the oldest request finishes alone.
        is_full = self._cache.slots_in_use * _SLOT_BYTES[self.model] > CACHE_BYTES
        yield from running[:1] if is_full else running
        promised = self._cache.slots_in_use + sum(row.slots_to_come for row in self._running)
        while self._waiting and len(self._running) < MOST_RUNNING:
            if (request := self._waiting[0]).finish_reason:
                return
            row = _Running(request, BeamSearch(request) if request.config.num_beams > 1 else None)
            self._cache.reuse(row.slots, request.prompt)
            promised += row.slots_to_come
            if self._running and promised * _SLOT_BYTES[self.model] > CACHE_BYTES:
                return self._cache.release(row.slots)
            self._waiting.popleft()
            self._running.append(row)
            yield row

    def _forward(
        self, cache: KVCache, sequences: list[list[int]], inputs: list[list[int]], wanted: list[int]
    ) -> tuple[Tensor, Pass]:
        """The logits of so many last tokens of each sequence."""
        counts, device = [*map(len, inputs)], self.model.device
        step, ends = Pass(cache, sequences, counts, device, self._has_kernel), np.cumsum(counts)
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
        with self._patched((self._config, "_attn_implementation", ATTENTION)):
            # transformers hands unknown arguments on to attention.
            logits = self.model(**tensors, step=step, use_cache=False).logits
        return logits[0, : len(places)].float().cpu(), step

    @contextmanager
    def _patched(self, *more: Replacement) -> Iterator[None]:
        with _ONE_AT_A_TIME, torch.no_grad(), rows_in_place(self.model), replaced([*self._patches, *more]):
            yield

    def _probe(self) -> int:
        """The cache's bytes for a token. 0 if the model's tokens meet anywhere but in our attention."""
        base, config = base_of(self.model), self._config
        kinds = set(getattr(config, "layer_types", None) or ())
        is_windowed = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
        # These choose their angles by the longest sequence of the batch.
        is_scaled = any(
            kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")
        )
        picks_logits = "logits_to_keep" in inspect.signature(type(base).forward).parameters
        is_plain = kinds <= {"full_attention", "sliding_attention"} and not is_scaled
        if not (is_plain and picks_logits and base.is_backend_compatible()):
            return 0

        def last_logits(*passes: dict[str, list[int]]) -> tuple[Tensor, Pass]:
            cache, slots = KVCache(), {"own": list[int](), "other": list[int]()}
            for inputs in passes:
                for name, tokens in inputs.items():
                    cache.extend(slots[name], tokens, 0)
                logits, step = self._forward(
                    cache, [slots[name] for name in inputs], [*inputs.values()], [1] * len(inputs)
                )
            return logits[-1] - logits[-1].mean(), step

        try:
            alone, step = last_logits({"own": [5, 6, 7]})
            among_others, _ = last_logits({"own": [5, 6]}, {"other": [8, 9, 10, 11], "own": [7]})
        except (NotImplementedError, TypeError):
            return 0
        is_rounded = self.model.device.type != "cpu" or torch.is_autocast_enabled("cpu")
        is_alike = (alone - among_others).norm() <= (0.05 if is_rounded else 1e-3) * alone.norm()
        is_whole = step.layers_done >= config.num_hidden_layers and (step.has_window or not is_windowed)
        return step.cache.slot_bytes if is_alike and is_whole else 0


def _guess(tokens: Sequence[int]) -> list[int]:
    """What followed the last tokens where they stood before. Answers often quote their prompt."""
    earlier = [n for n in range(len(tokens) - 1) if tokens[n] == tokens[-1]]
    if not earlier:
        return []
    pairs = [n for n in earlier if n and tokens[n - 1] == tokens[-2]]
    place, length = (pairs[-1], _LONGEST_GUESS) if pairs else (earlier[-1], 2)
    return list(tokens[place + 1 : place + 1 + length])
