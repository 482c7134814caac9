"""This machine: its devices, the precisions that they really have, its memory and its cores."""

import ctypes
import json
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from lorakit.errors import RunError, UserError
from lorakit.recipe import Precision
from lorakit.system.allocator import close_gaps
from lorakit.system.file_names import cache_folder

T = TypeVar("T")

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
CPU = torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    """Where the model runs, and in what type its matmuls are taken."""

    device: torch.device
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def autocast(self) -> torch.autocast:
        half = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half)

    def and_safer(self) -> list["Hardware"]:
        """This, and then each slower precision that rounds less. Every GPU with bf16 has fp16."""
        between = ["fp16"] if self.precision == "bf16" and self.device.type == "cuda" else []
        return [replace(self, precision=name) for name in dict.fromkeys([self.precision, *between, "fp32"])]

    def describe(self) -> str:
        if self.device.type == "cuda":
            return f"cuda ({torch.cuda.get_device_name(self.device)})"
        if self.device.type == "cpu":
            name, threads = torch.cpu.get_capabilities()["cpu_name"], torch.get_num_threads()
            return f"cpu ({name}, {threads} {'thread' if threads == 1 else 'threads'})"
        return self.device.type


def choose_hardware(device: str = "auto", precision: Precision = "auto") -> Hardware:
    chosen = _choose_device(device)
    _set_up(chosen.type)
    native = _native_precisions(chosen)
    if precision == "auto":
        return Hardware(chosen, native[0])
    if precision not in native:
        raise UserError(
            f"train.precision: this {chosen.type} has no fast {precision}; emulating it can be a hundred "
            f"times slower. Use auto or {' or '.join(native)}."
        )
    return Hardware(chosen, precision)


def gpu_obstacle() -> str | None:
    """If there is a graphics card that torch cannot use: why, and what mends it."""
    if not (torch.cuda.is_available() or shutil.which("nvidia-smi")):
        return None
    from lorakit.system.cards import Card, nvidia_cards

    torch_ = f"torch {torch.__version__}"
    if not torch.cuda.is_available():
        if not (cards := nvidia_cards()):
            return None
        needs = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
        return f"{torch_} cannot use the {cards[0].name}, as it {needs}. {cards[0].remedy}"

    card, built_for = torch.cuda.get_device_properties(_own_card()), torch.cuda.get_arch_list()
    if torch.version.hip:
        if _amd_name(card) in (name.partition(":")[0] for name in built_for):
            return None
        return (
            f"{torch_} has no code for the {card.name} ({_amd_name(card)}), only for {', '.join(built_for)}. "
            "HSA_OVERRIDE_GFX_VERSION lets a card pass for a near relative: 10.3.0 stands for gfx1030."
        )
    nvidia = Card(card.name, (card.major, card.minor))
    if nvidia.has_code_in(built_for):
        return None
    others = " Or choose another card with CUDA_VISIBLE_DEVICES." if torch.cuda.device_count() > 1 else ""
    return f"{torch_} has no code for the {card.name}. {nvidia.remedy}{others}"


def _choose_device(wanted: str) -> torch.device:
    if wanted == "cuda" and (obstacle := gpu_obstacle()):
        raise UserError(f"The device cuda was asked for, but {obstacle}")
    has_cuda = wanted != "cpu" and torch.cuda.is_available() and not gpu_obstacle()
    found = {"cuda": has_cuda, "mps": torch.backends.mps.is_available(), "cpu": True}
    present = [name for name, is_present in found.items() if is_present]
    if wanted not in ("auto", *present):
        raise UserError(
            f"The device {wanted} was asked for, but torch {torch.__version__} finds none. "
            f"Use {' or '.join(present)}, or install a build of torch and a driver for {wanted}."
        )
    name = present[0] if wanted == "auto" else wanted
    return _own_card() if name == "cuda" else torch.device(name)


@cache
def _set_up(kind: str) -> None:
    """For the whole process, as its models are also run by threads and by code that are not ours."""
    if sys.platform == "linux":
        os.register_at_fork(after_in_child=_forget_threads)
    if kind == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each shape, and ours seldom recur.
        # Newer versions of torch send some products of one token to Triton, which needs a C compiler.
        if compiled_on_first_use := getattr(torch.backends, "python_native", None):
            compiled_on_first_use.disable_dispatch_keys("CUDA")


def _forget_threads() -> None:
    """A fork has none of its parent's threads. GNU OpenMP would wait for them, unless it needs only one."""
    torch.set_num_threads(1)
    # For that reason numba kills the fork of a process that has started it. So the fork starts it too.
    if pool := sys.modules.get("numba.np.ufunc.omppool"):
        ctypes.CFUNCTYPE(None, ctypes.c_int)(pool.launch_threads)(1)


