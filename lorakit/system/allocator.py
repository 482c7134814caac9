"""The memory that the process takes from the operating system, and what it gives back."""

import ctypes
import gc
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `--help` imports this module.
    import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_GLIBC = platform.libc_ver()[0] == "glibc"

# For matmuls in bf16, oneDNN and torch each keep the code for their last 1,024 shapes, and nearly every
# packed row is a new shape. They read these before their first matmul.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


def keep_freed_memory() -> None:
    """glibc gives large blocks back as they are freed, and the next step faults every page in again."""
    close_gaps()
    if _GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def close_gaps() -> None:
    """Gives back freed blocks that lie between living ones. Packing gpt2-large can leave 400 MB."""
    if _GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def let_go() -> None:
    """Frees a model that is no longer used, and the files that it maps. Its patches refer back to it."""
    gc.collect()
    close_gaps()


def mapped_files() -> list[range]:
    """The addresses at which files are mapped. Only Linux says, and only there does `discard` wipe others."""
    if sys.platform != "linux":
        return [range(2**64)]
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    spans = (span.split(b"-") for span, _, _, _, inode, *_ in map(bytes.split, lines) if int(inode))
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def discard(tensor: "torch.Tensor") -> None:
    """Gives back the pages of a tensor that is a mapped file's, or will never be read again.

    Loaded weights are views of one mapped file, whose pages stay resident for as long as any view lives.
    """
    if sys.platform == "win32" or tensor.device.type != "cpu" or not tensor.is_contiguous():
        return
    first = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (tensor.data_ptr() + tensor.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


@contextmanager
def rare_collections() -> Iterator[None]:
    """Imports and records make many objects and few cycles, and each collection may walk all of torch."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextmanager
def postponing(name: str, *functions: str) -> Iterator[None]:
    """In here, importing the module or these functions of it gives a stand-in, which imports it on use."""

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    def real(attribute: str) -> Any:
        if attribute in ("__path__", "__file__"):  # `import` and `inspect` ask every module for these.
            raise AttributeError(attribute)
        withdraw()
        return getattr(import_module(name), attribute)

    stand_in = ModuleType(name)
    calls = {key: lambda *args, key=key, **kwargs: real(key)(*args, **kwargs) for key in functions}
    vars(stand_in).update(calls, __getattr__=real, __spec__=ModuleSpec(name, None))
    if name not in sys.modules and find_spec(name.partition(".")[0]):
        sys.modules[name] = stand_in
    try:
        yield
    finally:
        withdraw()
