"""Shared prefixes and the shortened last block: the result of stock peft, for less work."""

import numpy as np
import pytest
import torch

from lorakit.data.records import Example
from lorakit.fast import parity
from lorakit.fast.patches import patch_names
from lorakit.inference import stock
from lorakit.inference.request import GenerationConfig
from lorakit.model.load import build_model
from tests.families import FAMILIES, SWEEP
from tests.models import (
    EXACT,
    all_patches,
    generate,
    gradients,
    lora_model,
    lora_spec,
    patched_loss_and_gradients,
    random_examples,
    stock_loss,
)

SYSTEM = list(range(10, 30))
BATCHES = {
    # Each example with the place where its answer starts, and then the tokens that must be computed.
    "a system prompt": ([([*SYSTEM, n, 1, 2, 3], 22) for n in (7, 5, 6)], 20 + 3 * 3),
    "two pairs": ([([*SYSTEM, n, m, 1, 2], 21) for n in (5, 6) for m in (8, 7)], 20 + 2 + 4 * 2),
    "learned and shared": ([([*SYSTEM, 1, 2], 3), ([*SYSTEM, 3, 4], 9), ([4, 5, 6], 1)], 20 + 2 + 2),
    "twice the same": ([(SYSTEM, 5), (SYSTEM, 5), (SYSTEM[:8], 2)], 19),
}


@pytest.mark.parametrize(("rows", "computed"), BATCHES.values(), ids=BATCHES)
@pytest.mark.parametrize("family", ["tiny", "tiny_llama"])
@pytest.mark.parametrize("compiled", [True, False])
def test_a_prefix_is_computed_once(rows, computed, family, compiled, request, monkeypatch):
    if not compiled:
        monkeypatch.setattr("lorakit.fast.ops.float_obstacle", lambda: "as on a GPU")
    model = lora_model(request.getfixturevalue(family))
    examples = [
        Example(input_ids=np.array(ids), loss_mask=np.arange(len(ids)) >= start) for ids, start in rows
    ]
    expected = stock_loss(model, examples)
    expected_gradients, patches, seen = gradients(model, expected), all_patches(model), []
    for name, module in model.named_modules():
        if name.endswith(("mlp.c_proj", "mlp.down_proj")):
            module.register_forward_hook(lambda _, inputs, output: seen.append(output.shape[1]))
    loss, got = patched_loss_and_gradients(model, patches, examples)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(got, expected_gradients, rtol=1e-3, atol=1e-4)
    predicting = {tuple(ids[:end]) for ids, start in rows for end in range(start, len(ids))}
    assert seen == [computed, len(predicting)]


def test_the_parity_check_notices_a_last_block_that_later_tokens_read(tiny_llama, monkeypatch):
    def looped(*asked):
        blocks = (model := build_model(*asked)).base_model.model.model.layers
        blocks[0] = blocks[1]
        return model

    monkeypatch.setattr(parity, "build_model", looped)
    rows = parity.sample_rows(example["input_ids"] for example in random_examples(200))
    allowed = parity.check_parity(lora_spec(tiny_llama), [rows], EXACT, "none", patch_names()[:3]).patches
    assert allowed == ["packing", "shared prefixes"]


@pytest.mark.parametrize("family", SWEEP)
def test_beams_of_stock_generate_share_their_prompt(family, save_random_model, monkeypatch):
    model, rows = lora_model(save_random_model(family, **FAMILIES[family][0])), []
    monkeypatch.setattr("lorakit.inference.engine.token_bytes", lambda _: 0)
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    asked = model, [SYSTEM, SYSTEM[7:]], GenerationConfig(6, num_beams=3), [0]
    shared = generate(*asked)
    assert rows[:2] == [2, 6]
    monkeypatch.setattr(stock, "_prompt_once", lambda *_: (model, "training", False))
    assert generate(*asked) == shared
