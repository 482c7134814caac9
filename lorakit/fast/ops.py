"""The fused operations: tensors in, tensors out, each with a plain twin in its test.

On a CPU they take the compiled kernels, once those have passed a self-check. Otherwise they are made of
torch's own operations. The kernels are imported where they are used, as a GPU needs no numba.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lorakit.model.logprobs import NO_LIMIT
from lorakit.model.parts import CURVES
from lorakit.system.allocator import postponing

Weight = Callable[[], Tensor]
"""Gives the frozen (outputs, inputs) matrix. It is asked in each direction, so that it can stay packed."""
_Rule = tuple[float, int, float]
"""Attention's scale, window and soft cap."""

WIDE = 1280
"""From this width on, int8 trades 2% of a step's time for a quarter of what the step holds."""
_MOST_PADDED = 4
"""Times the tokens. Lengths that are so uneven go in several calls."""


@functools.cache
def float_obstacle() -> str | None:
    """Why the kernels in floats cannot be used, or None if they can."""
    with postponing("scipy.linalg.cython_blas"):  # numba's start imports it to see that it is there.
        return _self_check(_attention_is_right)


@functools.cache
def int8_obstacle() -> str | None:
    return float_obstacle() or _self_check(_int8_is_right)


def _self_check(is_right: Callable[[], bool]) -> str | None:
    try:
        with torch.random.fork_rng([]), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            torch.default_generator.manual_seed(0)
            return None if is_right() else "the compiled kernels failed their self-check"
    except NotImplementedError as error:  # It names what the CPU lacks.
        return str(error)
    except Exception as error:  # A compiler can fail in any way, and there is always a plain path.
        cause = str(error).partition("\n")[0]
        return f"the kernels cannot be compiled here: {type(error).__name__}: {cause}"


def _attention_is_right() -> bool:
    from lorakit.fast.kernels import attention

    q, k, v = torch.randn((3, 1, 70, 16))
    plain = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)
    q, k, v, plain = (x.transpose(0, 1) for x in (q, k, v, plain))
    return _error(attention(q, k, v, [70], [0], 0.3), plain) < 1e-4


def _int8_is_right() -> bool:
    from lorakit.fast.int8 import Int8Matrix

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


def autocast_once(x: Tensor) -> Tensor:
    """For an input of several layers, each of which would make and keep a rounded copy of its own."""
    return x.to(matmul_dtype(x))


