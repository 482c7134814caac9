import math

import pytest
import torch
from transformers import AutoModelForCausalLM

import lorakit
from tests.runs import NAMES, Workspace, lines


def test_it_repeats_what_fit_measured(trained):
    result = lorakit.evaluate(trained.output)
    assert result.loss == pytest.approx(trained.result.eval_loss, abs=1e-5)
    assert result.base_perplexity == pytest.approx(trained.result.base_perplexity, rel=1e-4)


def test_an_adapter_and_its_merge_have_the_same_base(work, save_random_model):
    shape = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    spare_rows = save_random_model("gpt_neox", vocab_size=384, initializer_range=0.3, **shape)
    before = work.fit(model={"name": spare_rows}, tokens={"add": NAMES}).base_perplexity
    for model in (work.output, lorakit.merge(work.output).output):
        assert lorakit.evaluate(model).base_perplexity == pytest.approx(before, rel=1e-4)


def test_a_plain_model_is_scored_as_transformers_scores_it(tiny, tokenizer, tmp_path):
    text = "hello wörld"
    (tmp_path / "one.txt").write_text(text, encoding="utf-8")
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer(text).input_ids, tokenizer.eos_token_id]])
    loss = AutoModelForCausalLM.from_pretrained(tiny)(ids, labels=ids).loss.item()
    result = lorakit.evaluate(tiny, tmp_path / "one.txt", format="lines")
    assert result.loss == pytest.approx(loss, abs=1e-5)
    assert result.perplexity == result.base_perplexity == pytest.approx(math.exp(loss), rel=1e-4)
    assert result.bits_per_byte == pytest.approx(loss * (ids.numel() - 1) / math.log(2) / 12, rel=1e-4)


def test_added_tokens_do_not_flatter_the_perplexity(work):
    held_out = "<Ann> the lazy dog<Ann>"
    result = work.fit(tokens={"add": NAMES}, data={"eval": [held_out]})
    model, tokenizer = lorakit.load(work.output, device="cpu")
    ids = torch.tensor([tokenizer.eos_token_id, *tokenizer(held_out).input_ids, tokenizer.eos_token_id])
    labels = ids.masked_fill(ids == tokenizer.convert_tokens_to_ids("<Ann>"), -100)
    assert result.perplexity == pytest.approx(model(ids[None], labels=labels[None]).loss.exp().item(), 1e-4)
    measured = lorakit.evaluate(work.output)
    assert (measured.base_perplexity, measured.perplexity) == pytest.approx(
        (result.base_perplexity, result.perplexity), rel=1e-4
    )


def test_memorization_is_high_when_overfitted_and_low_for_the_base(tmp_path, tiny):
    work = Workspace(tmp_path, tiny)
    work.write([f"{line} {line}" for line in lines(7)[3:]])
    work.fit(data={"eval_fraction": 0}, train={"max_steps": 80, "save_epochs": None})
    result = lorakit.evaluate(work.output, work.data, memorization=True)
    assert result.memorization > 0.9
    assert result.base_memorization < 0.1
