"""The comparisons with llama.cpp run where its programs are on the PATH."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import torch
from transformers import AutoTokenizer

import lorakit
from lorakit import UserError
from lorakit.export.gguf import open_gguf
from tests.export.bases import BASES, GEMMA, TEXT, rope, save_base
from tests.models import EXACT
from tests.runs import NAMES, Workspace, weights

needs_llama = pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp is not installed")
GREEDY = ["--temp", "0", "-no-cnv", "--no-display-prompt", "-t", "1"]
LEARNED = f"hi {NAMES[1]} the lazy dog {NAMES[2]} jumps"


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, tiny):
    work = Workspace(tmp_path_factory.mktemp("gguf"), tiny)
    work.write([LEARNED])
    return work.fit(tokens={"add": NAMES}, train={"max_steps": 80, "save_epochs": None}).output


def export(model, folder, dtype="fp32"):
    return Path(lorakit.merge(model, output=folder, format="gguf", dtype=dtype).output, "model.gguf")


def llama(program, file, *arguments):
    command = [program, "-m", file, *arguments]
    options = {"capture_output": True, "check": True, "encoding": "utf-8", "errors": "replace", "input": ""}
    outputs = (subprocess.run(command, **options, timeout=120).stdout for _ in range(5))
    # On a busy machine it may exit before it has printed everything. A whole output ends with a line break.
    return next(output for output in outputs if output.endswith("\n"))


def test_every_row_has_a_token_and_added_ones_are_printable(trained, tmp_path, capfd):
    file = gguf.GGUFReader(export(trained.output, tmp_path))
    tensors = {tensor.name: tensor.data for tensor in file.tensors}
    tokens, types = (file.fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    assert len(tokens) == len(tensors["token_embd.weight"])
    assert tokens[-3:] == NAMES
    assert types[-3:] == [gguf.TokenType.USER_DEFINED] * 3
    assert "output.weight" not in tensors
    assert len(capfd.readouterr().err.splitlines()) == 1  # No library draws a bar.


@pytest.mark.slow
@needs_llama
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16", "q8_0"])
def test_llama_cpp_gives_the_same_ids_and_greedy_text(adapter, tmp_path, dtype):
    file, (_, tokenizer) = export(adapter, tmp_path, dtype), lorakit.load(adapter, device="cpu")
    text = f"{LEARNED}  it's 42°\n\n{NAMES[0]}x"
    assert json.loads(llama("llama-tokenize", file, "-p", text, "--ids")) == tokenizer(text).input_ids
    greedy = ["-p", "<|endoftext|>hi", "-n", "30", *GREEDY]
    written = llama("llama-completion", file, *greedy).partition(" [end of text]")[0]
    assert written == lorakit.generate(adapter, "hi", temperature=0).texts[0] == LEARNED.removeprefix("hi")


@pytest.mark.parametrize(("dtype", "kind"), [("FP16", "F16"), ("bf16", "BF16"), ("q8_0", "Q8_0")])
def test_rounded_files_report_their_divergence(trained, tmp_path, dtype, kind):
    result = lorakit.merge(trained.output, output=tmp_path, format="gguf", dtype=dtype)
    assert 0 < result.rounding_divergence < 0.01
    kinds = {
        tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors
    }
    assert (kinds["blk.0.ffn_up.weight"], kinds["position_embd.weight"]) == (kind, "F32")


def test_a_whole_model_with_spare_rows_and_its_own_head(save_random_model, tmp_path):
    shape = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 448, "tie_word_embeddings": False}
    model = save_random_model("gpt2", **shape)
    file = gguf.GGUFReader(export(model, tmp_path))
    [head] = (tensor.data for tensor in file.tensors if tensor.name == "output.weight")
    assert torch.equal(torch.tensor(head), weights(model)["lm_head.weight"])
    assert len(set(file.fields["tokenizer.ggml.tokens"].contents())) == 448


@pytest.mark.parametrize(
    ("kind", "shape", "message"),
    [
        ("gpt_neox", {"intermediate_size": 32}, "convert_hf_to_gguf.py"),
        ("gpt2", {"activation_function": "relu"}, "activation"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"n_inner": 40}, "multiple of 32"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(save_random_model, tmp_path, kind, shape, message):
    model = save_random_model(kind, num_hidden_layers=1, hidden_size=32, num_attention_heads=2, **shape)
    with pytest.raises(UserError, match=message):
        export(model, tmp_path / "out", "q8_0")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"layer_types": ["sliding_attention", "full_attention"] * 3}),
        ("gemma3", {"query_pre_attn_scalar": 16}),
        ("gemma3", {"attn_logit_softcapping": 5.0}),
        ("gemma3", {"rope_parameters": GEMMA["rope_parameters"] | {"sliding_attention": rope()}}),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}),
        ("smollm3", {"layer_types": ["sliding_attention"] * 4, "sliding_window": 8}),
        ("lfm2", {"conv_bias": True}),
        ("granite3", {"rope_parameters": rope("dynamic", factor=2.0)}),
        ("granite4", {"layer_types": ["mamba", "attention"], "mamba_n_heads": 2}),
        ("granite4", {"num_local_experts": 2}),
        ("granite4", {"position_embedding_type": "nope"}),
        ("phi3", {"hidden_act": "gelu"}),
    ],
)
def test_a_variant_of_a_family_is_refused_by_its_setting(save_random_model, tmp_path, name, changes):
    with pytest.raises(UserError, match=f"cannot write the {next(iter(changes))} of"):
        export(save_base(save_random_model, name, **changes), tmp_path)


@pytest.mark.parametrize("name", BASES)
def test_a_family_is_read_back_as_it_was(save_random_model, tmp_path, name):
    base = save_base(save_random_model, name)
    assert lorakit.merge(base, output=tmp_path, format="gguf").max_logit_difference < 1e-4
    assert (
        open_gguf(tmp_path, False).tokenizer(TEXT).input_ids
        == AutoTokenizer.from_pretrained(base)(TEXT).input_ids
    )


@pytest.mark.parametrize(("name", "context"), [("phi3", 511), ("phi4", 512)])
def test_the_context_of_phi_ends_where_llama_cpp_would_differ(
    save_random_model, tmp_path, capsys, name, context
):
    file = gguf.GGUFReader(export(save_base(save_random_model, name), tmp_path))
    assert file.fields["phi3.context_length"].contents() == context
    assert f"num_ctx {context}\n" in (tmp_path / "Modelfile").read_text("utf-8")
    assert f"context is {context} tokens" in capsys.readouterr().err


def test_in_q8_0_the_convolution_stays_in_fp32(save_random_model, tmp_path):
    file = gguf.GGUFReader(export(save_base(save_random_model, "lfm2"), tmp_path, "q8_0"))
    kinds = {tensor.name: tensor.tensor_type.name for tensor in file.tensors}
    assert [kinds[f"blk.0.shortconv.{part}.weight"] for part in ("conv", "in_proj")] == ["F32", "Q8_0"]


SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES = {
    "llama": ("llama", {"rope_parameters": rope()}),
    "yarn": ("qwen3", {"rope_parameters": rope("yarn", factor=4.0, original_max_position_embeddings=8192)}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


@pytest.fixture(scope="module", params=[*FAMILIES, "sentencepiece"])
def family(request, save_random_model, tiny_llama):
    if request.param not in FAMILIES:
        return tiny_llama
    kind, settings = FAMILIES[request.param]
    return save_random_model(kind, num_hidden_layers=2, initializer_range=0.2, **SHAPE, **settings)


def test_other_families_are_read_back_as_they_were(family, tmp_path):
    file, (model, tokenizer) = export(family, tmp_path), lorakit.load(family, device="cpu")
    read, text = open_gguf(file.parent, False), "hello wörld, it's 1234\n\n  the end"
    assert read.tokenizer(text).input_ids == tokenizer(text).input_ids
    ids = tokenizer(text, return_tensors="pt").input_ids
    torch.testing.assert_close(read.load(EXACT)(ids).logits, model(ids).logits, rtol=0, atol=1e-4)


@pytest.mark.slow
@needs_llama
def test_llama_cpp_runs_other_families_as_transformers_does(family, tmp_path):
    file, (model, tokenizer) = export(family, tmp_path), lorakit.load(family, device="cpu")
    text = "hello world, the quick brown fox is 1234"
    ids = tokenizer(text, return_tensors="pt").input_ids
    assert json.loads(llama("llama-tokenize", file, "-p", text, "--ids")) == ids[0].tolist()
    greedy = ["-p", text, "-n", "6", "-ctk", "f32", *GREEDY]
    new = model.generate(ids, do_sample=False, max_new_tokens=6)[0, ids.shape[1] :]
    ours, theirs = "".join(map(tokenizer.decode, new)), llama("llama-completion", file, *greedy)
    assert re.sub(r"[^!-~]", "", theirs) == re.sub(r"[^!-~]", "", ours) != ""
