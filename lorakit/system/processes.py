"""This process: among those that torchrun or accelerate started, and when it is asked to stop."""

import atexit
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, reduce

from lorakit.errors import RunError, UserError

T = TypeVar("T")

_ANNOUNCEMENT = b"\nFinishing the step and saving. Press Ctrl-C again to leave at once.\n"
_SIGNALS = ("SIGINT", "SIGTERM", "SIGBREAK")
_CTRL_CLOSE_EVENT, _GRACE_SECONDS = 2, 5
_TIMEOUT = timedelta(days=1)
"""NCCL's own is ten minutes, and the others wait for as long as the first downloads, checks or scores."""


def join(device: torch.device) -> None:
    launched_on_gpu = device.type == "cuda" and "LOCAL_RANK" in os.environ
    if launched_on_gpu and not (dist.is_nccl_available() or dist.is_initialized()):
        dist.init_process_group("gloo", timeout=_TIMEOUT)  # torch for Windows has no NCCL.
    state = PartialState(cpu=device.type != "cuda", timeout=_TIMEOUT)
    if state.num_processes > 1:
        atexit.register(state.destroy_process_group)
        if device.type == "mps":
            raise UserError("mps cannot be shared between processes. Run lorakit without torchrun.")


def rank() -> int:
    return PartialState().process_index


def count() -> int:
    return PartialState().num_processes


def total(*values: float) -> list[float]:
    """Each value, summed over the processes."""
    if count() == 1:
        return list(values)
    return reduce(torch.tensor(values, dtype=torch.float64, device=PartialState().device), "sum").tolist()


def gather(value: T) -> list[T]:
    """Every process's value, in the order of their ranks."""
    return gather_object([value]) if count() > 1 else [value]


def on_first(work: Callable[[], T]) -> T:
    """Once all have arrived, the first process does the work. All get its result, or its error."""
    if count() == 1:
        return work()
    PartialState().wait_for_everyone()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except (UserError, RunError) as error:
            outcome[1] = error
    result, failure = broadcast_object_list(outcome)
    if failure:
        raise failure
    return result


@dataclass
class StopRequest:
    """Turns Ctrl-C and SIGTERM into a request to stop after the step."""

    signal_number: int = 0

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        announce = rank() == 0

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
