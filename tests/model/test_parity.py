"""Faults are planted on purpose, and the parity check must keep each out of a run."""

import copy
import json
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from lorakit.errors import RunError, UserError
from lorakit.fast import int8_linear, ops, parity, patches
from lorakit.fast.parity import check_parity, sample_rows
from lorakit.fast.patches import patch_names
from lorakit.model import quantize as quantization
from lorakit.model.embeddings import split_rows
from lorakit.model.load import build_model
from lorakit.system.hardware import CPU, Hardware
from tests.families import LLAMA
from tests.models import all_patches, lora_model, lora_spec, needs_int8, random_examples
from tests.runs import assert_same_weights, lines

AUTO, AUTO_BF16 = Hardware(CPU, "fp32"), Hardware(CPU, "bf16")
ROWS = sample_rows(each["input_ids"] for each in random_examples(300))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(parity, "let_go", lambda: None)  # It takes longer than a tiny model's check.


def check(folder, hardware=AUTO, quantize="none"):
    spec = lora_spec(folder, new_tokens=1, targets=["attn.c_proj"])
    return check_parity(spec, [ROWS], hardware, quantize, patch_names())


def dropped(speedups):
    return [name for name in patch_names() if re.search(f"{name}[,:]", "".join(speedups.notices))]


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
    "a transposed weight": lambda patch: patch.setattr(patches, "linear_weight", lambda layer: layer.weight),
    "a dropped scale": lambda patch: patch.setattr(
        patches, "lora_linear", lambda *args: ops.lora_linear(*args[:-1], 1.0)
    ),
    "A's gradient a tenth short": lambda patch: spoil_backward(patch, ops._LoraLinear, 3, 0.9),
}


