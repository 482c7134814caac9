"""The compiled kernels against torch. test_instruction_sets.py runs this file again for narrower CPUs."""

import pytest
import torch
import torch.nn.functional as F

from lorakit.fast.ops import float_obstacle, int8_obstacle, rotate
from tests.kernels.errors import error, worst_error

try:
    from lorakit.fast import int8, kernels
    from lorakit.fast.int8_linear import Int8Layers, Int8Linear, Lora
    from lorakit.fast.kernels import activation, attention, norm
except NotImplementedError as lack:
    pytest.skip(str(lack), allow_module_level=True)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def leaf(*shape, size=1.0):
    return (size * torch.randn(shape)).requires_grad_()


def layer_pair(inputs, outputs, rank):
    """A layer for the kernel, and its plain twin."""
    weight, bias = torch.randn(outputs, inputs) / inputs**0.5, torch.nn.Parameter(torch.randn(outputs), False)
    a, b = leaf(rank, inputs, size=inputs**-0.5), leaf(outputs, rank, size=0.1)
    return Lora(Int8Linear(weight, bias).matrix, a, b, 0.7), lambda x: F.linear(x, weight + 0.7 * b @ a, bias)


@pytest.mark.parametrize("tokens", [1, 2, 5, 33, 77])
@pytest.mark.parametrize(("inputs", "outputs", "rank"), [(64, 128, 8), (50, 37, 1), (330, 70, 13)])
def test_an_int8_layer_of_any_width_and_rank(tokens, inputs, outputs, rank):
    (layer, plain), x = layer_pair(inputs, outputs, rank), leaf(1, tokens, inputs)
    assert worst_error(Int8Layers([layer])(x), plain(x), [x, layer.a, layer.b]) < 0.025
    with torch.no_grad():
        assert error(Int8Layers([layer])(x), plain(x)) < 0.025


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("width", [33, 36, 40, 48, 72])
def test_an_odd_width_rounds_no_worse_than_a_whole_one(width, backward):
    def rounding(width):
        weight, x = torch.randn(width, width), torch.randn(400, width)
        return error(int8.Int8Matrix(weight)(x, backward=backward), x @ (weight if backward else weight.T))

    assert rounding(width) < 1.2 * rounding(64)


def test_an_int8_layer_alone_and_unpacked():
    weight, x = torch.randn(37, 50), leaf(9, 50)
    layer = Int8Linear(weight, None)
    assert error(layer.dequantize(), weight) < 0.015
    assert worst_error(layer(x), x @ weight.T, [x]) < 0.02


@pytest.mark.parametrize("gated", [False, True], ids=["GELU", "SwiGLU"])
@pytest.mark.parametrize(("width", "inner"), [(64, 128), (40, 90)])
def test_an_int8_feed_forward_part(gated, width, inner):
    shapes = [(width, inner)] * (1 + gated) + [(inner, width)]
    (layers, plain), x = zip(*(layer_pair(*shape, 4) for shape in shapes), strict=True), leaf(19, width)
    hidden = F.silu(plain[0](x)) * plain[1](x) if gated else F.gelu(plain[0](x), approximate="tanh")
    trained = [factor for layer in layers for factor in (layer.a, layer.b)]
    assert worst_error(Int8Layers(layers)(x), plain[-1](hidden), [x, *trained]) < 0.035


@pytest.mark.parametrize("backward", [False, True])
def test_the_largest_sums_do_not_overflow(backward):
    """After the rotation, every byte of both factors is as large as it can be, and all products positive."""
    signs = torch.randn(1024).sign()
    turn = torch.block_diag(*[int8._SIGNS] * 32)
    weight, x = turn @ torch.outer(signs, signs) @ turn, (signs @ turn).expand(40, -1)
    assert error(int8.Int8Matrix(weight)(x, backward=backward), x @ weight) < 0.05


def test_a_token_gets_the_same_bits_whatever_is_beside_it():
    layer, x = Int8Linear(torch.randn(64, 64), None), torch.randn(13, 64)
    together = layer(torch.cat([x, 1000 * x, 0 * x]))
    assert torch.equal(together[:13], torch.cat([layer(row[None]) for row in x]))
    assert not together[26:].any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_what_is_not_finite_does_not_vanish_among_the_bytes(poison):
    x = torch.randn(3, 64)
    x[1, 5] = poison
    assert Int8Linear(torch.randn(64, 64), None)(x).isfinite().all(dim=1).tolist() == [True, False, True]


def test_the_number_of_threads_changes_no_bit():
    (layer, _), x = layer_pair(192, 192, 8), leaf(70, 192)

    def gradients(threads):
        torch.set_num_threads(threads)
        heads = Int8Layers([layer])(x).view(70, 3, 4, 16).unbind(1)
        return torch.autograd.grad(attention(*heads, [30, 40], [0, 0], 0.25).sum(), [x, layer.a, layer.b])

    torch.testing.assert_close(gradients(2), gradients(1), rtol=0, atol=0)


