"""Products with a fixed matrix on the CPU's integer instructions, through oneDNN."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32
"""Channels that are rotated together."""
ZERO = 128
"""The byte that stands for zero in a row: x86 multiplies unsigned bytes by signed ones."""
_ROWS_AT_ONCE = 1024

# oneDNN and torch each keep the code for their last 1,024 shapes, and nearly every packed row is a new shape.
# That grows by 3 MB a step. One micro-batch needs about 25.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


class Bytes(NamedTuple):
    """Rotated rows, each rounded on a scale of its own, so that no token affects another."""

    values: Tensor
    steps: Tensor


class Int8Matrix:
    """A float matrix (outputs, inputs), rotated along its inputs and rounded with a step for each output."""

    def __init__(self, matrix: Tensor, prepare: Callable[[Tensor], Tensor] = lambda rows: rows) -> None:
        """The matrix is taken a few rows at a time, through `prepare`, so that no float copy is made."""
        self.outputs, self.inputs = matrix.shape
        values = torch.empty((self.outputs, self.inputs + -self.inputs % GROUP), dtype=torch.int8)
        self._steps = torch.empty(self.outputs)
        for start in range(0, self.outputs, _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            rotated = rotate(prepare(matrix[part]).float())
            # Without VNNI, neighbouring products are summed in 16 bits, where 255 * 128 just fits. Bounding
            # the neighbours' sum leaves steps a third finer than halving the range of each weight would.
            neighbours = rotated[:, ::2] + rotated[:, 1::2]
            self._steps[part] = torch.maximum(_largest(rotated), _largest(neighbours)) / 127
            values[part] = rotated.div_(self._steps[part, None]).round_()
        self._packed = torch.ops.onednn.qlinear_prepack(values, None)
        self._zeros = torch.zeros(self.outputs, dtype=torch.long)

    def __call__(self, rows: Bytes, bias: Tensor | None = None) -> Tensor:
        """rows @ matrix.T + bias, in the type that the rows had."""
        weight = (self._packed, self._steps, self._zeros)
        product = torch.ops.onednn.qlinear_pointwise(
            rows.values, 1.0, ZERO, *weight, None, 1.0, 0, rows.steps.dtype, "none", [], ""
        ).mul_(rows.steps)
        return product if bias is None else product.add_(bias.to(product))

    def dequantize(self) -> Tensor:
        return rotate(self._packed.to_dense().T * self._steps[:, None])[:, : self.inputs]


def to_bytes(rows: Tensor) -> Bytes:
    rotated = rotate(rows).float()
    steps = (_largest(rotated)[:, None] / 127).to(rows.dtype)
    # Floats from 2**23 up are whole, so this sum rounds, and leaves the result in its lowest byte.
    rounded = rotated.mul_(1 / steps.float()).add_(2**23 + ZERO)
    return Bytes(rounded.view(torch.int32).to(torch.uint8), steps)


def rotate(rows: Tensor) -> Tensor:
    """Spreads each outlier over its group of channels. It keeps dot products, and is its own inverse."""
    if spare := -rows.shape[1] % GROUP:
        rows = F.pad(rows, (0, spare))
    return thin_linear(rows.reshape(-1, GROUP), _hadamard(rows.dtype)).view(rows.shape)


def thin_linear(rows: Tensor, matrix: Tensor) -> Tensor:
    """rows @ matrix.T. With so few outputs, oneDNN is up to twice as fast as torch's default, MKL."""
    if rows.dtype != torch.float32:
        return rows @ matrix.T  # bf16 goes to oneDNN anyway.
    return torch.ops.mkldnn._linear_pointwise(rows, matrix.contiguous(), None, "none", [], "")


@functools.cache
def _hadamard(dtype: torch.dtype) -> Tensor:
    signs = [[(-1) ** (row & column).bit_count() for column in range(GROUP)] for row in range(GROUP)]
    return torch.tensor(signs, dtype=dtype) / GROUP**0.5


def _largest(rows: Tensor) -> Tensor:
    # Two plain reductions take a tenth of the time of aminmax, and need no copy as abs does.
    return torch.maximum(rows.amax(dim=1), -rows.amin(dim=1)).clamp_(min=1e-30)
