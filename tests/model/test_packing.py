"""Packing where more than causal attention is at work, on examples longer than any window."""

import numpy as np
import pytest
import torch
from transformers import masking_utils
from transformers.models.mistral import modeling_mistral

from lorakit.data.records import Example
from lorakit.inference.engine import Engine
from lorakit.model import PACKING, SHARED_PREFIXES
from tests.families import CAPPED, FAMILIES, IS_OLD, LLAMA, LONG_ROPE, WINDOWED
from tests.models import all_patches, gradients, lora_model, patched_loss_and_gradients, stock_loss

TWO = {"num_hidden_layers": 2, "head_dim": 32}
MIXED = {**WINDOWED, **TWO, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "gemma3_text": MIXED,
    "gemma2": {**MIXED, **CAPPED},
    "qwen3": {**MIXED, "use_sliding_window": True},
    "phi3": {**WINDOWED, **TWO, "partial_rotary_factor": 0.5},
    "lfm2": {**LLAMA, **TWO, "num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True},
    "llama": {**LLAMA, **LONG_ROPE},
}
START = np.random.default_rng(0).integers(300, size=30)
EXAMPLES = [
    Example(input_ids=np.array(ids), loss_mask=np.arange(len(ids)) >= first)
    for ids, first in [
        ([*START, *range(50, 70)], 32),
        ([*START[:12], 1, 2], 3),
        ([*START, 7, 8, 9], 30),
        ([START[0], 4, 5, 6], 1),
        ([*START[:12], 1, 2], 12),
        ([9, 8], 1),
    ]
]


@pytest.mark.parametrize("way", ["compiled", "as on a GPU", "checkpointed"])
@pytest.mark.parametrize("family", MODELS)
def test_packed_examples_get_what_stock_peft_gives_each_alone(family, way, save_random_model, monkeypatch):
    if family == "lfm2" and IS_OLD:
        pytest.skip("its convolution is not told of the row")
    if way == "as on a GPU":
        monkeypatch.setattr("lorakit.fast.ops.float_obstacle", lambda: way)
    model = lora_model(save_random_model(family, **MODELS[family]))
    for weight in model.parameters():
        if weight.dim() == 1:  # Gains and biases start at 0 or 1, where a fault would hide.
            weight.data += torch.randn_like(weight) / 4
    expected = stock_loss(model, EXAMPLES)
    expected_gradients, patches = gradients(model, expected), all_patches(model)
    if way == "checkpointed":
        model.gradient_checkpointing_enable()
    loss, got = patched_loss_and_gradients(model.train(), patches, EXAMPLES)
    assert {PACKING, SHARED_PREFIXES, "last block on learned tokens"} <= set(patches.names)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(got, expected_gradients, rtol=1e-3, atol=1e-4)


def packs(model):
    in_training = all_patches(model).packs
    assert Engine(model).packs == in_training
    return in_training


@pytest.mark.parametrize(
    ("mask", "settings", "is_packed"),
    [
        ("create_sliding_window_causal_mask", {}, True),
        ("create_causal_mask", {}, False),
        ("create_chunked_causal_mask", {}, False),
        ("create_sliding_window_causal_mask", {"sliding_window": 4097}, False),
    ],
)
def test_a_mask_must_be_the_window_that_attention_is_told(
    mask, settings, is_packed, save_random_model, monkeypatch
):
    """The first 4,096 tokens are the same under each of these."""

    def other_mask(config, **inputs):
        own = type(config)(**{"sliding_window": 4096, "attention_chunk_size": 4096, **settings})
        own._attn_implementation = config._attn_implementation
        return getattr(masking_utils, mask)(own, **inputs)

    monkeypatch.setattr(modeling_mistral, "create_sliding_window_causal_mask", other_mask)
    assert packs(lora_model(save_random_model("mistral", **LLAMA, sliding_window=4096))) == is_packed


def test_an_unknown_kind_of_layer_is_not_packed(tiny_llama):
    model = lora_model(tiny_llama)
    model.config.layer_types = ["full_attention", "indexed_attention"]
    assert not packs(model)


def test_attention_with_sinks_is_not_packed(tiny_llama):
    model = lora_model(tiny_llama)
    model.base_model.model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, inputs, options: (inputs, options | {"s_aux": torch.zeros(4)}), with_kwargs=True
    )
    assert not packs(model)


def test_angles_by_the_place_in_the_row_are_not_packed(tiny_llama):
    model = lora_model(tiny_llama)
    rotary = model.base_model.model.model.rotary_emb
    rotary.forward = lambda x, position_ids: type(rotary).forward(rotary, x, torch.arange(x.shape[1])[None])
    assert not packs(model)


def test_another_convolution_is_not_packed(save_random_model):
    model = lora_model(save_random_model("lfm2", **FAMILIES["lfm2"][0]))
    part = model.base_model.model.model.layers[0].conv
    part.out_proj = torch.nn.Sequential(torch.nn.SiLU(), part.out_proj)
    assert not packs(model)


def test_rounding_that_goes_by_the_place_in_memory_does_not_end_packing(tiny):
    """A vector's last lanes may round otherwise, and int8 layers blow that up to several per cent."""
    model = lora_model(tiny)
    model.base_model.model.transformer.h[0].ln_1.register_forward_hook(
        lambda _, inputs, out: out * (1 + torch.arange(out.numel()).sin().view_as(out) / 5)
    )
    assert Engine(model).packs
