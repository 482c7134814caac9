"""A Python function as a kernel: compiled once, kept in the user's cache, and run on torch's threads."""

import functools
import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from filelock import FileLock
from numba import types
from numba.core import event
from torch import Tensor

from lorakit.fast.kernels.compiled.instructions import CPU
from lorakit.system.file_names import cache_folder

logger = logging.getLogger(__name__)

Array = Any
"""A numpy array whose last dimension is contiguous. numba has no floats of 16 bits: see `_array`."""
_AS_NUMPY: dict[torch.dtype, type[np.generic]] = {
    torch.float32: np.float32,
    torch.float16: np.float16,
    torch.bfloat16: np.int16,
}

_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
allocator: Any = numba.njit(**_OPTIONS)
helper: Any = numba.njit(forceinline=True, _nrt=False, **_OPTIONS)
"""For a function that only kernels call. It cannot allocate, and so need not count references to arrays."""


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function's first argument is filled in: the number of threads. Tensors arrive as arrays."""
    variants: dict[tuple[object, ...], Callable[..., Any]] = {}

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        values = [_array(each) if isinstance(each, Tensor) else each for each in arguments]
        kinds = tuple([getattr(each, "dtype", None) for each in values])
        threads = _use_threads(torch.get_num_threads())
        if kinds not in variants:
            variants[kinds] = _compile(function, [threads, *values])
        return variants[kinds](threads, *values)

    return run


def _array(tensor: Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy()
    array = tensor.numpy(force=True)
    return array.view(np.uint16) if tensor.dtype == torch.float16 else array


def empty(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Starts on a cache line. So do torch's, but glibc cannot reuse those for a tensor of equal size."""
    tensor = torch.from_numpy(empty_array(shape, _AS_NUMPY[dtype]))
    return tensor if tensor.dtype == dtype else tensor.view(dtype).detach()


def empty_array(shape: Sequence[int], dtype: type[np.generic]) -> Array:
    spare = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, spare, -spare.__array_interface__["data"][0] % 64)


@functools.lru_cache(maxsize=1)
def _use_threads(count: int) -> int:
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != count:  # On Linux the two share OpenMP, where numba's start sets its own.
        torch.set_num_threads(count)
    return numba.get_num_threads()


def _compile(function: Callable[..., Any], values: list[Any]) -> Callable[..., Any]:
    """For arrays of any strides, so that one compilation serves every view."""
    kinds = [
        each.copy(layout="A") if isinstance(each, types.Array) else each for each in map(numba.typeof, values)
    ]
    only_prange = dict.fromkeys(
        ["comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"], False
    )
    dispatcher = numba.njit(function, parallel=only_prange, error_model="numpy")
    with ExitStack() as held:
        with suppress(OSError, RuntimeError):  # Without a place to keep it, it is only compiled again.
            _folder().mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(_folder() / "lock"))
            held.callback(setattr, numba.config, "CACHE_DIR", numba.config.CACHE_DIR)
            numba.config.CACHE_DIR = str(_folder())
            dispatcher.enable_caching()
        held.enter_context(event.install_listener("numba:compile", _Announcer()))
        return dispatcher.compile(tuple(kinds))


@functools.cache
def _folder() -> Path:
    """numba notices a change in a kernel's own file, but not in those of its helpers."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    root = Path(numba.config.CACHE_DIR) if numba.config.CACHE_DIR else cache_folder() / "kernels"
    return root / hashlib.sha256(sources + f"{numba.__version__} {CPU.name}".encode()).hexdigest()[:16]


class _Announcer(event.Listener):
    has_spoken = False

    def on_start(self, _: object) -> None:
        if not _Announcer.has_spoken:
            _Announcer.has_spoken = True
            logger.info("Compiling kernels for this CPU. This is done once, and takes up to a minute.")

    def on_end(self, _: object) -> None:
        pass
