"""The errors that are shown to people as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in what lorakit was given. The message says where, what, and what to do."""


class RunError(Exception):
    """Work that had begun could not go on. The message gives the cause and the remedy."""


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, and its state is saved."""

    def __init__(self, message: str, signal_number: int = 0) -> None:  # pickle gives the message alone.
        super().__init__(message)
        self.signal_number = signal_number


def first_line(error: Exception) -> str:
    """Of a library's error, to quote as the cause in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, with a leading space, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
