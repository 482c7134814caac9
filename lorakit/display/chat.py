"""A chat in the terminal: lines in, turns out."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

from lorakit.display.console import harmless, notice, write


class ChatScreen:
    """Streams turns to stdout. A notice waits for the end of the turn, so that it does not cut into it."""

    def __init__(self, *, show: bool) -> None:
        self._write = write if show else lambda _: None
        self._line_break = "\n"
        self._waiting: list[str] | None = None

    def begin(self, speaker: str | None) -> None:
        self._waiting = []
        # Indented, a message's later lines cannot pass for someone else's turn.
        self._line_break = "\n  " if speaker else "\n"
        self.write(f"{speaker}: " if speaker else "")

    def write(self, text: str) -> None:
        self._write(text.replace("\n", self._line_break))

    def end(self) -> None:
        self._write("\n")
        waiting, self._waiting = self._waiting or [], None
        for message in waiting:
            notice(message)

    def notify(self, message: str) -> None:
        if self._waiting is None:
            notice(message)
        else:
            self._waiting.append(message)


def typed_lines(label: Callable[[], str]) -> Iterator[str]:
    """The lines of stdin until its end. At a terminal, each is asked for with the label."""
    at_terminal = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        with suppress(io.UnsupportedOperation):  # It has been read from already.
            sys.stdin.reconfigure(encoding=None if at_terminal else "utf-8-sig", errors="replace")
    if not at_terminal:
        yield from iter(sys.stdin.readline, "")  # Given the file itself, leaving early would close it.
        return
    with suppress(ImportError):  # Windows has no such module. Its console edits lines itself.
        import readline  # noqa: F401 (importing it gives input() its editing and history)
    with suppress(EOFError):
        while True:
            prompt = f"{harmless(label())}> "
            if not sys.stdout.isatty():
                print(prompt, end="", file=sys.stderr, flush=True)
            yield input(prompt if sys.stdout.isatty() else "")
    notice("")
