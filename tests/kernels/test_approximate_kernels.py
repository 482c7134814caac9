import pytest
import torch
import torch.nn.functional as F

from lorakit.kernels import int8, int8_check
from lorakit.kernels.blocked_attention import BLOCK
from lorakit.kernels.gelu import gelu
from lorakit.kernels.head_logprobs import Rows, head_logprobs
from lorakit.kernels.heads import HalfHead, Head, Int8Head, SparseHead
from lorakit.kernels.int8_linear import Int8Linear
from lorakit.kernels.packed_attention import packed_attention
from tests.models import needs_int8


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def error(got, exact):
    return ((got - exact).norm() / exact.norm()).item()


def worst_error(fast, plain, inputs):
    upstream = torch.randn_like(plain)
    gradients = (torch.autograd.grad(each, inputs, upstream) for each in (fast, plain))
    return max(error(fast, plain), *map(error, *gradients))


@pytest.mark.parametrize(("slope_dtype", "limit"), [(torch.float32, 1e-6), (torch.float16, 5e-4)])
def test_gelu(slope_dtype, limit):
    x = (3 * torch.randn(999)).requires_grad_()
    plain = F.gelu(x, approximate="tanh")
    torch.testing.assert_close(gelu(x.detach()), plain)
    assert worst_error(gelu(x, slope_dtype), plain, [x]) < limit


def test_attention_in_bf16_on_short_and_long_sequences():
    lengths = (5, BLOCK + 3, BLOCK + 3, 9)
    inputs = [torch.randn(sum(lengths), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    with torch.autocast("cpu", torch.bfloat16):
        fast = packed_attention(*(each.bfloat16() for each in inputs), lengths)
    assert worst_error(fast, packed_attention(*inputs, lengths), inputs) < 0.01


@needs_int8
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 96), (50, 37)])
def test_int8_linear_alone_and_with_lora(inputs, outputs, bf16):
    x, a, b = (
        torch.randn(shape, requires_grad=True) for shape in [(2, 9, inputs), (3, inputs), (outputs, 3)]
    )
    weight, bias = torch.randn(outputs, inputs), torch.nn.Parameter(torch.randn(outputs), requires_grad=False)
    layer = Int8Linear(weight, bias)
    assert error(layer.dequantize(), weight) < 0.01
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        alone, with_lora = layer(x), layer.with_lora(x, a, b, 0.7)
    assert alone.dtype == with_lora.dtype == (torch.bfloat16 if bf16 else torch.float32)
    assert worst_error(alone, F.linear(x, weight, bias), [x]) < 0.015
    plain = F.linear(x, weight + 0.7 * b @ a, bias)
    assert worst_error(with_lora, plain, [x, a, b]) < 0.015


@needs_int8
def test_int8_rows_do_not_affect_each_other():
    layer, x = Int8Linear(torch.randn(64, 64), None), torch.randn(5, 64)
    together = layer(torch.cat([x, 1000 * x, 0 * x]))
    torch.testing.assert_close(together[:5], layer(x))
    assert not together[10:].any()


@needs_int8
def test_the_self_check_notices_wrong_missing_and_slow_kernels(monkeypatch):
    check = int8_check.int8_obstacle.__wrapped__
    assert check() is None
    times = iter([100, 1])
    monkeypatch.setattr(int8_check, "_seconds", lambda work: next(times))
    assert "slow" in check()
    monkeypatch.setattr(int8, "_hadamard", lambda _: torch.ones(int8.GROUP, int8.GROUP))
    assert "self-check" in check()
    monkeypatch.setattr(int8, "thin_linear", lambda *_: torch.ops.onednn.absent())
    assert "no integer kernel" in check()


def head_inputs(sharpness):
    """As in GPT-2, all rows nearly agree in a channel where the state is huge."""
    weight, hidden = torch.randn(5000, 50), sharpness * torch.randn(40, 50)
    weight[:, 0], hidden[:, 0] = 0.01 * weight[:, 0] - 2, 50
    ids, targets = torch.tensor([4999, 7]), torch.randint(5000, (40,))
    targets[:2] = ids
    return weight, hidden.requires_grad_(), targets, Rows(ids, weight[:2].clone().requires_grad_())


@pytest.mark.parametrize("sharpness", [0.01, 0.5])
@pytest.mark.parametrize(
    ("make", "loss_limit", "gradient_limit"),
    [
        (lambda weight: HalfHead(weight, torch.bfloat16), 0.002, 0.005),
        (lambda weight: SparseHead(Head(weight)), 1e-5, 0.03),
        pytest.param(Int8Head, 0.005, 0.02, marks=needs_int8),
        pytest.param(lambda weight: SparseHead(Int8Head(weight)), 0.005, 0.03, marks=needs_int8),
    ],
)
def test_heads_on_flat_and_sharp_predictions(make, loss_limit, gradient_limit, sharpness):
    weight, hidden, targets, rows = head_inputs(sharpness)
    plain = F.cross_entropy(hidden @ weight.index_copy(0, *rows).T, targets, reduction="none")
    each = -head_logprobs(hidden, make(weight), targets, rows)
    assert error(each, plain) < loss_limit
    assert worst_error(each.sum(), plain.sum(), [hidden, rows.values]) < gradient_limit


def test_the_sparse_gradient_ignores_the_rest_of_the_batch():
    weight, hidden, targets, _ = head_inputs(0.5)
    head = SparseHead(Head(weight))
    whole = head_logprobs(hidden, head, targets).sum()
    parts = sum(
        head_logprobs(hidden[part], head, targets[part]).sum() for part in (slice(13), slice(13, None))
    )
    assert worst_error(parts, whole, [hidden]) < 1e-3
