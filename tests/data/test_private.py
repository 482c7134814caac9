"""Private values are scrubbed, or else counted, in every format and field."""

import json

import pytest

import lorakit
from lorakit.system import text_file

SECRET = "ann@example.org or +44 20 7946 0123"
CALL = {"name": "dial", "arguments": {"to": 2025550143, "note": SECRET}}
USER = {"role": "user", "content": "hi"}
ANSWER = {"role": "assistant", "content": "hello"}
DATA = {
    "lines": (f"hello\n{SECRET}\n", "a.txt", {}),
    "text": (f"hello\n{SECRET}\n", "a.txt", {"format": "text"}),
    "cell": (f"text\n{SECRET}\n", "a.csv", {}),
    "prompt": ([{"prompt": SECRET, "completion": "A"}], "a.jsonl", {}),
    "system": ([{"prompt": "Q", "completion": "A"}], "a.jsonl", {"system": SECRET}),
    "rejected": ([{"prompt": "Q", "chosen": "A", "rejected": SECRET}], "a.jsonl", {}),
    "reasoning": ([{"messages": [USER, ANSWER | {"reasoning": SECRET}]}], "a.jsonl", {}),
    "tools": ([{"messages": [USER, ANSWER], "tools": [{"description": SECRET}]}], "a.jsonl", {}),
    "call": ([{"messages": [USER, ANSWER | {"tool_calls": [CALL]}]}], "a.jsonl", {}),
}
MAIL = (
    "From a Thu Apr 17 21:05:00 2025\nFrom: Ann <ann@example.org>\nMessage-ID: <1>\n\nCall +44 20 7946 0123\n"
)


@pytest.mark.parametrize("where", DATA)
def test_a_value_is_counted_and_on_request_scrubbed(examples, instruct, where):
    (content, name, keys), count = DATA[where], 3 if where == "call" else 2
    seen = examples(content, name, model=instruct, **keys)
    assert "7946" in json.dumps(seen.rows) and f"true replaces them): {count}." in seen.told
    seen = examples(content, name, model=instruct, chat={"scrub": True}, **keys)
    spans = json.dumps([(row["spans"], row.get("rejected", {}).get("spans")) for row in seen.rows])
    assert (
        "[email] or [phone]" in spans and "2025550143" not in spans and f"sets that): {count}." in seen.told
    )


@pytest.mark.parametrize(
    ("content", "name", "keys"),
    [
        (f"Ann: {SECRET}\nBo: thanks\nAnn: bye\n", "a.txt", {}),
        (f"Ann: {SECRET}\nBo: thanks\nAnn: bye\n", "a.txt", {"format": "lines"}),
        (f"Ann: hi\nwrite to\n{SECRET}\nBo: thanks\nI will\nsoon\n" * 3, "a.txt", {}),
        (f"author,text,timestamp\nAnn,{SECRET},2025-04-17\n", "a.csv", {}),
        (MAIL, "a.mbox", {"format": "text"}),
        (f"17/04/2025, 21:05 - Ann: {SECRET}\n", "a.txt", {"format": "lines"}),
        (f"sender,text\nAnn,{SECRET}\n", "a.csv", {"format": "lines"}),
    ],
)
def test_peoples_messages_are_scrubbed_however_they_are_read(examples, content, name, keys):
    learned = examples(content, name, **keys).learned
    assert "[email]" in learned and "[phone]" in learned and "example.org" not in learned
    assert "ann@example.org" in examples(content, name, chat={"scrub": False}, **keys).learned


def test_no_value_escapes_between_two_stretches_of_a_long_text(examples, monkeypatch):
    monkeypatch.setattr(text_file, "CHUNK_SIZE", 101)
    seen = examples(
        f"To {SECRET} in Elm\nStreet.\n" * 30, "a.txt", format="text", chat={"private_words": ["Elm Street"]}
    )
    assert seen.learned == "To [email] or [phone] in [private].\n" * 30 + "<|endoftext|>"


def test_share_names_the_file_and_line_of_a_value(tiny, write, tmp_path):
    data = write("hello\n\n" + "write to ann@post.org\n" * 3, "notes.txt")
    settings = {"train.max_steps": 50, "train.lr": 0.02, "train.save_epochs": None, "report.sample_tokens": 0}
    keys = {"format": "text", "eval_fraction": 0}
    output = lorakit.fit(data, model={"name": tiny}, data=keys, output=tmp_path / "out", **settings).output
    with pytest.raises(lorakit.UserError, match=r"e-mail address from notes\.txt, line 3"):
        lorakit.share(output)


def test_the_cache_follows_the_settings_and_holds_no_private_value(write, tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "cache"))
    data = write("speaker,text\n" + "+44 20 7946 0123,write to me@example.org\n" * 3, "a.csv")

    def chat(**keys):
        return lorakit.preview(data, model={"name": tiny}, chat=keys).chat

    assert chat().speakers == {"[phone] 1": 3}
    summaries = "".join(path.read_text("utf-8") for path in (tmp_path / "cache").rglob("*.json"))
    assert "[email]" in summaries and "7946 " not in summaries and "example.org" not in summaries
    assert chat(scrub=False).speakers == {"+44 20 7946 0123": 3}
    assert chat(private_words=["write"]).replaced == {"phone": 1, "email": 3, "word": 3}


def test_private_words_that_hide_nothing_are_announced_and_not_spelled(examples):
    rows, words = (
        [("Ann Lee", "ELM  street, ann@acme.org")],
        ["Elm Street", "Elm Stret", "elm", "Lee", "acme", "Le"],
    )
    assert (
        "match nothing (#2, #6; check their spelling): 2."
        in examples(rows, chat={"private_words": words}).told
    )
    assert "chat.scrub is off: 6" in examples(rows, chat={"private_words": words, "scrub": False}).told


def test_people_known_only_by_their_number_stay_apart(write, tiny):
    names = ["+1 202 555 0143", "+1 202 555 0144", "[phone] 1", "Ann Lee", "Bo"]
    later = write([("+1 202 555 0145", "ho"), (names[0], "ho")], "later.jsonl")
    settings = {"model.name": tiny, "data.eval": later, "chat.private_words": ["Ann"]}
    speakers = lorakit.preview(write([(name, "hi") for name in names]), **settings).chat.speakers
    assert speakers == {
        "[phone] 2": 2,
        "[phone] 3": 1,
        "[phone] 1": 1,
        "[private] Lee 1": 1,
        "Bo": 1,
        "[phone] 4": 1,
    }
