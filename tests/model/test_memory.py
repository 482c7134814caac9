import gc
import weakref
from functools import partial

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import lorakit
from lorakit.commands.preview import print_examples
from lorakit.fast.patches import patch_names
from lorakit.inference.engine import Engine
from lorakit.model import PACKING, kernel_obstacle
from lorakit.model.load import meta_model
from lorakit.model.lora import lora_config
from lorakit.model.memory import MemoryEstimate
from lorakit.recipe import LoraSection
from lorakit.system import hardware
from lorakit.system.hardware import Hardware
from tests.families import FAMILIES
from tests.models import (
    EXACT,
    all_patches,
    base_spec,
    lora_model,
    needs_int8,
    patched_loss_and_gradients,
    random_examples,
)

MIB = 2**20
VERSION_1 = {
    "self": "4:memory:/job\n1:cpu,cpuacct:/job",
    "memory/job/memory.limit_in_bytes": 300 * MIB,
    "memory/job/memory.usage_in_bytes": 200 * MIB,
    "memory/job/memory.stat": f"total_inactive_file {100 * MIB}",
    "cpu,cpuacct/job/cpu.cfs_quota_us": 450000,
    "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
}
VERSION_2 = {
    "self": "0::/pod/job",
    "pod/job/memory.max": "max",
    "pod/job/memory.current": 1,
    "pod/job/cpu.max": "max 100000",
    "pod/memory.max": 300 * MIB,
    "pod/memory.current": 200 * MIB,
    "pod/memory.stat": f"inactive_file {100 * MIB}",
    "pod/cpu.max": "450000 100000",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_container_is_shared_among_its_processes(tmp_path, monkeypatch, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    free = hardware.available_memory(EXACT.device) - psutil.Process().memory_info().rss
    assert free == pytest.approx(100 * MIB, abs=5 * MIB)

    chosen = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    hardware.limit_threads()
    monkeypatch.delenv("OMP_NUM_THREADS")
    hardware.limit_threads()
    assert chosen == [2]


def test_every_saving_lowers_the_estimate():
    with torch.device("meta"):
        large = GPT2LMHeadModel(GPT2Config(n_layer=36, n_embd=1280, n_head=20))

    def estimate(hardware=EXACT, quantize="none", train_all=False, tokens=512, checkpointing=False):
        lora = None if train_all else lora_config(LoraSection(), large, [])
        return MemoryEstimate(large, hardware, quantize, lora, patch_names(), 256).peak(tokens, checkpointing)

    assert estimate(train_all=True) > estimate()
    assert kernel_obstacle("int8", EXACT.device, None) or estimate() > estimate(quantize="int8")
    on_gpu = partial(estimate, hardware=Hardware(torch.device("cuda"), "bf16"))
    assert on_gpu() > on_gpu(quantize="int8") > on_gpu(quantize="nf4")
    assert estimate() > estimate(tokens=256) > estimate(checkpointing=True)


@pytest.mark.parametrize(
    ("device", "precision", "key_heads", "patches", "is_quadratic"),
    [
        ("mps", "fp32", 8, [PACKING], True),
        ("cuda", "fp16", 2, [], True),  # As on a T4.
        ("cuda", "fp16", 2, [PACKING], False),
        ("cuda", "fp16", 8, [], False),
        ("cuda", "bf16", 2, [], False),
    ],
)
def test_attention_is_quadratic_where_torch_has_no_lean_kernel(
    device, precision, key_heads, patches, is_quadratic
):
    with torch.device("meta"):
        shape = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": key_heads}
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **shape))
    estimate = partial(
        MemoryEstimate, model, Hardware(torch.device(device), precision), "none", None, patches
    )
    assert (estimate(4096).peak(4096, False) > estimate(64).peak(4096, False)) == is_quadratic


