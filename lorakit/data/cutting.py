"""Fitting ids into examples of max_length without losing any.

Neighbouring pieces overlap by one token: nothing predicts an example's first token, so it has to be the one
that the piece before predicted last.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from lorakit.data.example import Example
from lorakit.data.framing import Framing, Turn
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
    if len(example) <= max_length:
        yield example
        return
    tally.counted[f"Examples that were split or cut to fit max_length ({max_length:,} tokens)"] += 1
    done = 1
    targets = np.flatnonzero(example.learned)
    while (index := int(np.searchsorted(targets, done))) < len(targets):
        first = int(targets[index])
        # A prompt gets what room its completion leaves, and at least half. Its end matters most.
        room = max(max_length // 2, max_length - (len(example) - first))
        start = max(done - 1, first - room)
        if lost := start - (done if done > 1 else 0):
            tally.dropped["prompt tokens beyond max_length"] += max(lost, 0)
        done = start + max_length
        learned = example.learned[start:done].copy()
        learned[0] = False
        yield Example(example.ids[start:done], learned)


def windows(turns: Iterable[Turn], framing: Framing, max_length: int, tally: Tally) -> Iterator[list[Turn]]:
    """A conversation, cut between messages. Context stays with the learned turn that it leads to."""
    system: list[Turn] = []
    window: list[Turn] = []
    waiting: list[Turn] = []
    for index, turn in enumerate(turns):
        if index == 0 and framing.roles and turn.speaker == "system":
            system = [turn]
            continue
        waiting.append(turn)
        if not turn.learned:
            continue
        if window and framing.length(window + waiting) <= max_length:
            window += waiting
        else:
            if window:
                yield window
            window = framing.recent(system + waiting, max_length)
            if lost := len(system + waiting) - len(window):
                tally.dropped["messages (context beyond max_length)"] += lost
        waiting = []
    if unanswered := len(waiting if window else system + waiting):
        tally.dropped["messages (context that nothing learned follows)"] += unanswered
    if window:
        yield window


def _block(ids: NDArray[np.int32]) -> Example:
    return Example(ids, np.arange(len(ids)) > 0)
