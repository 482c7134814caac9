import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model

from lorakit.model.load import build_model
from tests.models import base_spec

IDS = torch.tensor([[1, 2, 3]])


def load(folder, storage):
    return build_model(base_spec(folder), quantize=storage)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what is mapped")
def test_pages_are_given_back_and_read_again(save_random_model):
    folder = save_random_model("gpt2", n_layer=1, n_embd=64, n_head=2, dtype="bfloat16")
    model, expected = load(folder, "streamed"), load(folder, "none")(IDS).logits
    assert model.transformer.h[0].mlp.c_fc.weight.pages is not None
    for _ in range(2):
        torch.testing.assert_close(model(IDS).logits, expected)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_an_adapter_that_changes_its_base_does_so_in_a_streamed_one(tiny_llama, start):
    model = get_peft_model(load(tiny_llama, "streamed"), LoraConfig(init_lora_weights=start))
    for _ in range(2):
        torch.testing.assert_close(model(IDS).logits, load(tiny_llama, "none")(IDS).logits, atol=1e-4, rtol=0)
