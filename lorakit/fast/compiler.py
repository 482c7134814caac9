"""A Python function as a kernel: compiled for this CPU, kept in the cache, and run on torch's threads.

The weights that are packed for the kernels are kept there too.
"""

import ctypes
import functools
import hashlib
import logging
import math
import os
import platform
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
import xxhash
from filelock import FileLock
from llvmlite import binding
from numba import config, types
from numba.core import cgutils, event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lorakit.system.file_names import cache_folder, cache_limit
from lorakit.system.hardware import clock

logger = logging.getLogger(__name__)


class InstructionSet(NamedTuple):
    name: str
    lanes: int
    """The floats in a register."""
    columns: int
    """Of a tile, whose sums all stay in registers."""
    zero: int = 128
    """The byte that stands for a weight of zero: x86 multiplies unsigned bytes by signed ones."""
    sums_in_16_bits: bool = False


AVX2 = InstructionSet("AVX2", 8, 16, 90, sums_in_16_bits=True)
AVX_VNNI = InstructionSet("AVX-VNNI", 8, 16)
AVX512 = InstructionSet("AVX-512", 16, 64, 90, sums_in_16_bits=True)
AVX512_VNNI = InstructionSet("AVX-512 VNNI", 16, 64)
AMX = InstructionSet("AMX", 16, 64)
"""AVX-512 VNNI, and for many rows at once a unit that multiplies whole matrices."""
NEON = InstructionSet("NEON", 4, 16, 0)


