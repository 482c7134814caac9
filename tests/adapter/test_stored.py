import json
import os
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import lorakit
from lorakit import UserError
from lorakit.adapter.open import open_named
from tests.runs import weights


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained.output, tmp_path / "adapter", ignore=shutil.ignore_patterns("run"))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))


@pytest.mark.parametrize(
    "name", ["adapter_model.safetensors", "adapter_config.json", "lorakit.json", "tokenizer.json"]
)
def test_a_truncated_file_is_named(adapter, name):
    os.truncate(adapter / name, (adapter / name).stat().st_size - 9)
    with pytest.raises(UserError, match=f"{name.removesuffix('.json')}.*cut short"):
        lorakit.load(adapter)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("lorakit.json", {"format_version": 99}, "Upgrade lorakit"),
        ("lorakit.json", {"template": []}, "lorakit.json.*manifest"),
        ("lorakit.json", {"max_length": "long"}, "lorakit.json.*manifest"),
        ("adapter_config.json", {"r": 4}, "does not fit"),
        ("adapter_config.json", {"target_modules": ["c_attn"]}, "no counterpart"),
        ("adapter_config.json", {"peft_type": "IA3"}, "plain LoRA"),
        ("adapter_config.json", {"megatron_config": {"a": 1}, "megatron_core": "this"}, "plain LoRA"),
        ("adapter_config.json", {"base_model_name_or_path": "/no/such/base"}, "cannot get the base model"),
    ],
)
def test_settings_that_cannot_be_right_are_refused(adapter, file, changes, message):
    edit(adapter / file, **changes)
    with pytest.raises(UserError, match=message):
        lorakit.load(adapter)


def test_a_base_of_the_same_shape_but_other_weights_is_refused(adapter, save_random_model, tiny, tmp_path):
    other = save_random_model("gpt2", n_layer=2, n_embd=64, n_head=2, n_positions=128)
    edit(adapter / "adapter_config.json", base_model_name_or_path=other)
    with pytest.raises(UserError, match="its weights are not those"):
        lorakit.load(adapter)
    AutoModelForCausalLM.from_pretrained(tiny).save_pretrained(tmp_path / "copy", max_shard_size="100KB")
    edit(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "copy"))
    assert lorakit.load(adapter)[0].name_or_path == str(tmp_path / "copy")


def test_missing_token_rows_are_refused(adapter):
    kept = {name: tensor.clone() for name, tensor in weights(adapter).items() if "tokens" not in name}
    save_file(kept, adapter / "adapter_model.safetensors")
    with pytest.raises(UserError, match="does not fit"):
        lorakit.load(adapter)


def test_a_missing_tokenizer_is_refused(adapter):
    for file in adapter.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="lacks the token"):
        lorakit.load(adapter)


def test_pickles_are_not_opened_unasked(adapter, tiny, tmp_path, work):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(UserError, match="pickle"):
        lorakit.load(adapter)
    old = shutil.copytree(tiny, tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(weights(tiny), old / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"pickle.*model\.trust_remote_code"):
        work.fit(model={"name": old})
    work.fit(model={"name": old, "trust_remote_code": True})
    for command, folder in (
        (lorakit.load, old),
        (lorakit.evaluate, work.output),
        (lorakit.merge, work.output),
    ):
        with pytest.raises(UserError, match=r"pickle.*--trust_remote_code"):
            command(folder)
    assert lorakit.merge(work.output, trust_remote_code=True).max_logit_difference < 1e-4


def test_a_models_own_code_is_not_run_unasked(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "custom")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(folder / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(UserError, match="--trust_remote_code"):
        lorakit.load(folder)
    assert not (tmp_path / "ran").exists()


def test_a_manifest_cannot_make_overwrite_delete_elsewhere(adapter, work):
    outside = work.folder / "precious.txt"
    outside.write_text("mine")
    listed = json.loads((adapter / "lorakit.json").read_bytes())["files"]
    edit(adapter / "lorakit.json", files=[*listed, "../precious.txt", str(outside)])
    work.fit(adapter, overwrite=True)
    assert outside.read_text() == "mine"


def test_an_adapter_from_plain_peft_loads_evaluates_and_merges(tiny, work):
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=True)
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), config).eval()
    theirs.save_pretrained(work.output)
    ids = torch.tensor([[5, 6, 7]])
    merged, _ = lorakit.load(lorakit.merge(work.output).output, device="cpu")
    torch.testing.assert_close(merged(ids).logits, theirs(ids).logits, rtol=0, atol=1e-4)
    result = lorakit.evaluate(work.output, work.data)
    assert result.perplexity != pytest.approx(result.base_perplexity)
    texts = [
        lorakit.generate(each, "hi", temperature=0, max_new_tokens=9).texts
        for each in (work.output, f"{work.output}-merged", tiny)
    ]
    assert texts[0] == texts[1] != texts[2]


def test_tokens_that_plain_peft_added_are_recognised_in_prompts(tiny, tokenizer, tmp_path):
    tokenizer.add_special_tokens({"extra_special_tokens": ["<Ann>"]})
    base, ann = AutoModelForCausalLM.from_pretrained(tiny), len(tokenizer) - 1
    base.resize_token_embeddings(len(tokenizer))
    config = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, trainable_token_indices=[ann])
    get_peft_model(base, config).save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    tokenizer.save_pretrained(tmp_path / "theirs")
    for folder in (tmp_path / "theirs", lorakit.merge(tmp_path / "theirs").output):
        assert open_named(folder, False).template.prompts(["<Ann>"])[0].ids == [ann]


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_with_whole_embeddings_is_not_trained_further_without_them(tiny, work):
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), LoraConfig(task_type="CAUSAL_LM"))
    theirs.save_pretrained(work.folder / "theirs", save_embedding_layers=True)
    with pytest.raises(UserError, match=r"whole layers.*lorakit merge"):
        work.fit(model={"name": work.folder / "theirs"})