@pytest.mark.parametrize("hardware", [AUTO, AUTO_BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_patch_is_dropped_and_no_other(tiny, monkeypatch, fault, hardware):
    FAULTS[fault](monkeypatch)
    speedups = check(tiny, hardware)
    assert (dropped(speedups), speedups.precision) == (["fused LoRA"], hardware.precision)
    assert "fused LoRA" not in speedups.patches and "packing" in speedups.patches


@needs_int8
def test_the_code_that_a_gpu_takes_is_held_to_the_limits_of_fp32(tiny, monkeypatch):
    def a_tenth_short(x, *parts):
        return ops.lora_linear(x, *parts[:-1], parts[-1] * (1 if ops.is_compiled_for(x) else 0.9))

    monkeypatch.setattr(patches, "lora_linear", a_tenth_short)
    not_the_cpu = Hardware(torch.device("cpu", 0), "bf16")
    assert dropped(check(tiny, not_the_cpu)) == ["fused LoRA"]
    assert not dropped(check(tiny, AUTO_BF16))


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("where", ["finding", "running"])
def test_a_patch_that_the_back_end_fails_on_is_dropped_with_the_cause(work, monkeypatch, capsys, where):
    fail = raising(RuntimeError("Failed to find C compiler.\nA long story"))
    if where == "finding":
        monkeypatch.setitem(patches.EXACT_PATCHES, "fused LoRA", fail)
    else:
        monkeypatch.setattr(patches, "lora_linear", fail)
    assert work.fit(train={"max_steps": 1}).steps == 1
    said = " ".join(capsys.readouterr().err.split())
    assert "Not using fused LoRA: the back end fails (Failed to find C compiler.)" in said


def test_a_precision_that_the_back_end_fails_in_steps_down(tiny, monkeypatch):
    monkeypatch.setattr(quantization, "store_frozen_as", raising(NotImplementedError("no BFloat16")))
    speedups = check(tiny, AUTO_BF16)
    assert (speedups.precision, dropped(speedups)) == ("fp32", [])
    assert "the back end fails (no BFloat16)" in speedups.notices[0]


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("MPS backend out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_full_memory_is_no_verdict_on_a_patch(work, monkeypatch, tmp_path, error):
    monkeypatch.setattr(patches, "lora_linear", raising(error))
    with pytest.raises(RunError, match="memory ran out"):
        work.fit()
    assert not list(tmp_path.glob("cache/checks/*"))


def test_a_device_that_an_error_has_left_unusable_is_no_verdict_either(tiny, monkeypatch):
    fail = raising(RuntimeError("an illegal memory access"))
    monkeypatch.setattr(patches, "lora_linear", fail)
    monkeypatch.setattr(torch.cpu, "synchronize", fail)
    with pytest.raises(RuntimeError, match="illegal"):
        check(tiny)


@needs_int8
def test_a_faulty_int8_lora_falls_back_on_pefts(tiny, monkeypatch):
    assert not dropped(check(tiny, AUTO, "int8"))
    spoil_backward(monkeypatch, int8_linear._Layers, 2, 0.5)
    speedups = check(tiny, AUTO, "int8")
    assert (dropped(speedups), speedups.refusal) == (["fused LoRA"], "")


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
    assert check(tiny, AUTO, "int8").refusal.endswith("Use model.quantize: none.")


def test_patches_that_pass_alone_are_not_used_together_if_that_fails(tiny, monkeypatch):
    def first(model):
        return [(model.config, "n_inner", 1)]

    def second(model):
        norm = model.transformer.ln_f
        plain = norm.forward
        return [(norm, "forward", lambda x: plain(x) * (2 if model.config.n_inner == 1 else 1))]

    monkeypatch.setitem(patches.EXACT_PATCHES, "second", second)
    assert not dropped(check(tiny))
    monkeypatch.setitem(patches.EXACT_PATCHES, "first", first)
    assert dropped(check(tiny)) == ["first"]


def test_a_verdict_does_not_rest_on_the_row_that_a_new_token_starts_from(tiny):
    model = lora_model(tiny, new_tokens=1)
    before = parity.measure(all_patches(model), ROWS)
    split_rows(model.get_input_embeddings())[1].values.data.zero_()
    torch.testing.assert_close(parity.measure(all_patches(model), ROWS), before, rtol=0, atol=0)


def test_the_streamed_reference_equals_the_plain_model_on_added_tokens(save_random_model):
    """As Pythia's, this head has rows of its own, which lie so far from zero that 16 bits round the mean."""
    folder = save_random_model("llama", **LLAMA | {"tie_word_embeddings": False})
    base = AutoModelForCausalLM.from_pretrained(folder)
    base.lm_head.weight.data += 2 * torch.randn(base.lm_head.in_features)
    base.to(torch.bfloat16).save_pretrained(saved := shutil.copytree(folder, f"{folder}-in-bf16"))
    models = (build_model(lora_spec(saved, new_tokens=1), quantize=way) for way in ("streamed", "none"))
    streamed, plain = (parity.measure(patches.patch(model, AUTO, []), ROWS) for model in models)
    torch.testing.assert_close(streamed.losses, plain.losses, rtol=0, atol=1e-4)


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


def test_a_check_is_remembered_and_changes_no_result(work, monkeypatch):
    work.fit("first")
    monkeypatch.setattr(parity, "check_parity", lambda *_: 1 / 0)
    work.fit("second")
    assert_same_weights(work.folder / "first", work.folder / "second")
    with pytest.raises(ZeroDivisionError):
        work.fit("third", lora={"variant": "dora"})


def test_a_verdict_holds_only_for_examples_that_begin_in_the_same_way(work, monkeypatch):
    checks, right = [], parity.check_parity
    monkeypatch.setattr(parity, "check_parity", lambda *parts: checks.append(1) or right(*parts))
    counts = []
    for number, format_ in enumerate(["lines", "lines", "text", "text"]):
        work.write(lines(60)[5 * number :])
        work.fit(f"out{number}", data={"format": format_, "max_length": 16}, train={"max_steps": 1})
        counts.append(len(checks))
    assert counts == [1, 1, 2, 2]


@needs_int8
def test_what_the_fallback_passed_is_not_taken_for_the_kernels(work, monkeypatch):
    spoil_backward(monkeypatch, int8_linear._Layers, 0, 2)
    with monkeypatch.context() as broken:
        broken.setattr(ops, "int8_obstacle", lambda: "no compiler today")
        assert work.fit("first", model={"quantize": "int8"}, train={"max_steps": 1}).steps == 1
    with pytest.raises(UserError, match="int8 does not suit this model"):
        work.fit(model={"quantize": "int8"})


def test_a_run_resumes_with_the_speedups_that_it_began_with(work, monkeypatch):
    with monkeypatch.context() as faulty:
        FAULTS["a dropped scale"](faulty)
        faulty.setattr("lorakit.system.hardware._native_precisions", lambda _: ["fp32"])
        work.fit(train={"precision": "auto", "max_steps": 1})
    # Now the machine has bf16, and nothing is wrong with the patch.
    monkeypatch.setattr("lorakit.system.hardware._native_precisions", lambda _: ["bf16", "fp32"])
    work.fit(train={"precision": "auto", "max_steps": 2})
    [ended] = (json.loads(each.read_bytes()) for each in work.output.glob("run/*-2/run_state.json"))
    assert "fused LoRA" not in ended["speedups"]["patches"]
    assert ended["speedups"]["precision"] == "fp32"


@pytest.mark.parametrize(
    ("harmed", "precision", "checked"),
    [([], "bf16", 1), ([0, 2], "bf16", 5), ([0, 1, 2], "fp32", 3), ([0, 2, 4], "fp32", 5)],
)
def test_if_the_first_sample_fails_the_majority_decides(tiny, monkeypatch, harmed, precision, checked):
    samples = [sample_rows(each["input_ids"] for each in random_examples(300, seed=n)) for n in range(5)]
    seen, right = set(), parity.measure

    def measure(applied, rows):
        number = [id(each) for each in samples].index(id(rows))
        seen.add(number)
        found, is_off = right(applied, rows), number in harmed and applied.hardware.precision == "bf16"
        return found._replace(gradients={name: each * (1 + is_off) for name, each in found.gradients.items()})

    monkeypatch.setattr(parity, "measure", measure)
    speedups = check_parity(lora_spec(tiny), samples, AUTO_BF16, "none", [])
    assert (speedups.precision, len(seen)) == (precision, checked)
