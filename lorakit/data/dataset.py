"""Tokenized data on disk: a folder in the cache, of which a run keeps its own copy.

tokens.arrow     every example's ids and loss mask, which `datasets` maps into memory
split.npy        for each example: TRAIN, VALIDATION or LEFT_OUT
questions.jsonl  the prompts and references of the validation split
summary.json     the rest, and the other files' checksums
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lorakit.data.records import Example, Prompt, sides
from lorakit.data.sample_prompts import choose_prompts
from lorakit.data.split import TRAIN, VALIDATION, Grouped, Mask, digest, passages
from lorakit.results import ChatFacts, PreviewResult
from lorakit.system import disk

if TYPE_CHECKING:
    from lorakit.data.template import Template

TOKENS, SPLIT, QUESTIONS, SUMMARY = "tokens.arrow", "split.npy", "questions.jsonl", "summary.json"
BATCH_TOKENS = 2**20
_IDS = {"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.bool_())}
SCHEMA = pa.schema(
    {
        **_IDS,
        "rejected": pa.struct(_IDS),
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
        columns = [*_IDS, "rejected"] if self.has_rejected else [*_IDS]
        self.dataset = whole.select(rows, keep_in_memory=True).with_format("numpy", columns)
        self.lengths, self.padded_lengths, self.digests, self.groups, targets = (
            column(path, name)[rows] for name in ("length", "padded_length", "digest", "group", "targets")
        )
        self.token_count = int(self.lengths.sum(dtype=np.int64))
        self.target_count = int(targets.sum(dtype=np.int64))

    def __len__(self) -> int:
        return len(self.lengths)

    def found_in(self, others: Iterable["Split | None"], *, by_passage: bool) -> Mask:
        """Which examples share a line or a prompt with the others, or a passage if text was cut anywhere."""
        found = np.zeros(len(self), np.bool_)
        for other in filter(None, others):
            found |= np.isin(self.groups, other.groups)
            if by_passage:
                hashes, owners = self._passages
                found[owners[np.isin(hashes, other._passages[0])]] = True
        return found

    @cached_property
    def _passages(self) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        """Their hashes, and the example that each is from."""
        hashes = [passages(example["input_ids"]) for example in self.dataset]
        return np.concatenate(hashes), np.repeat(np.arange(len(self)), [*map(len, hashes)])


class Question(NamedTuple):
    """A held-out prompt, with every answer that the data gives to it."""

    prompt: Prompt
    references: list[str]
    answer_tokens: int
    group: int


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What tokenizing found out."""

    template: dict[str, Any]
    objective: str
    """train.objective, or what `auto` makes of this data."""
    max_length: int
    sources: list[str]
    """A hash of each source's content, and the tokens that the recipe adds."""
    dropped: dict[str, int]
    """What is neither trained on nor held out: reason to count."""
    notices: list[str]
    """Every guess, split and cut."""
    unscored: dict[str, int]
    """Held-out examples that make no question: reason to count."""
    longest: int
    """The tokens of the longest example, before any cut."""
    duplicates: int
    """Training examples that repeat an earlier one."""
    overlap: int
    """Examples that were to be held out, but are left out as training has them too."""
    sample_prompts: list[str]
    chat: dict[str, Any] | None

    def seal(self, folder: Path) -> None:
        """Goes last, so a folder that has it is whole."""
        content = {**asdict(self), "checksums": _checksums(folder)}
        (folder / SUMMARY).write_text(json.dumps(content), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Summary | None":
        """None unless the folder is as it was written."""
        try:
            content = dict(json.loads((folder / SUMMARY).read_bytes()))
            return cls(**content) if content.pop("checksums") == _checksums(folder) else None
        except (OSError, KeyError, TypeError, ValueError):
            return None


class TokenizedData:
    def __init__(self, folder: Path, summary: Summary, template: "Template") -> None:
        self.folder, self.summary, self.template = folder, summary, template
        self.objective, self.max_length = summary.objective, summary.max_length
        self.dropped, self.notices = summary.dropped, summary.notices
        self.chat = ChatFacts(**summary.chat) if summary.chat else None
        parts = np.load(folder / SPLIT)
        self.train = Split(folder / TOKENS, np.flatnonzero(parts == TRAIN))
        held_out = np.flatnonzero(parts == VALIDATION)
        self.validation = Split(folder / TOKENS, held_out) if len(held_out) else None
        self.fingerprint = fingerprint(folder / TOKENS, parts)

    @cached_property
    def sample_prompts(self) -> list[Prompt]:
        splits = [split for split in (self.validation, self.train) if split]
        named = self.template.prompts(self.summary.sample_prompts)
        return named or choose_prompts(splits, self.template.sample_prompt)

    def overview(self) -> PreviewResult:
        return PreviewResult(
            format=self.template.config.format,
            examples=len(self.train),
            tokens=self.train.token_count,
            target_tokens=self.train.target_count,
            eval_examples=len(self.validation or ()),
            eval_tokens=self.validation.token_count if self.validation else 0,
            eval_target_tokens=self.validation.target_count if self.validation else 0,
            max_length=self.max_length,
            longest=self.summary.longest,
            duplicates=self.summary.duplicates,
            overlap=self.summary.overlap,
            dropped=self.dropped,
            notices=self.notices,
            cache_bytes=(self.folder / TOKENS).stat().st_size,
            chat=self.chat,
            has_rejected=self.train.has_rejected,
        )

    def questions(self) -> list[Question]:
        with (self.folder / QUESTIONS).open("rb") as file:
            return [Question(Prompt(*prompt), *rest) for prompt, *rest in map(json.loads, file)]

    def keep(self, folder: Path) -> None:
        """Make `folder` a copy that outlasts the cache. On one disk, the files share their space."""
        if Summary.read(folder):
            return
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for name in (TOKENS, SPLIT, QUESTIONS, SUMMARY):
            try:
                os.link(self.folder / name, folder / name)
            except OSError:
                shutil.copyfile(self.folder / name, folder / name)
            disk.sync(folder / name)
        disk.sync(folder)


def column(path: Path, name: str) -> NDArray[Any]:
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_stream(file).read_all()[name].to_numpy().copy()


def content_digest(*examples: Example) -> int:
    return digest(b"".join(side["input_ids"].tobytes() + side["loss_mask"].tobytes() for side in examples))


def fingerprint(path: Path, parts: NDArray[np.int8]) -> str:
    """Depends on the ids, the masks and the split, and on nothing else."""
    digests = column(path, "digest")
    splits = [digests[parts == part] for part in (TRAIN, VALIDATION) if part in parts]
    hashes = b"".join(hashlib.sha256(split.tobytes()).digest() for split in splits)
    return hashlib.sha256(hashes).hexdigest()[:32]


def held_out_digests(split: Split) -> dict[str, str]:
    """Runs with equal `examples` were asked the same, and with equal `targets` scored on the same ids."""
    targets = sorted(digest(row["input_ids"][row["loss_mask"]].tobytes()) for row in split.dataset)
    contents = {"examples": np.sort(split.groups), "targets": np.array(targets, np.uint64)}
    return {name: f"{digest(content.tobytes()):016x}" for name, content in contents.items()}


def write_questions(folder: Path, questions: Iterable[Question]) -> None:
    with (folder / QUESTIONS).open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(question) + "\n" for question in questions)


def _checksums(folder: Path) -> dict[str, int]:
    return {name: disk.checksum(folder / name) for name in (TOKENS, SPLIT, QUESTIONS)}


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
        pa.StructArray.from_arrays(lists[1], [*_IDS]) if lists[1:] else pa.nulls(len(batch), pa.struct(_IDS)),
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
