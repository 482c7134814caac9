"""Whether the int8 kernel can be used here. It rests on private operators, and on instructions that vary."""

import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor

from lorakit.kernels.int8 import ZERO, Bytes, Int8Matrix, rotate, to_bytes

_SLOWEST = 4
"""Times as long as fp32. Vector code takes half as long and scalar code a hundred times, so the verdict
cannot flip between a run and its resumption."""


@functools.cache
def int8_obstacle() -> str | None:
    """Why the kernel cannot be used, or None if it can."""
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn((2, 256, 256), generator=generator)
    try:
        matrix, rows = Int8Matrix(weight), to_bytes(x)
        # The largest bytes make the largest sums, which some instructions would cut off.
        extreme = Bytes(torch.full_like(rows.values, 255), torch.ones_like(rows.steps))
        expected = (255.0 - ZERO) * rotate(matrix.dequantize()).sum(dim=1)
        right = _error(matrix(rows), x @ weight.T) < 0.03 and _error(matrix(extreme), expected) < 1e-4
    except (AttributeError, RuntimeError, TypeError):
        return "this build of torch has no integer kernel for this CPU"
    if not right:
        return "the integer kernel failed its self-check"
    if _seconds(lambda: matrix(rows)) > _SLOWEST * _seconds(lambda: x @ weight.T):
        return "the integer kernel is slow on this CPU"
    return None


def _error(rows: Tensor, exact: Tensor) -> float:
    """Relative, in the worst row."""
    return float(((rows - exact).norm(dim=-1) / exact.norm(dim=-1)).max())


def _seconds(work: Callable[[], object]) -> float:
    """The best of several runs on one thread, as threads wait long for each other on a busy machine."""
    threads, times = torch.get_num_threads(), []
    torch.set_num_threads(1)
    try:
        for _ in range(10):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
    finally:
        torch.set_num_threads(threads)
    return min(times)
