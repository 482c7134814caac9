import json
import re
import shutil
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import lorakit
from lorakit import RunError, UserError
from tests.runs import NAMES, Workspace, python, snapshot, weights

WITHOUT_LORAKIT = """
import sys
sys.modules["lorakit"] = None
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

for folder in sys.argv[1:]:
    ids = AutoTokenizer.from_pretrained(folder)("<José> hello <Ann>", return_tensors="pt").input_ids
    adapter = AutoPeftModelForCausalLM.from_pretrained(folder)
    merged = AutoModelForCausalLM.from_pretrained(folder + "-merged")
    torch.save((ids, adapter(ids).logits.detach(), merged(ids).logits.detach()), folder + ".pt")
"""


@pytest.mark.slow
def test_stock_libraries_load_moved_adapters_and_merged_models(work, save_random_model):
    shape = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    cases = {
        f"{quantize}-{len(tokens)}": {"model": {"quantize": quantize}, "tokens": {"add": tokens}}
        for quantize in ("none", "int8", "nf4")
        for tokens in ([], NAMES)
    }
    cases["untied"] = {
        "model": {"name": save_random_model("gpt_neox", vocab_size=384, **shape)},
        "tokens": {"add": NAMES},
    }
    cases |= {variant: {"lora": {"variant": variant}} for variant in ("rslora", "dora")}
    moved = []
    for name, settings in cases.items():
        work.fit(name, **settings)
        moved.append(shutil.move(work.folder / name, work.folder / f"moved-{name}"))
        shutil.rmtree(moved[-1] / "run")
        result = lorakit.merge(moved[-1])
        assert (result.quantized_divergence is not None) == name.startswith(("int8", "nf4"))
        assert {tensor.dtype for tensor in weights(result.output).values()} == {torch.float32}

    python("-c", WITHOUT_LORAKIT, *moved)
    for folder in moved:
        ids, stock, merged = torch.load(f"{folder}.pt")
        model, _ = lorakit.load(folder, device="cpu")
        torch.testing.assert_close(stock, model(ids).logits, rtol=0, atol=1e-5)
        torch.testing.assert_close(merged, stock, rtol=0, atol=1e-4)
        with model.disable_adapter():
            assert (model(ids).logits - stock).abs().max() > 0.01


def test_the_merged_head_stays_tied(trained, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(lorakit.merge(trained.output, output=tmp_path).output)
    assert model.config.tie_word_embeddings
    assert model.lm_head.weight is model.transformer.wte.weight
    [rows] = (tensor for name, tensor in weights(trained.output).items() if "tokens" in name)
    assert torch.equal(model.lm_head.weight[-len(NAMES) :], rows)


@pytest.mark.slow
def test_a_square_conv1d_trained_in_8_bits_merges_without_a_warning(work):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*fan_in_fan_out")
        settings = {"model": {"quantize": "int8"}, "lora": {"targets": ["attn.c_proj"]}}
        lorakit.fit.__wrapped__(work.recipe, **settings)  # The commands themselves would hide it.
        result = lorakit.merge.__wrapped__(work.output)
    assert json.loads((work.output / "adapter_config.json").read_text())["fan_in_fan_out"] is True
    assert result.max_logit_difference < 1e-4
    assert result.quantized_divergence < 0.01


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_a_merge_that_changes_the_model_fails_and_keeps_nothing(tiny, tmp_path, dtype):
    config = LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), config).save_pretrained(tmp_path / "head")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError, match="logits differ"):
        patch.setattr(PeftModel, "merge_and_unload", lambda self: self.unload(), raising=False)
        lorakit.merge(tmp_path / "head", dtype=dtype)
    assert not list((tmp_path / "head-merged").glob("*.safetensors"))


def test_nothing_is_replaced_unasked(trained, sorter, tiny, tmp_path):
    other = Workspace(tmp_path, tiny)
    shutil.copytree(sorter.output, other.output)
    lorakit.merge(trained.output, output=tmp_path / "merged")
    before = snapshot(other.output), snapshot(tmp_path / "merged")
    with pytest.raises(UserError, match="--overwrite"):
        lorakit.merge(other.output, output=tmp_path / "merged")
    for precious in (other.output, tiny):
        with pytest.raises(UserError, match=r"never replaces|did not write"):
            lorakit.merge(trained.output, output=precious, overwrite=True)
    assert (snapshot(other.output), snapshot(tmp_path / "merged")) == before
    lorakit.merge(other.output, output=tmp_path / "merged", overwrite=True)
    assert snapshot(tmp_path / "merged") != before[1]


def test_the_model_cards_code_runs(trained, monkeypatch, capsys):
    monkeypatch.chdir(trained.output)
    blocks = re.findall(r"```python\n(.*?)```", (trained.output / "README.md").read_text("utf-8"), re.DOTALL)
    names = {}
    exec(blocks[0], names)
    auto = names["model"]
    exec(blocks[1], names)
    assert names["model"] is not auto
    ids = names["inputs"].input_ids
    torch.testing.assert_close(names["model"](ids).logits, auto(ids).logits)
    assert "Hello" in capsys.readouterr().out


@pytest.mark.parametrize(("dtype", "kind"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_dtype_sets_the_type_of_the_weights(trained, tmp_path, dtype, kind):
    result = lorakit.merge(trained.output, output=tmp_path, dtype=dtype)
    assert {tensor.dtype for tensor in weights(tmp_path).values()} == {kind}
    assert AutoModelForCausalLM.from_pretrained(tmp_path).dtype == kind
    assert 0 < result.rounding_divergence < 0.001


def test_q8_0_is_for_gguf(trained):
    with pytest.raises(UserError, match="Add --format gguf"):
        lorakit.merge(trained.output, dtype="q8_0")


def test_weights_that_overflow_the_type_are_not_kept(save_random_model, tmp_path):
    huge = save_random_model("gpt2", n_layer=1, n_embd=32, n_head=2, initializer_range=1e5)
    with pytest.raises(RunError, match="Use --dtype fp32"):
        lorakit.merge(huge, output=tmp_path, format="gguf", dtype="fp16")
    assert not list(tmp_path.glob("*.gguf"))
