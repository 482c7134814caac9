"""Fitting ids into examples of max_length without losing any.

Neighbouring pieces overlap by one token: nothing predicts an example's first token, so it has to be the one
that the piece before predicted last.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from lorakit.data.records import Example
from lorakit.data.tally import Tally


def blocks(stream: Iterable[list[int]], max_length: int) -> Iterator[Example]:
    """Running text as blocks, in which every token after the very first is learned exactly once."""
    rest = np.empty(0, np.int32)
    for ids in stream:
        rest = np.concatenate([rest, np.array(ids, np.int32)])
        while len(rest) >= max_length:
            yield _block(rest[:max_length])
            rest = rest[max_length - 1 :]
    if len(rest) > 1:
        yield _block(rest)


def split(example: Example, max_length: int, tally: Tally) -> Iterator[Example]:
    """The example, in pieces if it is too long. Every piece has a token to learn."""
    ids, loss_mask = example["input_ids"], example["loss_mask"]
    if len(ids) <= max_length:
        yield example
        return
    tally.counted[f"Examples that were split or cut to fit max_length ({max_length:,} tokens)"] += 1
    done = 1
    targets = np.flatnonzero(loss_mask)
    while (index := int(np.searchsorted(targets, done))) < len(targets):
        first = int(targets[index])
        # A prompt gets what room its completion leaves, and at least half. Its end matters most.
        room = max(max_length // 2, max_length - (len(ids) - first))
        start = max(done - 1, first - room)
        if lost := start - (done if done > 1 else 0):
            tally.dropped["prompt tokens beyond max_length"] += max(lost, 0)
        done = start + max_length
        piece = Example(input_ids=ids[start:done], loss_mask=loss_mask[start:done].copy())
        piece["loss_mask"][0] = False
        yield piece


def split_answers(example: Example, max_length: int, tally: Tally) -> Iterator[Example]:
    """Likewise, and every piece begins with what led to its answer: the system prompt and the question."""
    ids, loss_mask = example["input_ids"], example["loss_mask"]
    if len(ids) <= max_length:
        yield example
        return
    tally.counted[f"Examples that were split or cut to fit max_length ({max_length:,} tokens)"] += 1
    edges = np.flatnonzero(np.diff(loss_mask, prepend=False, append=False)).tolist()
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        # A prompt gets the room that its answer leaves, or three quarters. Its middle matters least.
        kept = min(start, max(max_length * 3 // 4, max_length - (end - start)))
        tally.dropped["prompt tokens beyond max_length"] += start - kept
        prompt = np.concatenate([ids[: kept // 2], ids[start - (kept - kept // 2) : start]])
        room, done = max_length - kept, start
        while done < end:
            # A later piece repeats a little, unlearned, or it would teach to begin in mid-sentence.
            first = max(start, done - min(room - 1, -(-room // 4)))
            last = min(end, first + room)
            piece = np.concatenate([prompt, ids[first:last]])
            yield Example(input_ids=piece, loss_mask=np.arange(len(piece)) >= kept + done - first)
            done = last


def _block(ids: NDArray[np.int32]) -> Example:
    return Example(input_ids=ids, loss_mask=np.arange(len(ids)) > 0)
