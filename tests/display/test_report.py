import re
from html.parser import HTMLParser

import pytest

from lorakit.display.report import confusion_matrix, varied
from lorakit.results import FitResult
from lorakit.training.finish import advice_for, findings_of

NASTY = "</td><script>alert(1)</script> [bold]x[/bold] {{ 7*7 }} \x1b]0;title\x07"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text += data


def fit_result(**fields):
    figures = {"steps": 9, "kept_step": 5, "tokens": 99, "tokens_per_second": 9, "peak_memory_mb": 9}
    return FitResult(output="out", eval_loss=2, base_perplexity=20, perplexity=7, **figures, **fields)


def test_users_text_stays_text_in_the_report_and_the_terminal(work, capsys):
    work.fit(tokens={"add": ["<img src=x>"]}, report={"prompts": [NASTY], "sample_tokens": 5})
    spelled_out = NASTY.replace("\x1b", "\\x1b").replace("\x07", "\\x07")
    shown = capsys.readouterr().err
    assert spelled_out in shown
    assert not re.search(r"\x07|\x1b\]", shown)
    page = Page(work.output / "run/report.html")
    assert spelled_out in page.text
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert page.tags.count("circle") == 3
    assert all(heading in page.text for heading in ("Loss", "Samples", "Data", "Speed", "Recipe"))


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        ({}, "Nothing was held out"),
        ({0: 3, 5: 2}, "only at the end"),
        ({0: 3, 5: 2, 9: 1.8}, "still improving"),
        ({0: 3, 5: 0.057, 9: 0.048}, "still improving"),
        ({0: 3, 5: 2, 9: 1.999}, "levelled off"),
        ({0: 3, 5: 2, 9: 2.2}, "overfits after step 5"),
        ({0: 3, 5: 3.5, 9: 3.2}, "did not help"),
        ({0: 3, 5: 2, 9: 7}, "diverged"),
    ],
)
def test_the_verdict_follows_the_curve(losses, words):
    result = fit_result(train_loss=4, helped=min(losses, key=losses.get) > 0 if losses else None)
    assert words in str([findings_of(result), advice_for(losses, result)])


@pytest.mark.parametrize(
    ("before", "commonest", "words"),
    [(0.1, 0.7, "commonest label (70%)"), (0.7, 0.3, "may be chance"), (0.1, 0.3, None)],
)
def test_the_verdict_doubts_a_score_that_proves_little(before, commonest, words):
    result = fit_result(
        train_loss=1,
        helped=True,
        scores={"exact_match": 0.8},
        base_scores={"exact_match": before},
        score_intervals={"exact_match": [0.6, 0.9]},
        scored_prompts=24,
        majority_share=commonest,
    )
    findings, (*doubts, _) = findings_of(result), advice_for({0: 3, 5: 2}, result)
    assert f"accuracy went from {before:.0%} to 80% (95% interval: 60% to 90%)" in findings[0]
    assert words in doubts[0] if words else not doubts


def test_the_score_comes_first_and_answers_stand_beside_the_expected_ones(sorter):
    text = Page(sorter.output / "run/report.html").text
    order = ["accuracy went from", "Model", "Settings", "Samples", "Expected", "Confusion matrix", "Loss"]
    assert sorted(order, key=text.index) == order


def test_unscored_samples_have_their_expected_answers_too(sorter, tmp_path):
    sorter.fit(tmp_path, report={"metrics": [], "sample_tokens": 1}, train={"max_steps": 1})
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert set(re.findall(r'"Expected">(\w+)', page)) == {"fox", "dog"}
    assert "Confusion" not in page


def test_the_confusion_matrix_has_a_column_for_what_is_no_label():
    answers = [{"references": [right], "prediction": said} for right, said in ("aa", "ab", "ab", "bb", "b?")]
    assert confusion_matrix(answers) == {
        "given": ["a", "b", "(no label)"],
        "rows": [("a", [1, 2, 0]), ("b", [0, 1, 1])],
    }
    assert [answer["references"] for answer in varied(answers)[:2]] == [["a"], ["b"]]
