import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.profiler import profile

from lorakit.fast.head import INT8_HEAD
from lorakit.fast.parity import check_parity, sample_rows
from lorakit.fast.patches import patch_names
from lorakit.model.load import build_model, meta_model
from lorakit.model.lora import lora_config
from lorakit.recipe import LoraSection
from tests.families import FAMILIES, LLAMA
from tests.models import EXACT, all_patches, base_spec, lora_spec, needs_int8, random_examples
from tests.runs import python
from tests.training.test_processes import fit_in_two_processes, free_port

IDS = torch.tensor([[1, 2, 3]])


def load(folder, storage):
    return build_model(base_spec(folder), quantize=storage)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what is mapped")
def test_pages_are_given_back_and_read_again(save_random_model):
    folder = save_random_model("gpt2", n_layer=1, n_embd=64, n_head=2, dtype="bfloat16")
    model, expected = load(folder, "streamed"), load(folder, "none")(IDS).logits
    assert model.transformer.h[0].mlp.c_fc.weight.pages is not None
    for _ in range(2):
        torch.testing.assert_close(model(IDS).logits, expected)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_an_adapter_that_changes_its_base_does_so_in_a_streamed_one(tiny_llama, start):
    model = get_peft_model(load(tiny_llama, "streamed"), LoraConfig(init_lora_weights=start))
    for _ in range(2):
        torch.testing.assert_close(model(IDS).logits, load(tiny_llama, "none")(IDS).logits, atol=1e-4, rtol=0)


def edit_weights(folder, change):
    file = f"{folder}/model.safetensors"
    save_file(change({name: x.clone() for name, x in load_file(file).items()}), file, {"format": "pt"})


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("lorakit.model.streamed._PART", 2**12)


@pytest.fixture(scope="module")
def gemma(save_random_model):
    """In bf16 but for its norms, as Qwen3.5 is. The root of its width is no number of 16 bits."""
    shape = FAMILIES["gemma3_text"][0] | {"hidden_size": 40, "vocab_size": 1000}
    folder = save_random_model("gemma3_text", dtype="bfloat16", **shape)
    edit_weights(folder, lambda all_: {n: x if x.dim() > 1 else torch.rand(x.shape) for n, x in all_.items()})
    return folder


def test_a_streamed_model_is_the_fp32_model(gemma, small_parts):
    model, plain, ids = load(gemma, "streamed"), load(gemma, "none"), IDS.repeat(2, 1)
    assert model.lm_head.weight.stored.dtype == torch.bfloat16
    for kept in (0, 1):  # torch multiplies a slice of the states in another way.
        torch.testing.assert_close(*(each(ids, logits_to_keep=kept).logits for each in (model, plain)))
    inputs = torch.randn((1, 3, 40), requires_grad=True)
    losses = (each(inputs_embeds=inputs, labels=IDS).loss for each in (model, plain))
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses))


@needs_int8
def test_int8_rounds_neither_the_embeddings_scale_nor_what_is_saved_in_fp32(gemma):
    model, plain = load(gemma, "int8"), load(gemma, "none")
    assert INT8_HEAD in all_patches(model).names
    torch.testing.assert_close(*(each.get_input_embeddings()(IDS) for each in (model, plain)))
    assert torch.equal(model.model.norm.weight, plain.model.norm.weight)


def test_a_spare_row_that_is_set_in_the_file_stays_set(gemma):
    spec, ids = base_spec(gemma, new_tokens={500: [5, 6], 900: []}), torch.tensor([[500, 7, 900]])
    model, plain = build_model(spec, quantize="streamed"), build_model(spec)
    for _ in range(2):
        torch.testing.assert_close(model(ids).logits, plain(ids).logits, rtol=0, atol=0.05)
    assert not torch.allclose(load(gemma, "streamed")(ids).logits, plain(ids).logits, rtol=0, atol=0.5)


