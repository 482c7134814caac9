"""The compiled kernels against torch. test_instruction_sets.py runs this file again for narrower CPUs."""

import pytest
import torch
import torch.nn.functional as F

from lorakit.fast.ops import float_obstacle, int8_obstacle, rotate
from lorakit.model.logprobs import NO_LIMIT
from lorakit.model.parts import CURVES
from tests.kernels.errors import error, worst_error
from tests.kernels.twins import masked_softmax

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


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize(
    ("width", "firsts", "inner"),
    [(64, [128], 128), (40, [90], 90), (64, [128, 128], 128), (40, [90, 90], 90), (40, [256], 128)],
    ids=["plain", "plain and odd", "gated", "gated and odd", "joined"],
)
def test_an_int8_feed_forward_part(curve, width, firsts, inner):
    shapes = [*((width, outputs) for outputs in firsts), (inner, width)]
    (layers, plain), x = zip(*(layer_pair(*shape, 4) for shape in shapes), strict=True), leaf(19, width)
    gate, *gated = torch.cat([first(x) for first in plain[:-1]], dim=1).split(inner, dim=1)
    hidden = CURVES[curve](gate) * (gated[0] if gated else 1)
    trained = [factor for layer in layers for factor in (layer.a, layer.b)]
    assert worst_error(Int8Layers(layers, curve)(x), plain[-1](hidden), [x, *trained]) < 0.035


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
    for curve, plain in CURVES.items():
        assert worst_error(activation(gate, gated, curve), plain(gate) * gated, [gate, gated]) < 1e-6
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
    _, _, value = inputs = [leaf(total, heads, width) for heads in (4, key_heads, key_heads)]
    plain = masked_softmax(*inputs, lengths, shared, 0.2)
    fast = attention(*inputs, lengths, shared, 0.2, saves_fp16=saves_fp16)
    # With one token, the queries' and keys' gradients are zero.
    assert worst_error(fast, plain, inputs if total > 1 else [value]) < (2e-3 if saves_fp16 else 1e-5)


@pytest.mark.parametrize(
    ("window", "softcap"), [(2, 0), (47, 0), (64, 0), (65, 0), (130, 0), (NO_LIMIT, 1), (70, 50)]
)
def test_attention_with_a_window_and_a_cap(window, softcap):
    """Windows that end within a tile and at its edge, in prefixes that are shared from beyond them."""
    lengths, shared = [300, 260, 131, 64], [0, 199, 3, 0]
    inputs = [leaf(sum(lengths) - sum(shared), heads, 24, size=2) for heads in (4, 2, 2)]
    outputs = (each(*inputs, lengths, shared, 0.2, window, softcap) for each in (attention, masked_softmax))
    assert worst_error(*outputs, inputs) < 1e-5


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
