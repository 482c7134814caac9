import pytest
import torch

from lorakit.errors import UserError
from lorakit.system.hardware import choose_hardware


@pytest.fixture
def pretend(monkeypatch):
    def install(generation=None, **cpu_features):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: generation is not None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu_features)

    return install


@pytest.mark.parametrize(("generation", "precision"), [(6, "fp32"), (7, "fp16"), (8, "bf16")])
def test_a_gpu_gets_the_precision_it_has(pretend, generation, precision):
    pretend(generation)
    hardware = choose_hardware()
    assert (hardware.device.type, hardware.precision, hardware.approximate) == ("cuda", precision, True)
    assert not choose_hardware(precision="fp32").approximate


@pytest.mark.parametrize(("native", "precision"), [(False, "fp32"), (True, "bf16")])
def test_a_cpu_gets_bf16_only_if_it_has_it(pretend, native, precision):
    pretend(avx512_bf16=native)
    assert choose_hardware().precision == precision


@pytest.mark.parametrize("generation", [None, 7])
def test_emulated_bf16_is_refused(pretend, generation):
    pretend(generation)
    with pytest.raises(UserError, match="no fast bf16"):
        choose_hardware(precision="bf16")


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_an_absent_device_is_an_error(pretend, device):
    pretend()
    with pytest.raises(UserError, match=f"{device} was asked for"):
        choose_hardware(device)
