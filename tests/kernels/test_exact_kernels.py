import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import rotate_half

from lorakit.fast.head import Head, head_logprobs
from lorakit.fast.ops import lora_linear, rotate
from lorakit.model import HEAD_CHUNK
from lorakit.model.embeddings import Rows


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_twins(fast, plain, inputs):
    upstream = torch.randn_like(plain)
    torch.testing.assert_close(fast, plain, rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(
        torch.autograd.grad(fast, inputs, upstream),
        torch.autograd.grad(plain, inputs, upstream),
        rtol=1e-4,
        atol=1e-4,
    )


REDUCTIONS = pytest.mark.parametrize(
    "reduce", [torch.sum, torch.clone], ids=["summed", "each its own weight"]
)


@REDUCTIONS
@pytest.mark.parametrize("positions", [1, HEAD_CHUNK, 2 * HEAD_CHUNK + 7])
def test_head_logprobs_with_added_rows(positions, reduce):
    hidden, values = leaves((positions, 13), (3, 13))
    weight, ids, targets = torch.randn(37, 13), torch.tensor([36, 4, 35]), torch.randint(37, (positions,))
    plain = -F.cross_entropy(hidden @ weight.index_copy(0, ids, values).T, targets, reduction="none")
    fast = head_logprobs(hidden, Head(weight), targets, Rows(ids, values))
    assert_twins(reduce(fast), reduce(plain), (hidden, values))


@REDUCTIONS
def test_head_logprobs_with_a_trained_head(reduce):
    hidden, weight = leaves((HEAD_CHUNK + 1, 13), (37, 13))
    targets = torch.randint(37, (HEAD_CHUNK + 1,))
    plain = -F.cross_entropy(hidden @ weight.T, targets, reduction="none")
    assert_twins(reduce(head_logprobs(hidden, Head(weight), targets)), reduce(plain), (hidden, weight))


def test_lora_linear():
    x, a, b = leaves((2, 7, 13), (3, 13), (11, 3))
    weight, bias = torch.randn(11, 13), torch.randn(11)
    plain = F.linear(x, weight + 0.7 * b @ a, bias)
    # Some models go on in place.
    assert_twins(lora_linear(x, lambda: weight, bias, a, b, 0.7).mul_(2), 2 * plain, (x, a, b))


def test_rotary_embedding():
    [heads], angles = leaves((7, 3, 10)), torch.randn(7, 5).repeat(1, 2)
    plain = heads * angles.cos()[:, None] + rotate_half(heads) * angles.sin()[:, None]
    assert_twins(rotate(heads, angles.cos(), angles.sin()), plain, [heads])
