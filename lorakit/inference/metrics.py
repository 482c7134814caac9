"""Metrics on generated answers. A new one is a function like these, and a line in recipe.py.

It gets a prediction and a list of references for each prompt, and does its slow work once. What it returns
scores any selection of those prompts, since the bootstrap asks for a thousand.
"""

import json
import pkgutil
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from importlib import import_module
from importlib.metadata import version
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from lorakit.errors import UserError, did_you_mean
from lorakit.recipe import METRICS

Predictions = Sequence[str]
References = Sequence[Sequence[str]]
Indices = NDArray[np.intp]
Pairs = Counter[tuple[str, object]]
"""Keys, each with a value."""

RESAMPLES = 1000
_NOT_JSON = object()


def _scripts(names: str) -> str:
    return "[" + "".join(rf"\p{{{name}}}" for name in names.split()) + "]"


# These are written without spaces between the words.
_CHINESE = _scripts("Han")
_OTHER_UNSPACED = _scripts("Hiragana Katakana Thai Lao Khmer Myanmar Tibetan")
_INDIC = _scripts("Devanagari Bengali Gurmukhi Gujarati Oriya Tamil Telugu Kannada Malayalam Sinhala")
_BLEU_TOKENIZERS = (("char", _OTHER_UNSPACED, 0.2), ("zh", _CHINESE, 0.02), ("intl", _INDIC, 0.2))
"""sacrebleu's, each with the share of the letters from which it is needed. zh does other text no harm."""
_UNSPACED = f"{_CHINESE}|{_OTHER_UNSPACED}"
# Vowel signs and accents are marks, and belong to the letter before them.
_LETTER = r"[\p{L}\p{N}][\p{M}\u200c\u200d]*"
_WORD = regex.compile(f"(?={_UNSPACED}){_LETTER}|(?:(?!{_UNSPACED}){_LETTER})+")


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
        answer if answer in right else right[0] for answer, right in zip(predictions, references, strict=True)
    ]
    _, classes = np.unique(np.array([*truths, *predictions], object), return_inverse=True)
    true, predicted = classes.reshape(2, -1)

    def score(indices: Indices) -> float:
        labels, guesses = true[indices], predicted[indices]
        wanted, given, hits = (
            np.bincount(ids, minlength=len(classes)) for ids in (labels, guesses, labels[labels == guesses])
        )
        present = wanted > 0
        return float(np.mean(2 * hits[present] / (wanted + given)[present]))

    return Scorer(score, "the mean F1 of the labels in the references; any other answer is a miss")


def bleu(predictions: Predictions, references: References) -> Scorer:
    metric = _extra("sacrebleu").BLEU(force=True, tokenize=_bleu_tokenizer(references))
    return _sacrebleu(metric, predictions, references)


def bleu_uncased(predictions: Predictions, references: References) -> Scorer:
    metric = _extra("sacrebleu").BLEU(force=True, tokenize=_bleu_tokenizer(references), lowercase=True)
    return _sacrebleu(metric, predictions, references)


def chrf(predictions: Predictions, references: References) -> Scorer:
    return _sacrebleu(_extra("sacrebleu").CHRF(), predictions, references)


def rouge_l(predictions: Predictions, references: References) -> Scorer:
    # The same words as its own tokenizer finds in ASCII. That one drops all other letters.
    words = SimpleNamespace(tokenize=lambda text: _WORD.findall(unicodedata.normalize("NFC", text.lower())))
    rouge = _extra("rouge_score.rouge_scorer").RougeScorer(["rougeL"], tokenizer=words)
    best = [scores["rougeL"].fmeasure for scores in map(rouge.score_multi, references, predictions)]
    return mean_of(best, f"rouge-score {version('rouge-score')}: F1, best reference, lower case, no stemming")


def valid_json(predictions: Predictions, references: References) -> Scorer:
    return mean_of(list(map(_is_json, predictions)), "the whole answer is one JSON value")


def json_match(predictions: Predictions, references: References) -> Scorer:
    hits = list(map(matches, predictions, references))
    return mean_of(hits, "the same JSON value as a reference, in any order of keys")


def field_f1(predictions: Predictions, references: References) -> Scorer:
    given = list(map(fields, predictions))
    counts = np.array([*map(_overlap, given, map(nearest, given, references))])

    def score(indices: Indices) -> float:
        shared, total = counts[indices].sum(axis=0)
        return float(shared / total) if total else 0.0

    return Scorer(score, "F1 over the (key, value) pairs of all answers; nested keys by their path")


