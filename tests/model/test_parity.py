"""Faults are planted on purpose, and the parity check must keep each out of a run."""

import copy
import json

import pytest
import torch

from lorakit import fast
from lorakit.errors import UserError
from lorakit.fast import layers, parity, patch_names
from lorakit.fast.kernels import lora_linear
from lorakit.fast.kernels.compiled import int8_linear
from lorakit.fast.parity import ParityCheck, sample_rows
from lorakit.model import quantize as quantization
from lorakit.model.speedups import choose_speedups
from lorakit.system.hardware import CPU, Hardware
from tests.models import all_patches, lora_model, lora_spec, needs_int8, random_examples
from tests.runs import assert_same_weights

AUTO, AUTO_BF16 = Hardware(CPU, "fp32"), Hardware(CPU, "bf16")
ROWS = sample_rows(each["input_ids"] for each in random_examples(300))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(parity.gc, "collect", lambda: None)  # It takes longer than a tiny model's verdict.


def judge(folder, hardware=AUTO, quantize="none"):
    spec = lora_spec(folder, new_tokens=1, targets=["attn.c_proj"])
    return ParityCheck(spec, [ROWS]).run(hardware, quantize, patch_names())


def dropped(verdict):
    return [name for name in patch_names() if name not in verdict.patches]


def spoil_backward(monkeypatch, function, place, factor):
    right = function.backward

    def wrong(ctx, grad):
        gradients = list(right(ctx, grad))
        gradients[place] = None if gradients[place] is None else gradients[place] * factor
        return tuple(gradients)

    monkeypatch.setattr(function, "backward", staticmethod(wrong))


def spoil_bf16(monkeypatch):
    right = quantization.store_frozen_as

    def wrong(model, dtype):
        right(model, dtype)
        model.transformer.h[0].mlp.c_fc.weight.data.abs_()

    monkeypatch.setattr(quantization, "store_frozen_as", wrong)


FAULTS = {
    "a transposed weight": lambda patch: patch.setattr(layers, "linear_weight", lambda layer: layer.weight),
    "a dropped scale": lambda patch: patch.setattr(
        layers, "lora_linear", lambda *args: lora_linear.lora_linear(*args[:-1], 1.0)
    ),
    "A's gradient a tenth short": lambda patch: spoil_backward(patch, lora_linear._LoraLinear, 3, 0.9),
}


