"""These need no numba and no network, so that a borrowed machine can run them as it is."""

import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

import lorakit
from lorakit.errors import UserError
from lorakit.fast import patches
from lorakit.fast.ops import has_flash, is_compiled_for, lora_linear, packed_attention
from lorakit.fast.parity import check_parity, sample_rows
from lorakit.system.hardware import choose_hardware
from tests.models import assert_near_stock_peft, lora_spec, random_examples
from tests.runs import NAMES, assert_same_weights, python, stop_in_step

pytestmark = pytest.mark.skipif(not torch.accelerator.is_available(), reason="no GPU")
ROOT = Path(__file__).parents[2]
DEVICE = "cuda" if torch.cuda.is_available() else "mps"


def offered(precision, quantize="none"):
    if quantize != "none" and not (DEVICE == "cuda" and find_spec("bitsandbytes")):
        pytest.skip("needs CUDA and bitsandbytes")
    try:
        return choose_hardware(DEVICE, precision)
    except UserError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_packed_attention_equals_the_cpus(precision):
    hardware = offered(precision)
    torch.manual_seed(0)
    on_cpu = [torch.randn(170, heads, 64, requires_grad=True) for heads in (4, 2, 2)]
    upstream, results = torch.randn(170, 4, 64), []
    for heads in (on_cpu, [each.to(hardware.device, hardware.dtype) for each in on_cpu]):
        out = packed_attention(*heads, (40, 130, 30), (0, 30, 0), 0.125).float().cpu()
        results.append([out, *torch.autograd.grad(out, on_cpu, upstream)])
    torch.testing.assert_close(*results, rtol=0, atol=1e-3 if precision == "fp32" else 0.1)


def test_flash_attention_is_found_from_ampere_on():
    hardware = offered("bf16")
    if torch.version.hip or not torch.backends.cuda.is_flash_attention_available():
        pytest.skip("this build of torch lacks it")
    assert has_flash(hardware.device, hardware.dtype, 64)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_parity_check_finds_a_small_fault_that_only_the_gpu_has(tiny_llama, monkeypatch, is_faulty):
    def a_tenth_short(x, *parts):
        return lora_linear(x, *parts[:-1], parts[-1] * (0.9 if is_faulty and not is_compiled_for(x) else 1))

    monkeypatch.setattr(patches, "lora_linear", a_tenth_short)
    hardware, rows = offered("auto"), sample_rows(each["input_ids"] for each in random_examples(256))
    spec = lora_spec(tiny_llama, device=hardware.device)
    notices = check_parity(spec, [rows], hardware, "none", list(patches.EXACT_PATCHES)).notices
    assert [notice.partition(":")[0] for notice in notices] == ["Not using fused LoRA"] * is_faulty


def test_padded_batches_keep_away_from_cudnn():
    hardware = offered("bf16")
    heads = torch.randn((2, 4, 50, 64), device=hardware.device, dtype=hardware.dtype, requires_grad=True)
    attended = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    assert "Cudnn" not in attended.grad_fn.name()


def test_fitting_and_answering_need_no_c_compiler(work, tiny_llama):
    script = f"""
import lorakit, torch
train = dict(device="{DEVICE}", precision="auto")
lorakit.fit("recipe.yaml", model=dict(name={tiny_llama!r}), train=train)
lorakit.generate("out", "hello", device="{DEVICE}", max_new_tokens=3)
one_token = torch.ones((2, 8, 1), device="{DEVICE}")
torch.bmm(one_token, one_token.mT)
"""
    without = {"CC": str(work.folder / "no-compiler"), "TRITON_CACHE_DIR": str(work.folder / "triton")}
    python("-c", script, cwd=work.folder, env=os.environ | without | {"PYTHONPATH": str(ROOT)})


@pytest.mark.parametrize("family", ["tiny", "tiny_llama"])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("precision", "quantize", "cosine"),
    [("fp32", "none", 0.9999), ("auto", "none", 0.995), ("auto", "int8", 0.99)],
)
def test_loss_and_gradient_are_stock_pefts(family, precision, quantize, cosine, checkpointing, request):
    folder = request.getfixturevalue(family)
    assert_near_stock_peft(folder, offered(precision, quantize), quantize, checkpointing, cosine)


@pytest.mark.parametrize("quantize", ["none", "int8", "nf4"])
@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16"])
def test_a_gpu_learns_what_the_cpu_learns(work, precision, quantize):
    offered(precision, quantize)
    train = {"max_steps": 30, "lr": 2e-3, "optimizer": "muon", "save_epochs": None}
    on_cpu = work.fit("cpu", tokens={"add": NAMES}, train=train)
    train |= {"device": DEVICE, "precision": precision}
    on_gpu = work.fit(tokens={"add": NAMES}, model={"quantize": quantize}, train=train)
    assert on_gpu.eval_loss == pytest.approx(on_cpu.eval_loss, rel=0.05)
    assert lorakit.merge(work.output).max_logit_difference < 1e-3


@pytest.mark.parametrize("quantize", ["none", "int8", "nf4"])
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_the_host_waits_for_nothing_but_the_log(work, precision, quantize):
    if offered(precision, quantize).device.type != "cuda":
        pytest.skip("only CUDA reports its waits")

    class Strict(TrainerCallback):
        def on_step_begin(self, args, state, *_, **parts):
            torch.cuda.set_sync_debug_mode("error" if state.global_step else "default")

        def on_optimizer_step(self, *_, **parts):
            torch.cuda.set_sync_debug_mode("default")

    train = {"device": DEVICE, "precision": precision, "micro_batch_size": 2}
    try:
        result = work.fit(
            tokens={"add": NAMES}, model={"quantize": quantize}, train=train, callbacks=[Strict]
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.steps > 1


def test_a_model_generates_and_scores_as_on_the_cpu(trained):
    texts, losses = (
        [each(trained.output, device=device) for device in (DEVICE, "cpu")]
        for each in (partial(lorakit.generate, prompt="hello", temperature=0), lorakit.evaluate)
    )
    assert losses[0].loss == pytest.approx(losses[1].loss, rel=1e-3)
    assert texts[0].texts == texts[1].texts


def test_a_stopped_run_resumes(work):
    work.fit("unbroken", train={"device": DEVICE})
    stop_in_step(work, 2, train={"device": DEVICE})
    work.fit(train={"device": DEVICE})
    assert_same_weights(work.output, work.folder / "unbroken", tolerance=1e-3)
