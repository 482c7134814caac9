"""Records to examples, in batches that keep every core busy and memory flat."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from lorakit.data.codec import PIECE_CHARACTERS
from lorakit.data.cutting import blocks, split, windows
from lorakit.data.example import Example
from lorakit.data.framing import Turn
from lorakit.data.reading import read_records
from lorakit.data.records import Message, Pair, Text
from lorakit.data.sources.opening import PlainFile, Source
from lorakit.data.tally import Tally
from lorakit.data.template import Template
from lorakit.errors import UserError
from lorakit.recipe.keys import DataSection

BATCH_CHARACTERS = 2_000_000
PASSAGE_TOKENS = 32
_PASSAGE_WEIGHTS = np.cumprod(np.full(PASSAGE_TOKENS, 0x9E3779B97F4A7C15, np.uint64))

T = TypeVar("T")
Keyed = tuple[Example, int]
"""An example and its kin key. Examples with equal keys share a prompt, a line or a passage."""


class Encoder:
    """Encodes sources under one template, and keeps count of what it had to do to them."""

    def __init__(self, template: Template, data: DataSection, max_length: int, tally: Tally) -> None:
        self.template, self._codec = template, template.codec
        self._data, self._max_length, self.tally = data, max_length, tally
        self.longest = 0
        """The tokens of the longest line, pair or message, before any split."""

    def examples(self, source: Source) -> Iterator[Keyed]:
        format_ = self.template.layout.format
        records = read_records(source, format_, self._data, self.tally)
        if format_ != "text":
            return self._separate(records)
        texts = (record.text for record in records if isinstance(record, Text))
        stream = self._running(texts) if isinstance(source, PlainFile) else self._documents(texts)
        return ((block, _passage_key(block)) for block in blocks(self._started(stream), self._max_length))

    def conversations(self, conversations: Sequence[Sequence[Message]]) -> Iterator[Keyed]:
        framing, turns = self.template.framing, self._turns(itertools.chain.from_iterable(conversations))
        for messages in conversations:
            own = itertools.islice(turns, len(messages))
            try:
                for example in map(framing.example, windows(own, framing, self._max_length, self.tally)):
                    self.longest = max(self.longest, len(example))
                    key = _key(example.ids.tobytes())
                    yield from ((piece, key) for piece in split(example, self._max_length, self.tally))
            except UserError as error:
                raise UserError(f"{messages[0].origin}: {error}") from error

    def _turns(self, messages: Iterable[Message]) -> Iterator[Turn]:
        for batch in _batches(messages, lambda message: len(message.text)):
            encoded = self.template.framing.encode([message.text for message in batch])
            yield from (Turn(m.speaker, ids, m.learned) for m, ids in zip(batch, encoded, strict=True))

    def _separate(self, records: Iterable[Text | Pair]) -> Iterator[Keyed]:
        for batch in _batches(records, lambda record: sum(map(len, _texts(record)))):
            self._count_look_alikes([text for record in batch for text in _texts(record)])
            # A batch holds one kind, so one of these is empty.
            lines = self.template.encode_lines([each for each in batch if isinstance(each, Text)])
            pairs = self.template.encode_pairs([each for each in batch if isinstance(each, Pair)])
            for record, example in zip(batch, lines + pairs, strict=True):
                self.longest = max(self.longest, len(example))
                key = _text_key(_texts(record)[0].strip() or _texts(record)[-1])
                yield from ((piece, key) for piece in split(example, self._max_length, self.tally))

    def _running(self, stretches: Iterable[str]) -> Iterator[list[int]]:
        empty = True
        for batch in _batches(self._codec.pieces(stretches, self._count_forced_cut), len):
            empty = False
            self._count_look_alikes(batch)
            yield from self._codec.encode_pieces(batch)
        if not empty:
            yield [self._codec.end_id]

    def _documents(self, texts: Iterable[str]) -> Iterator[list[int]]:
        for batch in _batches(texts, len):
            self._count_look_alikes(batch)
            yield from ([*ids, self._codec.end_id] for ids in self._codec.encode(batch))

    def _started(self, stream: Iterable[list[int]]) -> Iterator[list[int]]:
        return itertools.chain([[self._codec.start_id]], stream)

    def _count_look_alikes(self, texts: list[str]) -> None:
        joined = "\n".join(texts)
        for token in self._codec.unmatched:
            what = (
                f"Times that {token} in the data stayed ordinary text (list it in tokens.add to change that)"
            )
            self.tally.counted[what] += joined.count(token)

    def _count_forced_cut(self) -> None:
        what = f"Stretches of {PIECE_CHARACTERS // 2:,} characters without a word end, tokenized in two parts"
        self.tally.counted[what] += 1


def _texts(record: Text | Pair) -> tuple[str, ...]:
    return (record.text,) if isinstance(record, Text) else (record.prompt, record.completion)


def _batches(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    total = 0
    for item in items:
        batch.append(item)
        total += size(item) + 100  # Even a tiny record costs memory.
        if total >= BATCH_CHARACTERS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _text_key(text: str) -> int:
    """Equal for texts that differ in case or spacing only."""
    return _key(" ".join(text.casefold().split()).encode())


def _key(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def _passage_key(block: Example) -> int:
    """The least hash of any passage in the block, so blocks of one text often agree however they were cut."""
    return int(np.correlate(block.ids.astype(np.uint64), _PASSAGE_WEIGHTS[: len(block)]).min())
