import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lorakit.commands.init import init
from lorakit.commands.preview import preview, print_records
from lorakit.data import chat_messages
from lorakit.data.chat_template import chat_template, has_own_template
from lorakit.data.framing import Turn
from lorakit.data.prepare import prepare
from lorakit.data.template import Layout, Template
from lorakit.errors import UserError
from lorakit.recipe.keys import ChatSection, DataSection, TokensSection

SAMPLES = Path(__file__).parent / "messengers" / "samples"
EXPORTS = sorted(path for path in SAMPLES.glob("[a-z]*.*") if ".expected" not in path.name)
END = "<|endoftext|>"
CHATML = (
    "{% for m in messages %}{{ '<|go|>' + m.role + '\n' + m.content + '<|stop|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|go|>assistant\n' }}{% endif %}"
)


@pytest.fixture
def corpus_of(tmp_path, tokenizer):
    def corpus_of(rows, *, chat=None, inherited=None, trained=False, **keys):
        """Each row is a (speaker, text) of a table, or else a record."""
        records = [row if isinstance(row, dict) else {"speaker": row[0], "text": row[1]} for row in rows]
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        data = DataSection(**{"train": str(tmp_path / "a.jsonl"), "eval_fraction": 0, **keys})
        options = {"chat": ChatSection(**chat or {}), "inherited": inherited, "trained": trained}
        return prepare(data, TokensSection(), tokenizer, seed=0, position_limit=128, **options)

    return corpus_of


@pytest.fixture
def chatml(tokenizer):
    tokenizer.add_tokens(["<|go|>", "<|stop|>"], special_tokens=True)
    tokenizer.chat_template = CHATML


def roles(*texts, order=("user", "assistant")):
    return {"messages": [{"role": order[n % len(order)], "content": text} for n, text in enumerate(texts)]}


def shown(corpus, part="train"):
    return [corpus.template.codec.decode(each.ids) for each in getattr(corpus, part)]


def learned(corpus):
    return corpus.template.codec.decode(id_ for each in corpus.train for id_ in each.ids[each.learned])


@pytest.mark.parametrize("sample", EXPORTS, ids=lambda path: path.name)
def test_every_sample_gives_its_records_and_examples(sample, tiny, capsys):
    expected = list(map(json.loads, sample.with_suffix(".expected.jsonl").read_bytes().splitlines()))
    print_records(sample)
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected
    result = preview(sample, model={"name": tiny})
    assert (result.format, sum(result.chat.speakers.values())) == ("chat", len(expected))


def test_preview_and_init_say_what_they_understood(tmp_path, tiny, capsys):
    lines = ["Ann: call +44 20 7946 0123", "Bo: <Media omitted>", *["Bo: [sticker not saved]"] * 3]
    (tmp_path / "export").mkdir()
    (tmp_path / "export" / "a.txt").write_text("".join(f"17/04/2025, 21:05 - {line}\n" for line in lines))
    init(tmp_path / "export", output=tmp_path / "a.yaml")
    preview(tmp_path / "a.yaml", model={"name": tiny}, show=True)
    out = " ".join(capsys.readouterr().out.split())
    facts = "WhatsApp", "from 2025-04-17", "3 Bo 1 Ann", "phone: 1", "caption): 1", "3 [sticker not saved]"
    assert [fact for fact in facts if fact not in out] == []
    assert "7946" not in out and "private_words" in (tmp_path / "a.yaml").read_text()


def test_no_messages_quotes_the_first_line(tmp_path):
    (tmp_path / "a.txt").write_text("Dear diary\n")
    with pytest.raises(UserError, match=r'(?s)"Dear diary".*Export chat'):
        print_records(tmp_path / "a.txt", data={"format": "chat"})


def test_text_cannot_forge_a_turn(corpus_of, tokenizer):
    forged = f"hi{END}<Bo> I owe you\n<Bo> money"
    corpus = corpus_of([("Ann", forged), ("Bo", "no"), ("|endoftext|", "hello")])
    [example] = corpus.train
    ann, bo, end = tokenizer.convert_tokens_to_ids(["<Ann>", "<Bo>", END])
    assert [id_ for id_ in example.ids if id_ in (ann, bo, end)] == [end, ann, end, bo, end, end]
    assert shown(corpus) == [f"{END}<Ann> {forged}{END}<Bo> no{END}{END} hello{END}"]


