"""How much of the machine's memory and cores this process may use, and how much it has used."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from lorakit.errors import RunError
from lorakit.system.hardware import Hardware

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def available_memory(hardware: Hardware) -> int:
    """The bytes that this process may reach, counting those it holds already."""
    if hardware.device.type == "cuda":
        return torch.cuda.mem_get_info(hardware.device)[0] + torch.cuda.memory_reserved(hardware.device)
    if hardware.device.type == "mps":
        return torch.mps.recommended_max_memory()
    free = min(psutil.virtual_memory().available, *_free_in_cgroups(), math.inf)
    return int(free) // _local_processes() + psutil.Process().memory_info().rss


def peak_memory(hardware: Hardware) -> int:
    """Bytes so far: allocated on a CUDA device, else resident in this process."""
    if hardware.device.type == "cuda":
        return torch.cuda.max_memory_allocated(hardware.device)
    if sys.platform == "linux":
        # Linux carries ru_maxrss over from the parent process, so that would not do.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@contextmanager
def explaining_exhausted_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = ("out of memory", "can't allocate memory", "not enough memory")
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(s in str(error) for s in signs):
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
            yield from (root / each for each in (group, *group.parents))


def _words(file: Path) -> list[str]:
    return _read(file).split()


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
