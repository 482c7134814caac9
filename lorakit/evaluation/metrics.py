"""Metrics on generated answers. A new one is a function like these, and a line in recipe.py.

It gets a prediction and a list of references for each prompt, and does its slow work once. What it returns
scores any selection of those prompts, since the bootstrap asks for a thousand.
"""

import json
import re
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorakit.errors import UserError

Predictions = Sequence[str]
References = Sequence[Sequence[str]]
Indices = NDArray[np.intp]


class Scorer(NamedTuple):
    score: Callable[[Indices], float]
    settings: str
    """What someone would need to get the same figure."""
    perfect: float = 1


def exact_match(predictions: Predictions, references: References) -> Scorer:
    hits = [prediction in right for prediction, right in zip(predictions, references, strict=True)]
    return mean_of(hits, "equal to a reference, in case and punctuation too")


def f1_macro(predictions: Predictions, references: References) -> Scorer:
    truths = [
        said if said in right else right[0] for said, right in zip(predictions, references, strict=True)
    ]
    _, classes = np.unique(np.array([*truths, *predictions], object), return_inverse=True)
    true, predicted = classes.reshape(2, -1)

    def score(indices: Indices) -> float:
        labels, guesses = true[indices], predicted[indices]
        wanted, said, hits = (
            np.bincount(each, minlength=len(classes)) for each in (labels, guesses, labels[labels == guesses])
        )
        present = wanted > 0
        return float(np.mean(2 * hits[present] / (wanted + said)[present]))

    return Scorer(score, "the mean F1 of the labels in the references; any other answer is a miss")


def bleu(predictions: Predictions, references: References) -> Scorer:
    return _sacrebleu(_extra("sacrebleu").BLEU(force=True), predictions, references)


def bleu_uncased(predictions: Predictions, references: References) -> Scorer:
    return _sacrebleu(_extra("sacrebleu").BLEU(force=True, lowercase=True), predictions, references)


def chrf(predictions: Predictions, references: References) -> Scorer:
    return _sacrebleu(_extra("sacrebleu").CHRF(), predictions, references)


def rouge_l(predictions: Predictions, references: References) -> Scorer:
    # The same words as its own tokenizer finds in ASCII. That one drops all other letters.
    words = SimpleNamespace(tokenize=lambda text: re.findall(r"[^\W_]+", text.lower()))
    rouge = _extra("rouge_score.rouge_scorer").RougeScorer(["rougeL"], tokenizer=words)
    best = [each["rougeL"].fmeasure for each in map(rouge.score_multi, references, predictions)]
    return mean_of(best, f"rouge-score {version('rouge-score')}: F1, best reference, lower case, no stemming")


def valid_json(predictions: Predictions, references: References) -> Scorer:
    return mean_of(list(map(_is_json, predictions)), "the whole answer is one JSON value")


def mean_of(values: Sequence[float], settings: str) -> Scorer:
    array = np.array(values, float)
    return Scorer(lambda indices: float(array[indices].mean()), settings)


def _sacrebleu(metric: Any, predictions: Predictions, references: References) -> Scorer:
    """The two halves of its corpus_score, as its own bootstrap uses them."""
    # Prompts differ in their number of references. sacrebleu passes over None, but would count "".
    counts = np.array(metric._extract_corpus_statistics(predictions, list(zip_longest(*references))))
    return Scorer(
        lambda indices: metric._compute_score_from_stats(counts[indices].sum(0).tolist()).score,
        f"sacrebleu {metric.get_signature()}",
        perfect=100,
    )


def _is_json(text: str) -> bool:
    try:
        # int refuses NaN and Infinity, which Python reads although JSON has no such words.
        json.loads(text, parse_constant=int)
    except (ValueError, RecursionError):
        return False
    return True


def _extra(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise UserError('BLEU, chrF and ROUGE need an extra. Run: pip install "lorakit[metrics]"') from None
