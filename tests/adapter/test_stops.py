"""Other programs stop where training taught the model to."""

import json
import re
from pathlib import Path

import pytest
from transformers import GenerationConfig

import lorakit
from tests.runs import Workspace

TURNS = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


@pytest.fixture
def work(tmp_path, tokenizer, save_random_model):
    """A base whose turns end in another token than its texts."""
    tokenizer.add_tokens(["<|turn|>", "<|stop|>"], special_tokens=True)
    tokenizer.chat_template = TURNS
    base = save_random_model("gpt2", tokenizer, n_layer=1, n_embd=32, n_head=2, initializer_range=0.3)
    work = Workspace(tmp_path, base)
    (tmp_path / "pairs.jsonl").write_text(json.dumps({"prompt": "Hello", "completion": "hi"}))
    work.pairs = {"train": str(tmp_path / "pairs.jsonl"), "format": "pairs", "eval_fraction": 0}
    work.stops = [tokenizer.convert_tokens_to_ids("<|stop|>"), tokenizer.eos_token_id]
    return work


def test_an_adapter_stops_when_loaded_merged_or_used_as_its_card_says(work, monkeypatch, capsys):
    adapter = work.fit(data=work.pairs, train={"max_steps": 30, "save_epochs": None}).output
    assert lorakit.load(adapter, device="cpu")[0].generation_config.eos_token_id == work.stops
    assert GenerationConfig.from_pretrained(lorakit.merge(adapter).output).eos_token_id == work.stops
    monkeypatch.chdir(adapter)
    exec(re.findall(r"```python\n(.*?)```", Path("README.md").read_text("utf-8"), re.DOTALL)[0], {})
    assert capsys.readouterr().out.endswith("assistant\nhi<|stop|>\n")


def test_a_fully_trained_model_stops(work):
    model = work.fit(data=work.pairs, train={"method": "full", "max_steps": 1}).output
    assert GenerationConfig.from_pretrained(model).eos_token_id == work.stops
