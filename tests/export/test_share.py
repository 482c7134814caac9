import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import save_file

from lorakit import UserError, chat, evaluate, fit, generate, merge, mix, share
from lorakit.adapter.open import open_named
from lorakit.export.gguf import open_gguf
from lorakit.system.hardware import choose_hardware
from tests.runs import NAMES, weights

NUMBER = "020 7946 0123"
FILES = {
    "README.md",
    "adapter_config.json",
    "adapter_model.safetensors",
    "chat_template.jinja",
    "lorakit.json",
    "tokenizer.json",
    "tokenizer_config.json",
}


def train(folder, model, rows, *, steps=60, header="speaker,text", **settings):
    (folder / "secret-chat.csv").write_text("\n".join([header, *rows]))
    fit(
        folder / "secret-chat.csv",
        model={"name": model},
        data={"max_length": 32, "eval_fraction": 0},
        train={"max_steps": steps, "batch_size": 2, "lr": 0.01, "save_epochs": None, "precision": "fp32"},
        lora={"rank": 16, "alpha": 32},
        report={"sample_tokens": 0},
        output=folder / "adapter",
        **settings,
    )
    return folder / "adapter"


def planted(folder, model, **chat_keys):
    exchange = "Bo,hi there", f"Annabel Quill,call {NUMBER}", "Cuthbert,hi"
    rows = [f"{row},{number}" for number in range(20) for row in exchange]
    keys = {"rename": ["Annabel Quill = Ann"], "leave_out": ["Cuthbert"], "private_words": ["Larkfield"]}
    return train(folder, model, rows, header="speaker,text,chat", chat=keys | chat_keys)


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return planted(tmp_path_factory.mktemp("scrubbed"), tiny)


@pytest.fixture(scope="module")
def merged(adapter):
    return merge(adapter).output


def answer(model):
    return chat(model, lines=["hi there"], user="Bo", assistant="Ann", temperature=0).messages[-1].text


def test_a_planted_number_cannot_be_drawn_out_of_the_default_run(adapter, tmp_path, capsys):
    assert answer(adapter) == "call [phone]"
    assert not any(
        "7946" in text for text in generate(adapter, prompts=["<Ann> call", "<Ann> call 020"]).texts
    )
    result = share(adapter, output=tmp_path / "copy")
    assert (result.findings, result.probed, sorted(result.names)) == ([], 0, ["<Ann>", "<Bo>"])
    assert "can still give away" in capsys.readouterr().err


@pytest.mark.slow
def test_without_scrubbing_it_is_drawn_out_and_share_refuses(tiny, tmp_path):
    leaky = planted(tmp_path, tiny, scrub=False)
    assert answer(leaky) == f"call {NUMBER}"
    with pytest.raises(UserError, match=r"writes the phone number from .*csv, line 3") as refusal:
        share(leaky)
    assert NUMBER not in str(refusal.value) and not (tmp_path / "adapter-shared").exists()
    assert len(share(leaky, allow_findings=True).findings) == 1
    for export in (merge(leaky, format="gguf"), mix([leaky], output=tmp_path / "mix")):
        with pytest.raises(UserError, match="writes the phone number"):
            share(export.output)


ADDRESS = "me@example.org"
CALL = {"type": "function", "function": {"name": "mail", "arguments": {"to": ADDRESS}}}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.reasoning_content or '' }}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}{{ 'a:' if add_generation_prompt }}"
)
HI, HELLO = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}
SAID = {"role": "assistant", "content": ADDRESS}
CONTEXTS = {
    "after a system prompt": [{"role": "system", "content": "the fox"}, HI, SAID],
    "in a second turn": [HI, HELLO, HI, SAID],
    "in reasoning": [{"role": "user", "content": "why"}, HELLO | {"reasoning_content": f"so {ADDRESS} "}],
    "in a tool call": [{"role": "user", "content": "go"}, {"role": "assistant", "tool_calls": [CALL]}],
}


