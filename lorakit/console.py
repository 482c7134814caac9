"""The terminal: results go to stdout, all else to stderr, and users' text stays plain text.

To tell the user something, a module logs it: `logging.getLogger(__name__).info(...)`.
"""

import io
import logging
import os
import re
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Self, TextIO

from tqdm import tqdm

logger = logging.getLogger(__name__)

# Control characters move the cursor, retitle the window or write the clipboard; the bidi ones reorder a line.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 15
_LIBRARIES = (
    *("accelerate", "bitsandbytes", "datasets", "gguf", "huggingface_hub", "kernels", "numpy", "pandas"),
    *("peft", "pyarrow", "sacrebleu", "tokenizers", "torch", "tqdm", "transformers"),
)
_VERBOSITY_VARIABLES = {
    "datasets": "DATASETS_VERBOSITY",
    "huggingface_hub": "HF_HUB_VERBOSITY",
    "transformers": "TRANSFORMERS_VERBOSITY",
}
_shows_results = ContextVar("shows_results", default=False)


def harmless(text: str) -> str:
    """The text with its terminal controls spelled out. Tabs and line feeds stay."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def is_first_process() -> bool:
    """Under torchrun, only the first process prints."""
    return os.environ.get("RANK", "0") == "0"


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython) and hasattr(ipython.get_ipython(), "kernel")  # type: ignore[union-attr]


def _side_stream() -> TextIO:
    return sys.stdout if _in_notebook() else sys.stderr  # Jupyter paints stderr red.


class _Notices(logging.Handler):
    """Shows them above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if is_first_process():
            tqdm.write(harmless(self.format(record)), file=_side_stream())
            _side_stream().flush()


def show_notices() -> None:
    """Notices say what was guessed, dropped or cut, so a program sees them unless it asks not to."""
    package = logging.getLogger("lorakit")
    package.addHandler(_Notices())
    package.setLevel(package.level or logging.INFO)
    package.propagate = False  # Or a program that sets up logging would see each one twice.


@contextmanager
def showing_results() -> Iterator[None]:
    """The command line prints results. A call from Python only returns them."""
    before = _shows_results.set(is_first_process())
    try:
        yield
    finally:
        _shows_results.reset(before)


def shows_results() -> bool:
    return _shows_results.get()


def write(text: str) -> None:
    """Put a piece of the result on stdout, now, if results are shown."""
    if shows_results():
        print(harmless(text), end="", flush=True)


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
    logger.info("")


def aligned(rows: Iterable[Sequence[str]]) -> str:
    """A table in columns."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([*map(str.ljust, row[:-1], widths), row[-1]]) for row in rows)


class Progress:
    """A live bar in a terminal or a notebook. In a log, a line now and then.

    Work that is over within `delay` seconds shows nothing. Of work that is done `at_once`, so much has to
    end before its pace is known.
    """

    def __init__(self, label: str, total: int, *, done: int = 0, delay: float = 3, at_once: int = 0) -> None:
        self._label, self.total, self._paced_from = label, total, done + at_once
        self._recent = deque([(time.monotonic(), done)], maxlen=20)
        self._next_line_at = time.monotonic() + delay
        self._has_logged = False
        is_live = _in_notebook() or (sys.stderr.isatty() and os.environ.get("TERM") != "dumb")
        self._bar = tqdm(
            desc=f"{label} {done}/{total}",
            total=total,
            initial=done,
            bar_format="|{bar:20}| {desc}",
            file=_side_stream(),
            dynamic_ncols=not _in_notebook(),
            delay=delay,
            miniters=0,
            disable=not (is_live and is_first_process() and logger.isEnabledFor(logging.INFO)),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

    def update(self, done: int, *figures: str) -> None:
        now, (then, done_then) = time.monotonic(), self._recent[0]
        if now - self._recent[-1][0] > 1:  # Or a burst would be all that is remembered.
            self._recent.append((now, done))
        left = max(0, self.total - done) * (now - then) / max(1, done - done_then)
        figures += (f"{duration(left)} left",) if done >= self._paced_from else ()
        line = "  ".join([f"{self._label} {done}/{self.total}", *figures])
        if not self._bar.disable:
            self._bar.total = self.total
            self._bar.set_description_str(line, refresh=False)
            self._bar.update(done - self._bar.n)
        elif now >= self._next_line_at or (done == self.total and self._has_logged):
            logger.info(line)
            self._next_line_at, self._has_logged = now + _SECONDS_BETWEEN_LINES, done < self.total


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


@contextmanager
def no_warnings() -> Iterator[None]:
    """From other libraries. The user's own code is still heard, and so is a library that was made verbose."""
    if logger.isEnabledFor(logging.DEBUG):
        yield
        return
    with warnings.catch_warnings(), ExitStack() as undo:
        # A warning may be raised in the name of the caller, which is lorakit.
        warnings.filterwarnings("ignore", module=rf"({'|'.join(_LIBRARIES)}|lorakit)(\.|$)")
        for name in _LIBRARIES:
            library, variable = logging.getLogger(name), _VERBOSITY_VARIABLES.get(name, "")
            if library.level not in (logging.NOTSET, logging.WARNING) or variable in os.environ:
                continue
            undo.callback(library.setLevel, logging.WARNING if variable else library.level)
            library.setLevel(logging.ERROR)
            if variable:  # These set their own level when they are imported, which may be yet to come.
                os.environ[variable] = "error"
                undo.callback(os.environ.pop, variable, None)
        yield


@contextmanager
def no_bars() -> Iterator[None]:
    """Around a call that would draw one. Its library has been imported by then, and no other need be."""
    with ExitStack() as undo:
        if transformers := sys.modules.get("transformers.utils.logging"):
            hook = transformers.set_tqdm_hook(
                lambda bar, items, keys: bar(*items, **keys | {"disable": True})
            )
            undo.callback(transformers.set_tqdm_hook, hook)
        for library in filter(None, map(sys.modules.get, ("huggingface_hub.utils", "datasets.utils"))):
            if not library.are_progress_bars_disabled():
                library.disable_progress_bars()
                undo.callback(library.enable_progress_bars)
        yield
