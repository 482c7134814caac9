"""Adapters that stock peft made: each option is honoured, or refused by name."""

import dataclasses
import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import lorakit
from lorakit import UserError
from lorakit.adapter import options
from lorakit.adapter.open import SavedModel, open_named
from lorakit.adapter.options import Use

pytestmark = pytest.mark.filterwarnings("ignore")
TEXT = "hello world, hi there you"
IDS = torch.tensor([[5, 80, 13, 200, 7]])
UNEVEN = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}, "use_rslora": True}
LAST_USE = [
    (
        {"layers_to_transform": [1], "layers_pattern": "layers", "trainable_token_indices": [80, 13]},
        Use.WEIGHT,
    ),
    ({"target_modules": r".*\.0\..*_proj", "exclude_modules": ["up_proj"], **UNEVEN}, Use.WEIGHT),
    ({"use_dora": True}, Use.TRAIN),
    ({"init_lora_weights": "pissa"}, Use.MERGE),
    ({"init_lora_weights": "olora"}, Use.MERGE),
    ({"init_lora_weights": "mica"}, Use.MERGE),
    ({"modules_to_save": ["lm_head"]}, Use.MERGE),
    ({"target_modules": ["q_proj", "embed_tokens"]}, Use.MERGE),
    ({"target_parameters": ["mlp.up_proj.weight"]}, Use.MERGE),
    ({"layer_replication": [[0, 2], [1, 2]]}, Use.EVALUATE),
    (
        {"use_bdlora": {"target_modules_bd_a": ["q_proj"], "target_modules_bd_b": ["v_proj"], "nblocks": 2}},
        Use.MERGE,
    ),
    ({"velora_config": {"num_groups": 4}}, Use.MERGE),
    ({"monteclora_config": {"num_samples": 2}}, Use.MERGE),
    ({"kasa_config": {"beta": 0.1}}, Use.MERGE),
    ({"alora_invocation_tokens": [13]}, Use.LOAD),
]


@pytest.fixture
def by_peft(tiny_llama, tmp_path):
    def save(**settings):
        torch.manual_seed(0)
        config = LoraConfig(task_type="CAUSAL_LM", r=4, **settings)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_llama), config).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(tmp_path / "theirs")
        return tmp_path / "theirs"

    return save


def stock(folder):
    loader = AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else AutoModelForCausalLM
    return loader.from_pretrained(folder).eval()


def edit(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))


def case(settings, last):
    """The whole sweep is slow. One option for each use is not."""
    name = next(iter(settings))
    is_quick = name in (
        "layers_to_transform",
        "use_dora",
        "modules_to_save",
        "layer_replication",
        "alora_invocation_tokens",
    )
    return pytest.param(settings, last, id=name, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("settings", "last"), [case(*row) for row in LAST_USE])
def test_an_option_is_honoured_or_refused_by_name(by_peft, tiny_llama, work, settings, last):
    work.write([TEXT])
    theirs = by_peft(**settings)
    expected = stock(theirs)(input_ids=IDS).logits
    torch.testing.assert_close(lorakit.load(theirs, device="cpu")[0](input_ids=IDS).logits, expected)
    further = {"train": {"max_steps": 1, "lr": 1e-9}, "data": {"eval_fraction": 0}}
    uses = {
        Use.EVALUATE: lambda: lorakit.evaluate(theirs, work.data, format="lines"),
        Use.MERGE: lambda: lorakit.merge(theirs),
        Use.TRAIN: lambda: work.fit(model={"name": theirs}, **further),
        Use.WEIGHT: lambda: lorakit.mix({theirs: 1}, output=work.folder / "mix"),
    }
    results = {use: run() for use, run in uses.items() if use <= last}
    for use in uses.keys() - results.keys():
        with pytest.raises(UserError, match=next(iter(settings))):
            uses[use]()
    for use in results.keys() - {Use.EVALUATE}:
        torch.testing.assert_close(
            stock(work.folder / results[use].output)(input_ids=IDS).logits, expected, rtol=0, atol=1e-4
        )
    if last >= Use.EVALUATE:
        ids = AutoTokenizer.from_pretrained(tiny_llama)(f"{TEXT}</s>", return_tensors="pt").input_ids
        assert results[Use.EVALUATE].loss == pytest.approx(
            stock(theirs)(input_ids=ids, labels=ids).loss.item()
        )


@pytest.mark.parametrize(
    "changes",
    [
        {"use_next_years_idea": True},
        {"init_lora_weights": "next_years_start"},
        {"init_lora_weights": "corda"},
        {"init_lora_weights": "loftq"},
        {"task_type": "SEQ_CLS"},
        {"use_qalora": True},
    ],
    ids=str,
)
def test_what_is_not_listed_is_refused_by_name(by_peft, changes):
    edit(theirs := by_peft(), **changes)
    with pytest.raises(UserError, match=f"has {next(iter(changes))}: "):
        lorakit.load(theirs)


def test_an_unknown_option_that_is_turned_off_does_no_harm(by_peft):
    edit(theirs := by_peft(), use_next_years_idea=False, next_years_config=None)
    open_named(theirs, False).check_use(Use.WEIGHT)


def test_every_listed_option_is_one_of_pefts():
    listed = {*options._HONOURED, *options._HONOURED_VALUES, *options._LIMITED}
    assert listed <= {field.name for field in dataclasses.fields(LoraConfig)}


def test_a_start_that_is_not_pefts_is_caught_before_the_first_step(by_peft, work, monkeypatch):
    def without_rslora(*arguments):
        return dataclasses.replace(config_for(*arguments), use_rslora=False)

    config_for = SavedModel.config_for
    monkeypatch.setattr(SavedModel, "config_for", without_rslora)
    with pytest.raises(UserError, match="would not start as the model that peft loads"):
        work.fit(model={"name": by_peft(use_rslora=True)})


def test_an_adapter_of_mlx_lm_is_called_that(tiny, work):
    (theirs := work.folder / "theirs").mkdir()
    settings = {"model": tiny, "fine_tune_type": "lora", "lora_parameters": {"rank": 2, "scale": 20.0}}
    (theirs / "adapter_config.json").write_text(json.dumps(settings))
    for command in (lorakit.merge, lambda name: work.fit(model={"name": name})):
        with pytest.raises(UserError, match=r"no peft adapter.*mlx-lm"):
            command(theirs)