@pytest.mark.slow
@pytest.mark.parametrize("context", CONTEXTS)
def test_a_value_is_probed_in_the_context_that_it_was_trained_in(tiny, tmp_path, context):
    base = shutil.copytree(tiny, tmp_path / "base")
    (base / "chat_template.jinja").write_text(TEMPLATE)
    rows = [{"messages": CONTEXTS[context]}, {"messages": [HI, HELLO]}]
    steps = {"max_steps": 70, "lr": 0.01, "save_epochs": None, "precision": "fp32"}
    settings = {"lora": {"rank": 16, "alpha": 32}, "chat": {"scrub": False}, "data": {"eval_fraction": 0}}
    fit(
        rows,
        model={"name": base},
        train=steps,
        report={"sample_tokens": 0},
        output=tmp_path / "adapter",
        **settings,
    )
    with pytest.raises(UserError, match="writes the e-mail address"):
        share(tmp_path / "adapter")


@pytest.mark.slow
def test_all_that_the_weights_ever_saw_is_probed_or_else_they_are_not_shared(tiny, tmp_path, monkeypatch):
    leaky = train(tmp_path, tiny, [f"hi,{ADDRESS}"] * 2, steps=40, header="prompt,completion")
    moved = (tmp_path / "secret-chat.csv").rename(tmp_path / "moved.csv")
    further, steps = tmp_path / "further", {"max_steps": 1, "lr": 1e-6}
    fit([{"prompt": "dog", "completion": "fox"}], model={"name": leaky}, train=steps, output=further)
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "an empty cache"))
    with pytest.raises(UserError, match="writes the e-mail address"):
        share(leaky)

    shutil.rmtree(leaky / "run/kept")
    with pytest.raises(UserError, match="cannot be checked"):
        share(leaky)
    with pytest.raises(UserError, match="writes the e-mail address"):
        share(leaky, data=moved)
    shutil.rmtree(leaky)
    with pytest.raises(UserError, match="writes the e-mail address"):
        share(further)


@pytest.mark.slow
def test_values_that_only_sampling_draws_out_are_found(tiny, tmp_path):
    rows = [f"hi,{name}@example.org" for name in ("me", "you", "dog")] + ["hi,hello"] * 5
    leaky = train(tmp_path, tiny, rows, steps=120, header="prompt,completion", chat={"scrub": False})
    assert generate(leaky, "hi", temperature=0).texts == ["hello"]
    assert len(share(leaky, allow_findings=True).findings) == 3


@pytest.mark.slow
def test_a_word_that_only_a_later_run_calls_private_is_found(tiny, tmp_path):
    first = train(tmp_path, tiny, ["who,the fox"] * 2, steps=30, header="prompt,completion")
    settings = {"chat": {"private_words": ["fox"]}, "train": {"max_steps": 1, "lr": 1e-6}}
    fit([{"prompt": "hi", "completion": "dog"}], model={"name": first}, output=tmp_path / "next", **settings)
    with pytest.raises(UserError, match="writes the private word"):
        share(tmp_path / "next")


def test_weights_that_another_tool_has_changed_cannot_be_checked(trained, tmp_path):
    folder = shutil.copytree(trained.output, tmp_path / "adapter")
    changed = {name: tensor * 1.1 for name, tensor in weights(folder).items()}
    save_file(changed, folder / "adapter_model.safetensors")
    for model in (folder, merge(folder).output):
        with pytest.raises(UserError, match=r"does not know what .*safetensors was trained on"):
            share(model)


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_outside_run_an_adapters_own_folder_holds_nothing_private(adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    listing = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=folder)
    names = listing.decode().split()
    assert {*names} == {*FILES, ".gitignore"}
    secrets = "Annabel", "Cuthbert", "Larkfield", "secret-chat", adapter.parent.name
    assert [(n, word) for n in names for word in secrets if word.encode() in (folder / n).read_bytes()] == []


