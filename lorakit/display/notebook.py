"""What Jupyter shows: a bar that is redrawn in its place, and a result as a table."""

import dataclasses
import itertools
import math
import time
from html import escape
from typing import Any

from lorakit.display.console import harmless
from lorakit.display.results import labelled

_SECONDS_BETWEEN_DRAWINGS = 0.2
_SHOWN_ITEMS = 50
_CELL = 'style="text-align: left; vertical-align: top"'


class NotebookBar:
    """Plain HTML, so it needs no widgets, and is still there when the notebook is opened again."""

    def __init__(self, total: int) -> None:
        self._total, self._drawn_at = total, -math.inf
        self._line, self._done, self._place = "", 0, None

    def update(self, done: int, line: str) -> None:
        self._done, self._line = done, line
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_DRAWINGS:
            self.draw()

    def draw(self) -> None:
        from IPython.display import display

        bar = f'<progress value="{self._done}" max="{self._total}"></progress>'
        forms = {"text/plain": self._line, "text/html": f"{bar} <code>{escape(self._line)}</code>"}
        if self._place:
            self._place.update(forms, raw=True)
        else:
            self._place = display(forms, raw=True, display_id=True)
        self._drawn_at = time.monotonic()


def result_html(result: Any) -> str:
    # Without these classes, a text with two dollar signs would be typeset as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore">{_html(dataclasses.asdict(result), fields=True)}</div>'
    )


def _html(value: Any, *, fields: bool = False) -> str:
    """The keys are a result's `fields`, or else the user's words, such as speakers' names."""
    if not isinstance(value, dict | list):
        text = escape(harmless(labelled("", value)[1]))
        return f'<pre style="margin: 0; white-space: pre-wrap; background: none">{text}</pre>'
    items = value.items() if isinstance(value, dict) else ((str(n), each) for n, each in enumerate(value))
    rows = []
    for name, each in itertools.islice(items, _SHOWN_ITEMS):
        if each is None or each in ([], {}):
            continue
        label, text = labelled(name, each) if fields and isinstance(each, int | float) else (name, each)
        label = escape(harmless(label.replace("_", " ") if fields else label))
        rows.append(f"<tr><th {_CELL}>{label}</th><td {_CELL}>{_html(text)}</td></tr>")
    if len(value) > _SHOWN_ITEMS:
        rows.append(f"<tr><th></th><td {_CELL}>and {len(value) - _SHOWN_ITEMS:,} more</td></tr>")
    return f'<table style="margin: 0">{"".join(rows)}</table>'
