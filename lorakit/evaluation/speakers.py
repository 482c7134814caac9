"""A chat's loss, taken apart by who wrote each token."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from lorakit.data.corpus import Examples
from lorakit.data.framing import NamedFraming
from lorakit.evaluation.loss import MicroBatchLimit, token_losses
from lorakit.model.fast_path import FastPath
from lorakit.system.hardware import Hardware

OTHERS = "(others)"


def loss_by_speaker(
    model: Any, hardware: Hardware, examples: Examples, framing: NamedFraming
) -> tuple[float, dict[str, float]]:
    """The mean loss of all, and of each speaker's learned tokens. Those without a token count as one."""
    totals, counts = defaultdict[str, float](float), Counter[str]()
    speakers = _speakers(examples, framing)
    with closing(FastPath(model, hardware)) as path:
        for _, losses in token_losses(path, examples, MicroBatchLimit()):
            for loss, speaker in zip(losses.tolist(), speakers, strict=False):
                totals[speaker] += loss
                counts[speaker] += 1
    by_speaker = {name: totals[name] / count for name, count in counts.most_common()}
    return math.fsum(totals.values()) / counts.total(), by_speaker


def _speakers(examples: Examples, framing: NamedFraming) -> Iterator[str]:
    """Who wrote each learned token. A long message goes on in the next example."""
    names = {id_: name for name, id_ in framing.speaker_ids.items()}
    speaker = OTHERS
    for example in examples:
        before = None
        for id_, learned in zip(example.ids.tolist(), example.learned.tolist(), strict=True):
            if id_ in names or before in (framing.start_id, framing.end_id):
                speaker = names.get(id_, OTHERS)
            if learned and before is not None:
                yield speaker
            before = id_