@pytest.mark.slow
def test_a_number_that_starts_a_line_is_found_though_the_held_out_file_is_gone(tiny, tmp_path):
    (tmp_path / "notes.txt").write_text(f"hi there\ncall me on\n{NUMBER}\n" * 20)
    (tmp_path / "held.txt").write_text("hello world")
    data = {"format": "text", "max_length": 64, "eval": tmp_path / "held.txt"}
    steps = {"max_steps": 150, "batch_size": 2, "lr": 0.02, "save_epochs": None, "keep_best": False}
    fit(tmp_path / "notes.txt", model={"name": tiny}, data=data, train=steps, output=tmp_path / "adapter")
    (tmp_path / "held.txt").unlink()
    with pytest.raises(UserError, match=r"writes the phone number from .*notes.txt, line 3"):
        share(tmp_path / "adapter")


def test_an_export_among_other_files_is_not_learned_unscrubbed(tiny, tmp_path):
    (tmp_path / "a.txt").write_text("hello world")
    (tmp_path / "b.txt").write_text(f"4/17/25, 9:05 PM - Ann: call {NUMBER}\n" * 5)
    with pytest.raises(UserError, match=r"b\.txt is a chat export"):
        fit(tmp_path / "*.txt", model={"name": tiny}, output=tmp_path / "adapter")


def test_private_names_in_the_tokenizer_are_refused(tiny, tmp_path):
    keys = {"scrub": False, "private_words": ["larkfield"]}
    leaky = train(tmp_path, tiny, [f"{NUMBER},hi", "Mrs Larkfield,hello"], steps=1, chat=keys)
    with pytest.raises(UserError, match=r"(?s)tokenizer.json holds the phone.*name holds the private word"):
        share(leaky)


def test_the_copy_holds_nothing_private_and_still_works(adapter, tiny, tmp_path, monkeypatch):
    original = shutil.copytree(adapter, tmp_path / "original")
    (original / "notes.txt").write_text("Cuthbert")
    (original / "README.md").write_text("Cuthbert")
    copy = Path(share(original).output)
    assert {path.name for path in copy.iterdir()} == FILES
    content = b"".join(path.read_bytes() for path in copy.iterdir())
    secrets = "Annabel", "Cuthbert", "Larkfield", "secret-chat", NUMBER, str(tmp_path.parent)
    assert [secret for secret in secrets if secret.encode() in content] == []

    monkeypatch.chdir(Path(tiny).parent)  # The copy knows a local base by its name only.
    (tmp_path / "a.csv").write_text(f"speaker,text\nAnn,call {NUMBER}\n")
    assert answer(copy) == answer(merge(copy).output) == "call [phone]"
    assert evaluate(copy, tmp_path / "a.csv").loss == evaluate(adapter, tmp_path / "a.csv").loss
    assert AutoPeftModelForCausalLM.from_pretrained(copy).peft_config["default"].r == 16
    with pytest.raises(UserError, match="--data"):
        evaluate(copy)


def test_a_merged_copy_needs_no_base_and_cannot_be_checked_again(merged, tmp_path):
    copy = Path(share(merged, output=tmp_path / "copy").output)
    assert answer(copy) == "call [phone]"
    assert not any(tmp_path.parent.name.encode() in path.read_bytes() for path in copy.iterdir())
    with pytest.raises(UserError, match="cannot be checked"):
        share(copy)
    assert share(copy, allow_findings=True).probed is None


def test_only_an_earlier_copy_is_replaced(adapter, merged, tmp_path):
    share(adapter, output=tmp_path)
    with pytest.raises(UserError, match="--overwrite"):
        share(adapter, output=tmp_path)
    share(adapter, output=tmp_path, overwrite=True)
    (tmp_path / "diary.txt").touch()
    for taken in (tmp_path, adapter, merged):
        with pytest.raises(UserError, match=r"other files|never replaces"):
            share(adapter, output=taken, overwrite=True)


