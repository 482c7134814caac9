"""The rows whose label is probably wrong.

The model alone would miss those that it has learned by heart, and it is slow. So naive Bayes goes first. It
judges each row by all the others, and the model is asked about the rows that it doubts most.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorakit.console import Progress
from lorakit.data.answers import log_odds
from lorakit.data.dataset import TokenizedData
from lorakit.data.records import Message, Prompt, with_system
from lorakit.data.template import ChatTemplate
from lorakit.inference.generate import Answerer, generation_config
from lorakit.inference.task import sample
from lorakit.results import Suspect

_COUNTERS = 2**24
"""For tokens by label. If that is too few, tokens share them."""
_SMOOTHING = 0.1
_WRONG_SHARE = 0.05
"""Of the labels, before any evidence."""
_ENOUGH_ROWS = 10
"""Of a label, for naive Bayes to know it well."""
_BY_HEART = 2.0
"""The most log-odds that the model can give in favour of a label that it was trained on."""


class LabelledRow(NamedTuple):
    prompt_ids: NDArray[np.integer]
    label: int
    is_trained: bool


def labelled_rows(data: TokenizedData, most: int) -> list[LabelledRow]:
    """So many of each split, from their tokens. Those that end in no label are passed over."""
    labels = {tuple(ids): n for n, ids in enumerate(data.template.answer_ids(data.answers.labels))}
    lengths, rows = sorted({*map(len, labels)}, reverse=True), []
    for split in filter(None, (data.train, data.validation)):
        for example in map(split.dataset.__getitem__, sample(range(len(split)), most)):
            ids = example["input_ids"][: np.flatnonzero(example["loss_mask"])[-1] + 1]
            endings = (tuple(ids[-length:].tolist()) for length in lengths if length < len(ids))
            if ending := next(filter(labels.__contains__, endings), None):
                rows.append(LabelledRow(ids[: -len(ending)], labels[ending], split is data.train))
    return rows


def prompt_decoder(template: ChatTemplate) -> Callable[[Sequence[int]], str]:
    """From a prompt's ids to its text, without what the template puts around each."""
    frame = template.prompt(with_system([Message("user", "@@@")], template.config.system))
    before, _, after = template.tokenizer.decode(frame).rpartition("@@@")
    return lambda ids: template.tokenizer.decode(ids).removeprefix(before).removesuffix(after)


def find_suspects(rows: Sequence[LabelledRow], answerer: Answerer, most: int) -> list[Suspect]:
    """The likeliest first. The model is asked about `most` rows."""
    answers, text_of = answerer.answers, prompt_decoder(answerer.template)
    labels, config, against = answers.labels, generation_config(answers), _naive_bayes(rows, answers.labels)
    doubts = np.array([against(n).max() for n in range(len(rows))])
    picked = [n for n in np.argsort(-doubts, kind="stable")[:most] if doubts[n] > 0]
    prompts = [Prompt(text_of(ids := rows[n].prompt_ids.tolist()), ids) for n in picked]
    finished = answerer.engine.run(
        answerer.request(prompt, config, given)
        for n, prompt in zip(picked, prompts, strict=True)
        for given in (None, labels[rows[n].label])
    )
    places = {label.strip(): place for place, label in enumerate(labels)}
    suspects, trust = [], min(1, answers.calibration[0]) if answers.calibration else 1
    with Progress("Looking for wrong labels: row", len(picked), delay=3) as progress:
        for done, (n, prompt) in enumerate(zip(picked, prompts, strict=True), 1):
            chosen, own = (answerer.reply(prompt, next(finished)) for _ in range(2))
            row, by_tokens = rows[n], against(n)
            if (rival := places.get(chosen.text.strip(), row.label)) != row.label:
                by_model = chosen.logprob - own.logprob
            else:
                rival, by_model = int(by_tokens.argmax()), -log_odds(own.logprob)
            by_model = max(trust * by_model, -_BY_HEART if row.is_trained else -math.inf)
            # The two read the same words, so their evidence is averaged and not added.
            if (odds := (by_model + by_tokens[rival]) / 2 + log_odds(math.log(_WRONG_SHARE))) > 0:
                suspect = Suspect(
                    prompt=prompt.text,
                    label=labels[row.label],
                    likelier_label=labels[rival],
                    probability=min(round(1 / (1 + math.exp(-odds)), 3), 0.999),
                    split="train" if row.is_trained else "held out",
                )
                suspects.append((odds, suspect))
            progress.update(done)
    return [suspect for _, suspect in sorted(suspects, key=lambda found: -found[0])]


def _naive_bayes(rows: Sequence[LabelledRow], labels: Sequence[str]) -> Callable[[int], NDArray[np.floating]]:
    """For a row's place: each label's log-odds against its own, as if that row had not been counted."""
    width = min(2**16, _COUNTERS // len(labels))
    tokens = [np.unique(row.prompt_ids % width) for row in rows]
    counts = np.zeros((width, len(labels)), np.float32)
    for own, row in zip(tokens, rows, strict=True):
        counts[own, row.label] += 1
    # What nearly every prompt has is the template, and what only one has says nothing about the others.
    spread = counts.sum(axis=1)
    is_telling = (spread > 1) & (spread < 0.95 * len(rows))
    tokens, sizes = [own[is_telling[own]] for own in tokens], np.bincount([row.label for row in rows])
    totals = counts[is_telling].sum(axis=0) + _SMOOTHING * (1 + is_telling.sum())

    def scores(place: int) -> NDArray[np.floating]:
        own, label = tokens[place], rows[place].label
        is_own = np.arange(len(labels)) == label
        sums = np.log((counts[own] - is_own + _SMOOTHING) / (totals - is_own * len(own))).sum(axis=0)
        # Words are not independent, so twice as many are not twice the evidence.
        return (sums - sums[label]) / math.sqrt(1 + len(own))

    def likelihoods(scale: float) -> Iterator[float]:
        for own in tried:
            yield math.log((1 - _WRONG_SHARE) / np.exp(np.minimum(scale * own, 50)).sum() + wrong)

    # Naive Bayes is too sure of itself. This scale makes its odds as good as its record.
    tried, wrong = [*map(scores, sample(range(len(rows)), 1000))], _WRONG_SHARE / len(labels)
    scale = max((0, *2 ** np.arange(-3, 1.6, 0.5)), key=lambda scale: sum(likelihoods(scale)))
    return lambda place: scale * min(1, (sizes[rows[place].label] - 1) / _ENOUGH_ROWS) * scores(place)
