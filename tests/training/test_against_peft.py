"""Whole runs against a plain loop over stock peft in fp32, on examples that the stock tokenizer made."""

import math

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

from lorakit.training.collator import shuffled
from tests.models import needs_int8
from tests.runs import lines, metrics, weights

STEPS, TEXTS = 20, [f"{line} <Ann>" for line in lines()]


def stock_run(folder, rates):
    """Each step's loss, and the adapter's weights at the start and at the end."""
    tokenizer, base = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    tokenizer.add_tokens(["<Ann>"], special_tokens=True)
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for layer in (base.get_input_embeddings(), base.get_output_embeddings()):
        layer.weight.data[-1] = layer.weight.data[:-1].mean(0)
    row, is_gpt2 = [len(tokenizer) - 1], base.config.model_type == "gpt2"
    rows = row if is_gpt2 else {"embed_tokens": row, "lm_head": row}
    torch.manual_seed(0)
    config = LoraConfig(
        r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=is_gpt2, trainable_token_indices=rows
    )
    model = get_peft_model(base, config).eval()
    first = {
        name: each.clone()
        for name, each in get_peft_model_state_dict(model, save_embedding_layers=False).items()
    }

    start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
    examples = [
        torch.tensor([[start, *tokenizer.encode(text, add_special_tokens=False), end]]) for text in TEXTS
    ]
    optimizer, losses = torch.optim.AdamW(model.parameters(), weight_decay=0), []
    for step, rate in enumerate(rates):
        epoch, place = divmod(step, math.ceil(len(examples) / 4))
        batch = [examples[index] for index in shuffled(examples, 0, epoch)[4 * place :][:4]]
        total = sum(model(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in batch)
        loss = total / sum(ids.numel() - 1 for ids in batch)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        losses.append(loss.item())
    return losses, first, get_peft_model_state_dict(model, save_embedding_layers=False)


@pytest.mark.parametrize("model", ["tiny", "tiny_llama"], ids=["byte-level", "SentencePiece"])
@pytest.mark.parametrize(
    ("precision", "quantize", "loss_tolerance", "update_tolerance"),
    [
        ("fp32", "none", 2e-5, 0.001),
        ("auto", "none", 0.002, 0.08),
        pytest.param("auto", "int8", 0.005, 0.15, marks=[needs_int8, pytest.mark.slow]),
    ],
)
def test_a_run_follows_stock_peft(
    work, request, capsys, model, precision, quantize, loss_tolerance, update_tolerance
):
    folder = request.getfixturevalue(model)
    work.write(TEXTS)
    work.fit(
        model={"name": folder, "quantize": quantize},
        data={"eval_fraction": 0},
        tokens={"add": ["<Ann>"]},
        train={"max_steps": STEPS, "lr": 2e-3, "precision": precision, "save_epochs": None},
    )
    plan = capsys.readouterr().err
    assert "packing, shared prefixes" in plan and ("lorakit's integer kernel" in plan) == (quantize == "int8")
    losses, first, last = stock_run(folder, metrics(work.output, "lr"))
    assert len(losses) == STEPS and losses[-1] < losses[0] - 0.5
    assert metrics(work.output, "loss") == pytest.approx(losses, rel=loss_tolerance)
    ours = weights(work.output)
    error, update = (
        torch.cat([(each[name] - last[name]).flatten() for name in last]) for each in (ours, first)
    )
    assert error.norm() < update_tolerance * update.norm()
