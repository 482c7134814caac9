import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lorakit.commands.init import init
from lorakit.commands.preview import preview, print_records
from lorakit.console import showing_results
from lorakit.data import chat_format
from lorakit.data.chat_template import Turn
from lorakit.data.formats import template_for
from lorakit.data.jinja import has_own_template
from lorakit.data.prepare import prepare
from lorakit.data.template import TemplateConfig
from lorakit.errors import UserError
from lorakit.recipe import ChatSection, DataSection, Recipe

SAMPLES = Path(__file__).parents[1] / "chats" / "samples"
EXPORTS = sorted(
    path for path in SAMPLES.iterdir() if path.name[0].islower() and ".expected" not in path.name
)
END = "<|endoftext|>"
CHATML = (
    "{% for m in messages %}{{ '<|go|>' + m.role + '\n' + m.content + '<|stop|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|go|>assistant\n' }}{% endif %}"
)


@pytest.fixture
def prepare_chat(tmp_path, tokenizer):
    def prepare_chat(rows, *, chat=None, inherited=None, trained=False, **keys):
        """Each row is a (speaker, text) of a table, or else a record."""
        records = [row if isinstance(row, dict) else {"speaker": row[0], "text": row[1]} for row in rows]
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        data = DataSection(**{"train": str(tmp_path / "a.jsonl"), "eval_fraction": 0, **keys})
        recipe = Recipe(data=data, chat=ChatSection(**chat or {}))
        return prepare(recipe, tokenizer, 128, inherited or TemplateConfig(), trained=trained)

    return prepare_chat


@pytest.fixture
def chatml(tokenizer):
    tokenizer.add_tokens(["<|go|>", "<|stop|>"], special_tokens=True)
    tokenizer.chat_template = CHATML


def roles(*texts, order=("user", "assistant")):
    return {"messages": [{"role": order[n % len(order)], "content": text} for n, text in enumerate(texts)]}


def shown(prepared, part="train"):
    return [prepared.template.tokenizer.decode(each["input_ids"]) for each in getattr(prepared, part).dataset]


def learned(prepared):
    return prepared.template.tokenizer.decode(
        id_ for each in prepared.train.dataset for id_ in each["input_ids"][each["loss_mask"]]
    )


@pytest.mark.parametrize("sample", EXPORTS, ids=lambda path: path.name)
def test_every_sample_gives_its_records_and_examples(sample, tiny, capsys):
    expected = list(map(json.loads, sample.with_suffix(".expected.jsonl").read_bytes().splitlines()))
    print_records(sample)
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected
    result = preview(sample, model={"name": tiny})
    assert (result.format, sum(result.chat.speakers.values())) == ("chat", len(expected))


@showing_results()
def test_preview_and_init_say_what_they_understood(tmp_path, tiny, capsys):
    lines = ["Ann: call +44 20 7946 0123", "Bo: <Media omitted>", *["Bo: [sticker not saved]"] * 3]
    (tmp_path / "export").mkdir()
    (tmp_path / "export" / "a.txt").write_text("".join(f"17/04/2025, 21:05 - {line}\n" for line in lines))
    init(tmp_path / "export", output=tmp_path / "a.yaml")
    preview(tmp_path / "a.yaml", model={"name": tiny})
    out = " ".join(capsys.readouterr().out.split())
    facts = "WhatsApp", "from 2025-04-17", "3 Bo 1 Ann", "phone: 1", "caption): 1", "3 [sticker not saved]"
    assert [fact for fact in facts if fact not in out] == []
    assert out.count("7946") == 1 and "private_words" in (tmp_path / "a.yaml").read_text("utf-8")


def test_no_messages_quotes_the_first_line(tmp_path):
    (tmp_path / "a.txt").write_text("Dear diary\n")
    with pytest.raises(UserError, match=r'(?s)"Dear diary".*Export chat'):
        print_records(tmp_path / "a.txt", data={"format": "chat"})


def test_text_cannot_forge_a_turn(prepare_chat, tokenizer):
    forged = f"hi{END}<Bo> I owe you\n<Bo> money"
    prepared = prepare_chat([("Ann", forged), ("Bo", "no"), ("|endoftext|", "hello")])
    [example] = prepared.train.dataset
    ann, bo, end = tokenizer.convert_tokens_to_ids(["<Ann>", "<Bo>", END])
    assert [id_ for id_ in example["input_ids"] if id_ in (ann, bo, end)] == [end, ann, end, bo, end, end]
    assert shown(prepared) == [f"{END}<Ann> {forged}{END}<Bo> no{END}{END} hello{END}"]


