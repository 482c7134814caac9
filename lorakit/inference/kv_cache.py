"""The keys and values of earlier tokens, and attention over them.

Each token has a slot in one pool, and a sequence is a list of slots. So prompts that begin alike hold the
same slots, nothing is padded, and a sequence that ends gives its slots to the next.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorakit.model import fast
from lorakit.model.packing import rows_back

_IDLE_SLOTS = 1024
"""So many tokens of finished prompts are kept, for a system prompt or a chat that comes again."""
_GATHERED_KEYS = 2**14
"""In one padded batch. It copies a shared prefix for each sequence, which the cache holds only once."""
_START = -1


class KVCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        """The slots that there is memory for. One long sequence gets more, if it has to."""
        self.layers: list[list[Tensor]] = []
        """Keys and values, each as (slots, heads, head width). Or a convolution's inputs."""
        self._users: list[int] = []
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._slot_of: dict[tuple[int, int], int] = {}
        """The prompts as a trie: from a slot and the next token to that token's slot."""
        self._edge_to: dict[int, tuple[int, int]] = {}

    @property
    def slots_in_use(self) -> int:
        return len(self._users) - len(self._free) - len(self._idle)

    def reuse(self, slots: list[int], prompt: Sequence[int]) -> None:
        """Adds the slots of as much of the prompt as is known. The last token's logits are never kept."""
        for token in prompt[len(slots) : -1]:
            if (slot := self._slot_of.get((slots[-1] if slots else _START, token))) is None:
                return
            self._users[slot] += 1
            self._idle.pop(slot, None)
            slots.append(slot)

    def extend(self, slots: list[int], tokens: Sequence[int], prompt_length: int) -> None:
        """Adds a slot for each token, which the next forward pass must fill."""
        for token in tokens:
            slot, edge = self._new_slot(), (slots[-1] if slots else _START, token)
            if len(slots) < prompt_length and edge not in self._slot_of:
                self._slot_of[edge], self._edge_to[slot] = slot, edge
            slots.append(slot)

    def share(self, slots: list[int]) -> list[int]:
        """The same tokens, for one more sequence."""
        for slot in slots:
            self._users[slot] += 1
        return [*slots]

    def release(self, slots: list[int], keep: int = 0) -> None:
        """From the end, so that a token is forgotten before those that lead up to it."""
        while len(slots) > keep:
            self._users[slot := slots.pop()] -= 1
            if not self._users[slot] and slot in self._edge_to:
                self._idle[slot] = None
            elif not self._users[slot]:
                self._free.append(slot)

    def write(self, layer: int, slots: Tensor, *new: Tensor) -> list[Tensor]:
        if layer == len(self.layers):
            self.layers.append([heads[:0] for heads in new])
        if len(self.layers[layer][0]) < (size := len(self._users)):
            # In few strides, as each leaves gaps in the heap. A pass may go a little past the capacity.
            size = min(4 * size, max(size, self.capacity) * 5 // 4)
            self.layers[layer] = [_grown(pool, size) for pool in self.layers[layer]]
        for pool, heads in zip(self.layers[layer], new, strict=True):
            pool.index_copy_(0, slots, heads)
        return self.layers[layer]

    def _new_slot(self) -> int:
        if self._free:
            slot = self._free.pop()
        elif len(self._idle) > (_IDLE_SLOTS if len(self._users) < self.capacity else 0):
            slot, _ = self._idle.popitem(last=False)
            del self._slot_of[self._edge_to.pop(slot)]
        else:
            slot = len(self._users)
            self._users.append(0)
        self._users[slot] = 1
        return slot


def _grown(pool: Tensor, size: int) -> Tensor:
    larger = pool.new_empty((size, *pool.shape[1:]))
    larger[: len(pool)] = pool
    return larger


@dataclass
class Pass:
    """One forward pass: the newest tokens of some sequences, end to end in one row."""

    cache: KVCache
    sequences: list[list[int]]
    """All the slots of each."""
    counts: list[int]
    """How many of its last tokens are in the row."""
    device: torch.device
    has_kernel: bool
    layers_done: int = 0

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int, softcap: float
    ) -> Tensor:
        suits_kernel = self.has_kernel and query.shape[2] % 16 == 0 and key.shape == value.shape
        attend = fast("paged_attention") if suits_kernel else padded_attention
        keys, values = self._keep(key, value)
        return attend(query, keys, values, self, scale, window, softcap)

    def look_back(self, x: Tensor, count: int) -> Tensor:
        return rows_back(zip(self.sequences, self.counts, strict=True), self._keep(x)[0], count)

    def _keep(self, *new: Tensor) -> list[Tensor]:
        self.layers_done += 1
        return self.cache.write(self.layers_done - 1, self.new_slots, *new)

    @cached_property
    def new_slots(self) -> Tensor:
        ends = (slots[-count:] for slots, count in zip(self.sequences, self.counts, strict=True))
        return torch.tensor([*chain.from_iterable(ends)], device=self.device)

    @cached_property
    def table(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """All slots. And for each sequence: its first token in the row, its count, first slot and length."""
        counts, lengths = np.array(self.counts), np.array([*map(len, self.sequences)])
        layout = np.stack([counts.cumsum() - counts, counts, lengths.cumsum() - lengths, lengths], axis=1)
        return np.fromiter(chain.from_iterable(self.sequences), np.int64), layout.astype(np.int64)

    @cached_property
    def batches(self) -> list[list[Tensor]]:
        """Sequences of about one size, padded: places in the row, slots, and how far back each key lies."""
        (slots, layout), by_size = self.table, defaultdict(list)
        for row in layout.tolist():
            by_size[row[1].bit_length(), row[3].bit_length()].append(row)
        groups, batches = list[Any](), []
        for (_, length_bits), rows in by_size.items():
            most = max(1, _GATHERED_KEYS >> length_bits)
            groups += [rows[first : first + most] for first in range(0, len(rows), most)]
        for group in groups:
            token, count, slot, length = np.array(group).T[..., None]
            queries, keys = np.minimum(np.arange(count.max()), count - 1), np.arange(length.max())
            distances = (length - count + queries)[..., None] - keys
            batches.append([token + queries, slots[slot + np.minimum(keys, length - 1)], distances])
        return [[torch.from_numpy(array).to(self.device) for array in batch] for batch in batches]


def padded_attention(
    query: Tensor, keys: Tensor, values: Tensor, step: Pass, scale: float, window: int, softcap: float
) -> Tensor:
    """The plain twin of the CPU's kernel. Takes and gives (tokens, heads, head width)."""
    out = query.new_empty((*query.shape[:2], values.shape[2]), dtype=torch.float32)
    with torch.autocast(query.device.type, enabled=False):
        for places, slots, distances in step.batches:
            q = query[places].float().unflatten(2, (keys.shape[1], -1))  # Several heads may share a key.
            scores = torch.einsum("sqhgd,skhd->shgqk", q, keys[slots].float()) * scale
            scores = softcap * torch.tanh(scores / softcap) if softcap else scores
            scores.masked_fill_(((distances < 0) | (distances >= window))[:, None, None], -torch.inf)
            mixed = torch.einsum("shgqk,skhd->sqhgd", scores.softmax(-1), values[slots].float())
            out[places] = mixed.flatten(2, 3)
    return out.to(values.dtype)