def _own_card() -> torch.device:
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def _amd_name(card: Any) -> str:
    return card.gcnArchName.partition(":")[0]


def _native_precisions(device: torch.device) -> list[str]:
    """Fastest first. torch's own is_bf16_supported counts emulation, so this asks the hardware."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        if torch.version.hip:  # bf16 came with the MI100 and with RDNA 3.
            has_bf16 = re.match(r"gfx(908|90a|9[4-9]|1[1-9])", _amd_name(card))
            return ["bf16", "fp16", "fp32"] if has_bf16 else ["fp16", "fp32"]
        if card.major >= 8:
            return ["bf16", "fp16", "fp32"]
        # Before Volta there are no tensor cores: fp16 saves memory, but no time.
        return ["fp16", "fp32"] if card.major == 7 else ["fp32", "fp16"]
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        if features.get("amx_bf16") or features.get("avx512_bf16"):
            return ["bf16", "fp32"]
    return ["fp32"]


def available_memory(device: torch.device) -> int:
    """The bytes that this process may reach, counting those it holds already."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    free = int(min(psutil.virtual_memory().available, *_free_in_cgroups(), math.inf))
    if device.type == "mps":  # It shares the memory with every other program.
        return min(torch.mps.recommended_max_memory(), free + torch.mps.driver_allocated_memory())
    return free // _local_processes() + psutil.Process().memory_info().rss


def held_memory(device: torch.device) -> int:
    """Bytes now: allocated on a CUDA device, else resident in this process."""
    close_gaps()
    return (
        torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
    )


def peak_memory(device: torch.device) -> int:
    """The most that was held so far."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":
        # Linux carries ru_maxrss over from the parent process, so that would not do.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def is_out_of_memory(error: Exception) -> bool:
    """Each back end has its own words for it."""
    signs = r"out of memory|allocate memory|not enough memory|alloc_failed|bad_alloc"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(re.search(signs, str(error), re.I))


@contextmanager
def explaining_exhausted_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise RunError(
                "The memory ran out. Close other programs, or add --train.micro_batch_size 1 "
                "--train.gradient_checkpointing true: the run resumes from its last checkpoint."
            ) from error
        raise


def limit_threads() -> None:
    """torch starts a thread for each of the host's cores, which a container's quota then stalls in turn."""
    if "OMP_NUM_THREADS" not in os.environ and (quotas := list(_cpu_quotas())):
        share = int(min(quotas) / _local_processes())
        torch.set_num_threads(max(1, min(share, torch.get_num_threads())))


def _local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _free_in_cgroups() -> Iterator[int]:
    versions = (
        ("memory.max", "memory.current", ""),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    )
    for group in _cgroups("memory"):
        for limit_file, usage_file, prefix in versions:
            limit, usage = _words(group / limit_file), _words(group / usage_file)
            if limit and usage and limit != ["max"]:
                words = _words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=True))
                # The usage counts cached files, which the kernel drops before it kills anything.
                cached = sum(int(stat.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                yield max(0, int(limit[0]) - int(usage[0]) + cached)


def _cpu_quotas() -> Iterator[float]:
    """In cores."""
    for group in _cgroups("cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():
                yield int(quota) / int(period)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control groups and those above them, as any of them may set a limit."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        # Version 2 has a single tree and names no controller; version 1 has a tree for each.
        if not controllers or controller in controllers.split(","):
            root, group = _CGROUPS / controllers, Path(path.lstrip("/"))
            yield from (root / level for level in (group, *group.parents))


def _words(file: Path) -> list[str]:
    return _read(file).split()


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def remembered(name: str, measure: Callable[[], Any], read: Callable[[Any], T]) -> T:
    """`measure` gives JSON's types, which `read` takes. What is not kept whole is measured again."""
    file = cache_folder() / "checks" / f"{name}.json"
    with suppress(OSError, TypeError, ValueError):
        return read(json.loads(file.read_bytes()))
    result = measure()
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(result), encoding="utf-8")
    return read(result)


class Clock:
    """The time that counts against train.max_minutes. What is done only once on a machine does not."""

    def __init__(self) -> None:
        self.left_out, self._stops = 0.0, list[float]()

    def now(self) -> float:
        return time.perf_counter() - self.left_out

    def stop(self) -> None:
        self._stops.append(time.perf_counter())

    def go_on(self) -> None:
        stopped_at = self._stops.pop()
        if not self._stops:  # They nest.
            self.left_out += time.perf_counter() - stopped_at

    @contextmanager
    def stopped(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self.go_on()


clock = Clock()
