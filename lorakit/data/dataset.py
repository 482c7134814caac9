"""Tokenized data on disk: a folder in the cache, of which a run keeps its own copy.

tokens.arrow     every example's ids and loss mask, which is mapped into memory
split.npy        for each example: TRAIN, VALIDATION or LEFT_OUT
questions.jsonl  the prompts and references of the validation split
summary.json     the rest, and the other files' checksums
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import tokenizers
from numpy.typing import NDArray

from lorakit.data.answers import AnswerConfig
from lorakit.data.records import Example, Prompt, sides
from lorakit.data.sources.kinds import Source
from lorakit.data.split import TRAIN, VALIDATION, Grouped, Groups, Mask, digest, passages
from lorakit.data.template import ChatTemplate
from lorakit.data.tokenizer import batched, speaker_token
from lorakit.errors import UserError
from lorakit.results import ChatFacts, PreviewResult
from lorakit.system import disk
from lorakit.system.allocator import rare_collections
from lorakit.system.file_names import cache_folder, cache_limit

TOKENS, SPLIT, QUESTIONS, SUMMARY = "tokens.arrow", "split.npy", "questions.jsonl", "summary.json"
CANDIDATES = 50
SHORT_CHARACTERS = 200
OPENING_WORDS = 5
MOST_REFERENCES = 10
"""Answers to one prompt, in small data."""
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


class Examples(Sequence[Example]):
    """Those in `rows` of a file, which stays mapped."""

    def __init__(self, path: Path, rows: NDArray[np.int64]) -> None:
        self._table, self._rows = pa.ipc.open_stream(pa.memory_map(str(path))).read_all(), rows
        self.has_rejected = not self._table["rejected"].null_count

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        def side(ids: pa.ListScalar, mask: pa.ListScalar) -> Example:
            flags = _to_numpy(mask.values.cast(pa.uint8())).astype(np.bool_)
            return {"input_ids": _to_numpy(ids.values).astype(np.int64), "loss_mask": flags}

        row = int(self._rows[index])
        example = side(*(self._table[name][row] for name in _IDS))
        if self.has_rejected:
            example["rejected"] = side(*self._table["rejected"][row].values())
        return example


class Split:
    """Some of a file's examples, with a few numbers about each held in memory."""

    def __init__(self, path: Path, rows: NDArray[np.int64]) -> None:
        self.dataset, self._path, self._rows = Examples(path, rows), path, rows
        self.has_rejected = self.dataset.has_rejected
        self.lengths, self.padded_lengths, self.digests, self.groups, targets = (
            column(path, name)[rows] for name in ("length", "padded_length", "digest", "group", "targets")
        )
        self.token_count = int(self.lengths.sum(dtype=np.int64))
        self.target_count = int(targets.sum(dtype=np.int64))

    def __len__(self) -> int:
        return len(self.lengths)

    def sample(self, tokens: int) -> "Split":
        """The first examples by their groups' hashes, so that a larger sample holds a smaller one."""
        order = np.argsort(self.groups, kind="stable")
        count = np.searchsorted(self.lengths[order].cumsum(dtype=np.int64), tokens) + 1
        return Split(self._path, np.sort(self._rows[order[:count]])) if count < len(self) else self

    def found_in(self, others: Iterable["Split | None"], *, by_passage: bool) -> Mask:
        """Which examples share a line or a prompt with the others, or a quarter of their passages."""
        found = np.zeros(len(self), np.bool_)
        for other in filter(None, others):
            # A prompt that many rows have, such as "Write a poem", says nothing about which row it is.
            groups, sizes = np.unique(other.groups, return_counts=True)
            telling = groups[sizes <= max(MOST_REFERENCES, len(other) // 10)]
            is_repeat = np.isin(self.groups, groups) & np.isin(self.digests, other.digests)
            found |= np.isin(self.groups, telling) | is_repeat
            if by_passage and len(self):
                found |= self._copied_from(other)
        return found

    def _copied_from(self, other: "Split") -> Mask:
        """One phrase in common, such as a running head, does not make a copy."""
        own = np.concatenate([np.zeros(1, np.uint64), *(hashes for hashes, _ in self._passages())])
        own.sort()
        is_shared = np.zeros(len(own), np.bool_)
        for hashes, _ in other._passages():
            hashes.sort()  # Then the search goes through memory in order.
            places = np.searchsorted(own, hashes) % len(own)
            is_shared[places[own[places] == hashes]] = True
        shared, total = np.zeros((2, len(self)), np.int64)
        for hashes, owners in self._passages():
            np.add.at(shared, owners, is_shared[np.searchsorted(own, hashes)])
            np.add.at(total, owners, 1)
        copied = 4 * shared > total
        copied[1:] |= copied[:-1] & (total[1:] == 0)  # A piece too short to tell goes with the one before.
        return copied

    def _passages(self) -> Iterator[tuple[Groups, NDArray[np.int64]]]:
        """A few examples' at a time: their hashes, and the example that each ends in."""
        first = 0
        # Read, not mapped, or all of a large file would come to lie in memory.
        with pa.OSFile(str(self._path), memory_pool=pa.system_memory_pool()) as file:
            for batch in pa.ipc.open_stream(file):
                ids, offsets = _to_numpy(batch["input_ids"].values), _to_numpy(batch["input_ids"].offsets)
                start, end = np.searchsorted(self._rows, [first, first + len(batch)])
                for place in range(start, end, 256):
                    rows = self._rows[place : min(end, place + 256)] - first
                    # Each piece begins with the last token of the one before.
                    pieces = [ids[offsets[row] + 1 : offsets[row + 1]] for row in rows]
                    hashes, ends = passages(np.concatenate(pieces))
                    yield hashes, place + np.searchsorted(np.cumsum([*map(len, pieces)]), ends, "right")
                first += len(batch)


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
    chat: dict[str, Any] | None
    answers: dict[str, Any] = field(default_factory=lambda: asdict(AnswerConfig()))
    answer_keys: list[str] = field(default_factory=list)
    """data.answers and the hash of data.schema, if either is set. They change the answers, but no token."""
    samples: list[Any] = field(default_factory=list)
    """A few Questions to show progress with. If none is held out, they are from training."""
    scrubbed: int = 0
    """How many private values were replaced."""
    private_values: dict[str, str] = field(default_factory=dict)
    """Those that were not: the hash of each, and where it first stands."""

    def save(self, folder: Path) -> None:
        """Goes last, so a folder that has it is whole."""
        content = {**asdict(self), "checksums": _checksums(folder)}
        disk.write_whole(folder / SUMMARY, json.dumps(content))

    @classmethod
    def read(cls, folder: Path) -> "Summary | None":
        """None unless the folder is as it was written."""
        try:
            content = dict(json.loads((folder / SUMMARY).read_bytes()))
            return cls(**content) if content.pop("checksums") == _checksums(folder) else None
        except (OSError, KeyError, TypeError, ValueError):
            return None


class TokenizedData:
    def __init__(self, folder: Path, summary: Summary, template: ChatTemplate) -> None:
        self.folder, self.summary, self.template = folder, summary, template
        self.objective, self.max_length = summary.objective, summary.max_length
        self.dropped, self.notices = summary.dropped, summary.notices
        self.answers = replace(AnswerConfig(**summary.answers), labels=tuple(summary.answers["labels"]))
        self.chat = ChatFacts(**summary.chat) if summary.chat else None
        parts = np.load(folder / SPLIT)
        self.train = Split(folder / TOKENS, np.flatnonzero(parts == TRAIN))
        held_out = np.flatnonzero(parts == VALIDATION)
        self.validation = Split(folder / TOKENS, held_out) if len(held_out) else None
        self.fingerprint = fingerprint(folder / TOKENS, parts)

    @cached_property
    def samples(self) -> dict[str, tuple[Prompt, list[str]]]:
        """Prompts to show the model's progress with, by their text, each with its references."""
        config, split = self.template.config, self.validation or self.train
        if config.has_answers:
            return {
                prompt[0]: (Prompt(*prompt), references) for prompt, references, *_ in self.summary.samples
            }
        if config.has_people:
            texts = [speaker_token(name) for name in config.speakers[:2]]
        else:
            spread = range(0, len(split), max(1, len(split) // CANDIDATES))
            texts = choose_samples(_opening_words(split.dataset[index], self.template) for index in spread)
        return {prompt.text: (prompt, []) for prompt in self.template.prompts(texts)}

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
            answers=str(self.answers),
        )

    def target_ids(self) -> set[int]:
        """Every token that the loss is taken on."""
        found: set[int] = set()
        with pa.OSFile(str(self.folder / TOKENS)) as file:
            for batch in pa.ipc.open_stream(file):
                found.update(
                    batch["input_ids"].flatten().filter(batch["loss_mask"].flatten()).unique().to_pylist()
                )
        return found

    def questions(self) -> list[Question]:
        with (self.folder / QUESTIONS).open("rb") as file:
            return [Question(Prompt(*prompt), *rest) for prompt, *rest in map(json.loads, file)]

    def keep(self, folder: Path) -> None:
        """Make `folder` a copy that outlasts the cache. On one disk, the files share their space."""
        if kept := Summary.read(folder):
            if (kept.answers, kept.answer_keys) != (self.summary.answers, self.summary.answer_keys):
                self.summary.save(folder)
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
        return _to_numpy(pa.ipc.open_stream(file).read_all()[name].combine_chunks()).copy()


# Arrow's own conversions import pandas, which takes a third of a second and 50 MB.
_to_numpy = np.from_dlpack


def _to_arrow(values: NDArray[Any]) -> pa.Array:
    content = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else values
    return pa.Array.from_buffers(
        pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(content)]
    )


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
    for batch in map(_record_batch, batched(examples, lambda grouped: [grouped[0]["input_ids"]])):
        writer.write_batch(batch)
        count += len(batch)
        for ids in (batch["input_ids"], batch["rejected"].field("input_ids")):
            seen.update(np.flatnonzero(np.bincount(_to_numpy(ids.values))).tolist())
    return count, seen


def _record_batch(batch: list[Grouped]) -> pa.RecordBatch:
    examples = [sides(example) for example, _ in batch]
    lists, lengths, targets = zip(*map(_lists, zip(*examples, strict=True)), strict=True)
    numbers: list[Any] = [
        sum(lengths),
        np.max(lengths, axis=0) * len(lengths),
        sum(targets),
        np.array([content_digest(*both) for both in examples], np.uint64),
        np.array([group for _, group in batch], np.uint64),
    ]
    rejected = (
        pa.StructArray.from_arrays(lists[1], [*_IDS]) if lists[1:] else pa.nulls(len(batch), pa.struct(_IDS))
    )
    return pa.record_batch([*lists[0], rejected, *map(_to_arrow, numbers)], schema=SCHEMA)


def _lists(examples: Sequence[Example]) -> tuple[list[pa.ListArray], NDArray[np.int32], NDArray[np.int32]]:
    """The ids and masks as Arrow lists, and how many tokens and targets each example has."""
    ids, masks = [row["input_ids"] for row in examples], [row["loss_mask"] for row in examples]
    offsets, joined_masks = np.cumsum([0, *map(len, ids)], dtype=np.int32), np.concatenate(masks)
    return (
        [
            pa.ListArray.from_arrays(_to_arrow(offsets), _to_arrow(x))
            for x in (np.concatenate(ids), joined_masks)
        ],
        np.diff(offsets),
        np.add.reduceat(joined_masks, offsets[:-1], dtype=np.int32) - joined_masks[offsets[:-1]],
    )


# The cache, in which an entry is found by its content, tokenizer and settings.


def cached(key: object, write: Callable[[Path], Summary]) -> tuple[Path, Summary]:
    """The folder that `write` fills, from the cache if it is there. A second process waits for the first."""
    # With the code in the key, no change to a reader can meet an entry from before it.
    code = [tokenizers.__version__, *map(_file_hash, sorted(Path(__file__).parents[1].rglob("*.py")))]
    cache, limit = cache_folder() / "data", cache_limit()
    entry = cache / _hash([key, code])
    try:
        cache.mkdir(parents=True, exist_ok=True, mode=0o700)  # The ids spell out private text.
        with disk.locked(entry.with_suffix(".lock"), wait=True):
            if summary := Summary.read(entry):
                os.utime(entry)  # It counts as used.
                return entry, summary
            shutil.rmtree(entry, ignore_errors=True)  # Its files may be linked to a run's, so none is reused.
            entry.mkdir()
            try:
                with rare_collections():
                    summary = write(entry)
                summary.save(entry)
            finally:
                if not (entry / SUMMARY).exists():
                    shutil.rmtree(entry, ignore_errors=True)
            _shrink(cache, limit)
            return entry, summary
    except OSError as error:
        raise UserError(
            f"{error.filename or cache}: the data cannot be cached ({error.strerror or error}). "
            "Free some space, or set LORAKIT_CACHE to a folder that you can write to."
        ) from None


def content_hashes(sources: Sequence[Source]) -> list[str]:
    """One for each source, whatever it is called and wherever it lies."""
    try:
        return [_hash([source.identity, *map(_file_hash, source.files)]) for source in sources]
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be read ({error.strerror}). Check the file.") from None


def _shrink(cache: Path, limit: float) -> None:
    """Remove the entries that were used longest ago, but none that is locked, such as the one just made."""
    entries = []
    for entry in (path for path in cache.iterdir() if path.suffix != ".lock"):
        with suppress(FileNotFoundError):
            size = sum(path.stat().st_size for path in (entry, *entry.glob("*")) if path.is_file())
            entries.append((entry.stat().st_mtime_ns, size, entry))
    excess = sum(size for _, size, _ in entries) - limit
    for _, size, entry in sorted(entries):
        if excess <= 0:
            break
        # A run that has the tokens mapped keeps them, or on Windows forbids this.
        with suppress(OSError), disk.locked(entry.with_suffix(".lock"), wait=False):
            (entry / TOKENS if entry.is_dir() else entry).unlink(missing_ok=True)
            shutil.rmtree(entry, ignore_errors=True)
            excess -= size


def _hash(parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=asdict).encode()).hexdigest()[:32]


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# Prompts from the data, with which to compare the model before and after training.


def choose_samples(prompts: Iterable[str]) -> list[str]:
    """Four from across the prompts, and short ones if there are such."""
    usable = [text for text in dict.fromkeys(prompts) if text.strip() and "\ufffd" not in text]
    if len(short := [text for text in usable if len(text) <= SHORT_CHARACTERS]) < 2:
        return sorted(usable, key=len)[:2]
    return list(dict.fromkeys(short[len(short) * quarter // 4] for quarter in (0, 2, 1, 3)))


def _opening_words(example: Example, template: ChatTemplate) -> str:
    ids = example["input_ids"]
    text = template.tokenizer.decode(ids[(ids != template.start_id) & (ids != template.end_id)])
    lines = [line for line in text.split("\n") if line.strip()] or [""]
    starts_mid_line = len(lines) > 1 and ids[0] != template.start_id
    words = (max(lines[1:], key=len) if starts_mid_line else lines[0]).strip().split(" ")
    count = min(OPENING_WORDS, max(1, len(words) // 2))
    # It must not break off in an added token with a space, such as <Lady Capulet>.
    parts = tuple(
        token[:end] for token in template.config.tokens for end in range(1, len(token)) if token[end] == " "
    )
    while count < len(words) and " ".join(words[:count]).endswith(parts):
        count += 1
    return " ".join(words[:count]) if len(words) > 1 else words[0][:20]
