"""All that depends on the CPU: the size of a tile, and the instruction that multiplies bytes."""

import ctypes
import platform
import sys
from typing import Any, NamedTuple

import torch
from llvmlite import binding, ir
from numba import config

from lorakit.fast.kernels.compiled.vectors import I16, I32, Emitter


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
    features = {each[1:] for each in listed.split(",") if each.startswith("+")}
    if not features >= {"avx2", "fma", "f16c"}:
        raise NotImplementedError("this CPU lacks AVX2")
    # Linux lends AMX's registers only to a process that asks: arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA).
    if "amx-int8" in features and sys.platform == "linux" and not ctypes.CDLL(None).syscall(158, 0x1023, 18):
        return AMX
    if "avx512bw" in features:
        return AVX512_VNNI if "avx512vnni" in features else AVX512
    return AVX_VNNI if "avxvnni" in features else AVX2


CPU = _choose()


def add_products(e: Emitter, sums: Any, inputs: Any, weights: Any) -> Any:
    """Adds each four products of bytes to a sum of 32 bits, or each two to one of 16."""
    bits = 32 * CPU.lanes
    if CPU.sums_in_16_bits:
        name = "x86.avx2.pmadd.ub.sw" if bits == 256 else "x86.avx512.pmaddubs.w.512"
        return e.add(sums, e.call(name, sums.type, weights, inputs))
    if CPU == NEON:
        return e.call("aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, weights, inputs)
    return e.call(f"x86.avx512.vpdpbusd.{bits}", sums.type, sums, weights, inputs)


def widen(e: Emitter, sums: Any) -> Any:
    """Adds each two sums of 16 bits, into one of 32."""
    name = "x86.avx2.pmadd.wd" if CPU.lanes == 8 else "x86.avx512.pmaddw.d.512"
    ones = ir.Constant(ir.VectorType(I16, 2 * CPU.lanes), [1] * 2 * CPU.lanes)
    return e.call(name, ir.VectorType(I32, CPU.lanes), sums, ones)
