"""From a table to a model that is asked as it was trained."""

import json
import shutil

import pytest

from lorakit import UserError, chat, evaluate, fit, generate, init, merge, preview
from lorakit.inference.engine import Engine
from lorakit.recipe_file import load_recipe

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content + eos_token }}{% endfor %}"
TEMPLATE += "{{ 'assistant:' if add_generation_prompt }}"
END = "<|endoftext|>"
ROWS = "id,subject,body,label\n" + "".join(
    f"{n},the fox {n},hello there,{['blue', 'late'][n % 2]}\n" for n in range(8)
)


@pytest.fixture(scope="module", params=["own template", "no template"])
def adapter(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("instruct")
    base = shutil.copytree(tiny, folder / "base")
    if request.param == "own template":
        (base / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "a.csv").write_text(ROWS)
    data = {
        "system": "Sort it.",
        "prompt_template": "On {{ subject }}?",
        "completion_template": "{{ label }}",
    }
    settings = {"model.name": str(base), "train.max_steps": 1, "report.sample_tokens": 1}
    fit(folder / "a.csv", data=data | {"eval_fraction": 0.25}, output=folder / "out", **settings)
    return folder / "out"


@pytest.fixture
def asked(monkeypatch, tokenizer):
    """The text of every prompt that a model is given."""
    seen, real = [], Engine.add
    monkeypatch.setattr(
        Engine, "add", lambda self, new: seen.append(tokenizer.decode(new.prompt)) or real(self, new)
    )
    return seen


def laid_out(adapter, question, system="Sort it."):
    if (adapter.parent / "base/chat_template.jinja").exists():
        return f"system: {system}{END}" * bool(system) + f"user: {question}{END}assistant:"
    return f"{system}\n\n" * bool(system) + f"{question}\n"


def test_generate_and_chat_use_the_system_prompt_and_the_template(adapter, asked):
    generate(adapter, prompts=["dogs", "On dogs?"], max_new_tokens=1)
    chat(adapter, lines=["dogs"], max_new_tokens=1)
    generate(adapter, "dogs", system="Other.", max_new_tokens=1)
    chat(adapter, lines=["dogs"], system="", max_new_tokens=1)
    systems = ["Sort it.", "Sort it.", "Sort it.", "Other.", ""]
    assert asked == [laid_out(adapter, "On dogs?", system) for system in systems]
    assert "'Sort it.'" in (adapter / "README.md").read_text("utf-8")


def test_a_merged_model_reads_a_table_without_its_answers(adapter, asked, tmp_path):
    merged, output = merge(adapter, output=tmp_path / "merged").output, tmp_path / "answers.jsonl"
    for _ in range(2):
        texts = generate(merged, prompts=adapter.parent / "a.csv", output=output, max_new_tokens=2).texts
    assert sorted(asked[:8]) == [laid_out(adapter, f"On the fox {n}?") for n in range(8)]
    lines = list(map(json.loads, output.read_bytes().splitlines()))
    assert lines == [{"prompt": f"On the fox {n}?", "prediction": texts[n]} for n in range(8)]
    with pytest.raises(UserError, match="exists already"):
        generate(merged, "a", output=adapter.parent / "a.csv")


def test_a_file_of_conversations_is_asked_without_the_last_answer(adapter, asked, tmp_path):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "SECRET"}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    generate(adapter, prompts=tmp_path / "a.jsonl", max_new_tokens=1)
    assert asked == [laid_out(adapter, "hi")]


def test_eval_reads_new_data_with_the_saved_templates(adapter, tokenizer):
    trained = json.loads((adapter / "lorakit.json").read_bytes())["run"]["result"]["eval_loss"]
    assert evaluate(adapter).loss == pytest.approx(trained, abs=1e-2)
    lead = " " * (adapter.parent / "base/chat_template.jinja").exists()
    answers = tokenizer([f"{lead}blue{END}", f"{lead}late{END}"]).input_ids
    result = evaluate(adapter, adapter.parent / "a.csv")
    assert (result.examples, result.seen_examples) == (2, 6)
    assert result.tokens in {len(first) + len(second) for first in answers for second in answers}


def test_a_penalty_lessens_repeats_and_ignores_the_padding(tiny):
    options = {"temperature": 0, "max_new_tokens": 12}
    plain, [alone], together = (
        generate(tiny, prompts=prompts, repetition_penalty=penalty, **options).texts
        for prompts, penalty in ((["hi"], 1), (["hi"], 5), (["hi", "the quick brown fox"], 5))
    )
    assert together[0] == alone != plain[0]


def test_a_sentencepiece_continuation_keeps_its_leading_space(tiny_llama, monkeypatch):
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(tiny_llama).convert_tokens_to_ids(["▁the", "▁he"])
    monkeypatch.setattr(Engine, "add", lambda _, request: (request.ids.extend(ids), request.cancel()))
    assert generate(tiny_llama, "hello").texts == [" the he"]


def test_init_does_not_take_an_id_for_the_text(tmp_path):
    import pandas as pd

    pd.DataFrame({"id": ["0f3a9c-77e1-long-key"], "story": ["a b"]}).to_parquet(tmp_path / "a.parquet")
    assert (
        load_recipe(init(tmp_path / "a.parquet", output=tmp_path / "a.yaml").output, {}).data.text_column
        == "story"
    )


def test_data_with_roles_is_scrubbed_only_when_asked(tiny, tmp_path):
    messages = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "write to ann@example.org"}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"conversations": messages}))
    settings = ({}, {"scrub": True, "learn": ["gpt"]}, {"private_words": ["write"]})
    replaced = [
        preview(tmp_path / "a.jsonl", model={"name": tiny}, chat=each).chat.replaced for each in settings
    ]
    assert replaced == [None, {"email": 1}, {"email": 1, "word": 1}]


def test_empty_prompts_and_unknown_roles_are_named(tiny):
    answer = {"role": "assistant", "content": "hi"}
    rows = [
        {"messages": [{"role": role, "content": text}, answer]} for role, text in [("user", ""), ("usr", "a")]
    ]
    said = " ".join(preview(rows, model={"name": tiny}).notices)
    assert "an empty prompt, which were kept: 1" in said and "as they are: 'usr'" in said