def mean_of(values: Sequence[float], settings: str) -> Scorer:
    array = np.array(values, float)
    return Scorer(lambda indices: float(array[indices].mean()), settings)


def checked_metrics(metrics: str | Sequence[str]) -> list[str]:
    """Names, in a list or with commas between them. Each is tried, which shows a missing extra at once."""
    listed = metrics.strip("[]").split(",") if isinstance(metrics, str) else metrics
    names = list(dict.fromkeys(filter(None, (name.strip(" \"'") for name in listed))))
    for name in names:
        if name not in METRICS:
            near = did_you_mean(name.lower(), METRICS)
            raise UserError(f"{name[:40]} is not a metric.{near} There are {', '.join(METRICS)}.")
        scorer_for(name, ["a"], [["a"]])
    return names


def scorer_for(name: str, predictions: Predictions, references: References) -> Scorer:
    return pkgutil.resolve_name(METRICS[name])(predictions, references)


def interval(scorer: Scorer, prompts: int) -> list[float]:
    """The bootstrap's 95%: the middle scores of many sets of as many prompts, drawn with replacement."""
    random = np.random.RandomState(0)
    scores = [scorer.score(random.randint(prompts, size=prompts)) for _ in range(RESAMPLES)]
    low, high = np.percentile(scores, [2.5, 97.5]).tolist()
    if not np.isclose(low, high):
        return [low, high]
    # Resampling finds no doubt in 24 of 24. Yet this share of all prompts could be different, and go unseen.
    unseen = 1 - 0.05 ** (1 / prompts)
    return [low * (1 - unseen), high + (scorer.perfect - high) * unseen]


def chance_of(name: str, before: Predictions, after: Predictions, references: References) -> float:
    """A paired permutation test: how often the scores differ as much if each prompt's answers may swap."""
    scorer, count = scorer_for(name, [*before, *after], [*references, *references]), len(references)

    def gap(swapped: Indices) -> float:
        one, other = (np.arange(count) + count * side for side in (swapped, 1 - swapped))
        return abs(scorer.score(one) - scorer.score(other))

    random, found = np.random.RandomState(0), gap(np.zeros(count, np.intp))
    as_large = sum(gap(random.randint(2, size=count)) >= found - 1e-12 for _ in range(RESAMPLES))
    return (1 + as_large) / (1 + RESAMPLES)


def _bleu_tokenizer(references: References) -> str:
    """By the references alone, so that every model's answers to them are split alike."""
    letters = regex.sub(r"[^\p{L}\p{M}]", "", "".join(map("".join, references)))
    for name, script, share in _BLEU_TOKENIZERS:
        if len(regex.findall(script, letters)) > share * len(letters):
            return name
    return "13a"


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
    return _json_value(text) is not _NOT_JSON


def matches(text: str, references: Sequence[str]) -> bool:
    value = _json_value(text)
    return value is not _NOT_JSON and value in map(_json_value, references)


def fields(text: str) -> Pairs:
    """The plain values in JSON, each with its path. An array's items share one, so their order is free."""
    found, rest = Pairs(), [("", _json_value(text))]
    while rest:
        path, value = rest.pop()
        if value and isinstance(value, dict):
            rest += [(f"{path}.{key}" if path else key, item) for key, item in value.items()]
        elif value and isinstance(value, list):
            rest += [(f"{path}[]", item) for item in value]
        elif value is not _NOT_JSON:
            found[path or "(whole)", type(value) if value in ([], {}) else value] += 1
    return found


def nearest(given: Pairs, references: Sequence[str]) -> Pairs:
    """The fields of the reference against which these have the highest F1."""

    def f1(expected: Pairs) -> float:
        shared, total = _overlap(given, expected)
        return shared / max(1, total)

    return max(map(fields, references), key=f1)


def _overlap(given: Pairs, expected: Pairs) -> tuple[int, int]:
    return 2 * (given & expected).total(), given.total() + expected.total()


def _json_value(text: str) -> Any:
    def number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)  # Bare, Python would take 1 for true.

    try:
        # int refuses NaN and Infinity, which Python reads although JSON has no such words.
        return json.loads(text, parse_int=number, parse_float=number, parse_constant=int)
    except (ValueError, ArithmeticError, RecursionError):
        return _NOT_JSON


def _extra(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise UserError('BLEU, chrF and ROUGE need an extra. Run: pip install "lorakit[metrics]"') from None
