"""The fused head on whole models: what it finds out about their logits, and that it gives the same."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from lorakit.fast.head import INT8_HEAD, SPARSE_HEAD, skip_head
from lorakit.fast.patches import patch
from lorakit.model import FUSED_HEAD
from lorakit.model.load import build_model
from lorakit.system.hardware import CPU, Hardware
from tests.families import LLAMA, MLP
from tests.models import (
    EXACT,
    base_spec,
    gradients,
    lora_model,
    needs_int8,
    patched_loss_and_gradients,
    random_examples,
    stock_loss,
)

HEADS = {
    "bias": ("phi", MLP),
    "scale": ("cohere", {**LLAMA, "logit_scale": 0.3}),
    "cap": ("gemma2", {**LLAMA, "final_logit_softcapping": 1.5}),
}


@pytest.fixture(scope="module", params=HEADS)
def folder(request, save_random_model):
    """The rows have much in common, which a softmax ignores and a cap does not."""
    family, shape = HEADS[request.param]
    folder = save_random_model(family, **shape)
    model = build_model(base_spec(folder)).requires_grad_(False)
    for param in model.get_output_embeddings().parameters():
        param += torch.randn(param.shape[-1]) * (0.1 if param.dim() == 2 else 1)
    model.save_pretrained(folder)
    return folder


def assert_like_stock(model, reference, patches, tolerance):
    examples = random_examples(model.config.vocab_size)
    (loss, got), exact = patched_loss_and_gradients(model, patches, examples), stock_loss(reference, examples)
    assert loss.item() == pytest.approx(exact.item(), rel=tolerance / 20)
    for name, expected in gradients(reference, exact).items():
        assert (got[name] - expected).norm() < tolerance * expected.norm(), name


@pytest.mark.parametrize(
    ("hardware", "quantize", "names", "tolerance"),
    [
        (EXACT, "none", [], 1e-4),
        (Hardware(CPU, "bf16"), "none", [], 0.05),
        pytest.param(EXACT, "int8", [INT8_HEAD, SPARSE_HEAD], 0.1, marks=needs_int8),
    ],
)
def test_a_bias_a_scale_or_a_cap_trains_as_stock(folder, hardware, quantize, names, tolerance):
    reference = lora_model(folder, new_tokens=2)
    model = lora_model(folder, new_tokens=2, quantize=quantize, hardware=hardware)
    patches = patch(model, hardware, [FUSED_HEAD, *names])
    assert patches.names == [FUSED_HEAD, *names]
    assert_like_stock(model, reference, patches, tolerance)


@needs_int8
def test_the_int8_head_answers_with_the_models_own_logits(folder):
    model, ids = lora_model(folder, new_tokens=2, quantize="int8"), torch.tensor([[1, 2, 3]])
    assert INT8_HEAD in patch(model, EXACT, [FUSED_HEAD, INT8_HEAD], generating=True).names
    with torch.no_grad():
        logits, expected = model(ids).logits, lora_model(folder, new_tokens=2)(ids).logits
    assert (logits - expected).norm() < 0.04 * expected.norm()


def test_a_head_that_is_trained_is_fused_unless_it_has_a_bias(folder):
    model = build_model(base_spec(folder, train=True))
    patches = patch(model, EXACT, [FUSED_HEAD])
    assert bool(patches.names) == (model.lm_head.bias is None)
    if patches.names:
        assert_like_stock(model, model, patches, 1e-4)


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (lambda logits: 2 * torch.tanh(0.7 * logits), True),
        (lambda logits: logits.clamp(-30, 30), False),
        (lambda logits: logits.index_fill(-1, torch.tensor(7), -1e9), False),
        (lambda logits: logits[..., :-1], False),
    ],
    ids=["scaled and capped", "clamped", "a token ruled out", "cut short"],
)
def test_what_follows_the_head_is_found_by_its_values(save_random_model, change, is_fused):
    model = lora_model(save_random_model("phi", **MLP))
    head = model.get_output_embeddings()
    head.bias.normal_()
    head.register_forward_hook(lambda _, inputs, logits: change(logits))
    patches = patch(model, EXACT, [FUSED_HEAD])
    assert bool(patches.names) == is_fused
    if is_fused:
        assert_like_stock(model, model, patches, 1e-4)


def test_the_probe_takes_no_outer_product(tiny_llama):
    """On CUDA, torch gives those to Triton, which needs a C compiler."""
    inner_sizes = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            if operator is torch.ops.aten.bmm.default:
                inner_sizes.append(args[0].shape[2])
            return operator(*args, **kwargs or {})

    model = lora_model(tiny_llama).get_base_model()
    with sdpa_kernel(SDPBackend.MATH), Products():  # The kernel that CUDA takes for grouped heads in fp32.
        model(torch.tensor([[1, 2, 3]]))
        in_any_pass = inner_sizes.count(1)  # In transformers 5.17, the rotary embedding takes one.
        assert skip_head(model)
    assert inner_sizes.count(1) == 2 * in_any_pass < len(inner_sizes)