class LiveTensors(TorchDispatchMode):
    """Counts the bytes of the tensors that are made within it, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        def storages(tree):
            tensors = (each for each in tree_leaves(tree) if torch.is_tensor(each) and not each.is_mkldnn)
            return {id(storage): storage for storage in (each.untyped_storage() for each in tensors)}

        result = operator(*args, **(kwargs or {}))
        given = storages((args, kwargs))
        for key, storage in storages(result).items():
            if key not in given and key not in self.live:
                self.live[key] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, key)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("gpt2", {}, {}),
        ("gpt2", {}, {"variant": "dora"}),
        ("gpt2", {}, {"dropout": 0.1}),
        ("gpt2", {}, {"quantize": "nf4"}),
        pytest.param("gpt2", {}, {"quantize": "int8", "variant": "dora"}, marks=needs_int8),
        ("gpt_neo", {"num_attention_heads": 8, "attention_types": [[["local"], 2]]}, {}),
        ("gemma2", {"vocab_size": 4000}, {}),
        ("granite", {"vocab_size": 4000}, {"new_tokens": 1}),
        ("phi", {"vocab_size": 4000}, {}),
        ("mixtral", {}, {}),
        (
            "falcon_h1",
            {"mamba_n_heads": 16, "mamba_d_head": 2, "mamba_d_state": 64, "mamba_chunk_size": 256},
            {},
        ),
        (
            "qwen3_5",
            {"text_config": FAMILIES["qwen3_5"][0]["text_config"] | {"linear_key_head_dim": 128}},
            {},
        ),
        pytest.param("mamba", {"state_size": 16}, {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_estimate_covers_the_tensors_of_a_step(save_random_model, family, shape, settings):
    folder = save_random_model(family, **FAMILIES[family][0] | {"num_hidden_layers": 2} | shape)
    model, length = lora_model(folder, **settings), 32 if family == "mamba" else 128
    patches, examples = all_patches(model), random_examples(300, lengths=[length] * 3)
    for example in examples:
        example["loss_mask"][:] = True
    with LiveTensors() as tensors:
        patched_loss_and_gradients(model.train(), patches, examples)
    layers, quantize = meta_model(base_spec(folder)), settings.get("quantize", "none")
    estimate = MemoryEstimate(layers, EXACT, quantize, model.active_peft_config, patches.names, length)
    assert 0.8 < estimate.passing(3 * length, checkpointing=False) / tensors.peak < 2.1


def test_the_estimate_covers_capped_attention_as_a_gpu_runs_it(save_random_model, monkeypatch):
    monkeypatch.setattr("lorakit.fast.ops.float_obstacle", lambda: "a GPU has no kernels")
    folder = save_random_model("gemma2", **FAMILIES["gemma2"][0] | {"num_hidden_layers": 2})
    patches = all_patches(model := lora_model(folder))
    with LiveTensors() as tensors:
        patched_loss_and_gradients(model.train(), patches, random_examples(300, lengths=[512] * 2))
    gpu, lora = Hardware(torch.device("cuda"), "fp32"), model.active_peft_config
    estimate = MemoryEstimate(meta_model(base_spec(folder)), gpu, "none", lora, patches.names, 512)
    assert 0.9 < estimate.passing(1024, checkpointing=False) / tensors.peak < 1.25


def test_a_run_is_sized_by_the_paths_that_it_gets(save_random_model, work, monkeypatch):
    def estimate():
        base = save_random_model("llama", **FAMILIES["llama"][0] | {"vocab_size": 30_000})
        return work.fit(model={"name": base}, dry_run=True).estimated_memory_mb

    monkeypatch.setattr("lorakit.model.memory.held_memory", lambda _: 0)
    fused = estimate()
    monkeypatch.setenv("LORAKIT_CACHE", str(work.folder / "another cache"))
    monkeypatch.setattr("lorakit.fast.head._scale_and_cap", lambda _: None)
    assert estimate() > fused + 10


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="the system lists no mapped files")
@pytest.mark.parametrize("run", ["trained", "sorter"])
def test_a_finished_command_maps_no_tokens_so_windows_can_delete_them(run, request, tmp_path, monkeypatch):
    recipe = request.getfixturevalue(run).recipe
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "cache"))

    def mapped():
        return [part.path for part in psutil.Process().memory_maps() if tmp_path.name in part.path]

    gc.disable()
    try:
        lorakit.fit(recipe, output=tmp_path / "out", train={"max_steps": 2})
        assert mapped() == []
        lorakit.evaluate(tmp_path / "out")
        lorakit.preview(recipe)
        print_examples(recipe)
        assert mapped() == []
    finally:
        gc.enable()


def test_scoring_gets_a_cache_within_what_training_took(sorter, tmp_path, monkeypatch):
    sizes, start = [], Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda *given: sizes.append(given[2]) or start(*given))
    monkeypatch.setattr("lorakit.training.finish.peak_memory", lambda _: 1000 * MIB)
    monkeypatch.setattr("lorakit.training.finish.held_memory", lambda _: 700 * MIB)
    lorakit.fit(sorter.recipe, output=tmp_path, train={"max_steps": 2})
    assert sizes == [150 * MIB] * 3  # For the model, for the wrong labels and for the base.
