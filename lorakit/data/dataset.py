"""The tokenized data set: an Arrow file that `datasets` maps into memory."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lorakit.data.records import Example, sides
from lorakit.data.split import Grouped, digest

BATCH_TOKENS = 2**20
_TOKENS = {"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.bool_())}
SCHEMA = pa.schema(
    {
        **_TOKENS,
        "rejected": pa.struct(_TOKENS),
        # These count a rejected side too.
        "length": pa.int32(),
        "padded_length": pa.int32(),
        "targets": pa.int32(),
        "digest": pa.uint64(),
        "group": pa.uint64(),
    }
)


class Split:
    """Some of a file's examples as a `datasets.Dataset`, with a few numbers about each held in memory."""

    def __init__(self, path: Path, rows: NDArray[np.int64]) -> None:
        from datasets import Dataset

        whole = Dataset.from_file(str(path))
        self.has_rejected = not whole.data["rejected"].null_count
        columns = [*_TOKENS, "rejected"] if self.has_rejected else [*_TOKENS]
        self.dataset = whole.select(rows, keep_in_memory=True).with_format("numpy", columns)
        self.lengths, self.padded_lengths, self.digests, self.groups, targets = (
            column(path, name)[rows] for name in ("length", "padded_length", "digest", "group", "targets")
        )
        self.token_count = int(self.lengths.sum(dtype=np.int64))
        self.target_count = int(targets.sum(dtype=np.int64))

    def __len__(self) -> int:
        return len(self.lengths)


def column(path: Path, name: str) -> NDArray[Any]:
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_stream(file).read_all()[name].to_numpy().copy()


def content_digest(*examples: Example) -> int:
    return digest(b"".join(each["input_ids"].tobytes() + each["loss_mask"].tobytes() for each in examples))


def fingerprint(splits: Iterable[Split]) -> str:
    """Depends on the ids, the masks and the split, and on nothing else."""
    digests = (hashlib.sha256(split.digests.tobytes()).digest() for split in splits)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


def held_out_digests(split: Split) -> dict[str, str]:
    """Runs with equal `examples` were asked the same, and with equal `targets` scored on the same ids."""
    targets = sorted(digest(each["input_ids"][each["loss_mask"]].tobytes()) for each in split.dataset)
    contents = {"examples": np.sort(split.groups), "targets": np.array(targets, np.uint64)}
    return {name: f"{digest(each.tobytes()):016x}" for name, each in contents.items()}


@contextmanager
def new_file(path: Path) -> Iterator[pa.RecordBatchStreamWriter]:
    with path.open("wb") as file, pa.ipc.new_stream(file, SCHEMA) as writer:
        yield writer


def write_examples(writer: pa.RecordBatchStreamWriter, examples: Iterable[Grouped]) -> tuple[int, set[int]]:
    """A batch at a time. Returns how many there were, and the ids that occur in them."""
    count, seen = 0, set()
    for batch in map(_record_batch, _batches(examples)):
        writer.write_batch(batch)
        count += len(batch)
        for ids in (batch["input_ids"], batch["rejected"].field("input_ids")):
            seen.update(np.flatnonzero(np.bincount(ids.values.to_numpy())).tolist())
    return count, seen


def _batches(examples: Iterable[Grouped]) -> Iterator[list[Grouped]]:
    batch, tokens = [], 0
    for example, group in examples:
        batch.append((example, group))
        tokens += len(example["input_ids"]) + 32  # Even a tiny example costs memory.
        if tokens >= BATCH_TOKENS:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch


def _record_batch(batch: list[Grouped]) -> pa.RecordBatch:
    examples = [sides(example) for example, _ in batch]
    lists, lengths, targets = zip(*map(_lists, zip(*examples, strict=True)), strict=True)
    columns = [
        *lists[0],
        pa.StructArray.from_arrays(lists[1], [*_TOKENS])
        if lists[1:]
        else pa.nulls(len(batch), pa.struct(_TOKENS)),
        sum(lengths),
        np.max(lengths, axis=0) * len(lengths),
        sum(targets),
        np.array([content_digest(*each) for each in examples], np.uint64),
        np.array([group for _, group in batch], np.uint64),
    ]
    return pa.record_batch(columns, schema=SCHEMA)


def _lists(examples: Sequence[Example]) -> tuple[list[pa.ListArray], NDArray[np.int32], NDArray[np.int32]]:
    """The ids and masks as Arrow lists, and how many tokens and targets each example has."""
    ids, masks = [each["input_ids"] for each in examples], [each["loss_mask"] for each in examples]
    offsets, joined_masks = np.cumsum([0, *map(len, ids)], dtype=np.int32), np.concatenate(masks)
    return (
        [pa.ListArray.from_arrays(offsets, values) for values in (np.concatenate(ids), joined_masks)],
        np.diff(offsets),
        np.add.reduceat(joined_masks, offsets[:-1], dtype=np.int32) - joined_masks[offsets[:-1]],
    )
