import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from transformers import AutoModelForCausalLM

import lorakit
from lorakit import UserError
from lorakit.cli import main
from lorakit.model.embeddings import rows_in_place, split_rows
from tests.runs import Workspace, lines, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|save_embedding_layers|tie_word_embeddings)")
IDS = torch.tensor([[5, 80, 13, 200, 7]])


@pytest.fixture
def by_peft(tiny, tmp_path):
    """Saves an adapter that lorakit had no part in, with B away from zero."""

    def save(name, base=tiny, **options):
        torch.manual_seed(len(list(tmp_path.iterdir())))
        config = LoraConfig(task_type="CAUSAL_LM", **{"init_lora_weights": False, "r": 4, **options})
        get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(tmp_path / name)
        return tmp_path / name

    return save


def logits(folder, ids=IDS):
    return AutoPeftModelForCausalLM.from_pretrained(folder)(ids).logits.detach()


def deltas(folder):
    modules = AutoPeftModelForCausalLM.from_pretrained(folder).named_modules()
    return {
        name: layer.get_delta_weight("default") for name, layer in modules if isinstance(layer, LoraLayer)
    }


def rows(folder, token):
    model, tokenizer = lorakit.load(folder, device="cpu")
    with rows_in_place(model):
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        return torch.stack([split_rows(end)[0].weight[tokenizer.get_vocab()[token]] for end in ends])


@pytest.mark.parametrize(
    "options", [{"use_rslora": True}, {"rank_pattern": {"1.attn.c_attn": 2}, "alpha_pattern": {"c_attn": 3}}]
)
def test_weights_1_and_0_give_back_the_first_adapter(by_peft, tmp_path, options):
    first, second = by_peft("first", **options), by_peft("second")
    result = lorakit.mix({first: 1, second: 0}, output=tmp_path / "mix")
    torch.testing.assert_close(logits(result.output), logits(first), rtol=0, atol=1e-5)
    assert (logits(first) - logits(second)).abs().max() > 0.1


def test_the_mix_is_the_weighted_sum_whatever_the_ranks_and_layers(by_peft, tmp_path, capsys):
    first = by_peft("a", use_rslora=True, target_modules=["c_attn", "c_proj"])
    second = by_peft("b", r=3, lora_alpha=5, target_modules=["c_attn", "c_fc"], layers_to_transform=[1])
    assert main(["mix", f"{first}:0.7", f"{second}:-0.3", "--output", str(tmp_path / "mix"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "output": str(tmp_path / "mix"),
        "rank": 7,
        "relative_error": 0,
    }
    a, b, mixed = deltas(first), deltas(second), deltas(tmp_path / "mix")
    assert {*a, *b} <= {*mixed}
    for name, delta in mixed.items():
        torch.testing.assert_close(delta, 0 * delta + 0.7 * a.get(name, 0) - 0.3 * b.get(name, 0))


def test_a_chosen_rank_is_the_nearest_and_reports_its_error(by_peft, tmp_path):
    parts = [by_peft("a"), by_peft("b")]
    exact = deltas(lorakit.mix(parts, output=tmp_path / "exact", rank=100).output)
    result = lorakit.mix(parts, output=tmp_path / "cut", rank=3)
    cut, whole = deltas(result.output), torch.stack(list(exact.values())).norm()
    lost = torch.stack([exact[name] - cut[name] for name in exact]).norm()
    least = torch.stack([torch.linalg.svdvals(delta)[3:] for delta in exact.values()]).norm()
    assert result.rank == 3
    assert result.relative_error == pytest.approx((lost / whole).item(), rel=1e-4)
    assert lost.item() == pytest.approx(least.item(), rel=1e-4)


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_tokens_with_the_same_id_are_matched_by_name(tiny, save_random_model, tmp_path, tied):
    shape = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    work = Workspace(tmp_path, tiny if tied else save_random_model("gpt_neox", vocab_size=384, **shape))
    for name, tokens in (("a", ["<Ann>", "<Zoë>"]), ("b", ["<Bob>", "<Cy>", "<Zoë>"])):
        work.write(lines(names=tokens))
        work.fit(name, tokens={"add": tokens}, train={"max_steps": 1})
    a, b = tmp_path / "a", tmp_path / "b"
    mixed = lorakit.mix({a: 1.5, b: 0.5}, output=tmp_path / "mix").output
    torch.testing.assert_close(rows(mixed, "<Ann>"), rows(a, "<Ann>"))
    torch.testing.assert_close(rows(mixed, "<Bob>"), rows(b, "<Bob>"))
    torch.testing.assert_close(rows(mixed, "<Zoë>"), 0.75 * rows(a, "<Zoë>") + 0.25 * rows(b, "<Zoë>"))

    model, tokenizer = lorakit.load(mixed, device="cpu")
    ids = tokenizer("<Bob><Ann>", return_tensors="pt").input_ids
    assert len(set(ids[0].tolist())) == ids.numel() == 2
    torch.testing.assert_close(logits(mixed, ids), model(ids).logits)
    assert lorakit.merge(mixed).max_logit_difference < 1e-4
    assert lorakit.evaluate(mixed, work.data).tokens == lorakit.evaluate(b, work.data).tokens
    assert work.fit("further", model={"name": mixed}).steps == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "is DoRA"),
        ({"init_lora_weights": "pissa"}, "rewrites its base"),
        ({"bias": "all"}, "holds more than LoRA"),
        ({"modules_to_save": ["ln_f"]}, "holds more than LoRA"),
        ({"target_modules": ["lm_head"]}, "holds more than LoRA"),
    ],
)
def test_what_is_no_sum_of_updates_is_refused(by_peft, tmp_path, options, message):
    odd = by_peft("odd", **options)
    with pytest.raises(UserError, match=message):
        lorakit.mix([by_peft("plain"), odd], output=tmp_path / "mix")
    with pytest.raises(UserError, match=message):
        lorakit.generate(odd, "hi", scale=0.5)
    assert not (tmp_path / "mix").exists()


