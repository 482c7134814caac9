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

    from lorakit.console import notice
    from lorakit.kernels.self_check import float_obstacle, int8_obstacle
    from lorakit.model.patches import FUSED_HEAD, FUSED_LORA, PACKING, SHARED_PREFIXES
    from lorakit.model.patches.head import SPARSE_HEAD
    from lorakit.model.placement import place
    from lorakit.model.quantize import describe_quantization
    from lorakit.system.cards import nvidia_cards
    from lorakit.system.hardware import choose_hardware, gpu_obstacle
    from lorakit.system.memory import available_memory, limit_threads

    limit_threads()
    problem, versions = gpu_obstacle(), {name: _version(name) for name in _LIBRARIES}
    hardware = place("cpu" if problem else "auto", "auto", "none", notice)
    problems = [problem] if problem else []
    problems += [
        f"{name} is missing. Run: python -m pip install {name}" for name in versions if not versions[name]
    ]
    if hardware.device.type == "cpu" and (obstacle := int8_obstacle()) and versions["numba"]:
        remedy = "" if "lacks" in obstacle else " Run: python -m pip install --force-reinstall numba llvmlite"
        problems.append(f"Training is slower than it could be: {obstacle}.{remedy}")

    paths = [PACKING, SHARED_PREFIXES, FUSED_HEAD, FUSED_LORA]
    if hardware.device.type == "cpu" and not float_obstacle():
        from lorakit.kernels.compiled.instructions import CPU

        paths += [f"compiled kernels for {CPU.name}", SPARSE_HEAD]
    if hardware.device.type == "cuda":
        from lorakit.kernels.packed_attention import has_flash

        paths.append(
            "FlashAttention" if has_flash(hardware.device, hardware.dtype, 64) else "padded attention"
        )
    gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    return DoctorResult(
        system=f"{platform.platform(terse=True)} on {platform.machine()}, Python {platform.python_version()}",
        versions=[f"{name} {each}" for name, each in versions.items() if each],
        cpu=choose_hardware("cpu").describe().removeprefix("cpu (").removesuffix(")"),
        instructions=list(filter(torch.cpu.get_capabilities().get, _INSTRUCTIONS)),
        gpus=(gpus or [card.name for card in nvidia_cards()]) + ["mps"] * torch.backends.mps.is_available(),
        device=hardware.device.type,
        precision=hardware.precision,
        free_memory_mb=available_memory(hardware) // 2**20,
        fast_paths=paths,
        int8=describe_quantization("int8", hardware).removeprefix("int8, "),
        problems=problems,
    )


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None
