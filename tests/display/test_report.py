import re
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest

from lorakit.display.verdict import verdict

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


@pytest.mark.parametrize("terminal", [True, False])
def test_users_text_stays_text_in_the_report_and_the_terminal(work, capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("COLUMNS", "200")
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
        ({0: 3, 5: 2, 9: 1.999}, "levelled off"),
        ({0: 3, 5: 2, 9: 2.2}, "overfits after step 5"),
        ({0: 3, 5: 3.5, 9: 3.2}, "did not help"),
    ],
)
def test_the_verdict_follows_the_curve(losses, words):
    result = SimpleNamespace(kept_step=5, base_perplexity=20, perplexity=7, scores={})
    assert words in " ".join(verdict(losses, result, has_new_tokens=False))
