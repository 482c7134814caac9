"""What a classifier without a language model gets. Users deserve to know when seconds would have done."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from statistics import fmean

from lorakit.inference.suspects import LabelledRow, prompt_decoder
from lorakit.inference.task import Task, sample

logger = logging.getLogger(__name__)

# Its time grows with the text times the labels, and its memory with the features times the labels.
_TOKENS, _TOKENS_BY_LABELS, _WEIGHTS = 500_000, 30_000_000, 10_000_000
_ROWS_A_LABEL = 20
"""A smaller sample would flatter the model."""


def baseline_accuracy(rows: Sequence[LabelledRow], task: Task) -> tuple[float, int] | None:
    """Of TF-IDF with a linear SVM on the task's questions, and how many of the model's rows it learned."""
    if not find_spec("sklearn"):
        logger.info('To see what TF-IDF gets on these labels, run: pip install "lorakit[baseline]"')
        return None
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.svm import LinearSVC

    labels, text_of = task.expected.labels, prompt_decoder(task.template)
    trained = [row for row in rows if row.is_trained]
    budget = min(_TOKENS, _TOKENS_BY_LABELS // len(labels))
    used = sample(trained, len(trained) * budget // sum((len(row.prompt_ids) for row in trained), 1))
    if len(used) < min(len(trained), _ROWS_A_LABEL * len(labels)):
        logger.info("TF-IDF is not tried: with so many labels and so much text, it would take long.")
        return None
    shared = {"sublinear_tf": True, "max_features": _WEIGHTS // len(labels)}
    words = TfidfVectorizer(token_pattern=r"\w+|\S", ngram_range=(1, 2), **shared)
    letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **shared)
    classifier = make_pipeline(make_union(words, letters), LinearSVC(C=0.5, tol=0.01, random_state=0))
    try:
        classifier.fit([text_of(row.prompt_ids.tolist()) for row in used], [row.label for row in used])
    except ValueError:  # The prompts are blank, or all have one label.
        return None
    given = classifier.predict([text_of(question.prompt.ids) for question in task.questions])
    hits = [labels[n].strip() in asked.references for n, asked in zip(given, task.questions, strict=True)]
    return fmean(hits), len(used)
