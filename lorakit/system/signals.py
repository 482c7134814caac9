"""Turning Ctrl-C and SIGTERM into a request to stop after the step."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

_ANNOUNCEMENT = b"\nFinishing the step and saving. Press Ctrl-C again to leave at once.\n"
_SIGNALS = ("SIGINT", "SIGTERM", "SIGBREAK")
_CTRL_CLOSE_EVENT, _GRACE_SECONDS = 2, 5


@dataclass
class StopRequest:
    signal_number: int = 0

    @contextmanager
    def deferring_signals(self, *, announce: bool) -> Iterator[None]:
        def handle(number: int, frame: object) -> None:
            if self.signal_number and number == signal.SIGINT:
                if "ipykernel" in sys.modules:
                    raise KeyboardInterrupt  # Leaving would take all of a notebook's variables along.
                os._exit(128 + number)  # Safe at any moment: a checkpoint is either whole or not there.
            self.signal_number = number
            if announce:
                # Not print, which may be the very thing that was interrupted. The escape shows the cursor.
                show_cursor = b"\x1b[?25h" if os.isatty(2) else b""
                with suppress(OSError):  # The same Ctrl-C may have ended whoever was reading.
                    os.write(2, show_cursor + _ANNOUNCEMENT)

        # Python lets only the main thread handle signals.
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [getattr(signal, name) for name in _SIGNALS if is_main and hasattr(signal, name)]
        previous = {number: signal.signal(number, handle) for number in numbers}
        try:
            with _outlasting_the_window(handle):
                yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


@contextmanager
def _outlasting_the_window(handle: Callable[[int, object], None]) -> Iterator[None]:
    """When its window is closed, Windows ends a process as soon as the handler returns, or after 5 s."""
    if sys.platform != "win32":
        yield
        return

    @ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)
    def on_event(event: int) -> bool:
        if event == _CTRL_CLOSE_EVENT:
            handle(signal.SIGBREAK, None)
            time.sleep(_GRACE_SECONDS)
        return False

    ctypes.windll.kernel32.SetConsoleCtrlHandler(on_event, True)
    try:
        yield
    finally:
        ctypes.windll.kernel32.SetConsoleCtrlHandler(on_event, False)
