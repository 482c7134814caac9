import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import lorakit
from lorakit.model.embeddings import make_rows, trainable_rows, untrained_ids
from tests.families import LLAMA
from tests.models import base_spec, needs_int8
from tests.runs import NAMES, weights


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


TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)


@pytest.fixture
def never_taught(save_random_model, tokenizer):
    """Makes a base whose end of turn is one of many reserved tokens, with the rows that `unused` gives."""

    def save(unused, tied=False):
        first = len(tokenizer)
        tokenizer.add_tokens(["<|stop|>", *(f"<|spare{n}|>" for n in range(30))], special_tokens=True)
        tokenizer.chat_template = TEMPLATE
        shape = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
        folder = save_random_model(
            "llama", tokenizer, tie_word_embeddings=tied, initializer_range=0.15, **shape
        )
        model = AutoModelForCausalLM.from_pretrained(folder)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[first:] = unused(layer.weight.data[:first], layer.weight.data[first:])
        model.save_pretrained(folder)
        return folder, first

    return save


UNUSED = {
    "the mean": lambda old, new: old.mean(dim=0),
    "zero": lambda old, new: 0 * new,
    "pushed away together": lambda old, new: new[0] + 0.03 * new,
    "alone at the mean": lambda old, new: torch.cat([old.mean(dim=0, keepdim=True), new[1:]]),
    "trained": lambda old, new: new,
}


@pytest.mark.parametrize("kind", UNUSED)
def test_rows_that_pretraining_never_moved_are_found(never_taught, kind):
    folder, stop = never_taught(UNUSED[kind])
    special = AutoTokenizer.from_pretrained(folder).added_tokens_decoder
    found = untrained_ids(base_spec(folder).files, special, targets=range(stop + 1))
    assert found == ([] if kind == "trained" else [stop])


@pytest.mark.parametrize(
    ("tied", "quantize"), [(True, "none"), pytest.param(False, "int8", marks=needs_int8)]
)
def test_an_end_of_turn_that_the_base_never_learned_is_trained(never_taught, work, tied, quantize, capsys):
    base, stop = never_taught(UNUSED["the mean"], tied)
    rows = [{"prompt": f"{n} the", "completion": "fox"} for n in range(8)]
    settings = {"model": {"name": base, "quantize": quantize}, "report": {"sample_tokens": 0}}
    train = {"max_steps": 25, "lr": 0.01, "save_epochs": None, "device": "cpu"}
    lorakit.fit(data={"train": rows, "eval_fraction": 0}, train=train, output=work.output, **settings)
    assert "<|stop|>, which the base never learned" in " ".join(capsys.readouterr().err.split())
    assert not any(name.endswith(("embed_tokens.weight", "lm_head.weight")) for name in weights(work.output))
    assert lorakit.generate(work.output, "3 the", temperature=0, quantize=quantize).texts == ["fox"]

    merged, tokenizer = lorakit.merge(work.output).output, AutoTokenizer.from_pretrained(work.output)
    chat = [{"role": "user", "content": "3 the"}, {"role": "assistant", "content": "fox"}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"][:, :-1]
    for stock in (
        AutoPeftModelForCausalLM.from_pretrained(work.output),
        AutoModelForCausalLM.from_pretrained(merged),
    ):
        assert stock(input_ids=ids).logits[0, -1].softmax(-1)[stop] > 0.1  # Untrained, at most 1 / 31.


@pytest.mark.parametrize("quantize", ["none", pytest.param("int8", marks=needs_int8)])
def test_added_tokens_get_the_same_rows_in_each_layers_embedding_as_under_peft(
    save_random_model, tokenizer, work, quantize
):
    per_layer = {"vocab_size_per_layer_input": len(tokenizer), "hidden_size_per_layer_input": 8}
    base = save_random_model("gemma4_text", global_head_dim=16, **LLAMA, **per_layer)
    work.fit(model={"name": base, "quantize": quantize}, tokens={"add": NAMES}, train={"max_steps": 1})
    ids = torch.tensor([[5, len(tokenizer), 6, len(tokenizer) + 1]])
    expected = AutoPeftModelForCausalLM.from_pretrained(work.output)(input_ids=ids).logits
    merged = AutoModelForCausalLM.from_pretrained(lorakit.merge(work.output).output)
    for model in (lorakit.load(work.output, device="cpu")[0], merged):
        torch.testing.assert_close(model(input_ids=ids).logits, expected, rtol=0, atol=1e-3)
