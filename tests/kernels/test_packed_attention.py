"""The attention that GPUs take, run on the CPU."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from lorakit.fast import ops
from lorakit.fast.ops import packed_attention
from lorakit.model.logprobs import NO_LIMIT
from tests.kernels.twins import masked_softmax

LAYOUTS = {
    "one": ((5,), (0,)),
    "even": ((4, 4, 4), (0, 0, 0)),
    "uneven": ((1, 6, 6, 2), (0, 0, 0, 0)),
    "shared": ((6, 9, 4, 4, 3), (0, 4, 2, 4, 0)),
    "very uneven": ((2,) * 20 + (60,), (0,) * 21),
}


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    monkeypatch.setattr(ops, "float_obstacle", lambda: "as on a GPU")


def like_flash_attention(q, k, v, bounds, _, longest, __, *, scale, window_size):
    lengths = [end - start for start, end in pairwise(bounds.tolist())]
    assert (bounds.dtype, longest, window_size[1]) == (torch.int32, max(lengths), 0)
    window = longest if window_size[0] == -1 else window_size[0] + 1  # It counts the earlier tokens alone.
    return masked_softmax(q, k, v, lengths, [0] * len(lengths), scale, window)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("rule", [(NO_LIMIT, 0), (3, 0), (NO_LIMIT, 1), (5, 2)], ids=str)
def test_it_equals_a_masked_softmax(layout, key_heads, flash, rule, monkeypatch):
    monkeypatch.setattr(ops, "has_flash", lambda *_: flash)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", like_flash_attention)
    torch.manual_seed(0)
    tokens = sum(layout[0]) - sum(layout[1])
    heads = [torch.randn(tokens, count, 8, requires_grad=True) for count in (4, key_heads, key_heads)]
    upstream = torch.randn(tokens, 4, 8)
    outputs = (each(*heads, *layout, 0.3, *rule) for each in (packed_attention, masked_softmax))
    torch.testing.assert_close(*([each, *torch.autograd.grad(each, heads, upstream)] for each in outputs))


@pytest.mark.parametrize("window", [NO_LIMIT, 4])
def test_torch_takes_the_arguments_that_flash_attention_gets(window, monkeypatch):
    monkeypatch.setattr(ops, "has_flash", lambda *_: True)
    heads = torch.empty((3, 12, 2, 8), device="meta", dtype=torch.bfloat16)
    assert packed_attention(*heads, (5, 9), (0, 2), 0.3, window).shape == (12, 2, 8)


@pytest.mark.parametrize(("lengths", "count"), [(tuple(range(20, 36)), 1), ((2,) * 100 + (200,), 2)])
def test_it_is_one_call_unless_padding_would_swamp_it(lengths, count, monkeypatch):
    calls, real = [], F.scaled_dot_product_attention

    def counted(q, k, v, mask, **options):
        assert k.shape == q.shape  # enable_gqa would cost an old card the square of the length.
        calls.append(len(q) * q.shape[2])
        return real(q, k, v, mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", counted)
    heads = (torch.randn(sum(lengths), each, 8) for each in (4, 2, 2))
    packed_attention(*heads, lengths, [0] * len(lengths), 0.3)
    assert len(calls) == count
    assert sum(calls) <= 4 * sum(lengths)


def test_capped_scores_are_not_kept_for_the_backward_pass():
    heads, sizes = torch.randn((3, 200, 2, 8), requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        packed_attention(*heads, [200], [0], 0.3, NO_LIMIT, 5.0)
    assert max(sizes) < 200 * 200