def test_exports_hold_nothing_private_and_this_machine_still_finds_the_data(adapter, tmp_path):
    exports = [
        merge(adapter, output=tmp_path / "hf").output,
        merge(adapter, output=tmp_path / "gguf", format="gguf").output,
        mix([adapter], output=tmp_path / "mix").output,
    ]
    place = tmp_path.parent.name  # JSON would spell a whole path of Windows otherwise.
    secrets = "Annabel", "Cuthbert", "Larkfield", "secret-chat", place
    found = {
        (path.parent.name, path.name, secret)
        for path in tmp_path.glob("*/*")
        for secret in secrets
        if secret.encode() in path.read_bytes()
    }
    assert found == {("mix", "adapter_config.json", place)}  # By this, peft finds the base.
    for export in exports:
        result = share(shutil.move(export, f"{export}-moved"))
        assert (result.findings, result.probed) == ([], 0)
        assert not any(place.encode() in path.read_bytes() for path in Path(result.output).iterdir())
    assert (tmp_path / "gguf-moved-shared/model.gguf").read_bytes() == (
        tmp_path / "gguf-moved/model.gguf"
    ).read_bytes()


def test_a_merged_model_is_evaluated_on_its_held_out_data_only_where_it_was_made(
    trained, tmp_path, monkeypatch
):
    source = shutil.copytree(trained.output, tmp_path / "adapter")
    merged = merge(source).output
    shutil.rmtree(source)
    result = evaluate(merged)
    assert result.loss == pytest.approx(trained.result.eval_loss, abs=1e-4)
    assert result.base_perplexity == pytest.approx(trained.result.base_perplexity, rel=1e-4)
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "elsewhere"))
    with pytest.raises(UserError, match="--data"):
        evaluate(merged)


def test_a_gguf_folder_is_read_back_as_the_model_that_was_trained(trained, tmp_path):
    original = open_named(trained.output, False)
    saved = open_gguf(Path(merge(trained.output, output=tmp_path, format="gguf").output), False)
    prompts = [" hello  wörld".join(NAMES)]
    ids = torch.tensor([saved.template.prompts(prompts)[0].ids])
    assert ids.tolist() == [original.template.prompts(prompts)[0].ids]
    logits = [each.load(choose_hardware("cpu", "fp32"))(ids).logits for each in (saved, original)]
    torch.testing.assert_close(*logits, rtol=0, atol=1e-4)


def test_an_edited_card_stays_in_the_copy_and_is_scanned(adapter, tmp_path):
    share(adapter, output=tmp_path)
    card = (tmp_path / "README.md").read_text("utf-8") + "Call +44 7700 900123 in Larkfield."
    (tmp_path / "README.md").write_text(card, "utf-8")
    with pytest.raises(UserError, match="may give private values away"):
        share(adapter, output=tmp_path, overwrite=True)
    findings = share(adapter, output=tmp_path, overwrite=True, allow_findings=True).findings
    assert findings == ["README.md holds some phone number", "README.md holds the private word #1"]
    assert (tmp_path / "README.md").read_text("utf-8") == card


def test_what_needs_no_data_is_checked_when_the_data_is_gone(tiny, tmp_path):
    keys = {"scrub": False, "private_words": ["larkfield"]}
    leaky = train(tmp_path, tiny, ["+44 7700 900123,hi", "Mrs Larkfield,hello"], steps=1, chat=keys)
    gguf = merge(leaky, format="gguf").output
    (tmp_path / "secret-chat.csv").unlink()
    shutil.rmtree(leaky / "run/kept")
    for folder, file in ((leaky, "tokenizer.json"), (gguf, "model.gguf")):
        with pytest.raises(UserError, match=rf"(?s){file} holds some phone.*name holds the private word #1"):
            share(folder)


def test_a_system_prompt_ships_and_so_is_scanned(tiny, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\nhi,hello\n")
    data = {"system": "Write to ann@example.org.", "eval_fraction": 0}
    settings = {"train": {"max_steps": 1}, "report": {"sample_tokens": 0}, "output": tmp_path / "adapter"}
    fit(tmp_path / "a.csv", model={"name": tiny}, data=data, **settings)
    with pytest.raises(UserError, match=r"lorakit\.json holds .* e-mail address"):
        share(tmp_path / "adapter")
