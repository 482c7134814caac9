"""Whole models in 8 and 16 bits, against stock peft in fp32."""

import pytest
import torch
from peft import PeftModel

from lorakit.kernels.int8_check import int8_obstacle
from lorakit.model import load as base
from lorakit.model.fast_path import FUSED_HEAD, INT8_HEAD, PACKING, SPARSE_HEAD, FastPath
from lorakit.model.source import resolve_source
from lorakit.recipe.keys import ModelSection
from lorakit.system.hardware import Hardware, choose_hardware
from tests.models import EXACT, gradients, lora_model, random_examples, stock_loss

CPU = torch.device("cpu")
AUTO, BF16 = Hardware(CPU, "fp32", approximate=True), Hardware(CPU, "bf16")
needs_int8 = pytest.mark.skipif(bool(int8_obstacle()), reason="no integer kernel here")


def load(folder, hardware=EXACT, quantize="none"):
    return base.load_base(resolve_source(ModelSection(name=folder)), hardware, quantize)


def assert_near_stock_peft(
    folder, hardware, quantize="none", checkpointing=False, cosine=0.995, slack=1, **lora
):
    reference = lora_model(folder, new_tokens=2, **lora)
    model = lora_model(folder, new_tokens=2, quantize=quantize, hardware=hardware, **lora)
    model.load_state_dict({n: p for n, p in reference.named_parameters() if p.requires_grad}, strict=False)
    if checkpointing:
        model.activation_checkpointing_enable()
    path, examples = FastPath(model, hardware), random_examples(model.config.vocab_size)
    model.train("dropout" not in lora)
    loss, expected = path.loss(examples).total, stock_loss(reference, examples)
    assert loss.item() == pytest.approx(expected.item(), rel=0.003 * slack)
    got = gradients(model, loss)
    for name, exact in gradients(reference, expected).items():
        assert got[name].dtype == torch.float32
        assert torch.cosine_similarity(got[name].cpu().flatten(), exact.flatten(), dim=0) > cosine, name
        assert got[name].norm().item() == pytest.approx(exact.norm().item(), rel=0.05 * slack), name
    assert {PACKING, FUSED_HEAD} <= set(path.in_use)
    return path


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
    path = assert_near_stock_peft(tiny, Hardware(CPU, precision, approximate=True), "int8", **options)
    assert {INT8_HEAD, SPARSE_HEAD} <= set(path.in_use)
    assert base.quantization_in_use(path.model) == "int8, lorakit's integer kernel"


@needs_int8
@pytest.mark.parametrize("hardware", [EXACT, BF16])
def test_int8_on_linear_layers_of_odd_width_saved_in_16_bits(save_random_model, hardware):
    shape = {"num_hidden_layers": 2, "hidden_size": 40, "num_attention_heads": 4, "intermediate_size": 50}
    folder = save_random_model("llama", dtype="bfloat16", initializer_range=0.1, **shape)
    assert SPARSE_HEAD not in assert_near_stock_peft(folder, hardware, "int8").in_use


@needs_int8
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_int8_model_moves_generates_saves_and_loads(tiny, tmp_path):
    model, ids = lora_model(tiny, quantize="int8").to(CPU), torch.tensor([[1, 2, 3]])
    with FastPath(model, AUTO).paused():
        assert model.generate(input_ids=ids, min_new_tokens=2, max_new_tokens=2).shape == (1, 5)
        logits = model(ids).logits
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    again = PeftModel.from_pretrained(load(tiny, quantize="int8"), tmp_path)
    again.load_adapter(tmp_path, "default")
    with FastPath(again, AUTO).paused():
        assert torch.equal(again(ids).logits, logits)
    on_float = PeftModel.from_pretrained(load(tiny), tmp_path)(ids).logits
    assert (on_float - logits).norm() < 0.04 * logits.norm()


def test_nf4_still_trains_after_an_evaluation_on_a_cpu_with_bf16(tiny, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    assert_near_stock_peft(tiny, EXACT, "nf4", cosine=0.7, slack=10)


def test_bitsandbytes_steps_in_and_says_why(tiny, monkeypatch):
    monkeypatch.setattr(base, "int8_obstacle", lambda: "too slow")
    assert base.quantization_in_use(load(tiny, quantize="int8")) == "int8, bitsandbytes (too slow)"


@pytest.mark.parametrize("options", [{}, {"variant": "dora"}, {"targets": ["attn.c_proj"]}])
def test_bf16_stores_frozen_layers_in_16_bits(tiny, options):
    path = assert_near_stock_peft(tiny, BF16, **options)
    frozen = [layer for name, layer in base.block_layers(path.model).items() if "lora_" not in name]
    assert {layer.weight.dtype for layer in frozen} == {torch.bfloat16}
    with path.paused():
        assert path.model(torch.tensor([[1, 2, 3]])).logits.dtype == torch.float32


@pytest.mark.parametrize(("hardware", "limit"), [(AUTO, 1e-4), (BF16, 0.05)])
def test_full_fine_tuning_keeps_fp32_weights_and_a_dense_gradient(tiny, hardware, limit):
    model = load(tiny, hardware)
    examples = random_examples(model.config.vocab_size)
    expected = gradients(model, stock_loss(model, examples))
    path = FastPath(model, hardware)
    for name, got in gradients(model, path.loss(examples).total).items():
        assert got.dtype == torch.float32
        assert (got - expected[name]).norm() < limit * expected[name].norm(), name
    assert SPARSE_HEAD not in path.in_use


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="no GPU")
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("precision", "quantize", "cosine"),
    [("fp32", "none", 0.9999), ("auto", "none", 0.995), ("auto", "int8", 0.99)],
)
def test_on_a_gpu(tiny, precision, quantize, cosine, checkpointing):
    assert_near_stock_peft(tiny, choose_hardware("auto", precision), quantize, checkpointing, cosine)
