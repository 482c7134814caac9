"""Every family's loss and gradients, as lorakit trains it, against stock peft in fp32."""

import functools

import pytest
import torch
from transformers import AutoTokenizer

from lorakit.fast.head import SPARSE_HEAD
from lorakit.fast.int8_linear import Int8Linear
from lorakit.fast.parity import check_parity, sample_rows
from lorakit.fast.patches import patch, patch_names
from lorakit.model import FUSED_INT8
from lorakit.system.hardware import Hardware
from scripts.reference import MODELS, cells, models_page
from tests.families import FAMILIES, IS_OLD, SWEEP
from tests.models import (
    EXACT,
    gradients,
    lora_model,
    lora_spec,
    needs_int8,
    patched_loss_and_gradients,
    random_examples,
    stock_loss,
)

# Emulated on a CPU that has no bf16, which models this small do not feel.
BF16 = Hardware(torch.device("cpu"), "bf16")


@pytest.fixture(scope="module")
def reference(save_random_model):
    @functools.cache
    def reference(family):
        folder = save_random_model(family, **FAMILIES[family][0])
        model = lora_model(folder, new_tokens=2)
        examples = random_examples(len(AutoTokenizer.from_pretrained(folder)) + 2, lengths=(5, 14))
        for example in examples:
            example["input_ids"][1] = example["input_ids"][-1]  # So an added token is read, too.
        loss = stock_loss(model, examples)
        rows = sample_rows(example["input_ids"] for example in examples)
        names = [name for name in patch_names() if name != SPARSE_HEAD]
        expected = gradients(model, loss)
        refused = "".join(check_parity(lora_spec(folder, 2), [rows], EXACT, "none", names).notices)
        return folder, examples, loss.item(), expected, [name for name in names if name not in refused]

    return reference


@pytest.mark.parametrize(
    ("hardware", "quantize", "tolerance"),
    [
        pytest.param(EXACT, "none", 1e-4, id="fp32"),
        pytest.param(EXACT, "streamed", 1e-4, id="streamed"),  # The parity check's reference.
        pytest.param(BF16, "none", 0.06, id="bf16"),
        pytest.param(EXACT, "int8", 0.08, id="int8", marks=needs_int8),
    ],
)
@pytest.mark.parametrize("family", SWEEP)
def test_loss_and_gradients_equal_stock_pefts(reference, family, hardware, quantize, tolerance):
    folder, examples, expected_loss, expected, allowed = reference(family)
    model = lora_model(folder, new_tokens=2, quantize=quantize, hardware=hardware)
    patches = patch(model, hardware, allowed)
    loss, got = patched_loss_and_gradients(model.train(), patches, examples)

    if quantize != "int8" and not IS_OLD:
        [row] = (
            line for line in MODELS.read_text("utf-8").splitlines() if f" `{family}`" in line and "|" in line
        )
        assert row.startswith(cells(patches.names))
    if quantize == "int8" and {"fused GELU", "fused SwiGLU"} & set(patches.names):
        assert (FUSED_INT8 in patches.names) == (family != "bloom")  # Whose part adds the residual too.
    assert "direct token rows" in patches.names
    assert any(isinstance(layer, Int8Linear) for layer in model.modules()) == (quantize == "int8")
    assert loss.item() == pytest.approx(expected_loss, rel=tolerance / 10)
    assert all(gradient.any() for gradient in expected.values())
    if family in ("opt", "qwen3_5") and quantize == "int8":
        # Rounding switches a few of OPT's ReLUs. In this Qwen3.5, the error is 4% to 35% by the sample.
        tolerance *= 2
    # By kind, as a fault in the few token rows would vanish beside the rest.
    for kind in ("lora_A", "lora_B", "trainable_tokens"):
        ours, theirs = (
            torch.cat([each[name].flatten() for name in expected if kind in name]) for each in (got, expected)
        )
        assert (ours - theirs).norm() / theirs.norm() < tolerance, kind


@pytest.mark.slow
@pytest.mark.skipif(IS_OLD, reason="the table is of a later transformers")
def test_make_reference_has_nothing_to_change_in_the_table():
    assert models_page() == MODELS.read_text("utf-8")