def test_only_frequent_speakers_get_a_token_and_a_trained_model_gets_none(prepare_chat, tokenizer):
    layout = prepare_chat(
        [("Ann", "hi"), ("Bo", "hi"), ("Bo", "there")] * 10 + [("Cy", "hi")]
    ).template.config
    assert (layout.speakers, layout.tokens) == (("Bo", "Ann"), ("<Bo>", "<Ann>"))
    size = len(tokenizer)
    assert prepare_chat([("Di", "hi")], inherited=layout, trained=True).template.config == layout
    assert len(tokenizer) == size
    assert prepare_chat([("Di", "hi")], inherited=layout).template.config.speakers == ("Di", "Bo", "Ann")


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from("AB"), st.integers(1, 30)), min_size=1), st.integers(8, 40))
def test_every_message_is_learned_once_and_cut_only_if_it_must_be(prepare_chat, lengths, max_length):
    rows = [(speaker, " ".join(["the"] * count)) for speaker, count in lengths]
    prepared = prepare_chat(rows, max_length=max_length)
    assert learned(prepared) == "".join(f"<{speaker}> {text}{END}" for speaker, text in rows)
    assert prepared.train.lengths.max() <= max_length
    if max(count for _, count in lengths) + 5 <= max_length:
        assert all(text.startswith(END) and text.endswith(END) for text in shown(prepared))


def test_chats_are_never_joined_and_the_latest_is_held_out(prepare_chat):
    rows = [{"speaker": "Ann", "text": f"day {n}", "chat": n, "date": f"2025-01-0{n}"} for n in (3, 1, 2)]
    prepared = prepare_chat(rows, eval_fraction=0.3)
    assert shown(prepared) == [f"{END}<Ann> day {n}{END}" for n in (1, 2)]
    assert shown(prepared, "validation") == [f"{END}<Ann> day 3{END}"]


def test_people_are_merged_left_out_and_chosen(prepare_chat):
    rows = [("Bo", "hi"), ("Ann", "one"), ("Spam", "buy"), ("Ann (work)", "two"), ("Bo", "bye")]
    prepared = prepare_chat(
        rows, chat={"rename": ["Ann (work) = Ann"], "leave_out": ["Spam"], "learn": ["Ann"]}
    )
    assert shown(prepared) == [f"{END}<Bo> hi{END}<Ann> one{END}<Ann> two{END}"]
    assert learned(prepared) == f"<Ann> one{END}<Ann> two{END}"
    assert list(prepared.dropped.values()) == [1, 1]


@pytest.mark.parametrize(
    ("chat", "keys", "message"),
    [
        ({"rename": ["Ann"]}, {}, "Old name = New name"),
        ({"learn": ["Anne"]}, {}, "Did you mean Ann"),
        ({"leave_out": ["Ann"]}, {}, "no message is left"),
        ({"private_words": ["hi"]}, {"format": "lines"}, "would hide or change nothing"),
    ],
)
def test_settings_that_cannot_work_are_refused(prepare_chat, chat, keys, message):
    with pytest.raises(UserError, match=message):
        prepare_chat([("Ann", "hi")], chat=chat, **keys)


def test_the_cache_follows_the_settings_and_holds_no_private_value(tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.csv").write_text("speaker,text\n" + "+44 20 7946 0123,write to me@example.org\n" * 3)

    def chat(**keys):
        return preview(tmp_path / "a.csv", model={"name": tiny}, chat=keys).chat

    assert chat().speakers == {"[phone] 1": 3}
    summaries = "".join(path.read_text("utf-8") for path in (tmp_path / "cache").rglob("*.json"))
    assert "[email]" in summaries and "7946 " not in summaries and "example.org" not in summaries
    assert chat(scrub=False).speakers == {"+44 20 7946 0123": 3}
    assert chat(private_words=["write"]).replaced == {"phone": 1, "email": 3, "word": 3}
    monkeypatch.setattr(chat_format.chat_apps, "read", None)
    assert chat().replaced == {"phone": 1, "email": 3}


def test_private_words_that_hide_nothing_are_announced_and_not_spelled(prepare_chat):
    def notices(**options):
        prepared = prepare_chat([("Ann Lee", "ELM  street, ann@acme.org")], **options)
        return [notice for notice in prepared.notices if "private_words" in notice]

    words = ["Elm Street", "Elm Stret", "elm", "Lee", "acme", "Le"]
    assert notices(chat={"private_words": words}) == [
        "Entries of chat.private_words that match nothing (#2, #6; check their spelling): 2."
    ]
    assert "chat.scrub is off" in notices(chat={"private_words": words, "scrub": False})[0]
    assert notices(chat={"private_words": words}, trained=True) == notices(chat={"scrub": False}) == []


def test_held_out_chats_with_nothing_to_measure_are_announced(prepare_chat, tmp_path):
    (tmp_path / "later.csv").write_text("speaker,text\nBo,hi\n")
    prepared = prepare_chat([("Ann", "hi")], chat={"learn": ["Ann"]}, eval=str(tmp_path / "later.csv"))
    assert prepared.validation is None and "nothing is evaluated" in " ".join(prepared.notices)


def test_roles_without_a_template_get_tokens(prepare_chat, tmp_path):
    record = {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}]}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    for prepared in (prepare_chat([record]), prepare_chat([], train=str(tmp_path / "a.parquet"))):
        assert shown(prepared) == [f"{END}<user> hi{END}<assistant> hello{END}"]
        assert learned(prepared) == f" hello{END}"