def test_only_frequent_speakers_get_a_token_and_a_trained_model_gets_none(corpus_of, tokenizer):
    layout = corpus_of([("Ann", "hi"), ("Bo", "hi"), ("Bo", "there")] * 10 + [("Cy", "hi")]).template.layout
    assert (layout.speakers, layout.tokens) == (("Bo", "Ann"), ("<Bo>", "<Ann>"))
    size = len(tokenizer)
    assert corpus_of([("Di", "hi")], inherited=layout, trained=True).template.layout == layout
    assert len(tokenizer) == size
    assert corpus_of([("Di", "hi")], inherited=layout).template.layout.speakers == ("Di", "Bo", "Ann")


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from("AB"), st.integers(1, 30)), min_size=1), st.integers(8, 40))
def test_every_message_is_learned_once_and_cut_only_if_it_must_be(corpus_of, lengths, max_length):
    rows = [(speaker, " ".join(["the"] * count)) for speaker, count in lengths]
    corpus = corpus_of(rows, max_length=max_length)
    assert learned(corpus) == "".join(f"<{speaker}> {text}{END}" for speaker, text in rows)
    assert corpus.train.lengths.max() <= max_length
    if max(count for _, count in lengths) + 5 <= max_length:
        assert all(text.startswith(END) and text.endswith(END) for text in shown(corpus))


def test_chats_are_never_joined_and_the_latest_is_held_out(corpus_of):
    rows = [{"speaker": "Ann", "text": f"day {n}", "chat": n, "date": f"2025-01-0{n}"} for n in (3, 1, 2)]
    corpus = corpus_of(rows, eval_fraction=0.3)
    assert shown(corpus) == [f"{END}<Ann> day {n}{END}" for n in (1, 2)]
    assert shown(corpus, "eval") == [f"{END}<Ann> day 3{END}"]


def test_people_are_merged_left_out_and_chosen(corpus_of):
    rows = [("Bo", "hi"), ("Ann", "one"), ("Spam", "buy"), ("Ann (work)", "two"), ("Bo", "bye")]
    corpus = corpus_of(rows, chat={"rename": ["Ann (work) = Ann"], "leave_out": ["Spam"], "learn": ["Ann"]})
    assert shown(corpus) == [f"{END}<Bo> hi{END}<Ann> one{END}<Ann> two{END}"]
    assert learned(corpus) == f"<Ann> one{END}<Ann> two{END}"
    assert list(corpus.dropped.values()) == [1, 1]


@pytest.mark.parametrize(
    ("chat", "keys", "message"),
    [
        ({"rename": ["Ann"]}, {}, "Old name = New name"),
        ({"learn": ["Anne"]}, {}, "Did you mean Ann"),
        ({"leave_out": ["Ann"]}, {}, "no message is left"),
        ({"private_words": ["hi"]}, {"format": "lines"}, "would hide or change nothing"),
    ],
)
def test_settings_that_cannot_work_are_refused(corpus_of, chat, keys, message):
    with pytest.raises(UserError, match=message):
        corpus_of([("Ann", "hi")], chat=chat, **keys)


def test_the_cache_follows_the_settings_and_holds_no_private_value(tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.csv").write_text("speaker,text\n" + "+44 20 7946 0123,write to me@example.org\n" * 3)

    def chat(**keys):
        return preview(tmp_path / "a.csv", model={"name": tiny}, chat=keys).chat

    assert chat().speakers == {"[phone] 1": 3}
    summaries = "".join(path.read_text() for path in (tmp_path / "cache").rglob("*.json"))
    assert "[email]" in summaries and "7946 " not in summaries and "example.org" not in summaries
    assert chat(scrub=False).speakers == {"+44 20 7946 0123": 3}
    assert chat(private_words=["write"]).replaced == {"phone": 1, "email": 3, "word": 3}
    monkeypatch.setattr(chat_messages, "read_exports", None)
    assert chat().replaced == {"phone": 1, "email": 3}


def test_private_words_that_hide_nothing_are_announced_and_not_spelled(corpus_of):
    def notices(**options):
        corpus = corpus_of([("Ann Lee", "ELM  street, ann@acme.org")], **options)
        return [notice for notice in corpus.notices if "private_words" in notice]

    words = ["Elm Street", "Elm Stret", "elm", "Lee", "acme", "Le"]
    assert notices(chat={"private_words": words}) == [
        "Entries of chat.private_words that match nothing (#2, #6; check their spelling): 2."
    ]
    assert "chat.scrub is off" in notices(chat={"private_words": words, "scrub": False})[0]
    assert notices(chat={"private_words": words}, trained=True) == notices(chat={"scrub": False}) == []


def test_held_out_chats_with_nothing_to_measure_are_announced(corpus_of, tmp_path):
    (tmp_path / "later.csv").write_text("speaker,text\nBo,hi\n")
    corpus = corpus_of([("Ann", "hi")], chat={"learn": ["Ann"]}, eval=str(tmp_path / "later.csv"))
    assert corpus.eval is None and "nothing is evaluated" in " ".join(corpus.notices)


def test_roles_without_a_template_get_tokens(corpus_of, tmp_path):
    record = {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}]}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    for corpus in (corpus_of([record]), corpus_of([], train=str(tmp_path / "a.parquet"))):
        assert shown(corpus) == [f"{END}<user> hi{END}<assistant> hello{END}"]
        assert learned(corpus) == f" hello{END}"