def test_another_base_of_the_same_shape_is_refused(by_peft, save_random_model, tmp_path):
    other = save_random_model("gpt2", n_layer=2, n_embd=64, n_head=2, n_positions=128)
    with pytest.raises(UserError, match="one base model"):
        lorakit.mix([by_peft("a"), by_peft("b", base=other)], output=tmp_path / "mix")


@pytest.mark.parametrize(
    ("weight", "message"),
    [("0,7", "not a weight"), ("", "not a weight"), ("nan", "from -1000"), ("0", "nothing to mix")],
)
def test_a_bad_weight_is_named(trained, tmp_path, weight, message):
    with pytest.raises(UserError, match=message):
        lorakit.mix([f"{trained.output}:{weight}"], output=tmp_path / "mix")


def test_one_name_is_not_taken_letter_by_letter(trained, tmp_path):
    with pytest.raises(UserError, match="adapters must be"):
        lorakit.mix(str(trained.output), output=tmp_path / "mix")


def test_a_drive_letter_is_no_weight(tmp_path):
    with pytest.raises(UserError, match=r"^C:\\adapters\\a is not a folder|at C:\\adapters\\a\."):
        lorakit.mix(["C:\\adapters\\a"], output=tmp_path / "mix")


def test_a_mix_with_an_adapter_of_unknown_data_cannot_be_shared(by_peft, trained, tmp_path):
    mixed = lorakit.mix([trained.output, by_peft("stranger")], output=tmp_path / "mix").output
    with pytest.raises(UserError, match=r"does not know what .*stranger was trained on"):
        lorakit.share(mixed)


def test_a_mix_replaces_neither_its_parts_nor_a_run(work, trained):
    shutil.copytree(trained.output, work.output)
    mixed = lorakit.mix([work.output], output=work.folder / "mix").output
    before = snapshot(work.folder)
    for parts, output in (([trained.output], work.output), ([mixed], mixed)):
        with pytest.raises(UserError, match="never replaces"):
            lorakit.mix(parts, output=output, overwrite=True)
    with pytest.raises(UserError, match="--overwrite"):
        lorakit.mix([trained.output], output=mixed)
    assert snapshot(work.folder) == before


def test_scale_is_a_mix_of_one_and_zero_is_the_base(by_peft, tiny, tmp_path):
    adapter = by_peft("a", target_modules="all-linear", use_rslora=True)

    def text(model, **options):
        return lorakit.generate(model, "hello", temperature=0, max_new_tokens=12, **options).texts[0]

    half = lorakit.mix({adapter: 0.5}, output=tmp_path / "half").output
    assert text(adapter, scale=0.5) == text(half)
    assert text(adapter, scale=0) == text(tiny)
    assert len({text(adapter), text(half), text(tiny)}) == 3
    with pytest.raises(UserError, match="whole model"):
        text(tiny, scale=2)
