"""On a Mac, the CPU can be faster than the GPU. A short race decides."""

import platform
import time
from collections.abc import Callable

import torch

from lorakit.fast.ops import int8_obstacle
from lorakit.system.hardware import remembered

_TOKENS, _WIDTH, _LAYERS = 512, 768, 8


def cpu_beats_mps(in_int8: bool) -> bool:
    """The answer is kept, so that a close race does not move a run to another device when it resumes."""
    name = f"mps-{platform.node()}-{torch.__version__}-{in_int8}"
    return remembered(name, lambda: layer_seconds("cpu", in_int8) < layer_seconds("mps", in_int8), bool)


def layer_seconds(device: str, in_int8: bool) -> float:
    """Of a few matmuls as large as gpt2's, at best."""
    draws = torch.Generator().manual_seed(0)
    x, weight = (torch.randn((rows, _WIDTH), generator=draws).to(device) for rows in (_TOKENS, 4 * _WIDTH))
    multiply: Callable[[torch.Tensor], torch.Tensor]
    if in_int8 and device == "cpu" and not int8_obstacle():
        from lorakit.fast.int8 import Int8Matrix

        multiply = Int8Matrix(weight)
    else:
        stored = weight.to(torch.int8) if in_int8 else weight  # bitsandbytes widens it for every matmul.
        multiply = lambda x: x @ stored.float().T  # noqa: E731
    times = []
    for _ in range(3):
        began = time.perf_counter()
        torch.stack([multiply(x)[0, 0] for _ in range(_LAYERS)]).tolist()
        times.append(time.perf_counter() - began)
    return min(times)
