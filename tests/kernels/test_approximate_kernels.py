import pytest
import torch
import torch.nn.functional as F

from lorakit.fast.head import HalfHead, Head, Int8Head, SparseHead, head_logprobs
from lorakit.model.embeddings import Rows
from lorakit.model.streamed import Streamed
from tests.kernels.errors import error, worst_error
from tests.models import needs_int8


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def in_file(weight):
    return Streamed(weight, pages=weight[:0])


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
        pytest.param(lambda weight: SparseHead(Int8Head(in_file(weight))), 0.005, 0.03, marks=needs_int8),
        (lambda weight: SparseHead(Head(in_file(weight))), 1e-5, 0.03),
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


@needs_int8
@pytest.mark.parametrize("gates", [1, 2])
def test_a_wide_feed_forward_part_keeps_less_and_gives_the_same_gradients(gates, monkeypatch):
    from lorakit.fast import int8_linear
    from lorakit.fast.int8 import Int8Matrix

    shapes = [(200, 72)] * gates + [(72, 200)]
    layers = [
        int8_linear.Lora(Int8Matrix(torch.randn(n, k) / 8), torch.randn(4, k), torch.randn(n, 4) / 8, 0.5)
        for n, k in shapes
    ]
    x = torch.randn(9, 72)
    inputs = [tensor.requires_grad_() for tensor in (x, *(f for layer in layers for f in (layer.a, layer.b)))]

    def step():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            out = int8_linear.Int8Layers(layers)(x)
        return sum(sizes), torch.autograd.grad(out.square().sum(), inputs)

    usual, expected = step()
    monkeypatch.setattr(int8_linear, "WIDE", 64)
    size, gradients = step()
    assert size < usual
    assert all(map(torch.equal, gradients, expected))
