import io
import json
import random
import shutil

import pytest
import torch

from lorakit import UserError, chat, evaluate, fit, load, merge, preview
from lorakit.cli import main
from lorakit.inference.engine import Engine

SAYINGS = {"Ann": "hello world", "Bo": "the dog", "Zoë": "blue\n😀"}
QUICK = {"sample_tokens": 0}


def train(folder, model, name, content, **settings):
    (folder / name).write_text(content, encoding="utf-8")
    output = folder / "adapter"
    fit(folder / name, model={"name": model}, output=output, report=QUICK, **settings)
    return output


@pytest.fixture(scope="module")
def group(tiny, tmp_path_factory):
    """Three people, each of whom always says the same."""
    order = random.Random(0).choices(list(SAYINGS), weights=[4, 3, 2], k=200)
    rows = ({"speaker": name, "text": SAYINGS[name]} for name in order)
    return train(
        tmp_path_factory.mktemp("group"),
        tiny,
        "chat.jsonl",
        "\n".join(map(json.dumps, rows)),
        data={"max_length": 32},
        train={"max_steps": 120, "batch_size": 4, "lr": 0.01, "save_epochs": None, "precision": "fp32"},
        lora={"rank": 16, "alpha": 32},
    )


@pytest.fixture
def prompts(monkeypatch):
    """The ids of every prompt that the chat gives its model."""
    seen, real = [], Engine.add
    monkeypatch.setattr(
        Engine, "add", lambda self, request: seen.append(request.prompt) or real(self, request)
    )
    return seen


def said(model, *lines, **options):
    messages = chat(model, lines=lines, **{"temperature": 0, **options}).messages
    return [(message.speaker, message.text) for message in messages]


def test_the_chosen_person_answers_and_stops(group):
    assert said(group, "hi") == [("Bo", "hi"), ("Ann", SAYINGS["Ann"])]
    assert said(group, "hi", assistant="Bo") == [("Ann", "hi"), ("Bo", SAYINGS["Bo"])]
    assert said(group, "/user Guest", "/assistant Zoë", "//hi") == [("Guest", "/hi"), ("Zoë", SAYINGS["Zoë"])]


def test_the_group_can_be_watched(group):
    messages = said(group, watch=4)
    assert len(messages) == 4 and len(set(messages)) > 1 and set(messages) <= set(SAYINGS.items())


def test_retry_undo_reset_and_quit(group):
    assert said(group, "/undo", "/retry", "one", "two", "/undo") == said(group, "one")
    assert said(group, "one", "/reset", "two", "/quit", "three") == said(group, "two")
    wild = {"temperature": 5, "seed": 1, "max_new_tokens": 8}
    first, again = said(group, "one", **wild), said(group, "one", "/retry", **wild)
    assert first == said(group, "one", **wild)
    assert len(again) == 2 and again[0] == first[0] and again[1] != first[1]


def test_piped_lines_are_answered_on_stdout(group, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbf/user Ann\r\nhi \xff\r\n")))
    assert main(["chat", str(group), "--assistant", "Zoë", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "Zoë: blue\n  😀\n"


def test_quitting_leaves_the_callers_stdin_open(group, monkeypatch):
    monkeypatch.setattr("sys.stdin", piped := io.StringIO("/quit\nthe caller's\n"))
    assert chat(group).messages == []
    assert piped.read() == "the caller's\n"


def test_a_command_without_its_name_lists_the_people(group, capsys):
    said(group, "/user")
    assert "Here are Ann, Bo" in capsys.readouterr().err


def test_whole_old_turns_are_dropped_when_the_context_fills(group, prompts, capsys):
    assert len(said(group, *["the quick brown fox jumps"] * 12, max_new_tokens=20)) == 24
    _, tokenizer = load(group)
    assert 90 < max(map(len, prompts)) <= 108
    assert {tokenizer.decode(ids[:2]) for ids in prompts} <= {"<|endoftext|><Ann>", "<|endoftext|><Bo>"}
    assert capsys.readouterr().err.count("The context is full") == 1


def test_a_merged_model_talks_alike_and_its_tokenizer_gives_the_same_prompt(group, prompts, tmp_path):
    merged = merge(group, output=tmp_path / "merged").output
    assert said(merged, "hi") == said(group, "hi")
    _, tokenizer = load(merged)
    asked = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], add_generation_prompt=True)
    assert prompts == [asked["input_ids"]] * 2


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        ([], {"assistant": "Anne"}, "Did you mean Ann"),
        ([], {"system": "Be brief"}, "no system prompt"),
        ([], {"watch": 0}, "a number of messages"),
        (["/rety"], {}, "Did you mean /retry"),
    ],
)
def test_mistakes_say_what_to_do(group, lines, options, message):
    with pytest.raises(UserError, match=message):
        said(group, *lines, **options)