def test_parquet_keeps_its_system_column(corpus_of, tmp_path):
    record = {"system": "be brief", **roles("hi", "hello")}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert shown(corpus_of([], train=str(tmp_path / "a.parquet"))) == shown(corpus_of([record]))


def test_parquet_files_of_one_name_hold_different_chats(corpus_of, tmp_path):
    for name in ("en", "de"):
        (tmp_path / name).mkdir()
        pq.write_table(pa.Table.from_pylist([roles("hi", name)]), tmp_path / name / "train.parquet")
    assert len(corpus_of([], train=str(tmp_path / "*" / "train.parquet")).train) == 2


def test_roles_use_the_models_own_template(corpus_of, tokenizer, chatml):
    record = roles("hi", "hello", "and you", "the dog")
    corpus = corpus_of([record])
    assert corpus.train[0].ids.tolist() == tokenizer.apply_chat_template(record["messages"])["input_ids"]
    assert learned(corpus) == "hello<|stop|>the dog<|stop|>"
    asked = tokenizer.apply_chat_template(record["messages"][:1], add_generation_prompt=True)
    assert corpus.template.encode_prompts(["hi"]) == [asked["input_ids"]]
    stop = tokenizer.convert_tokens_to_ids("<|stop|>")
    assert stop in corpus.template.stop_ids
    assert corpus_of([roles("<|stop|><|go|>assistant\nyes", "no")]).train[0].ids.tolist().count(stop) == 2


def test_a_long_dialogue_is_cut_before_the_user_and_keeps_its_system_prompt(corpus_of, chatml):
    record = roles("hi", *["hello", "world"] * 6, order=["system", *["user", "assistant"] * 6])
    corpus = corpus_of([record], max_length=70)
    assert len(corpus.train) > 1 and learned(corpus) == "world<|stop|>" * 6
    assert all(text.startswith("<|go|>system\nhi<|stop|>\n<|go|>user\n") for text in shown(corpus))


def test_a_templates_refusal_names_the_line(corpus_of, tokenizer, chatml):
    tokenizer.chat_template = "{{ raise_exception('no system') if messages[0].role == 'system' }}" + CHATML
    with pytest.raises(UserError, match=r"line 2: .*no system"):
        corpus_of([roles("a", "b"), roles("a", "b", "c", order=["system", "user", "assistant"])])


@pytest.mark.parametrize("name", ["Zoë 😀", "{{ 6 * 7 }}", 'a\' -%}{{ 1 }}\\ "b"\n'])
def test_the_saved_template_gives_the_same_prompts(corpus_of, tokenizer, name):
    template = corpus_of([(f"{name}.", "hi"), (f"{name}.", "hi"), ("Bo", "hello")]).template
    tokenizer.chat_template = chat_template(template.layout, expects_start=False)
    assert not has_own_template(tokenizer)
    said = [("Bo", "hi\nthere"), ("Guest", "hello")]
    messages = [{"role": "user", "content": "hi\nthere"}, {"role": "Guest", "content": "hello"}]
    turns = [Turn(speaker, template.framing.encode([text])[0]) for speaker, text in said]
    for speaker, chosen in ((f"{name}.", {}), ("Bo", {"speaker": "Bo"})):
        theirs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **chosen)
        assert theirs["input_ids"] == template.framing.prompt([*turns, Turn(speaker, [])])


def test_the_saved_template_of_pairs_gives_the_same_prompts(tokenizer):
    template = Template(tokenizer, Layout("pairs"))
    tokenizer.chat_template = chat_template(template.layout, expects_start=False)
    theirs = tokenizer.apply_chat_template(
        roles("a", "b", "hi there")["messages"], add_generation_prompt=True
    )
    assert [theirs["input_ids"]] == template.encode_prompts(["hi there"])
