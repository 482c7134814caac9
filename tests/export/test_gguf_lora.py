"""What the adapter's file holds. test_llama_server.py and test_ollama.py run it."""

import shlex
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import lorakit
from lorakit import UserError
from tests.export.bases import save_base


def save_adapter(base, folder, **options):
    torch.manual_seed(0)
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**options))
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return folder / "adapter"


def tensors(file):
    return {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize("name", ["llama3", "granite4"])
def test_the_base_and_the_adapter_add_up_to_the_merged_file(save_random_model, tmp_path, name):
    patterns = {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"q_proj": 3}}
    adapter = save_adapter(save_base(save_random_model, name), tmp_path, use_rslora=True, **patterns)
    result = lorakit.merge(adapter, format="gguf-lora")
    _, _, base, _, _, _, base_folder = shlex.split(result.make_base)
    lorakit.merge(base, format="gguf", output=base_folder)

    folder = Path(result.output)
    named = dict(line.split(" ") for line in (folder / "Modelfile").read_text("utf-8").splitlines()[:2])
    total, lora = tensors(folder / named["FROM"]), tensors(folder / named["ADAPTER"])
    assert gguf.GGUFReader(folder / named["ADAPTER"]).fields["adapter.lora.alpha"].contents() == 0
    for layer in (name.removesuffix(".lora_a") for name in lora if name.endswith(".lora_a")):
        total[layer] += lora[f"{layer}.lora_b"] @ lora[f"{layer}.lora_a"]
    torch.testing.assert_close(
        total, tensors(Path(lorakit.merge(adapter, format="gguf").output, "model.gguf"))
    )
    assert not any(tmp_path.parent.name.encode() in file.read_bytes() for file in folder.iterdir())
    with pytest.raises(UserError, match="Share the adapter"):
        lorakit.share(folder)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"trainable_token_indices": [5]}, "embedding rows"),
        ({"init_lora_weights": "pissa"}, "rewrites its base"),
        ({"modules_to_save": ["norm"]}, "more than LoRA.*norm"),
        ({"target_modules": ["q_proj", "lm_head"]}, "more than LoRA.*lm_head"),
    ],
)
def test_what_llama_cpp_cannot_apply_is_refused(tiny_llama, tmp_path, options, reason):
    with pytest.raises(UserError, match=f"{reason}.*Use --format gguf"):
        lorakit.merge(save_adapter(tiny_llama, tmp_path, **options), format="gguf-lora")


def test_added_tokens_a_whole_model_and_q8_0_are_refused(trained, sorter, tiny):
    for model, dtype, reason in [
        (trained.output, "fp32", "tokens"),
        (tiny, "fp32", "an adapter"),
        (sorter.output, "q8_0", "q8_0"),
    ]:
        with pytest.raises(UserError, match=reason):
            lorakit.merge(model, format="gguf-lora", dtype=dtype)


def test_prompts_that_the_bases_file_would_tokenize_otherwise_are_refused(work, tiny_llama, tmp_path):
    """This base's file adds no start token and no space, as its chat template has none."""
    base = shutil.copytree(tiny_llama, tmp_path / "base")
    (base / "chat_template.jinja").write_text("{% for m in messages %}</s>{{ m.content }}{% endfor %}</s>")
    work.fit(model={"name": str(base)}, train={"max_steps": 1})
    with pytest.raises(UserError, match="otherwise than its base"):
        lorakit.merge(work.output, format="gguf-lora")