def test_activations():
    gate, gated = leaf(3, 333, size=4), leaf(3, 333)
    gate.data[0, :2] = torch.tensor([-200, 200])
    assert worst_error(activation(gate), F.gelu(gate, approximate="tanh"), [gate]) < 1e-6
    assert worst_error(activation(gate, gated), F.silu(gate) * gated, [gate, gated]) < 1e-6
    assert worst_error(activation(gate.bfloat16()), F.gelu(gate, approximate="tanh"), [gate]) < 0.005


@pytest.mark.parametrize(("kept", "limit"), [(torch.float32, 1e-6), (torch.float16, 1e-3)])
def test_norms(kept, limit):
    x, gain, shift = leaf(2, 19, 96), torch.randn(96), torch.randn(96)
    assert worst_error(norm(x, gain, shift, 0.1, kept), F.layer_norm(x, [96], gain, shift, 0.1), [x]) < limit
    assert worst_error(norm(x, gain, None, 0.1, kept), F.rms_norm(x, [96], gain, 0.1), [x]) < limit
    trained = norm(x, gain, shift, 0.1, kept)
    with torch.no_grad():
        assert error(norm(x, gain, shift, 0.1, kept), trained) < 1e-6


@pytest.mark.parametrize(
    ("lengths", "shared"),
    [([1], [0]), ([5, 49, 1, 130], [0] * 4), ([60, 70, 70, 9, 4, 20], [0, 55, 70, 3, 0, 4])],
    ids=["a token", "apart", "shared prefixes"],
)
@pytest.mark.parametrize(
    ("key_heads", "width", "saves_fp16"), [(4, 64, False), (2, 24, False), (1, 80, True)]
)
def test_attention(lengths, shared, key_heads, width, saves_fp16):
    total = sum(lengths) - sum(shared)
    query, key, value = inputs = [leaf(total, heads, width) for heads in (4, key_heads, key_heads)]
    allowed, seen, token = torch.zeros((total, total), dtype=torch.bool), [], 0
    for length, kept in zip(lengths, shared, strict=True):
        del seen[kept:]
        while len(seen) < length:
            seen.append(token)
            allowed[token, seen], token = True, token + 1
    keys, values = (each.repeat_interleave(4 // key_heads, dim=1) for each in (key, value))
    scores = (torch.einsum("qhd,khd->hqk", query, keys) * 0.2).masked_fill(~allowed, -torch.inf)
    plain = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
    fast = attention(*inputs, lengths, shared, 0.2, saves_fp16=saves_fp16)
    # With one token, the queries' and keys' gradients are zero.
    assert worst_error(fast, plain, inputs if total > 1 else [value]) < (2e-3 if saves_fp16 else 1e-5)


@pytest.mark.parametrize("tokens", [1, 37])
def test_rotary_embedding(tokens):
    heads, angles = leaf(tokens, 3, 48), torch.randn(tokens, 24).repeat(1, 2)
    turned = torch.cat([-heads[..., 24:], heads[..., :24]], dim=-1)
    plain = heads * angles.cos()[:, None] + turned * angles.sin()[:, None]
    assert worst_error(rotate(heads, angles.cos(), angles.sin()), plain, [heads]) < 1e-6


def test_large_queries_and_keys_are_not_kept_in_fp16(monkeypatch):
    """As in Pythia, biases make every score huge, and only their small differences count."""
    inputs = [leaf(40, 2, 16) for _ in range(3)]
    for each in inputs[:2]:
        each.data[..., 0] = 300 + each.data[..., 0] / 30

    def error():
        return worst_error(
            *(attention(*inputs, [40], [0], 0.2, saves_fp16=each) for each in (True, False)), inputs
        )

    assert error() == 0
    monkeypatch.setattr(kernels, "_LARGEST_IN_FP16", torch.inf)
    assert error() > 0.1


@pytest.mark.parametrize("vocabulary", [7, 64, 1001])
def test_the_softmax_and_its_sample(vocabulary):
    logits, targets = 5 * torch.randn(6, vocabulary) - 100, torch.randint(vocabulary, (6,))
    probs, thresholds = logits.clone(), torch.rand(2 * vocabulary) / 100
    losses = kernels.to_probabilities(probs, targets)
    torch.testing.assert_close(losses, F.cross_entropy(logits, targets, reduction="none"))
    torch.testing.assert_close(probs, logits.softmax(1))
    above = probs > torch.stack([thresholds[first : first + vocabulary] for first in targets])
    columns, counts = kernels.sample_columns(probs, thresholds, targets, vocabulary)
    assert (columns.tolist(), counts.tolist()) == (above.nonzero()[:, 1].tolist(), above.sum(1).tolist())


def test_the_self_check_notices_a_wrong_product_and_a_failing_compiler(monkeypatch):
    assert (float_obstacle(), int8_obstacle()) == (None, None)
    monkeypatch.setattr(int8, "_SIGNS", torch.ones_like(int8._SIGNS))
    assert "self-check" in int8_obstacle.__wrapped__()
    monkeypatch.setattr(int8, "_round", lambda *_: 1 / 0)
    assert "cannot be compiled here: ZeroDivisionError" in int8_obstacle.__wrapped__()
