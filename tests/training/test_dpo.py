import json
import shutil

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import lorakit
from lorakit import UserError
from lorakit.cli import main
from lorakit.training import dpo
from tests.models import needs_int8
from tests.runs import assert_same_weights, lines, metrics, stop_in_step
from tests.training.test_processes import fit_in_two_processes

ROWS = [
    {"prompt": line, "chosen": "the fox" + " jumps" * (n % 3), "rejected": ["the lazy dog", "late"][n % 2]}
    for n, line in enumerate(lines(12))
]


@pytest.fixture
def work(work):
    recipe = json.loads(work.recipe.read_text())
    work.recipe.write_text(json.dumps(recipe | {"data": {"train": "data.jsonl", "eval_fraction": 0.25}}))
    work.data = work.folder / "data.jsonl"
    work.write(map(json.dumps, ROWS))
    return work


class LastStep(TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **parts):
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self.weights = {name: each.detach().clone() for name, each in trained.items()}
        self.gradients = {name: each.grad.clone() for name, each in trained.items()}


@pytest.mark.parametrize(("model", "sft_weight"), [("tiny", 0), ("tiny_llama", 0), ("tiny_llama", 0.5)])
def test_the_loss_and_the_gradients_are_trls(work, request, model, sft_weight):
    from trl import DPOConfig, DPOTrainer

    folder, last = request.getfixturevalue(model), LastStep()
    settings = {
        "model.name": folder,
        "data.eval_fraction": 0,
        "dpo": {"beta": 0.05, "sft_weight": sft_weight},
    }
    work.fit(
        train={"batch_size": len(ROWS), "micro_batch_size": 5, "max_steps": 3}, callbacks=[last], **settings
    )

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    losses = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, sft_weight]}
    theirs = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(folder),
        args=DPOConfig(work.folder / "trl", use_cpu=True, bf16=False, beta=0.05, report_to=[], **losses),
        train_dataset=Dataset.from_list(ROWS),
        processing_class=tokenizer,
        peft_config=LoraConfig(
            r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=model == "tiny"
        ),
    )
    assert not theirs.model.load_state_dict(last.weights, strict=False).unexpected_keys

    def ids(row):
        answers = {
            f"{side}_ids": [*tokenizer.encode(row[side], add_special_tokens=False), tokenizer.eos_token_id]
            for side in ("chosen", "rejected")
        }
        return {"prompt_ids": tokenizer.encode(row["prompt"] + "\n"), **answers}

    loss = theirs.compute_loss(theirs.model.train(), theirs.data_collator(list(map(ids, ROWS))))
    loss.backward()
    torch.nn.utils.clip_grad_norm_(theirs.model.parameters(), 1.0)
    gradients = {name: each.grad for name, each in theirs.model.named_parameters() if each.requires_grad}
    first, *_, ours = metrics(work.output, "loss")
    assert ours == pytest.approx(loss.item(), rel=1e-5) and ours < first - 0.05
    torch.testing.assert_close(last.gradients, gradients, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"model.quantize": "int8", "train.precision": "auto"}, marks=needs_int8)]
)
def test_it_learns_the_preference_and_resumes_exactly(work, monkeypatch, capsys, settings):
    settings = settings | {"train.max_steps": 5}
    result = work.fit("unbroken", **settings)
    assert "packing, shared prefixes" in capsys.readouterr().err
    assert (result.base_scores["preference_accuracy"], result.scores["preference_accuracy"]) == (0.5, 1)
    assert result.scores["preference_margin"] > 0.1
    assert metrics(result.output, "loss")[0] == pytest.approx(0.69315, abs=1e-4)

    stop_in_step(work, 2, **settings)
    scored, real = [], dpo.logprobs_of
    monkeypatch.setattr(dpo, "logprobs_of", lambda *args: (scored.append(b) or b for b in real(*args)))
    work.fit(**settings)
    assert_same_weights(work.output, result.output)
    assert not scored, "the reference is computed once"


def test_eval_gives_fits_figures_and_a_trained_adapter_is_the_reference(work, capsys):
    supervised = work.fit("sft", train={"objective": "sft"})
    assert "rejected answers, which sft does not use: 12" in capsys.readouterr().err
    result = work.fit(model={"name": supervised.output}, train={"lr": 1e-3}, dpo={"beta": 0.2})
    assert metrics(work.output, "loss")[0] == pytest.approx(0.69315, abs=1e-4)
    assert result.base_perplexity == pytest.approx(supervised.perplexity, rel=1e-4)
    assert lorakit.evaluate(work.output).scores == pytest.approx(result.scores, abs=1e-3)

    shutil.rmtree(work.folder / "sft")
    for model in (work.output, lorakit.merge(work.output).output):
        assert lorakit.evaluate(model).scores == pytest.approx(result.scores, abs=1e-3)


@pytest.mark.slow
def test_two_processes_train_what_one_trains(work):
    settings = {"train.batch_size": 4, "train.max_steps": 4}  # An epoch's last step has one pair.
    alone = work.fit("alone", **settings)
    together, _ = fit_in_two_processes("torchrun", work, settings)
    assert together["scores"] == pytest.approx(alone.scores, abs=1e-3)
    assert_same_weights(work.output, alone.output, tolerance=1e-3)


def test_rows_that_teach_nothing_are_counted_and_preview_shows_both_sides(work, tiny, capsys):
    odd = [ROWS[0] | {"rejected": ""}, ROWS[0] | {"rejected": "the fox"}, ROWS[0] | {"chosen": "dog " * 200}]
    work.write(map(json.dumps, [*odd, *ROWS]))
    assert sorted(lorakit.preview(work.recipe).dropped.values()) == [1, 1, 1]
    capsys.readouterr()
    assert main(["preview", str(work.recipe), "--examples", "--data.eval_fraction", "0"]) == 0
    example = json.loads(capsys.readouterr().out.splitlines()[0])
    learned = [
        [span["text"] for span in side["spans"] if span["learned"]] for side in (example, example["rejected"])
    ]
    assert learned == [["the fox<|endoftext|>"], ["the lazy dog<|endoftext|>"]]


def test_a_changed_beta_is_another_run_and_plain_pairs_are_refused(work):
    work.fit(train={"max_steps": 1})
    with pytest.raises(UserError, match=r"dpo\.beta was 0\.1 and is now 0\.3"):
        work.fit(train={"max_steps": 2}, dpo={"beta": 0.3})
    work.write(json.dumps({"prompt": row["prompt"], "completion": "dog"}) for row in ROWS)
    with pytest.raises(UserError, match="no row is left for dpo"):
        work.fit("other", train={"objective": "dpo"})
