import subprocess
from types import SimpleNamespace

import psutil
import pytest
import torch

import lorakit
from lorakit.errors import UserError
from lorakit.fast import race
from lorakit.model.load import choose_device
from lorakit.system import cards
from lorakit.system import hardware as machine
from lorakit.system.hardware import available_memory, choose_hardware, gpu_obstacle

CU126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CARDS = [
    # The card, its compute capability, its precision, and the builds that have code for it.
    ("Tesla K80", (3, 7), None, []),
    ("GTX 970", (5, 2), "fp32", [CU126]),
    ("GTX 1080", (6, 1), "fp32", [CU126]),
    ("V100", (7, 0), "fp16", [CU126]),
    ("T4", (7, 5), "fp16", [CU126, CU130]),
    ("RTX 3060", (8, 6), "bf16", [CU126, CU130]),
    ("RTX 4090", (8, 9), "bf16", [CU126, CU130]),
    ("H100", (9, 0), "bf16", [CU126, CU130]),
    ("RTX 5070", (12, 0), "bf16", [CU130]),
]


@pytest.fixture
def pretend(monkeypatch):
    def install(name=None, capability=(0, 0), built_for=(), smi="", mps=False, **cpu_features):
        card = SimpleNamespace(name=name, major=capability[0], minor=capability[1], gcnArchName=name)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(name))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
        monkeypatch.setattr(torch.version, "hip", "7.0" if str(name).startswith("gfx") else None)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        driver = {"run": lambda *_, **__: SimpleNamespace(stdout=smi)}
        monkeypatch.setattr(cards, "subprocess", SimpleNamespace(**vars(subprocess) | driver))
        monkeypatch.setattr("lorakit.system.hardware.shutil", SimpleNamespace(which=lambda _: smi))
        if cpu_features:
            monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu_features)

    return install


@pytest.mark.parametrize(("name", "capability", "precision", "builds"), CARDS, ids=[row[0] for row in CARDS])
@pytest.mark.parametrize("build", [CU126, CU130], ids=["cu126", "cu130"])
def test_a_card_is_taken_only_if_torch_has_code_for_it(
    pretend, name, capability, precision, builds, build, caplog
):
    pretend(name, capability, build)
    caplog.set_level("INFO", "lorakit")
    hardware, said = choose_hardware(choose_device("auto").type), caplog.messages
    if build in builds:
        assert (hardware.device.type, hardware.precision, said) == ("cuda", precision, [])
        return
    remedy = "No build" if not builds else "whl/cu126" if builds == [CU126] else "whl/cu130"
    assert hardware.device.type == "cpu"
    assert f"no code for the {name}" in said[0] and remedy in said[0]
    with pytest.raises(UserError, match=remedy):
        choose_hardware("cuda")


@pytest.mark.parametrize(
    ("name", "precision"),
    [("gfx1010", None), ("gfx1030", "fp16"), ("gfx1100", "bf16"), ("gfx90a:xnack-", "bf16")],
)
def test_an_amd_card_goes_by_its_name(pretend, name, precision):
    pretend(name, (10, 3), ["gfx90a", "gfx1030", "gfx1100"])
    hardware = choose_hardware()
    assert (hardware.precision if hardware.device.type == "cuda" else None) == precision


@pytest.mark.parametrize(
    ("smi", "advice"),
    [
        ("NVIDIA GeForce RTX 3060, 8.6, 581.29\n", "Run: .* torch --index-url .*cu130$"),
        ("NVIDIA GeForce RTX 3060, 8.6, 552.22\n", "Run: .*cu126$"),
        ("NVIDIA GeForce GTX 1060 6GB, 6.1, 581.29\n", 'Run: .*"torch<2.15".*cu126$'),
        ("NVIDIA GeForce RTX 5070, 12.0, 572.83\n", "driver to 580 .*cu130$"),
    ],
)
def test_a_card_that_torch_cannot_see_gets_its_command(pretend, smi, advice, monkeypatch):
    pretend(smi=smi)
    with pytest.raises(UserError, match=advice):
        choose_hardware("cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_obstacle() is None


def test_fit_and_doctor_give_the_same_advice(pretend, work, capsys):
    pretend(smi="NVIDIA GeForce GTX 1060 6GB, 6.1, 581.29\n")
    found = lorakit.doctor()
    assert (found.gpus, found.device) == (["NVIDIA GeForce GTX 1060 6GB"], "cpu")
    work.fit(train={"device": "auto"}, dry_run=True)
    assert found.problems[0] in " ".join(capsys.readouterr().err.split())


def test_doctor_names_what_keeps_the_kernels_from_running(pretend, monkeypatch):
    pretend()
    monkeypatch.setattr("lorakit.fast.ops.int8_obstacle", lambda: "LLVM is broken")
    [problem] = lorakit.doctor().problems
    assert "LLVM is broken" in problem and "pip install" in problem


def test_a_card_gets_no_attention_that_plans_for_each_shape(pretend):
    machine._set_up.cache_clear()
    torch.backends.cuda.enable_cudnn_sdp(True)
    pretend("H100", (9, 0), CU130)
    choose_device("cpu")
    assert torch.backends.cuda.cudnn_sdp_enabled()
    choose_device("auto")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_card_gets_no_product_that_needs_a_c_compiler(pretend):
    """torch registers its own only where Triton is installed, so the test registers one in the same way."""
    registry = pytest.importorskip("torch._native.registry")
    machine._set_up.cache_clear()
    registry.register_op_override("triton", "aten", "bmm", "CUDA", lambda *_: False, torch.bmm)
    override = registry._graphs["bmm", "CUDA"][-1]
    assert override.active
    pretend("RTX 4090", (8, 9), CU130)
    choose_device("auto")
    assert not override.active


@pytest.mark.parametrize(("free", "offered"), [(2, 3), (15, 12)])
def test_a_mac_offers_only_the_memory_that_others_leave(monkeypatch, free, offered):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 12)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 1)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free))
    assert available_memory(torch.device("mps")) == offered


@pytest.mark.parametrize("faster", ["cpu", "mps"])
def test_a_mac_takes_the_faster_device_and_keeps_to_it(pretend, faster, monkeypatch, tmp_path, caplog):
    pretend(mps=True)
    caplog.set_level("INFO", "lorakit")
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path))
    for seconds in (lambda device, _: 1 + (device != faster), lambda device, _: 1 + (device == faster)):
        monkeypatch.setattr(race, "layer_seconds", seconds)
        assert choose_device("auto", "int8").type == faster
    assert ("Using the CPU" in caplog.text) == (faster == "cpu")
    assert choose_device("mps", "int8").type == "mps"


@pytest.mark.parametrize("in_int8", [False, True])
def test_the_timing_runs_on_the_cpu(in_int8):
    assert race.layer_seconds("cpu", in_int8) > 0


@pytest.mark.parametrize(("native", "precision"), [(False, "fp32"), (True, "bf16")])
def test_a_cpu_gets_bf16_only_if_it_has_it(pretend, native, precision):
    pretend(avx512_bf16=native)
    assert choose_hardware().precision == precision


@pytest.mark.parametrize("card", [(), ("T4", (7, 5), CU130)])
def test_emulated_bf16_is_refused(pretend, card):
    pretend(*card, avx512_bf16=False)
    with pytest.raises(UserError, match="no fast bf16"):
        choose_hardware(precision="bf16")


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_an_absent_device_is_an_error(pretend, device):
    pretend()
    with pytest.raises(UserError, match=f"{device} was asked for"):
        choose_hardware(device)
