"""A messenger's chats, on their way to examples."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import lorakit
from lorakit.commands.preview import print_records
from lorakit.console import showing_results
from lorakit.data.records import Message
from lorakit.data.template import TemplateConfig, has_own_template, template_for
from lorakit.data.tokenizer import add_tokens
from lorakit.errors import UserError

SAMPLES = Path(__file__).parents[1] / "chats" / "samples"
EXPORTS = sorted(
    path for path in SAMPLES.iterdir() if path.name[0].islower() and ".expected" not in path.name
)
END = "<|endoftext|>"


@pytest.mark.parametrize("sample", EXPORTS, ids=lambda path: path.name)
def test_every_sample_gives_its_records_and_examples(sample, tiny, capsys):
    expected = list(map(json.loads, sample.with_suffix(".expected.jsonl").read_bytes().splitlines()))
    print_records(sample)
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected
    result = lorakit.preview(sample, model={"name": tiny})
    assert (result.format, sum(result.chat.speakers.values())) == ("chat", len(expected))


@showing_results()
def test_preview_and_init_say_what_they_understood(write, tmp_path, tiny, capsys):
    lines = ["Ann: call +44 20 7946 0123", "Bo: <Media omitted>", *["Bo: [sticker not saved]"] * 3]
    export = write("".join(f"17/04/2025, 21:05 - {line}\n" for line in lines), "a.txt")
    lorakit.preview(lorakit.init(export, output=tmp_path / "a.yaml").output, model={"name": tiny})
    out = " ".join(capsys.readouterr().out.split())
    facts = "WhatsApp", "from 2025-04-17", "3 Bo 1 Ann", "phone: 1", "media): 1", "3 [sticker not saved]"
    assert [fact for fact in facts if fact not in out] == []
    assert out.count("7946") == 1 and "private_words" in (tmp_path / "a.yaml").read_text("utf-8")


def test_no_messages_quotes_the_first_line(examples):
    with pytest.raises(UserError, match=r'(?s)"Dear diary".*Export chat'):
        examples("Dear diary\n", "a.txt", format="chat")


def test_text_cannot_forge_a_turn(examples, tokenizer):
    forged = f"hi{END}<Bo> I owe you\n<Bo> money"
    seen = examples([("Ann", forged), ("Bo", "no"), ("|endoftext|", "hello")])
    ann, bo, end = len(tokenizer), len(tokenizer) + 1, tokenizer.eos_token_id
    assert [id_ for id_ in seen.ids[0] if id_ in (ann, bo, end)] == [end, ann, end, bo, end, end]
    assert seen.texts == [f"{END}<Ann> {forged}{END}<Bo> no{END}{END} hello{END}"]


def test_only_frequent_speakers_get_a_token_and_the_most_talkative_is_first(examples, tokenizer):
    seen = examples([("Ann", "hi"), ("Bo", "hi"), ("Bo", "there")] * 10 + [("Cy", "hi")])
    new = [id_ - len(tokenizer) for ids in seen.ids for id_ in ids if id_ >= len(tokenizer)]
    assert new == [1, 0, 0] * 10 and "whose name is spelled out: 1" in seen.told


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from("AB"), st.integers(1, 30)), min_size=1), st.integers(8, 40))
def test_every_message_is_learned_once_and_cut_only_if_it_must_be(examples, lengths, max_length):
    rows = [(speaker, " ".join(["the"] * count)) for speaker, count in lengths]
    seen = examples(rows, max_length=max_length)
    assert seen.learned == "".join(f"<{speaker}> {text}{END}" for speaker, text in rows)
    assert max(map(len, seen.ids)) <= max_length
    if max(count for _, count in lengths) + 5 <= max_length:
        assert all(text.startswith(END) and text.endswith(END) for text in seen.texts)


def at(hour, text, chat="a"):
    return {"speaker": "Ann", "text": text, "chat": chat, "date": f"2025-01-01 {hour:02}:00"}


def test_chats_and_silences_part_conversations_and_the_latest_are_held_out(examples):
    rows = [at(0, "a"), at(1, "b"), at(20, "late"), at(9, "x", "b"), at(5, "y", "c")]
    seen = examples(rows, eval_fraction=0.4)
    assert seen.texts == [f"{END}<Ann> a{END}<Ann> b{END}", f"{END}<Ann> y{END}"]
    assert "the latest 2 of 5 messages" in seen.told


@pytest.mark.parametrize(("text", "kept"), [("abcdefghij", "abcdefgh"), ("a", "a")])
def test_a_single_conversation_leaves_something_to_train_on(examples, text, kept):
    seen = examples([("Ann", letter) for letter in text], eval_fraction=0.2)
    assert seen.learned == "".join(f"<Ann> {letter}{END}" for letter in kept)


def test_people_are_merged_left_out_and_chosen(examples):
    rows = [("Bo", "hi"), ("Ann", "one"), ("Spam", "buy"), ("Ann\u00a0(work)", "two"), ("Bo", "bye")]
    seen = examples(rows, chat={"rename": ["Ann (work) = Ann"], "leave_out": ["Spam"], "learn": ["Ann"]})
    assert seen.texts == [f"{END}<Bo> hi{END}<Ann> one{END}<Ann> two{END}"]
    assert seen.learned == f"<Ann> one{END}<Ann> two{END}" and list(seen.dropped.values()) == [1, 1]


@pytest.mark.parametrize(
    ("chat", "keys", "message"),
    [
        ({"rename": ["Ann"]}, {}, "Old name = New name"),
        ({"rename": ["Ann = "]}, {}, "renamed to nothing"),
        ({"learn": ["Anne"]}, {}, "Did you mean Ann"),
        ({"leave_out": ["Ann"]}, {}, "no message is left"),
        ({"leave_out": ["Ann"]}, {"format": "lines"}, "would hide or change nothing"),
        ({}, {"system": "Be brief."}, "no use for data.system"),
    ],
)
def test_settings_that_cannot_work_are_refused(examples, chat, keys, message):
    with pytest.raises(UserError, match=message):
        examples([("Ann", "hi")], chat=chat, **keys)


def test_held_out_chats_with_nothing_to_measure_are_announced(examples, write):
    seen = examples(
        [("Ann", "hi")], chat={"learn": ["Ann"]}, eval=write("speaker,text\nBo,hi\n", "later.csv")
    )
    assert "nothing is evaluated" in seen.told


@pytest.mark.parametrize("name", ["Zoë 😀", "{{ 6 * 7 }}", 'a\' -%}{{ 1 }}\\ "b"\n'])
def test_the_saved_jinja_gives_the_same_prompts(tokenizer, name):
    config = TemplateConfig("chat", (f"<{name}>", "<Bo>"), speakers=(name, "Bo"))
    add_tokens(tokenizer, config.tokens)
    template = template_for(tokenizer, config)
    tokenizer.chat_template = template.jinja
    assert not has_own_template(tokenizer)
    messages = [Message("user", "hi\nthere"), Message("Guest", "hello")]
    turns = [{"role": message.role, "content": message.content} for message in messages]
    for role, chosen in (("assistant", {}), ("Bo", {"speaker": "Bo"})):
        theirs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, **chosen)
        assert theirs["input_ids"] == template.prompt(messages, role=role)
