"""What an export says of how its model is prompted: all of training's template, and nothing private."""

import json
import re
import shutil
from datetime import datetime
from pathlib import Path

import gguf
import pytest
from transformers import AutoTokenizer

import lorakit

DATED = (
    "{{ strftime_now('%d %b %Y') }}"
    "{% for m in messages %}[{{ m.role }}] {{ m.content + eos_token }}{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)
HI = [{"role": "user", "content": "hi"}]


class AnotherDay(datetime):
    @classmethod
    def now(cls, tz=None):
        return cls(2001, 2, 3)


@pytest.fixture(autouse=True)
def on_another_day(exports, monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", AnotherDay)


def fit(folder, base, private_words=(), **keys):
    data = {"train": [{"q": "hi", "a": "fox"}], "completion_template": "{{ a }}", **keys}
    settings = {"train": {"max_steps": 1, "precision": "fp32"}, "report": {"sample_tokens": 0}}
    chat = {"private_words": list(private_words)}
    return lorakit.fit(
        model={"name": str(base)}, data=data, chat=chat, output=folder / "adapter", **settings
    ).output


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("dated") / "base")
    (folder / "chat_template.jinja").write_text(DATED)
    return folder


@pytest.fixture(scope="module")
def exports(base):
    adapter = fit(
        base.parent, base, ["Zeb", "Quill"], system="You are Zeb.", prompt_template="To Quill: {{ q }}"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.utils.chat_template_utils.datetime", AnotherDay)
        folders = {name: Path(lorakit.merge(adapter, format=name).output) for name in ("hf", "gguf")}
        return folders | {"mix": Path(lorakit.mix([adapter], output=base.parent / "mix").output)}


@pytest.fixture(scope="module")
def date(exports, base):
    trained_on = json.loads((base.parent / "adapter/lorakit.json").read_bytes())["template"]["date"]
    return datetime.fromisoformat(trained_on).strftime("%d %b %Y")


def prompt_of(folder, source=None):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(HI, chat_template=source, add_generation_prompt=True, tokenize=False)


def go_strings(folder):
    modelfile = Path(folder, "Modelfile").read_text("utf-8")
    return [text.encode().decode("unicode_escape") for text in re.findall(r'{{ "([^"]*)" }}', modelfile)]


@pytest.mark.parametrize("name", ["hf", "gguf", "mix"])
def test_no_file_holds_a_private_word_or_a_local_path(exports, tmp_path_factory, name):
    private = re.compile(rb"Zeb|Quill|" + re.escape(tmp_path_factory.getbasetemp().name.encode()))
    holders = [file.name for file in exports[name].iterdir() if private.search(file.read_bytes())]
    assert holders == (
        ["adapter_config.json"] if name == "mix" else []
    )  # peft finds a local base by its path.


def test_the_gguf_file_turns_a_message_into_the_prompt_of_training(exports, base, date):
    source = gguf.GGUFReader(exports["gguf"] / "model.gguf").fields["tokenizer.chat_template"].contents()
    turns = "[system] You are [private].<|endoftext|>[user] To [private]: hi<|endoftext|>[assistant]"
    assert prompt_of(base, source) == date + turns


@pytest.mark.parametrize("name", ["hf", "mix"])
def test_a_folders_template_writes_the_date_of_training(exports, base, date, name):
    assert prompt_of(exports[name]) == prompt_of(base).replace("03 Feb 2001", date) != prompt_of(base)


def test_the_modelfile_has_the_date_and_the_texts_of_training(exports, date):
    assert {f"{date}[system] ", "To [private]: ", "<|endoftext|>[assistant]"} <= {
        *go_strings(exports["gguf"])
    }
    lines = (exports["gguf"] / "Modelfile").read_text("utf-8").splitlines()
    assert {'SYSTEM """You are [private]."""', 'PARAMETER stop "<|endoftext|>"'} <= {*lines}


def test_a_chat_model_that_lorakit_did_not_train_keeps_its_template(base, tmp_path):
    assert "<|endoftext|>[assistant]" in go_strings(
        lorakit.merge(base, output=tmp_path, format="gguf").output
    )


@pytest.mark.parametrize(("format", "prompt"), [("text", "hi"), ("lines", "<|endoftext|>hi")])
def test_running_text_does_not_keep_the_bases_template(work, base, format, prompt):
    """From 0.30, Ollama prefers the file's template to the Modelfile's if it has tools or reasoning."""
    work.fit(model={"name": str(base)}, data={"format": format}, train={"max_steps": 1})
    file = gguf.GGUFReader(Path(lorakit.merge(work.output, format="gguf").output, "model.gguf"))
    assert prompt_of(base, file.fields["tokenizer.chat_template"].contents()) == prompt


def test_a_prompt_template_that_other_programs_cannot_apply_is_named(tiny, tmp_path, capsys):
    lorakit.merge(fit(tmp_path, tiny, prompt_template="Q: {{ q | lower }}"), format="gguf")
    assert "The prompt template changes a message" in capsys.readouterr().err


def test_a_name_stays_text_in_the_modelfile(work):
    name = 'A""" SYSTEM {{ .System }}\\'
    work.fit(data={"train": [{"speaker": name, "text": "hi"}] * 3, "format": "chat"}, train={"max_steps": 1})
    folder = Path(lorakit.merge(work.output, format="gguf").output)
    written = (folder / "Modelfile").read_text("utf-8")
    assert {line.split()[0] for line in written.splitlines()} == {"FROM", "TEMPLATE", "{{-", "PARAMETER"}
    assert written.count('"""') == 2
    assert any(f"<{name}>" in text for text in go_strings(folder))
