"""Examples in a memory-mapped Arrow file."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lorakit.data.example import Example

BATCH_TOKENS = 2**20
SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.int32()),
        "learned": pa.list_(pa.bool_()),
        "length": pa.int32(),
        "targets": pa.int32(),
        "digest": pa.uint64(),
        "kin": pa.uint64(),
    }
)


def write_examples(path: Path, examples: Iterable[tuple[Example, int]]) -> NDArray[np.int64]:
    """Write examples with their kin keys, a batch at a time. Returns the ids that occur."""
    seen = np.empty(0, np.int64)
    with path.open("wb") as file, pa.ipc.new_file(file, SCHEMA) as writer:
        for batch in _batches(examples):
            writer.write_batch(batch)
            seen = np.union1d(seen, np.flatnonzero(np.bincount(batch["ids"].values.to_numpy())))
    return seen


class Examples(Sequence[Example]):
    """All or some of a file's examples. Only a few numbers for each are held in memory."""

    def __init__(self, path: Path, rows: NDArray[np.int64] | None = None) -> None:
        self.path = path
        reader = pa.ipc.open_file(pa.memory_map(str(path)))
        self._batches = [reader.get_batch(index) for index in range(reader.num_record_batches)]
        self._starts = np.cumsum([0, *map(len, self._batches)]).tolist()
        self._rows = np.arange(self._starts[-1]) if rows is None else rows
        self.lengths: NDArray[np.int32] = self._column("length")
        self.token_count = int(self.lengths.sum(dtype=np.int64))
        self.target_count = int(self._column("targets").sum(dtype=np.int64))

    @property
    def digests(self) -> NDArray[np.uint64]:
        """Equal for examples with the same ids and mask."""
        return self._column("digest")

    @property
    def kin(self) -> NDArray[np.uint64]:
        """Equal for examples that share a prompt, a line or a passage."""
        return self._column("kin")

    def select(self, which: NDArray[Any] | slice) -> "Examples":
        return Examples(self.path, self._rows[which])

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Examples": ...
    def __getitem__(self, index: int | slice) -> "Example | Examples":
        if isinstance(index, slice):
            return self.select(index)
        row = int(self._rows[index])
        number = bisect_right(self._starts, row) - 1
        batch, offset = self._batches[number], row - self._starts[number]
        # Copies, since torch warns about read-only arrays.
        ids, learned = (
            batch[name][offset].values.to_numpy(zero_copy_only=False, writable=True)
            for name in ("ids", "learned")
        )
        return Example(ids, learned)

    def _column(self, name: str) -> NDArray[Any]:
        chunks = pa.chunked_array([batch[name] for batch in self._batches], SCHEMA.field(name).type)
        return chunks.to_numpy()[self._rows]


def _batches(examples: Iterable[tuple[Example, int]]) -> Iterator[pa.RecordBatch]:
    batch: list[tuple[Example, int]] = []
    tokens = 0
    for example, kin in examples:
        batch.append((example, kin))
        tokens += len(example) + 16  # Even a tiny example costs memory.
        if tokens >= BATCH_TOKENS:
            yield _record_batch(batch)
            batch, tokens = [], 0
    if batch:
        yield _record_batch(batch)


def _record_batch(batch: list[tuple[Example, int]]) -> pa.RecordBatch:
    examples = [example for example, _ in batch]
    offsets = np.cumsum([0, *map(len, examples)], dtype=np.int32)
    learned = np.concatenate([example.learned for example in examples])
    columns = [
        pa.ListArray.from_arrays(offsets, np.concatenate([example.ids for example in examples])),
        pa.ListArray.from_arrays(offsets, learned),
        np.diff(offsets),
        np.add.reduceat(learned, offsets[:-1], dtype=np.int32) - learned[offsets[:-1]],
        np.array([_digest(example) for example in examples], np.uint64),
        np.array([kin for _, kin in batch], np.uint64),
    ]
    return pa.record_batch(columns, schema=SCHEMA)


def _digest(example: Example) -> int:
    content = example.ids.tobytes() + example.learned.tobytes()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