@pytest.mark.parametrize("hardware", [AUTO, AUTO_BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_patch_is_dropped_and_no_other(tiny, monkeypatch, fault, hardware):
    FAULTS[fault](monkeypatch)
    verdict = judge(tiny, hardware)
    assert (dropped(verdict), verdict.precision) == (["fused LoRA"], hardware.precision)
    assert "Not using fused LoRA" in verdict.notices[0]


@needs_int8
def test_a_faulty_int8_lora_falls_back_on_pefts(tiny, monkeypatch):
    assert not dropped(judge(tiny, AUTO, "int8"))
    spoil_backward(monkeypatch, int8_linear._Layers, 2, 0.5)
    verdict = judge(tiny, AUTO, "int8")
    assert (dropped(verdict), verdict.refusal) == (["fused LoRA"], "")


@needs_int8
@pytest.mark.parametrize("fault", ["transposed", "backward"])
def test_a_faulty_int8_layer_is_refused(tiny, monkeypatch, fault):
    if fault == "backward":
        spoil_backward(monkeypatch, int8_linear._Layers, 0, 2)
    else:
        right = int8_linear.Int8Matrix
        monkeypatch.setattr(
            int8_linear, "Int8Matrix", lambda w, b: right(w.T if len(w) == len(w.T) else w, b)
        )
    assert judge(tiny, AUTO, "int8").refusal.endswith("Use model.quantize: none.")


def test_patches_that_pass_alone_are_not_used_together_if_that_fails(tiny, monkeypatch):
    def first(model):
        return [(model.config, "n_inner", 1)]

    def second(model):
        norm = model.transformer.ln_f
        plain = norm.forward
        return [(norm, "forward", lambda x: plain(x) * (2 if model.config.n_inner == 1 else 1))]

    monkeypatch.setitem(fast.EXACT_PATCHES, "second", second)
    assert not dropped(judge(tiny))
    monkeypatch.setitem(fast.EXACT_PATCHES, "first", first)
    assert dropped(judge(tiny)) == ["first"]


def test_measuring_leaves_weights_gradients_and_the_random_state_alone(tiny):
    model = lora_model(tiny, new_tokens=1)
    weights, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    parity.measure(all_patches(model), ROWS)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(each.grad is None for each in model.parameters())


def test_auto_steps_down_and_says_so_and_a_named_precision_stops(work, monkeypatch, capsys):
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    spoil_bf16(monkeypatch)
    with pytest.raises(UserError, match=r"bf16 does not suit this model.*Use train\.precision: fp32"):
        work.fit(train={"precision": "bf16"})
    work.fit(train={"precision": "auto", "max_steps": 1})
    plan = " ".join(capsys.readouterr().err.split())
    assert "Using fp32, as bf16 does not suit this model" in plan
    assert "precision fp32" in plan and "approximations sparse head gradient; against fp32" in plan


def test_a_verdict_is_remembered_and_changes_no_result(work, monkeypatch):
    work.fit("first")
    monkeypatch.setattr(ParityCheck, "run", lambda *_: 1 / 0)
    work.fit("second")
    assert_same_weights(work.folder / "first", work.folder / "second")
    with pytest.raises(ZeroDivisionError):
        work.fit("third", lora={"variant": "dora"})


@needs_int8
def test_what_the_fallback_passed_is_not_taken_for_the_kernels(tiny, monkeypatch):
    spec, sample = lora_spec(tiny), [row.tolist() for row in ROWS]
    spoil_backward(monkeypatch, int8_linear._Layers, 0, 2)
    with monkeypatch.context() as broken:
        broken.setattr("lorakit.fast.kernels.self_check.int8_obstacle", lambda: "no compiler today")
        assert not choose_speedups(spec, sample, "fp32", "int8").refusal
    with pytest.raises(UserError, match="int8 does not suit this model"):
        choose_speedups(spec, sample, "fp32", "int8")


def test_a_run_resumes_with_the_arithmetic_that_it_began_with(work, monkeypatch):
    with monkeypatch.context() as faulty:
        FAULTS["a dropped scale"](faulty)
        faulty.setattr("lorakit.system.hardware._native_precisions", lambda _: ["fp32"])
        work.fit(train={"precision": "auto", "max_steps": 1})
    # Now the machine has bf16, and nothing is wrong with the patch.
    monkeypatch.setattr("lorakit.system.hardware._native_precisions", lambda _: ["bf16", "fp32"])
    work.fit(train={"precision": "auto", "max_steps": 2})
    [ended] = (json.loads(each.read_bytes()) for each in work.output.glob("run/*-2/run_state.json"))
    assert "fused LoRA" not in ended["arithmetic"]["patches"]
    assert ended["arithmetic"]["precision"] == "fp32"


@pytest.mark.parametrize(
    ("harmed", "precision", "judged"),
    [([], "bf16", 1), ([0, 2], "bf16", 5), ([0, 1, 2], "fp32", 3), ([0, 2, 4], "fp32", 5)],
)
def test_if_the_first_sample_fails_the_majority_decides(tiny, monkeypatch, harmed, precision, judged):
    samples = [sample_rows(each["input_ids"] for each in random_examples(300, seed=n)) for n in range(5)]
    seen, right = set(), parity.measure

    def measure(patches, rows):
        number = [id(each) for each in samples].index(id(rows))
        seen.add(number)
        found, is_off = right(patches, rows), number in harmed and patches.hardware.precision == "bf16"
        return found._replace(gradients={name: each * (1 + is_off) for name, each in found.gradients.items()})

    monkeypatch.setattr(parity, "measure", measure)
    check = ParityCheck(lora_spec(tiny), samples)
    assert (check.run(AUTO_BF16, "none", []).precision, len(seen)) == (precision, judged)
