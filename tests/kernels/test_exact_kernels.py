import pytest
import torch
import torch.nn.functional as F

from lorakit.kernels.head_logprobs import CHUNK, Rows, head_logprobs
from lorakit.kernels.heads import Head
from lorakit.kernels.lora_linear import lora_linear
from lorakit.kernels.packed_attention import packed_attention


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
@pytest.mark.parametrize("positions", [1, CHUNK, 2 * CHUNK + 7])
def test_head_logprobs_with_added_rows(positions, reduce):
    hidden, values = leaves((positions, 13), (3, 13))
    weight, ids, targets = torch.randn(37, 13), torch.tensor([36, 4, 35]), torch.randint(37, (positions,))
    plain = -F.cross_entropy(hidden @ weight.index_copy(0, ids, values).T, targets, reduction="none")
    fast = head_logprobs(hidden, Head(weight), targets, Rows(ids, values))
    assert_twins(reduce(fast), reduce(plain), (hidden, values))


@REDUCTIONS
def test_head_logprobs_with_a_trained_head(reduce):
    hidden, weight = leaves((CHUNK + 1, 13), (37, 13))
    targets = torch.randint(37, (CHUNK + 1,))
    plain = -F.cross_entropy(hidden @ weight.T, targets, reduction="none")
    assert_twins(reduce(head_logprobs(hidden, Head(weight), targets)), reduce(plain), (hidden, weight))


def test_lora_linear():
    x, a, b = leaves((2, 7, 13), (3, 13), (11, 3))
    weight, bias = torch.randn(11, 13), torch.randn(11)
    plain = F.linear(x, weight + 0.7 * b @ a, bias)
    assert_twins(lora_linear(x, weight, bias, a, b, 0.7), plain, (x, a, b))


@pytest.mark.parametrize("lengths", [(5,), (4, 4, 4), (1, 6, 6, 2)])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_packed_attention(lengths, key_heads):
    total = sum(lengths)
    query, key, value = leaves((total, 4, 8), (total, key_heads, 8), (total, key_heads, 8))
    allowed = torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)).bool()
    keys, values = (each.repeat_interleave(4 // key_heads, dim=1) for each in (key, value))
    scores = (torch.einsum("qhd,khd->hqk", query, keys) * 0.3).masked_fill(~allowed, -torch.inf)
    plain = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
    assert_twins(packed_attention(query, key, value, lengths, 0.3), plain, (query, key, value))
