import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from lorakit import PackingCollator, PaddingCollator, UserError
from lorakit.model.load import turn_off_dropout
from lorakit.model.logprobs import token_logprobs
from tests.models import random_examples, stock_loss, target_count

EXAMPLES = random_examples(250, lengths=(9, 2, 31, 9, 14, 5))
COLLATORS = pytest.mark.parametrize("collator", [PackingCollator, PaddingCollator])


def stock_trainer(folder, collator, output, **arguments):
    model = AutoModelForCausalLM.from_pretrained(folder)
    turn_off_dropout(model)
    data = Dataset.from_list(
        [{name: each.tolist() for name, each in example.items()} for example in EXAMPLES]
    )
    arguments = TrainingArguments(
        output, use_cpu=True, max_steps=3, logging_steps=1, save_strategy="no", **arguments
    )
    return Trainer(model, arguments, collator(AutoTokenizer.from_pretrained(folder)), data, data)


@pytest.mark.parametrize("model", ["tiny", "tiny_llama"])
def test_both_give_a_stock_trainer_the_same_losses(model, request, tmp_path):
    arguments = {
        "remove_unused_columns": False,
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
    }
    losses = []
    for collator in (PackingCollator, PaddingCollator):
        trainer = stock_trainer(
            request.getfixturevalue(model), collator, tmp_path, learning_rate=0.01, **arguments
        )
        expected = stock_loss(trainer.model, EXAMPLES).item() / sum(map(target_count, EXAMPLES))
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-4)
        trainer.train()
        losses.append([row["loss"] for row in trainer.state.log_history if "loss" in row])
        assert losses[-1][0] == pytest.approx(expected, abs=1e-4)
    assert len(losses[0]) == 3 and losses[0] == pytest.approx(losses[1], abs=1e-3)


@COLLATORS
def test_a_stock_model_gives_each_example_what_it_gives_it_alone(tiny, tokenizer, collator):
    model = AutoModelForCausalLM.from_pretrained(tiny)
    batch, alone = collator(tokenizer)(EXAMPLES), [stock_loss(model, [each]) for each in EXAMPLES]
    torch.testing.assert_close(model(**batch).loss * sum(map(target_count, EXAMPLES)), sum(alone))
    torch.testing.assert_close([-each.sum() for each in token_logprobs(model, batch)], alone)


@COLLATORS
def test_the_end_token_is_learned_and_padding_and_first_tokens_are_not(tokenizer, collator):
    end = tokenizer.eos_token_id
    examples = [{"input_ids": ids, "loss_mask": [1] * len(ids)} for ids in ([5, end], [6, 7, 8, end])]
    labels = collator(tokenizer)(examples)["labels"]
    assert labels[labels != -100].tolist() == [end, 7, 8, end]


@COLLATORS
def test_a_mask_that_the_trainer_removed_is_not_taken_for_learning_everything(tiny, collator, tmp_path):
    with pytest.raises(UserError, match="remove_unused_columns=False"):
        stock_trainer(tiny, collator, tmp_path).train()
