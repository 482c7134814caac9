"""Trained models have outliers that tiny random ones lack. `make test-real` downloads five, about 4.5 GB."""

from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import lorakit
from lorakit.fast.head import SPARSE_HEAD
from lorakit.fast.parity import check_parity, sample_rows
from lorakit.fast.patches import patch, patch_names
from lorakit.model.embeddings import split_rows
from lorakit.system.hardware import Hardware
from tests.models import (
    EXACT,
    gradients,
    lora_model,
    lora_spec,
    needs_int8,
    patched_loss_and_gradients,
    stock_loss,
)

pytestmark = pytest.mark.real
MODELS = [
    "distilbert/distilgpt2",
    "EleutherAI/pythia-70m",
    "EleutherAI/gpt-neo-125m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
CPU = torch.device("cpu")
# Short, as a CPU without bf16 emulates it. The parity check sees the first two, and the test the others.
TEXTS = [
    "The ferry leaves at noon, unless the wind turns north again.",
    "She kept the receipts in a tin box.",
    "Add the onions to the pan, and stir until they are soft and golden.",
    "Nobody in the village remembered when the clock had stopped.",
]


def load(name, hardware=EXACT, storage="none"):
    model = lora_model(name, new_tokens=1, quantize=storage, hardware=hardware)
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            parameter.data *= 0.1
        elif "trainable_tokens_delta" in key:  # A random row would take over every prediction.
            parameter.data[:] = split_rows(model.get_output_embeddings())[0].weight[1000]
    return model


@pytest.fixture(scope="module", params=MODELS)
def reference(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        tokenizer, model = AutoTokenizer.from_pretrained(request.param), load(request.param)
    ids = [np.array([tokenizer.eos_token_id, *tokenizer.encode(text), len(tokenizer)]) for text in TEXTS]
    examples = [{"input_ids": each, "loss_mask": np.arange(len(each)) > 0} for each in ids[2:]]
    loss = stock_loss(model, examples)
    return request.param, sample_rows(ids[:2]), examples, loss.item(), gradients(model, loss)


@pytest.mark.parametrize(
    ("hardware", "quantize", "loss_limit", "gradient_limit"),
    [
        pytest.param(EXACT, "none", 1e-4, 0.01, id="fp32"),
        pytest.param(Hardware(CPU, "bf16"), "none", 0.01, 0.2, id="bf16"),
        pytest.param(EXACT, "int8", 0.02, 0.4, id="int8", marks=needs_int8),
    ],
)
def test_what_the_check_admits_equals_stock_peft(reference, hardware, quantize, loss_limit, gradient_limit):
    name, rows, examples, expected_loss, expected = reference
    names = [name for name in patch_names() if name != SPARSE_HEAD]
    speedups = check_parity(lora_spec(name, 1), [rows], hardware, quantize, names, may_step_down=False)
    patches = patch(load(name, hardware, quantize), hardware, speedups.patches)
    loss, got = patched_loss_and_gradients(patches.model, patches, examples)
    ours, theirs = (torch.cat([each[key].flatten() for key in expected]) for each in (got, expected))
    error = float((ours - theirs).norm() / theirs.norm())

    if "pythia" in name and (hardware, quantize) != (EXACT, "none"):
        # Rightly refused. But with queries and keys in fp16, the error was 10**12.
        assert speedups.refusal and gradient_limit < error < 10
    else:
        assert not speedups.refusal and not speedups.notices
        assert loss.item() == pytest.approx(expected_loss, rel=loss_limit)
        assert error < gradient_limit


@needs_int8
def test_the_readmes_recipe_passes_the_check_on_its_own_base(monkeypatch, capsys):
    """With its speakers' rows as they start, gpt2-large's gradient was 69% off in int8."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    recipe = Path(__file__).parents[2] / "recipes/gpt2-large-dms.yaml"
    lorakit.fit(recipe, dry_run=True, train={"device": "cpu"})
    assert "base in int8" in (told := capsys.readouterr().err) and "Not using" not in told
