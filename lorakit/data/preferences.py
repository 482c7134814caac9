"""Preference rows: a prompt, a chosen and a rejected answer. The objective decides what is used of them."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from lorakit.data.records import Conversation, Record, sides
from lorakit.data.split import Grouped
from lorakit.data.tally import Tally
from lorakit.data.template import Template
from lorakit.errors import UserError
from lorakit.recipe import PREFERENCE_OBJECTIVES


class Found(Exception):
    """Under `train.objective: auto`, a row has a rejected answer. The data is read again, as preferences."""


def examples(
    records: Iterable[Record], objective: str, template: Template, max_length: int, tally: Tally
) -> Iterator[Grouped]:
    """The template's examples. For an objective that compares answers, each has its `rejected` side."""
    if objective in PREFERENCE_OBJECTIVES:
        return _pairs(records, objective, template, max_length, tally)
    return template.examples(_chosen(records, objective, tally), max_length, tally)


def _chosen(records: Iterable[Record], objective: str, tally: Tally) -> Iterator[Record]:
    for record in records:
        if isinstance(record, Conversation) and record.rejected:
            if objective == "auto":
                raise Found
            tally.dropped[f"rejected answers, which {objective} does not use"] += 1
        yield record


def _pairs(
    records: Iterable[Record], objective: str, template: Template, max_length: int, tally: Tally
) -> Iterator[Grouped]:
    dropped, kept, too_long, source = Counter[str](), 0, [], ""

    def conversations() -> Iterator[Conversation]:
        nonlocal source
        for record in records:
            source = (record.messages[0] if isinstance(record, Conversation) else record).origin.source
            if isinstance(record, Conversation) and record.rejected:
                yield from (record, record.rejected)
            else:
                dropped["rows without a rejected answer (train.objective: sft would use them)"] += 1

    # Nothing is cut: what makes one answer the better one may lie in any part of it, or of the prompt.
    encoded = template.examples(conversations(), sys.maxsize, tally)
    for (example, group), (rejected, _) in zip(encoded, encoded, strict=True):
        example["rejected"] = rejected
        if np.array_equal(example["input_ids"], rejected["input_ids"]):
            dropped["rows whose two answers are the same"] += 1
        elif (length := max(len(side["input_ids"]) for side in sides(example))) > max_length:
            too_long.append(length)
        else:
            kept += 1
            yield example, group
    if too_long:
        dropped[f"rows beyond max_length (the longest has {max(too_long):,} tokens)"] = len(too_long)
    if source and not kept:
        advice = "A row needs two different answers, chosen and rejected, that fit data.max_length."
        raise UserError(
            f"{source}: no row is left for {objective}. {' '.join(Tally(dropped).drops())} {advice}"
        )
    tally.dropped.update(dropped)