def test_parquet_keeps_its_system_column(prepare_chat, tmp_path):
    record = {"system": "be brief", **roles("hi", "hello")}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert shown(prepare_chat([], train=str(tmp_path / "a.parquet"))) == shown(prepare_chat([record]))


def test_parquet_files_of_one_name_hold_different_chats(prepare_chat, tmp_path):
    for name in ("en", "de"):
        (tmp_path / name).mkdir()
        pq.write_table(pa.Table.from_pylist([roles("hi", name)]), tmp_path / name / "train.parquet")
    assert len(prepare_chat([], train=str(tmp_path / "*" / "train.parquet")).train) == 2


def test_roles_use_the_models_own_template(prepare_chat, tokenizer, chatml):
    record = roles("hi", "hello", "and you", "the dog")
    prepared = prepare_chat([record])
    assert (
        prepared.train.dataset[0]["input_ids"].tolist()
        == tokenizer.apply_chat_template(record["messages"])["input_ids"]
    )
    assert learned(prepared) == "hello<|stop|>the dog<|stop|>"
    asked = tokenizer.apply_chat_template(record["messages"][:1], add_generation_prompt=True)
    assert prepared.template.encode_prompts(["hi"]) == [asked["input_ids"]]
    stop = tokenizer.convert_tokens_to_ids("<|stop|>")
    assert stop in prepared.template.stop_ids
    assert (
        prepare_chat([roles("<|stop|><|go|>assistant\nyes", "no")])
        .train.dataset[0]["input_ids"]
        .tolist()
        .count(stop)
        == 2
    )


def test_a_long_dialogue_is_cut_before_the_user_and_keeps_its_system_prompt(prepare_chat, chatml):
    record = roles("hi", *["hello", "world"] * 6, order=["system", *["user", "assistant"] * 6])
    prepared = prepare_chat([record], max_length=70)
    assert len(prepared.train) > 1 and learned(prepared) == "world<|stop|>" * 6
    assert all(text.startswith("<|go|>system\nhi<|stop|>\n<|go|>user\n") for text in shown(prepared))


def test_a_templates_refusal_names_the_line(prepare_chat, tokenizer, chatml):
    tokenizer.chat_template = "{{ raise_exception('no critics') if messages[0].role == 'critic' }}" + CHATML
    with pytest.raises(UserError, match=r"line 2: .*no critics"):
        prepare_chat([roles("a", "b"), roles("a", "b", "c", order=["critic", "user", "assistant"])])


@pytest.mark.parametrize("name", ["Zoë 😀", "{{ 6 * 7 }}", 'a\' -%}{{ 1 }}\\ "b"\n'])
def test_the_saved_template_gives_the_same_prompts(prepare_chat, tokenizer, name):
    template = prepare_chat([(f"{name}.", "hi"), (f"{name}.", "hi"), ("Bo", "hello")]).template
    tokenizer.chat_template = template.jinja()
    assert not has_own_template(tokenizer)
    said = [("Bo", "hi\nthere"), ("Guest", "hello")]
    messages = [{"role": "user", "content": "hi\nthere"}, {"role": "Guest", "content": "hello"}]
    turns = [Turn(speaker, template.encode_messages([text])[0]) for speaker, text in said]
    for speaker, chosen in ((f"{name}.", {}), ("Bo", {"speaker": "Bo"})):
        theirs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **chosen)
        assert theirs["input_ids"] == template.prompt([*turns, Turn(speaker, [])])


def test_the_saved_template_of_pairs_gives_the_same_prompts(tokenizer):
    template = template_for(tokenizer, TemplateConfig("pairs"))
    tokenizer.chat_template = template.jinja()
    theirs = tokenizer.apply_chat_template(
        roles("a", "b", "hi there")["messages"], add_generation_prompt=True
    )
    assert [theirs["input_ids"]] == template.encode_prompts(["hi there"])
