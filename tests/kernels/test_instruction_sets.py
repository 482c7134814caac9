"""The kernels' tests on each narrower instruction set that this CPU has.

`make test-avx2` covers plain AVX2, which most laptops have, and `make test-arm` NEON.
"""

import os
from pathlib import Path

import pytest
import torch

from tests.runs import python

AVX2 = "+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq"
SETS = {
    "AVX-VNNI": ("avx_vnni", f"{AVX2},+avxvnni"),
    "AVX-512": ("avx512_bw", AVX512),
    "AVX-512 VNNI": ("avx512_vnni", f"{AVX512},+avx512vnni"),
}


@pytest.mark.real  # Each takes a minute to compile.
@pytest.mark.parametrize("name", SETS)
def test_the_kernels_on(name):
    flag, features = SETS[name]
    if not torch.cpu.get_capabilities().get(flag):
        pytest.skip(f"this CPU lacks {name}")
    script = (
        "import sys, pytest; from lorakit.fast.compiler import CPU; "
        "print(f'[{CPU.name}]'); sys.exit(pytest.main(sys.argv[1:]))"
    )
    held = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
    said = python("-c", script, Path(__file__).with_name("test_compiled.py"), env=held, timeout=280)
    assert f"[{name}]" in said and "skipped" not in said