def test_a_plain_model_is_sent_to_generate(tiny):
    with pytest.raises(UserError, match="lorakit generate"):
        said(tiny, "hi")


def test_eval_gives_each_speakers_loss(group, tmp_path):
    result = evaluate(group)
    assert {"Ann", "Bo"} <= set(result.speaker_loss) <= set(SAYINGS)
    trained = json.loads((group / "lorakit.json").read_text())["run"]["result"]
    assert result.loss == pytest.approx(trained["eval_loss"], rel=1e-3)
    assert result.base_perplexity == pytest.approx(trained["base_perplexity"], rel=1e-3)

    (tmp_path / "a.csv").write_text("speaker,text\nAnn,the lazy dog\nGuest,hi\n")
    model, tokenizer = load(group)
    ids = tokenizer("<|endoftext|><Ann> the lazy dog<|endoftext|>", return_tensors="pt").input_ids
    with torch.no_grad():
        expected = model(input_ids=ids, labels=ids).loss.item()
    swapped = evaluate(group, tmp_path / "a.csv").speaker_loss
    assert set(swapped) == {"Ann", "(others)"}
    assert result.speaker_loss["Ann"] < swapped["Ann"] == pytest.approx(expected, rel=1e-4)


def test_the_right_speakers_give_a_lower_loss_than_shuffled_ones(group, tmp_path):
    names = list(SAYINGS) * 10
    losses = []
    for speakers in (names, random.Random(0).sample(names, len(names))):
        rows = (json.dumps({"speaker": a, "text": SAYINGS[b]}) for a, b in zip(speakers, names, strict=True))
        (tmp_path / "a.jsonl").write_text("\n".join(rows))
        losses.append(evaluate(group, tmp_path / "a.jsonl").loss)
    assert losses[0] < losses[1]


def test_preview_on_an_adapter_sees_its_tokens(group, tiny):
    data = group.parent / "chat.jsonl"
    further, fresh = (preview(data, model={"name": name}) for name in (str(group), tiny))
    assert further.tokens + further.eval_tokens == fresh.tokens + fresh.eval_tokens


@pytest.mark.parametrize(
    ("name", "content", "settings", "prompt"),
    [
        ("a.csv", "prompt,completion\nhi,there\n", {}, None),
        ("a.txt", "<A> hi\n<B> there\n", {"tokens": {"add": ["<A>", "<B>"]}}, "\n<B> hi\n<A>"),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "there"}]}',
            {},
            "<|endoftext|><user> hi<|endoftext|><assistant>",
        ),
    ],
    ids=["pairs", "text with speakers", "roles"],
)
def test_other_kinds_of_adapter(tiny, tmp_path, prompts, name, content, settings, prompt):
    steps = {"max_steps": 1 if prompt else 25, "lr": 0.02, "save_epochs": None}
    adapter = train(tmp_path, tiny, name, content, train=steps, **settings)
    [_, (_, answer)] = said(adapter, "hi", max_new_tokens=5)
    if prompt:
        assert [load(adapter)[1].decode(ids) for ids in prompts] == [prompt]
    else:
        assert answer == "there"


def test_a_models_own_template_is_trained_in_and_kept(tiny, tokenizer, tmp_path, prompts):
    base = shutil.copytree(tiny, tmp_path / "base")
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}] {{ m.content + eos_token }}{% endfor %}"
    tokenizer.save_pretrained(base)
    record = {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "there"}]}
    steps = {"max_steps": 25, "lr": 0.02, "save_epochs": None}
    adapter = train(tmp_path, str(base), "a.jsonl", json.dumps(record), train=steps)
    assert said(adapter, "hi") == [("user", "hi"), ("assistant", "there")]
    assert prompts == [tokenizer("[user] hi<|endoftext|>[assistant]").input_ids]
    assert load(adapter)[1].chat_template == tokenizer.chat_template