def _choose() -> InstructionSet:
    """NUMBA_CPU_NAME and NUMBA_CPU_FEATURES select a narrower one."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        # LLVM does not list this feature.
        if torch.cpu.get_capabilities().get("dot"):
            return NEON
        raise NotImplementedError("this CPU lacks NEON's dot product")
    listed = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
    features = {flag[1:] for flag in listed.split(",") if flag.startswith("+")}
    if not features >= {"avx2", "fma", "f16c"}:
        raise NotImplementedError("this CPU lacks AVX2")
    # Linux lends AMX's registers only to a process that asks: arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA).
    if "amx-int8" in features and sys.platform == "linux" and not ctypes.CDLL(None).syscall(158, 0x1023, 18):
        return AMX
    if "avx512bw" in features:
        return AVX512_VNNI if "avx512vnni" in features else AVX512
    return AVX_VNNI if "avxvnni" in features else AVX2


CPU = _choose()

Array = Any
"""A numpy array whose last dimension is contiguous. numba has no floats of 16 bits: see `_array`."""
_AS_NUMPY: dict[torch.dtype, type[np.generic]] = {
    torch.float32: np.float32,
    torch.float16: np.float16,
    torch.bfloat16: np.int16,
}

_SOURCES = ("compiler.py", "vectors.py", "kernels.py", "int8.py", "int8_tiles.py", "paged.py")
"""numba notices a change in a kernel's own file, but not in those of its helpers."""
_TOO_SMALL_TO_KEEP = 2**16
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_allocating: Any = numba.njit(**_OPTIONS)
helper: Any = numba.njit(forceinline=True, _nrt=False, **_OPTIONS)
"""For a function that only kernels call. It cannot allocate, and so need not count references to arrays."""


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function's first argument is filled in: the number of threads. Tensors arrive as arrays."""
    variants: dict[tuple[object, ...], Callable[..., Any]] = {}

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        values = [_array(arg) if isinstance(arg, Tensor) else arg for arg in arguments]
        kinds = tuple([getattr(value, "dtype", None) for value in values])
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
    numba.set_num_threads(min(count, config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != count:  # On Linux the two share OpenMP, where numba's start sets its own.
        torch.set_num_threads(count)
    return numba.get_num_threads()


@global_compiler_lock  # It changes numba's settings for a while.
def _compile(function: Callable[..., Any], values: list[Any]) -> Callable[..., Any]:
    """For arrays of any strides, so that one compilation serves every view."""
    kinds = [numba.typeof(value) for value in values]
    signature = tuple(kind.copy(layout="A") if isinstance(kind, types.Array) else kind for kind in kinds)
    only_prange = dict.fromkeys(
        ["comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"], False
    )
    jit = functools.partial(numba.njit, function, error_model="numpy")
    sources = b"".join(Path(__file__).with_name(name).read_bytes() for name in _SOURCES)
    root = Path(config.CACHE_DIR) if config.CACHE_DIR else cache_folder() / "kernels"
    folder = root / _digest(sources + f"{numba.__version__} {CPU.name}".encode())
    folder /= function.__name__ + "-" + _digest(str(signature).encode())

    dispatcher = jit(parallel=dict(only_prange))
    with event.install_listener("numba:compile", _Announcer()):
        # Where it cannot be kept, as on a full disk, it is only compiled again next time.
        with suppress(OSError, RuntimeError), _checked_cache(folder):
            cached = jit(parallel=dict(only_prange), cache=True)
            # numba's own second choice is beside the source, where nothing would check the files.
            if Path(cached.stats.cache_path).is_relative_to(folder):
                dispatcher = cached
                dispatcher.compile(signature)
        return dispatcher.compile(signature)


@contextmanager
def _checked_cache(folder: Path) -> Iterator[None]:
    """numba runs whatever it finds in its cache, so a folder that is not as it was left is emptied first."""

    def checksum() -> bytes:
        return _digest(b"".join(file.read_bytes() for file in sorted(folder.rglob("*.nb[ic]")))).encode()

    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")), ExitStack() as undo:
        record = folder / "checksum"
        found = record.read_bytes() if record.exists() else None
        if folder.exists() and found != checksum():
            shutil.rmtree(folder)
            found = None
        undo.callback(setattr, config, "CACHE_DIR", config.CACHE_DIR)
        config.CACHE_DIR = str(folder)
        yield
        if found != checksum():
            record.write_bytes(checksum())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def kept(name: str, sources: Sequence[Tensor], make: Callable[[], list[Tensor]]) -> list[Tensor]:
    """What `make` makes of the `sources` alone. It is found by their content, whatever model they are of."""
    if sources[0].numel() <= _TOO_SMALL_TO_KEEP:
        return make()
    file = cache_folder() / "int8" / f"{name}-{_code()}-{_content(sources)}"
    with suppress(OSError, SafetensorError), safe_open(file, "pt") as saved:
        tensors = [saved.get_tensor(key).clone() for key in saved.keys()]  # noqa: SIM118
        if saved.metadata() == {"content": _content(tensors)}:
            with suppress(OSError):
                os.utime(file)  # It counts as used.
            return tensors
    tensors, staged = make(), file.with_suffix(f".{os.getpid()}")
    with suppress(OSError, SafetensorError):
        file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # A model may be private.
        if _make_room(file.parent, sum(tensor.nbytes for tensor in tensors)):
            save_file({str(n): x for n, x in enumerate(tensors)}, staged, {"content": _content(tensors)})
            staged.replace(file)
    return tensors


def _make_room(folder: Path, needed: int) -> bool:
    """What was used today stays, or a model that is too large would push itself out at every load."""
    files = sorted((stat.st_mtime, stat.st_size, file) for file in folder.iterdir() if (stat := file.stat()))
    excess = needed + sum(size for _, size, _ in files) - min(cache_limit(), shutil.disk_usage(folder).free)
    for used, size, file in files:
        if excess > 0 and used < time.time() - 24 * 3600:
            file.unlink()
            excess -= size
    return excess <= 0


def _content(tensors: Sequence[Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(f"{tensor.shape} {tensor.stride()} {tensor.dtype}".encode())
        is_transposed = tensor.stride(0) < tensor.stride(-1)  # As GPT-2's are. A copy would be slow.
        digest.update(_array(tensor.t() if is_transposed else tensor).ravel().data)
    return digest.hexdigest()


@functools.cache
def _code() -> str:
    sources = b"".join(Path(__file__).with_name(name).read_bytes() for name in (*_SOURCES, "head.py"))
    return _digest(sources + f"{torch.__version__} {CPU.name}".encode())


class _Announcer(event.Listener):
    has_spoken = False

    def on_start(self, _: object) -> None:
        clock.stop()
        if not _Announcer.has_spoken:
            _Announcer.has_spoken = True
            logger.info("Compiling kernels for this CPU. This is done once, and takes up to a minute.")

    def on_end(self, _: object) -> None:
        clock.go_on()


# Sharing out a loop: each thread claims one task after another, so a slow core holds up no fast one.
# No result may depend on who takes which task, as a run must repeat bit for bit.


class _Claims(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("Claims", types.int64)


@register_model(_Claims)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: _Claims) -> None:
        fields = [("next", types.CPointer(types.int64)), ("stop", types.int64), ("step", types.int64)]
        super().__init__(manager, kind, fields)


@_allocating
def new_tasks() -> Array:
    return np.zeros(1, np.int64)


@_allocating
def scratch(rows: int, columns: int, dtype: Any) -> Array:
    """Zeros for one thread's use. They start on a cache line, so that no vector lies across two."""
    spare = np.zeros(rows * columns + 64, dtype)
    first = -np.int64(spare.ctypes.data) % 64 // spare.itemsize
    return spare[first : first + rows * columns].reshape(rows, columns)


@intrinsic
def claimed(_: Any, tasks: Any, stop: Any, step: Any) -> Any:
    """Iterates over what this thread gets of range(0, stop, step)."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counter = context.make_array(tasks)(context, builder, values[0]).data
        return cgutils.make_anonymous_struct(builder, [counter, *values[1:]])

    return _Claims()(tasks, types.int64, types.int64), emit


@lower_builtin("iternext", _Claims)
@iternext_impl(RefType.UNTRACKED)
def _next(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    counter, stop, step = cgutils.unpack_tuple(builder, values[0], 3)
    task = builder.atomic_rmw("add", counter, step, "monotonic")
    result.set_valid(builder.icmp_signed("<", task, stop))
    result.yield_(task)
