"""Whole models in 8 and 16 bits, against stock peft in fp32."""

import pytest
import torch
from peft import PeftModel

from lorakit.fast.head import INT8_HEAD, SPARSE_HEAD
from lorakit.inference.request import GenerationConfig
from lorakit.model import describe_backend, has_int8_kernel
from lorakit.model.load import build_model
from lorakit.model.lora import block_layers
from lorakit.system.hardware import Hardware
from tests.models import (
    EXACT,
    all_patches,
    assert_near_stock_peft,
    base_spec,
    generate,
    gradients,
    lora_model,
    needs_int8,
    patched_loss_and_gradients,
    random_examples,
    stock_loss,
)

CPU = torch.device("cpu")
BF16 = Hardware(CPU, "bf16")


def load(folder, hardware=EXACT, quantize="none"):
    return build_model(base_spec(folder), hardware.precision, quantize)


@needs_int8
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dropout": 0.1},
        {"variant": "rslora"},
        {"variant": "dora"},
        {"targets": ["attn.c_proj"]},
        {"checkpointing": True},
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_int8(tiny, options, precision):
    model, patches = assert_near_stock_peft(tiny, Hardware(CPU, precision), "int8", sparse=True, **options)
    assert {INT8_HEAD, SPARSE_HEAD} <= set(patches.names)
    assert has_int8_kernel(model)


@needs_int8
@pytest.mark.parametrize("hardware", [EXACT, BF16])
def test_int8_on_linear_layers_of_odd_width_saved_in_16_bits(save_random_model, hardware):
    shape = {"num_hidden_layers": 2, "hidden_size": 40, "num_attention_heads": 4, "intermediate_size": 50}
    folder = save_random_model("llama", dtype="bfloat16", initializer_range=0.1, **shape)
    assert SPARSE_HEAD not in assert_near_stock_peft(folder, hardware, "int8")[1].names


@needs_int8
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_int8_model_moves_generates_saves_and_loads(tiny, tmp_path):
    model, ids = lora_model(tiny, quantize="int8").to(CPU), torch.tensor([[1, 2, 3]])
    all_patches(model, sparse=True)
    assert model.generate(input_ids=ids, min_new_tokens=2, max_new_tokens=2).shape == (1, 5)
    logits = model.requires_grad_(False)(ids).logits
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    again = PeftModel.from_pretrained(load(tiny, quantize="int8"), tmp_path)
    again.load_adapter(tmp_path, "default")
    all_patches(again, sparse=True)
    assert torch.equal(again(ids).logits, logits)
    on_float = PeftModel.from_pretrained(load(tiny), tmp_path)(ids).logits
    assert (on_float - logits).norm() < 0.04 * logits.norm()


@needs_int8
def test_each_text_in_int8_is_written_with_the_weights_of_that_moment(tiny):
    model, ids, logits = lora_model(tiny, quantize="int8"), [[1, 2, 3]], []
    patches = all_patches(model, sparse=True)
    model.get_base_model().register_forward_hook(lambda _, inputs, out: logits.append(out.logits[0, -1]))
    for _ in range(2):
        generate(model, ids, GenerationConfig(max_new_tokens=1), [0])
        model(torch.tensor(ids))
        for name, each in model.named_parameters():
            if "lora_B" in name:
                each.data *= -10
    before, _, after, plain = logits[-4:]
    assert "fused LoRA" in patches.names
    assert (after - plain).norm() < 0.1 * (after - before).norm()


def test_nf4_still_trains_after_an_evaluation_on_a_cpu_with_bf16(tiny, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    assert_near_stock_peft(tiny, EXACT, "nf4", cosine=0.7, slack=10)


def test_bitsandbytes_steps_in_and_says_why(tiny, monkeypatch):
    monkeypatch.setattr("lorakit.fast.ops.int8_obstacle", lambda: "too slow")
    assert load(tiny, quantize="int8").is_loaded_in_8bit
    assert describe_backend("int8", CPU) == "bitsandbytes (too slow)"


@pytest.mark.parametrize("options", [{}, {"variant": "dora"}, {"targets": ["attn.c_proj"]}])
def test_bf16_stores_frozen_layers_in_16_bits(tiny, options):
    model, _ = assert_near_stock_peft(tiny, BF16, **options)
    frozen = [layer for name, layer in block_layers(model).items() if "lora_" not in name]
    assert {layer.weight.dtype for layer in frozen} == {torch.bfloat16}
    assert model(torch.tensor([[1, 2, 3]])).logits.dtype == torch.float32


@pytest.mark.parametrize(("hardware", "limit"), [(EXACT, 1e-4), (BF16, 0.05)])
def test_full_fine_tuning_keeps_fp32_weights_and_a_dense_gradient(tiny, hardware, limit):
    model = build_model(base_spec(tiny, train=True), hardware.precision)
    examples = random_examples(model.config.vocab_size)
    expected = gradients(model, stock_loss(model, examples))
    patches = all_patches(model, hardware, sparse=True)
    for name, got in patched_loss_and_gradients(model, patches, examples)[1].items():
        assert got.dtype == torch.float32
        assert (got - expected[name]).norm() < limit * expected[name].norm(), name
    assert SPARSE_HEAD not in patches.names
