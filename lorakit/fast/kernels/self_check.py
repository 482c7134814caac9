"""Whether the compiled kernels can be used here: numba must make code for this CPU, and it must be right."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def _obstacle_of(is_right: Callable[[], bool]) -> Callable[[], str | None]:
    @functools.cache
    def obstacle() -> str | None:
        """Why the kernels cannot be used, or None if they can."""
        try:
            with torch.random.fork_rng([]), torch.enable_grad(), torch.autocast("cpu", enabled=False):
                torch.default_generator.manual_seed(0)
                return None if is_right() else "the compiled kernels failed their self-check"
        except NotImplementedError as error:
            return str(error)
        except Exception as error:  # A compiler can fail in any way, and there is always a plain path.
            cause = str(error).partition("\n")[0]
            return f"the kernels cannot be compiled here: {type(error).__name__}: {cause}"

    return obstacle


@_obstacle_of
def float_obstacle() -> bool:
    from lorakit.fast.kernels.compiled.attention import attention

    q, k, v = torch.randn((3, 1, 70, 16))
    plain = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)
    q, k, v, plain = (each.transpose(0, 1) for each in (q, k, v, plain))
    return _error(attention(q, k, v, [70], [0], 0.3), plain) < 1e-4


@_obstacle_of
def int8_obstacle() -> bool:
    from lorakit.fast.kernels.compiled.int8 import Int8Matrix

    if obstacle := float_obstacle():
        raise NotImplementedError(obstacle)
    # Rows that meet themselves make the largest sums, which a wrong instruction would cut off.
    weight = torch.randn((256, 256))
    matrix = Int8Matrix(weight)
    errors = (
        _error(matrix(weight), weight @ weight.T),
        _error(matrix(weight.T, backward=True), weight.T @ weight),
    )
    return max(errors) < 0.03


def is_compiled_for(tensor: Tensor) -> bool:
    return tensor.is_cpu and not float_obstacle()


def _error(rows: Tensor, exact: Tensor) -> float:
    """Relative, in the worst row."""
    return float(((rows - exact).norm(dim=-1) / exact.norm(dim=-1)).max().nan_to_num(1))
