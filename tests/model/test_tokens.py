import pytest
import torch
from transformers import AutoModelForCausalLM

from lorakit.model.embeddings import make_rows, trainable_rows


@pytest.mark.parametrize("tied", [True, False])
def test_added_tokens_do_not_disturb_the_model(save_random_model, tied):
    shape = {"n_layer": 1, "n_embd": 16, "n_head": 2, "initializer_range": 0.5, "tie_word_embeddings": tied}
    model = AutoModelForCausalLM.from_pretrained(save_random_model("gpt2", **shape))
    size, ids = model.config.vocab_size, torch.tensor([[1, 2, 3]])
    before = model(ids).logits
    make_rows(model, [size, size + 1])
    after = model(ids).logits
    torch.testing.assert_close(after[..., :size], before)
    assert after.softmax(-1)[..., size:].max() <= 1 / size
    assert isinstance(trainable_rows(model, [size]), list if tied else dict)
