import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import lorakit
from lorakit import UserError
from lorakit.system.hardware import choose_hardware
from tests.runs import NAMES, assert_same_weights, lines, metrics, weights

NO_EVAL = {"eval_fraction": 0}


@pytest.mark.parametrize(
    ("precision", "change"),
    [("fp32", {"micro_batch_size": 1}), ("auto", {"micro_batch_size": 3, "gradient_checkpointing": True})],
)
def test_memory_settings_never_change_the_result(work, change, precision):
    if precision == "auto" and choose_hardware("cpu").precision != "fp32":
        pytest.skip("16-bit rounding depends on the shape of a product")
    work.fit("whole", tokens={"add": NAMES}, train={"precision": precision})
    work.fit("cut", tokens={"add": NAMES}, train={"precision": precision, **change})
    assert metrics(work.folder / "cut", "loss") == pytest.approx(
        metrics(work.folder / "whole", "loss"), abs=1e-4
    )
    assert_same_weights(work.folder / "whole", work.folder / "cut", tolerance=1e-3)


def test_an_overfitted_model_stops_by_itself(work):
    work.write(["hi", "hello there you"])
    work.fit(data=NO_EVAL, train={"max_steps": 60, "save_epochs": None})
    assert lorakit.generate(work.output, prompts=["hi", "hello"], temperature=0).texts == ["", " there you"]


def test_pairs_are_answered_as_they_were_trained_wherever_the_boundary_falls(work):
    pairs = {"the qu": "ick fox", "hello ": "world", "so": " we walk", "sky?\n": "\nblue"}
    work.write(json.dumps({"prompt": prompt, "completion": text}) for prompt, text in pairs.items())
    data = work.data.rename(work.folder / "pairs.jsonl")
    work.fit(data={**NO_EVAL, "train": data, "format": "pairs"}, train={"max_steps": 80, "save_epochs": None})
    assert lorakit.generate(work.output, prompts=list(pairs), temperature=0).texts == list(pairs.values())


@pytest.mark.parametrize("format_", ["text", "lines"])
def test_a_file_shorter_than_a_block_trains(work, format_):
    work.write(["hello world"])
    result = work.fit(data={"format": format_, "max_length": 128}, train={"max_steps": 1})
    assert (result.steps, result.eval_loss) == (1, None)
    assert all(tensor.any() for tensor in weights(work.output).values())


def test_an_epoch_trains_on_every_token_once(work):
    work.write(lines(11))
    result = work.fit(data=NO_EVAL, train={"epochs": 2})
    assert result.steps == 6
    assert result.tokens == 2 * lorakit.preview(work.recipe, data=NO_EVAL).tokens


def test_added_tokens_cost_their_own_rows_in_adapter_and_checkpoints(trained):
    folders = [trained.output, *trained.output.glob("run/checkpoint-*")]
    assert len(folders) > 1
    for folder in folders:
        others = [tuple(tensor.shape) for name, tensor in weights(folder).items() if ".lora_" not in name]
        assert others == [(len(NAMES), 64)]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_trainable_weights_stay_fp32_under_half_precision(work, precision, monkeypatch):
    models = []
    monkeypatch.setattr("lorakit.system.hardware._native_precisions", lambda _: [precision, "fp32"])
    monkeypatch.setattr(
        "lorakit.training.fit.LoraTrainer", lambda patches, *_: models.append(patches.model) or 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        work.fit(tokens={"add": NAMES}, train={"precision": precision})
    [model] = models
    trainable = {name: each.dtype for name, each in model.named_parameters() if each.requires_grad}
    assert any("trainable_tokens" in name for name in trainable)
    assert set(trainable.values()) == {torch.float32}


@pytest.mark.parametrize("method", ["full", "scratch"])
def test_whole_model_methods_write_an_ordinary_model(work, method):
    shape = {"layers": 1, "width": 32, "heads": 2, "context": 64}
    result = work.fit(tokens={"add": NAMES}, scratch=shape, train={"method": method, "lr": 3e-3})
    model = AutoModelForCausalLM.from_pretrained(work.output)
    assert model.config.n_embd == (32 if method == "scratch" else 64)
    assert model.config.use_cache
    assert result.perplexity < result.base_perplexity
    measured = lorakit.evaluate(work.output)
    assert measured.loss == pytest.approx(result.eval_loss, abs=1e-4)
    assert measured.base_perplexity == (
        None if method == "scratch" else pytest.approx(result.base_perplexity, rel=1e-4)
    )


def test_an_adapter_is_trained_further_with_more_tokens(work, trained):
    work.write(lines(names=[*NAMES, "<New>"]))
    start = {"name": trained.output}
    work.fit(model=start, tokens={"add": ["<New>", "<Ann>"]}, train={"lr": 1e-9})
    old, new = weights(trained.output), weights(work.output)
    torch.testing.assert_close({name: new[name][: len(tensor)] for name, tensor in old.items()}, old)
    assert [len(tensor) for name, tensor in new.items() if "tokens" in name] == [len(NAMES) + 1]
    assert lorakit.merge(work.output).max_logit_difference < 1e-4
    with pytest.raises(UserError, match=r"lora\.rank is 4, but the adapter in model\.name has 8"):
        work.fit("other", model=start, lora={"rank": 4})


def test_a_dry_run_reports_and_writes_nothing(work):
    result = work.fit(dry_run=True)
    assert result.steps == 4
    assert min(result.expected_seconds, result.estimated_memory_mb, result.peak_memory_mb) > 0
    assert not work.output.exists()


def test_tensorboard_gets_the_losses_only_when_asked(work, trained):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    shutil.copytree(trained.output, work.output)
    assert not list(work.output.rglob("events.*"))
    work.fit(report={"to": ["tensorboard"]}, overwrite=True)
    events = EventAccumulator(str(work.output / "run/tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(
        metrics(work.output, "loss")
    )
    assert events.Scalars("eval/loss")


def test_an_added_pad_token_pads(work):
    work.fit(tokens={"add": ["[PAD]"]})
    _, tokenizer = lorakit.load(work.output)
    assert tokenizer(["hi", "hello world"], padding=True).input_ids[0][-1] == len(tokenizer) - 1
