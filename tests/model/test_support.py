"""Bases out of the ordinary: each works from end to end, or gets one line before its weights load."""

import json
import re
import shutil
from importlib import import_module

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import lorakit
from lorakit import UserError
from tests.families import FAMILIES, LLAMA
from tests.models import gradients, lora_model, random_examples, stock_loss
from tests.runs import NAMES, weights

ONE_STEP = {"max_steps": 1}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_models_with_nested_configs_go_through_every_command(save_random_model, work, family):
    base = save_random_model(family, **FAMILIES[family][0])
    settings = {"tokens": {"add": NAMES}, "train": ONE_STEP, "report": {"sample_tokens": 2}}
    result = work.fit(model={"name": base}, **settings)
    assert not any("vision" in name for name in weights(work.output))
    assert lorakit.evaluate(work.output).loss == pytest.approx(result.eval_loss, rel=1e-4)
    assert lorakit.merge(work.output).max_logit_difference < 1e-4
    ids = torch.tensor([[5, 6, 7]])
    ours = lorakit.load(lorakit.mix({work.output: 1}, output=work.folder / "mix").output, device="cpu")[0]
    stock = AutoPeftModelForCausalLM.from_pretrained(work.output)
    torch.testing.assert_close(ours(input_ids=ids).logits, stock(input_ids=ids).logits, rtol=0, atol=1e-4)


SSM = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
HYBRID = {**LLAMA, "num_hidden_layers": 2}
MAMBAS = {
    "granitemoehybrid": {**HYBRID, **SSM, "layer_types": ["mamba", "attention"], "num_local_experts": 0},
    "jamba": {**HYBRID, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "mamba": FAMILIES["mamba"][0],
}


@pytest.mark.parametrize("family", MAMBAS)
def test_mamba_passes_by_no_layer_that_has_lora(save_random_model, work, monkeypatch, family):
    base = save_random_model(family, **MAMBAS[family])
    code = import_module(f"transformers.models.{family}.modeling_{family}")
    for name in {"mamba_inner_fn", "mamba2_split_conv1d_scan_combined"} & vars(code).keys():
        monkeypatch.setattr(code, name, lambda *_, **__: pytest.fail("mamba-ssm would get bare weights"))
    work.fit(model={"name": base}, train=ONE_STEP)
    assert [name for name, tensor in weights(work.output).items() if not tensor.any()] == []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bert"}, "bert model, which is no causal language model"),
        ({"model_type": "t5"}, "t5 model, which is no causal"),
        ({"model_type": "bart"}, "bart model, which is no causal"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "no causal"),
        ({"model_type": "gpt2", "quantization_config": {"quant_method": "gptq"}}, r"quantized form \(gptq\)"),
        ({"model_type": "gpt2", "quantization_config": {"bits": 4}}, "quantized form"),
        ({"model_type": "next_years_model"}, "next_years_model.*upgrade transformers"),
    ],
)
def test_an_unsupported_model_is_refused_from_its_config(tiny, work, config, message):
    base = shutil.copytree(tiny, work.folder / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    (base / "config.json").write_text(json.dumps(config))
    for command in (lorakit.load, lambda name: work.fit(model={"name": name})):
        with pytest.raises(UserError, match=message):
            command(base)


@pytest.mark.parametrize(("form", "other"), [("load_in_4bit", "int8"), ("load_in_8bit", "nf4")])
def test_a_base_in_bitsandbytes_form_trains_and_is_named_where_floats_are_needed(
    tiny_llama, work, form, other
):
    base = shutil.copytree(tiny_llama, work.folder / "base")
    config = BitsAndBytesConfig(**{form: True}, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(
        tiny_llama, quantization_config=config, device_map="cpu"
    ).save_pretrained(base)
    result = work.fit(model={"name": base}, train=ONE_STEP)
    assert lorakit.evaluate(work.output).loss == pytest.approx(result.eval_loss, rel=0.01)
    for command in (
        lambda: lorakit.merge(work.output),
        lambda: work.fit("other", model={"name": base, "quantize": other}),
        lambda: work.fit("other", model={"name": base}, train={"method": "full"}),
    ):
        with pytest.raises(UserError, match=r"saved in bitsandbytes form.*Name the float model"):
            command()
    config, manifest = work.output / "adapter_config.json", work.output / "lorakit.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": tiny_llama}))
    manifest.write_text(re.sub(r'"fingerprint": "\w+"', '"fingerprint": null', manifest.read_text()))
    assert lorakit.merge(work.output).max_logit_difference < 1e-4


def test_dora_trains_on_the_int8_of_bitsandbytes(tiny, monkeypatch):
    monkeypatch.setattr("lorakit.fast.ops.int8_obstacle", lambda: "no kernel here")
    models = [lora_model(tiny, variant="dora", quantize=kind) for kind in ("int8", "none")]
    assert models[0].is_loaded_in_8bit
    got, expected = (
        torch.cat([*map(torch.flatten, gradients(model, stock_loss(model, random_examples(300))).values())])
        for model in models
    )
    assert (got - expected).norm() < 0.1 * expected.norm()
