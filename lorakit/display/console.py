"""Writing to the terminal: results to stdout, all else to stderr, and users' text as plain text."""

import os
import re
import sys
import time
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.table import Table

# Control characters move the cursor, retitle the window or write the clipboard; the bidi ones reorder a line.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PLAIN: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "soft_wrap": True}


def harmless(text: str) -> str:
    """The text with its terminal controls spelled out. Tabs and line feeds stay."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython) and hasattr(ipython.get_ipython(), "kernel")  # type: ignore[union-attr]


def console(*, stderr: bool = True) -> Console:
    """A console that reads no markup. Under torchrun, only the first process's prints."""
    quiet = os.environ.get("RANK", "0") != "0"
    if in_notebook():
        # Plain lines, all in one stream: Jupyter paints stderr red, and cannot move a cursor.
        return Console(force_jupyter=False, force_terminal=False, quiet=quiet, **_PLAIN)
    return Console(stderr=stderr, quiet=quiet, **_PLAIN)


def notice(*messages: str) -> None:
    """Tell the user something on the side."""
    if messages and not console().quiet:
        # Looked up on each call: a live progress bar replaces sys.stderr to keep such lines above itself.
        print(harmless("\n".join(messages)), file=sys.stdout if in_notebook() else sys.stderr, flush=True)


class Countdown:
    """A line now and then, for work that may or may not take long."""

    def __init__(self, doing: str, total: int, unit: str) -> None:
        self._doing, self._total, self._unit = doing, total, unit
        self._shown_at = time.monotonic()

    def update(self, done: int) -> None:
        if time.monotonic() - self._shown_at > 15 and done < self._total:
            notice(f"{self._doing}: {done:,} of {self._total:,} {self._unit}")
            self._shown_at = time.monotonic()


def write(text: str) -> None:
    """Put a piece of the result on stdout, now."""
    print(harmless(text), end="", flush=True)


def facts(rows: Iterable[tuple[str, str]], *, stderr: bool = True) -> None:
    """Print labelled values in two columns."""
    screen = console(stderr=stderr)
    pairs = [(harmless(label), harmless(value)) for label, value in rows]
    if not screen.is_terminal:
        width = max((len(label) for label, _ in pairs), default=0)
        screen.print("\n".join(f"{label:<{width}}  {value}" for label, value in pairs))
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for pair in pairs:
        table.add_row(*pair)
    screen.print(table, soft_wrap=False)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"


def size(byte_count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20)):
        if byte_count >= scale:
            return f"{byte_count / scale:.1f} {unit}"
    return f"{byte_count / 2**10:.1f} KiB"
