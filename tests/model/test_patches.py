import pytest
import torch

from lorakit.model.patches import FUSED_HEAD, PACKING
from lorakit.model.patches.check import choose_patches
from tests.models import (
    EXACT,
    gradients,
    lora_model,
    patched_logprobs,
    patched_loss_and_gradients,
    random_examples,
    stock_loss,
    target_count,
)

SHAPE = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "initializer_range": 0.1}
MLP = {**SHAPE, "intermediate_size": 48}
FAMILIES = {
    "gpt2": (SHAPE, {PACKING, FUSED_HEAD}),
    "llama": ({**MLP, "num_key_value_heads": 2, "tie_word_embeddings": True}, {PACKING, FUSED_HEAD}),
    # Untied, and with spare rows, like Pythia.
    "gpt_neox": ({**MLP, "vocab_size": 384}, {PACKING, FUSED_HEAD}),
    # These three differ from the plain computation only on long inputs or large logits.
    "gpt_neo": ({**SHAPE, "attention_types": [[["global", "local"], 1]], "window_size": 16}, {FUSED_HEAD}),
    "mistral": ({**MLP, "num_key_value_heads": 2, "sliding_window": 16}, {FUSED_HEAD}),
    "gemma2": ({**MLP, "num_key_value_heads": 2, "head_dim": 8}, set()),
    # Its head has a bias.
    "phi": (MLP, {PACKING}),
}


def assert_equals_stock_peft(model):
    examples = random_examples(model.config.vocab_size)
    expected = stock_loss(model, examples)
    expected_gradients = gradients(model, expected)
    patches = choose_patches(model, EXACT)
    model.train()
    loss, got = patched_loss_and_gradients(model, patches, examples)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(got, expected_gradients, rtol=1e-3, atol=1e-4)
    assert all(gradient.any() for gradient in expected_gradients.values())
    return patches


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_the_paths_that_equal_its_own_loss(save_random_model, family):
    shape, expected = FAMILIES[family]
    patches = assert_equals_stock_peft(lora_model(save_random_model(family, **shape), new_tokens=2))
    assert {PACKING, FUSED_HEAD} & set(patches.names) == expected


@pytest.mark.parametrize("variant", ["lora", "rslora", "dora"])
def test_variants_equal_stock_peft(tiny, variant):
    patches = assert_equals_stock_peft(lora_model(tiny, variant=variant))
    assert "fused GELU" in patches.names
    assert ("fused LoRA" in patches.names) == (variant != "dora")


@pytest.mark.parametrize("new_tokens", [0, 2])
def test_gradient_checkpointing_changes_no_gradient(tiny, new_tokens):
    model = lora_model(tiny, new_tokens=new_tokens)
    model.activation_checkpointing_enable()
    assert_equals_stock_peft(model)


@pytest.mark.parametrize("training", [True, False])
def test_packed_examples_do_not_see_each_other(tiny, training):
    model = lora_model(tiny)
    patches = choose_patches(model, EXACT)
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
    patched_loss_and_gradients(model, choose_patches(model, EXACT), random_examples(300))
    assert torch.equal(model(ids).logits, before)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("quantize", ["int8", "nf4"])
def test_quantized_bases_keep_the_fast_paths_and_fp32_trainable_weights(tiny, quantize):
    model, reference = lora_model(tiny, new_tokens=1, quantize=quantize), lora_model(tiny, new_tokens=1)
    examples = random_examples(model.config.vocab_size)
    patches = choose_patches(model, EXACT)
    loss, got = patched_loss_and_gradients(model, patches, examples)
    assert {PACKING, FUSED_HEAD} <= set(patches.names)
    assert loss.item() == pytest.approx(stock_loss(reference, examples).item(), rel=0.02)
    assert {gradient.dtype for gradient in got.values()} == {torch.float32}
