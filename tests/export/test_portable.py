"""What transformers 4.57 needs of a folder. It runs too, if LORAKIT_TRANSFORMERS_4 says where it is."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

import lorakit
from lorakit.adapter.portable import respell_config
from lorakit.data.tokenizer import SafeTokenizer
from tests.export.bases import BASES, GEMMA, LLAMA3, LONGROPE, PHI4, TEXT, rope, save_base
from tests.export.test_gguf_lora import save_adapter
from tests.runs import NAMES, python

LINEAR = {
    "rope_theta": 50,
    "rope_scaling": {"rope_type": "linear", "factor": 8},
    "rope_local_base_freq": 10_000,
}
FACTORS = {key: LONGROPE[key] for key in ("short_factor", "long_factor")}


@pytest.mark.parametrize(
    ("kind", "settings", "older"),
    [
        ("qwen3", {"rope_parameters": rope()}, {"rope_theta": 50}),
        (
            "llama",
            {"rope_parameters": LLAMA3},
            {"rope_scaling": {k: LLAMA3[k] for k in LLAMA3 if k != "rope_theta"}},
        ),
        ("gemma3_text", GEMMA, LINEAR),
        ("gemma3", {"text_config": GEMMA}, LINEAR),
        (
            "phi3",
            PHI4 | {"hidden_size": 512},
            {"partial_rotary_factor": 0.75, "rope_scaling": {"type": "longrope", **FACTORS}},
        ),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 50}, {"rotary_pct": 0.5, "rotary_emb_base": 50}),
        (
            "granitemoehybrid",
            {"num_hidden_layers": 1, "layer_types": ["attention"]},
            {"layer_types": ["attention"]},
        ),
        ("qwen3_5_text", {"mtp_num_hidden_layers": 1}, {"mtp_num_hidden_layers": 0}),
    ],
)
def test_a_config_has_the_older_names_and_means_the_same(tmp_path, kind, settings, older):
    config = AutoConfig.for_model(kind, **json.loads(json.dumps(settings)))
    config.save_pretrained(tmp_path)
    respell_config(tmp_path)
    written = json.loads((tmp_path / "config.json").read_bytes())
    assert older.items() <= written.get("text_config", written).items()
    read = AutoConfig.from_pretrained(tmp_path).get_text_config().rope_parameters
    assert {key: read[key] for key in read if key != "type"} == config.get_text_config().rope_parameters


@pytest.mark.parametrize("name", ["gemma3", "phi3"])
def test_a_merged_folder_has_the_older_settings_and_the_same_tokenizer(save_random_model, tmp_path, name):
    base = Path(save_base(save_random_model, name))
    (base / "tokenizer.model").write_bytes(b"pieces")
    merged = Path(lorakit.merge(save_adapter(base, tmp_path)).output)
    assert json.loads((merged / "config.json").read_bytes())["rope_theta"] == 50
    assert (merged / "tokenizer.model").read_bytes() == b"pieces" and not (merged / "Modelfile").exists()
    before, after = map(AutoTokenizer.from_pretrained, (base, merged))
    assert SafeTokenizer(after).identity == SafeTokenizer(before).identity
    assert after.padding_side == before.padding_side
    added = json.loads((merged / "tokenizer_config.json").read_bytes())["added_tokens_decoder"]
    assert {token["content"]: int(id_) for id_, token in added.items()} == before.get_added_vocab()


def test_an_adapters_tokenizer_has_the_older_settings(trained):
    settings = json.loads((trained.output / "tokenizer_config.json").read_bytes())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["model_input_names"] == ["input_ids", "attention_mask"]


def test_a_list_of_special_tokens_has_its_older_name(work, tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    AutoTokenizer.from_pretrained(base, extra_special_tokens=["<a>"]).save_pretrained(base)
    work.fit(model={"name": str(base)}, train={"max_steps": 1})
    settings = json.loads((work.output / "tokenizer_config.json").read_bytes())
    assert settings["additional_special_tokens"] == ["<a>"] and "extra_special_tokens" not in settings
    assert "<a>" in AutoTokenizer.from_pretrained(work.output).all_special_tokens


IN_4_57 = """
import sys, torch, transformers
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

assert transformers.__version__.startswith("4.57")
text, adapter, *merged = sys.argv[1:]
for folder in (adapter, *merged):
    inputs = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    model = (AutoPeftModelForCausalLM if folder == adapter else AutoModelForCausalLM).from_pretrained(folder)
    model.generate(**inputs, max_new_tokens=1)
    torch.save((inputs.input_ids, model(**inputs).logits.detach()), folder + ".pt")
"""


@pytest.mark.slow
@pytest.mark.skipif("LORAKIT_TRANSFORMERS_4" not in os.environ, reason="transformers 4.57 is not installed")
def test_transformers_4_57_gives_the_same_ids_and_logits(trained, tuned, tmp_path):
    folders = [shutil.copytree(trained.output, tmp_path / "adapter")]
    folders += [lorakit.merge(tuned(name).adapter, output=tmp_path / name).output for name in BASES]
    text, env = TEXT + NAMES[1], os.environ | {"PYTHONPATH": os.environ["LORAKIT_TRANSFORMERS_4"]}
    python("-c", IN_4_57, text, *folders, env=env)
    for folder in folders:
        (ids, logits), (model, tokenizer) = torch.load(f"{folder}.pt"), lorakit.load(folder, device="cpu")
        assert ids[0].tolist() == tokenizer(text).input_ids, folder
        assert (logits - model(ids).logits).abs().max() < 1e-3, folder