def test_shards_that_the_index_does_not_name_are_not_read(tiny_llama, tmp_path):
    plain = load(tiny_llama, "none")
    plain.save_pretrained(tmp_path, max_shard_size="100KB")
    save_file({"model.norm.weight": torch.zeros(64)}, tmp_path / "model-old.safetensors")
    torch.testing.assert_close(load(str(tmp_path), "streamed")(IDS).logits, plain(IDS).logits)


@needs_int8
@pytest.mark.slow
@pytest.mark.parametrize(("spare_rows", "is_tied"), [(0, True), (8, True), (0, False)])
def test_no_table_is_ever_in_fp32_on_its_way_to_int8(save_random_model, small_parts, spare_rows, is_tied):
    vocabulary, width = 4000, 256
    shape = LLAMA | {"hidden_size": width, "vocab_size": vocabulary, "tie_word_embeddings": is_tied}
    folder = save_random_model("llama", dtype="bfloat16", **shape | {"initializer_range": 0.02})
    # Qwen3's file has its tied matrix twice, and Qwen3.5's has some tensors in fp32.
    twice = lambda all_: {"lm_head.weight": all_["model.embed_tokens.weight"].clone()}  # noqa: E731
    edit_weights(folder, lambda all_: twice(all_) | all_ | {"model.norm.weight": torch.ones(width)})
    spec, added = lora_spec(folder), [vocabulary - spare_rows]
    spec = replace(
        spec, new_tokens={added[0]: [5, 6]}, lora=lora_config(LoraSection(), meta_model(spec), added)
    )
    rows = sample_rows(each["input_ids"] for each in random_examples(vocabulary))
    with profile(profile_memory=True) as profiler:
        speedups = check_parity(spec, [rows], EXACT, "int8", patch_names())
    assert INT8_HEAD in speedups.patches and not speedups.refusal
    mapped = spec.files.weight_files[0].stat().st_size
    sizes = {event.nbytes() for event in profiler.profiler.kineto_results.events()} - {mapped}
    assert 1 <= max(sizes) / (vocabulary * width) < (2 if spare_rows else 2.1)  # One that grows is in fp16.


@needs_int8
def test_an_adapter_that_holds_a_whole_head_loads_on_int8(tiny_llama, tmp_path):
    stock = get_peft_model(load(tiny_llama, "none"), LoraConfig(modules_to_save=["lm_head"]))
    stock.get_output_embeddings().weight.data.mul_(-1)
    stock.save_pretrained(tmp_path)
    logits, expected = (
        PeftModel.from_pretrained(load(tiny_llama, "int8"), tmp_path)(IDS).logits,
        stock(IDS).logits,
    )
    assert (logits - expected).norm() < 0.05 * expected.norm()


IN_EACH_PROCESS = """
import sys, lorakit, torch, transformers

sent, send = [], torch.distributed._broadcast_coalesced
torch.distributed._broadcast_coalesced = lambda *given: sent.extend(given[1]) or send(*given)

class Check(transformers.TrainerCallback):
    def on_step_end(self, *_, model, **parts):
        assert model.get_input_embeddings().weight.pages is not None
        assert len(sent) == sum(param.requires_grad for param in model.parameters())

lorakit.fit(sys.argv[1], train={"max_steps": 1}, callbacks=[Check()])
print("checked")
"""


@needs_int8
@pytest.mark.slow
def test_two_processes_train_on_tables_that_stay_in_their_file(work, tiny):
    recipe = json.loads(work.recipe.read_text()) | {"model": {"name": tiny, "quantize": "int8"}}
    work.recipe.write_text(json.dumps(recipe))
    settings = {"train.max_steps": 2}
    together, said = fit_in_two_processes("torchrun", work, settings)
    assert "base in int8" in said
    assert together["eval_loss"] == pytest.approx(work.fit("alone", **settings).eval_loss, abs=0.01)

    shutil.rmtree(work.output)
    both = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    environments = [both | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    with ThreadPoolExecutor() as pool:
        told = pool.map(lambda env: python("-c", IN_EACH_PROCESS, str(work.recipe), env=env), environments)
        assert all("checked" in said for said in told)
