import json
import math
import re
from dataclasses import replace

import pytest

from lorakit.results import EvalResult, FitResult, GenerateResult

MEASURED = EvalResult(
    loss=2.0,
    perplexity=7.39,
    bits_per_byte=1.0,
    base_perplexity=None,
    tokens=90,
    examples=9,
    held_out=True,
    seen_examples=3,
    seen_loss=0.5,
    seen_scores={"exact_match": 1.0},
    scores={"exact_match": 0.25},
)


def shown(result):
    """The terminal's rows, which have to be in a notebook's table too."""
    rows = dict(re.split(r"  +", line, maxsplit=1) for line in result.to_text().splitlines())
    assert re.findall(r"<td[^>]*>(.*?)</td>", result._repr_html_()) == [
        cell for row in rows.items() for cell in row
    ]
    return rows


def test_seen_examples_have_figures_of_their_own():
    rows = shown(MEASURED)
    assert (rows["examples"], rows["loss"], rows["exact match"]) == (
        "9, which it was not trained on",
        "2",
        "25%",
    )
    assert (rows["seen examples"][:6], rows["seen loss"], rows["seen exact match"]) == (
        "3 more",
        "0.5",
        "100%",
    )


@pytest.mark.parametrize(
    ("held_out", "seen", "words"),
    [(False, 9, "was trained on"), (None, None, "may have been trained on"), (True, 0, "was not trained on")],
)
def test_only_unseen_examples_are_called_so(held_out, seen, words):
    result = replace(MEASURED, held_out=held_out, seen_examples=seen)
    rows = shown(result if seen else replace(result, seen_loss=None, seen_scores={}))
    assert words in rows["examples"]
    assert not re.search("held|seen", str(rows))


@pytest.mark.parametrize(("helped", "word"), [(True, "yes"), (False, "no"), (None, None)])
def test_a_fit_says_whether_it_helped_and_its_json_is_strict(helped, word):
    losses = {"train_loss": math.nan, "eval_loss": None, "perplexity": None, "base_perplexity": None}
    result = FitResult(
        output="NaN",
        steps=2,
        kept_step=0,
        helped=helped,
        tokens=9,
        tokens_per_second=1,
        peak_memory_mb=1,
        **losses,
    )
    assert shown(result).get("helped") == word
    fields = json.loads(result.to_json())
    assert (fields["helped"], fields["train_loss"], fields["output"]) == (helped, None, "NaN")


def test_a_notebook_shows_texts_as_text_and_not_without_end():
    html = GenerateResult(texts=["<b>\x1b$1 $2"] * 1000)._repr_html_()
    assert html.count("&lt;b&gt;\\x1b$1 $2") == 100
    assert "and 900 more" in html
