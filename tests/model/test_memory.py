from functools import partial

import psutil
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from lorakit.model.memory import estimate_peak
from lorakit.model.quantize import IntegerKernel
from lorakit.system import memory
from lorakit.system.hardware import Hardware
from tests.models import EXACT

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
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    free = memory.available_memory(EXACT) - psutil.Process().memory_info().rss
    assert free == pytest.approx(100 * MIB, abs=5 * MIB)

    chosen = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    memory.limit_threads()
    monkeypatch.delenv("OMP_NUM_THREADS")
    memory.limit_threads()
    assert chosen == [2]


def test_every_saving_lowers_the_estimate():
    with torch.device("meta"):
        large = GPT2LMHeadModel(GPT2Config(n_layer=36, n_embd=1280, n_head=20))
    usual = {"trainable_parameters": 6_000_000, "train_all": False, "tokens": 512, "checkpointing": False}
    estimate = partial(estimate_peak, large, hardware=EXACT, quantize="none", **usual)
    full = estimate(train_all=True, trainable_parameters=large.num_parameters())
    assert full > estimate()
    assert IntegerKernel().obstacle("int8", EXACT) or estimate() > estimate(quantize="int8")
    on_gpu = partial(estimate, hardware=Hardware(torch.device("cuda"), "bf16"))
    assert on_gpu() > on_gpu(quantize="int8") > on_gpu(quantize="nf4")
    assert estimate() > estimate(tokens=256) > estimate(checkpointing=True)
