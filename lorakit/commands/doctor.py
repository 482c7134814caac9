"""lorakit doctor: what this computer offers, and what would mend it."""

import platform
from importlib.metadata import PackageNotFoundError, version

from lorakit.commands import command
from lorakit.results import DoctorResult

_LIBRARIES = ("lorakit", "torch", "transformers", "peft", "accelerate", "datasets", "numba", "bitsandbytes")
_INSTRUCTIONS = ("avx2", "avx_vnni", "avx512_f", "avx512_vnni", "avx512_bf16", "amx_int8", "neon", "dot")


@command
def doctor() -> DoctorResult:
    """Show the versions, the CPU, the GPU and the fast paths, and how to mend what is wrong."""
    import torch

    from lorakit.model import describe_backend, fast, has_fast, kernel_obstacle
    from lorakit.model.load import choose_device
    from lorakit.system.cards import nvidia_cards
    from lorakit.system.hardware import CPU, available_memory, choose_hardware, gpu_obstacle, limit_threads

    limit_threads()
    problem, versions = gpu_obstacle(), {name: _version(name) for name in _LIBRARIES}
    hardware = choose_hardware(choose_device("cpu" if problem else "auto").type)
    problems = [problem] if problem else []
    problems += [
        f"{name} is missing. Run: python -m pip install {name}" for name in versions if not versions[name]
    ]
    if hardware.device == CPU and (obstacle := kernel_obstacle("int8", CPU, None)) and versions["numba"]:
        remedy = "" if "lacks" in obstacle else " Run: python -m pip install --force-reinstall numba llvmlite"
        problems.append(f"Training is slower than it could be: {obstacle}.{remedy}")

    gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    gpus = gpus or [card.name for card in nvidia_cards()]
    if torch.backends.mps.is_available():
        gpus.append("mps")
    return DoctorResult(
        system=f"{platform.platform(terse=True)} on {platform.machine()}, Python {platform.python_version()}",
        versions=[f"{name} {number}" for name, number in versions.items() if number],
        cpu=choose_hardware("cpu").describe().removeprefix("cpu (").removesuffix(")"),
        instructions=list(filter(torch.cpu.get_capabilities().get, _INSTRUCTIONS)),
        gpus=gpus,
        device=hardware.device.type,
        precision=hardware.precision,
        free_memory_mb=available_memory(hardware.device) // 2**20,
        fast_paths=fast("fast_paths")(hardware) if has_fast() else [],
        int8=describe_backend("int8", hardware.device),
        problems=problems,
    )


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None
