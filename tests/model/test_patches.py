import pytest
import torch
from peft.utils.integrations import dequantize_module_weight

from lorakit.model import FUSED_HEAD, PACKING
from tests.models import (
    all_patches,
    gradients,
    lora_model,
    patched_logprobs,
    patched_loss_and_gradients,
    random_examples,
    stock_loss,
    target_count,
)


def assert_equals_stock_peft(model):
    examples = random_examples(model.config.vocab_size)
    expected = stock_loss(model, examples)
    expected_gradients = gradients(model, expected)
    patches = all_patches(model)
    model.train()
    loss, got = patched_loss_and_gradients(model, patches, examples)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(got, expected_gradients, rtol=1e-3, atol=1e-4)
    assert all(gradient.any() for gradient in expected_gradients.values())
    return patches


@pytest.mark.parametrize("variant", ["lora", "rslora", "dora"])
def test_variants_equal_stock_peft(tiny, variant):
    patches = assert_equals_stock_peft(lora_model(tiny, variant=variant))
    assert "fused GELU" in patches.names
    assert ("fused LoRA" in patches.names) == (variant != "dora")


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_llamas_own_patches_equal_stock_peft(tiny_llama, checkpointing, is_compiled, monkeypatch):
    if not is_compiled:
        monkeypatch.setattr("lorakit.fast.ops.float_obstacle", lambda: "as on a GPU")
    model = lora_model(tiny_llama)
    if checkpointing:
        model.gradient_checkpointing_enable()
    names = assert_equals_stock_peft(model).names
    assert {"fused SwiGLU", "fused norms", "fused rotary embedding"} <= set(names)


@pytest.mark.parametrize("quantize", ["int8", "nf4"])
def test_bitsandbytes_layers_equal_stock_peft_on_the_same_weights(tiny, quantize, monkeypatch):
    monkeypatch.setattr("lorakit.fast.ops.int8_obstacle", lambda: "as on a GPU")
    model, reference = lora_model(tiny, quantize=quantize), lora_model(tiny)
    reference.load_state_dict({n: p for n, p in model.named_parameters() if p.requires_grad}, strict=False)
    for name, layer in model.named_modules():
        if name.endswith("base_layer"):
            reference.get_submodule(name).weight.data = dequantize_module_weight(layer).T
    patches, examples = all_patches(model), random_examples(model.config.vocab_size)
    (loss, got), expected = (
        patched_loss_and_gradients(model, patches, examples),
        stock_loss(reference, examples),
    )
    assert "fused LoRA on unpacked weights" in patches.names
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(got, gradients(reference, expected), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("new_tokens", [0, 2])
def test_gradient_checkpointing_changes_no_gradient(tiny, new_tokens):
    model = lora_model(tiny, new_tokens=new_tokens)
    model.gradient_checkpointing_enable()
    assert_equals_stock_peft(model)


@pytest.mark.parametrize("training", [True, False])
def test_packed_examples_do_not_see_each_other(tiny, training):
    model = lora_model(tiny)
    patches = all_patches(model)
    model.train(training)
    first, other_first, second = random_examples(300, lengths=(12, 12, 7))
    assert patches.packs
    with patches.applied():
        [alone] = patched_logprobs(model, patches, [second])
        for neighbour in (first, other_first):
            theirs, together = patched_logprobs(model, patches, [neighbour, second])
            assert len(theirs) == target_count(neighbour)
            torch.testing.assert_close(together, alone)


def test_outside_the_patches_it_is_the_stock_model(tiny):
    model = lora_model(tiny, new_tokens=1)
    ids = torch.tensor([[1, 2, model.config.vocab_size - 1]])
    before = model(ids).logits
    patched_loss_and_gradients(model, all_patches(model), random_examples(300))
    assert torch.equal(model(ids).logits, before)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("quantize", ["int8", "nf4"])
def test_quantized_bases_keep_the_fast_paths_and_fp32_trainable_weights(tiny, quantize):
    model, reference = lora_model(tiny, new_tokens=1, quantize=quantize), lora_model(tiny, new_tokens=1)
    examples = random_examples(model.config.vocab_size)
    patches = all_patches(model)
    loss, got = patched_loss_and_gradients(model, patches, examples)
    assert {PACKING, FUSED_HEAD} <= set(patches.names)
    assert loss.item() == pytest.approx(stock_loss(reference, examples).item(), rel=0.02)
    assert {gradient.dtype for gradient in got.values()} == {torch.float32}