def matmul_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def lora_linear(x: Tensor, weight: Weight, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """x @ (weight + scale * b @ a).T + bias, in the weight's type. Only x, a and b get gradients."""
    return _LoraLinear.apply(x, weight, bias, a, b, scale)


class _LoraLinear(torch.autograd.Function):
    """Adds the update in place both ways, where plain autograd makes three more tensors of the full size.

    The casts and reshapes are in here too: a GPU mostly waits for the host, and autograd would record each.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Weight, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        frozen = weight()
        rows, a, b = (tensor.to(frozen.dtype) for tensor in (x.flatten(0, -2), a, b))
        low_rank = rows @ a.T
        ctx.save_for_backward(rows, low_rank, a, b)
        ctx.weight, ctx.scale, ctx.shape = weight, scale, x.shape
        out = F.linear(rows, frozen, bias).addmm_(low_rank, b.T, alpha=scale)
        # autograd would not let the model change a view from in here in place.
        return out.view(*x.shape[:-1], len(b)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, low_rank, a, b), grad, grad_x = ctx.saved_tensors, grad.flatten(0, -2), None
        grad_low_rank = grad @ b
        if ctx.needs_input_grad[0]:
            grad_x = (grad @ ctx.weight()).addmm_(grad_low_rank, a, alpha=ctx.scale).view(ctx.shape)
        grad_a, grad_b = (
            torch.mul(unscaled, ctx.scale, out=unscaled.new_empty(unscaled.shape, dtype=torch.float32))
            for unscaled in (grad_low_rank.T @ rows, (low_rank.T @ grad).T)
        )
        return grad_x, None, None, grad_a, grad_b, None


def activation(gate: Tensor, gated: Tensor | None = None, curve: str = "gelu") -> Tensor:
    """curve(gate), or curve(gate) * gated."""
    if gate.dtype != torch.float16 and is_compiled_for(gate):
        from lorakit.fast import kernels

        return kernels.activation(gate, gated, curve)
    return CURVES[curve](gate) if gated is None else CURVES[curve](gate) * gated


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embeddings: (tokens, heads, width) by the angles of (tokens, width), pairing the two halves."""
    return _Rotate.apply(heads, cos, sin)


class _Rotate(torch.autograd.Function):
    """The gradient is rotated back by the same angles."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(heads, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, -1.0), None, None


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    """In three operations, where transformers takes six or more."""
    if is_compiled_for(heads):
        from lorakit.fast import kernels

        if heads.shape[2] % (2 * kernels.HEAD_STEP) == 0:
            return kernels.rotate(heads, cos, sin, sign)
    cos, sin = cos[:, None], sin[:, None, : sin.shape[1] // 2]
    out = torch.empty_like(heads, memory_format=torch.contiguous_format)
    (x, y), (x_cos, y_cos), (new_x, new_y) = (whole.chunk(2, dim=-1) for whole in (heads, heads * cos, out))
    torch.addcmul(x_cos, y, sin, value=-sign, out=new_x)
    torch.addcmul(y_cos, x, sin, value=sign, out=new_y)
    return out


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Sequence[int],
    shared: Sequence[int],
    scale: float,
    window: int = NO_LIMIT,
    softcap: float = 0.0,
    saves_fp16: bool = False,
) -> Tensor:
    """Causal attention over sequences that lie end to end. Takes and gives (tokens, heads, head width).

    The first `shared` tokens of a sequence are those of the one before it, and are not in the row again.
    A token sees the last `window`, itself included. With a `softcap`, tanh keeps the scores below that.

    A block-diagonal mask would cost the square of the row's length. FlashAttention takes the lengths instead,
    but needs Ampere, 16 bits and no cap. Otherwise they are padded on the right, where no real token looks.
    """
    rule = scale, window, softcap
    if is_compiled_for(query):
        from lorakit.fast import kernels

        if query.shape[2] == value.shape[2] and query.shape[2] % kernels.HEAD_STEP == 0:
            return kernels.attention(query, key, value, lengths, shared, *rule, saves_fp16=saves_fp16)
    # With enable_gqa, torch would take its quadratic kernel before Ampere, and in fp32.
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for x in (key, value))
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    heads = [query.to(value.dtype), key.to(value.dtype), value]
    if len(set(lengths)) == 1 and not any(shared):  # Blocks of text are a batch as they lie.
        return _batched([x.unflatten(0, (len(lengths), -1)) for x in heads], rule)
    kind = value.device, value.dtype, value.shape[-1], window < max(lengths)
    is_flash = query.shape == value.shape and not softcap and has_flash(*kind)
    return (_flash if is_flash else _padded)(heads, tuple(lengths), tuple(shared), rule)


def row_sources(lengths: Sequence[int], shared: Sequence[int]) -> list[NDArray[np.int64]]:
    """For each sequence, where its tokens lie in a row that holds a shared prefix once."""
    sources, first = [np.empty(0, np.int64)], 0
    for length, skipped in zip(lengths, shared, strict=True):
        sources.append(np.append(sources[-1][:skipped], np.arange(first, first + length - skipped)))
        first += length - skipped
    return sources[1:]


@functools.cache
def has_flash(device: torch.device, dtype: torch.dtype, width: int, has_window: bool = False) -> bool:
    """By trying it, as the card, the system and the build of torch all have a say."""
    if device.type != "cuda" or dtype == torch.float32:
        return False
    heads = torch.randn((3, 12, 2, width), generator=torch.Generator().manual_seed(0)).to(device, dtype)
    rule = 0.05, 3 if has_window else NO_LIMIT, 0.0
    try:
        fast, plain = (attend(list(heads), (5, 9), (0, 2), rule) for attend in (_flash, _padded))
    except (ImportError, RuntimeError, TypeError):
        return False
    return torch.allclose(fast, plain, atol=0.05)


def _flash(heads: list[Tensor], lengths: tuple[int, ...], shared: tuple[int, ...], rule: _Rule) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    [sources], places, bounds = _layout(lengths, shared, heads[0].device, padded=False)
    q, k, v = (x.index_select(0, sources) if any(shared) else x.contiguous() for x in heads)
    (scale, window, _), longest = rule, max(lengths)
    reach = window - 1 if window < longest else -1, 0
    out = varlen_attn(q, k, v, bounds, bounds, longest, longest, scale=scale, window_size=reach)
    assert isinstance(out, Tensor)
    return out.index_select(0, places) if any(shared) else out


def _padded(heads: list[Tensor], lengths: tuple[int, ...], shared: tuple[int, ...], rule: _Rule) -> Tensor:
    layout, outputs = _layout(lengths, shared, heads[0].device, padded=True), []
    for rows in layout.sources:
        batch = [x.index_select(0, rows.flatten()).unflatten(0, rows.shape) for x in heads]
        outputs.append(_batched(batch, rule))
    return (torch.cat(outputs) if outputs[1:] else outputs[0]).index_select(0, layout.places)


def _batched(heads: list[Tensor], rule: _Rule) -> Tensor:
    """From (sequences, tokens, heads, head width) to a row again."""
    (q, k, v), (scale, window, softcap) = (x.transpose(1, 2) for x in heads), rule
    length, device = q.shape[2], q.device

    def mask() -> Tensor:
        everything = torch.ones((length, length), dtype=torch.bool, device=device)
        return everything.tril_().triu_(1 - min(window, length))

    def capped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = torch.tanh((q * (scale / softcap) @ k.mT).float()) * softcap
        return scores.where(mask(), -torch.inf).softmax(-1).to(v.dtype) @ v

    if softcap:  # No fused kernel takes one. The scores are made again, or every layer would keep its own.
        attended = checkpoint(capped, q, k, v, use_reentrant=False, preserve_rng_state=False)
    else:
        sees = mask() if length > window else None
        attended = F.scaled_dot_product_attention(q, k, v, sees, is_causal=sees is None, scale=scale)
    return attended.transpose(1, 2).flatten(0, 1)


class _Layout(NamedTuple):
    sources: list[Tensor]
    """For each call, where its tokens lie in the row."""
    places: Tensor
    """For each token of the row, where it lies in the calls' outputs."""
    bounds: Tensor


@functools.lru_cache(maxsize=1)  # All layers take the same.
@torch.inference_mode(False)
def _layout(lengths: tuple[int, ...], shared: tuple[int, ...], device: torch.device, padded: bool) -> _Layout:
    rows = row_sources(lengths, shared)
    calls = [_pad(group) for group in _groups(rows)] if padded else [np.concatenate(rows)]
    # Padding is -1. It reads the first token, and nothing reads what it gives.
    places = np.unique(np.concatenate([[-1], *map(np.ravel, calls)]), return_index=True)[1][1:] - 1
    arrays = [places, np.cumsum([0, *lengths], dtype=np.int32), *(x.clip(min=0) for x in calls)]
    tensors = [torch.from_numpy(x).to(device, non_blocking=device.type == "cuda") for x in arrays]
    return _Layout(tensors[2:], *tensors[:2])


def _groups(rows: list[NDArray[np.int64]]) -> list[list[NDArray[np.int64]]]:
    groups: list[list[NDArray[np.int64]]] = []
    room = 0
    for row in sorted(rows, key=len, reverse=True):
        if not groups or room + _MOST_PADDED * len(row) < len(groups[-1][0]):
            groups, room = [*groups, []], 0
        groups[-1].append(row)
        room += _MOST_PADDED * len(row) - len(groups[-1][0])
    return groups


def _pad(rows: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    return np.stack([np.pad(row, (0, len(rows[0]) - len(row)), constant_values=-1) for row in rows])
