from datetime import datetime, timedelta

import pytest

from lorakit.data.messengers import People, hold_out_latest, split_conversations, summarise
from lorakit.data.records import Message, Origin
from lorakit.errors import UserError

START = datetime(2025, 4, 17)


def said(text, hour=None, chat="a", speaker="Ann"):
    time = None if hour is None else START + timedelta(hours=hour)
    return Message(speaker, text, Origin("chat.txt", 1), chat, time)


def texts(conversations):
    return ["".join(message.text for message in conversation) for conversation in conversations]


def test_silences_and_chats_part_conversations():
    messages = [
        said("a", 0),
        said("x", 0, "b"),
        said("b", 1),
        said("c", 0.5),
        said("d", 9),
        said("y", 1, "b"),
    ]
    assert texts(split_conversations(messages, timedelta(hours=2))) == ["abc", "xy", "d"]


def test_the_latest_conversations_are_held_out():
    messages = [said("a", 0), said("b", 90), said("x", 50, "b"), said("y", 10, "c")]
    train, held_out = hold_out_latest(split_conversations(messages), 0.5)
    assert (texts(train), texts(held_out)) == (["a", "y"], ["x", "b"])


@pytest.mark.parametrize(
    ("text", "fraction", "may_cut", "expected"),
    [
        ("abcdefghij", 0.2, True, (["abcdefgh"], ["ij"])),
        ("abcdefghij", 0.2, False, (["abcdefghij"], [])),
        ("abcdefghij", 0, True, (["abcdefghij"], [])),
        ("a", 0.5, True, (["a"], [])),
    ],
)
def test_a_single_conversation_leaves_something_to_train_on(text, fraction, may_cut, expected):
    train, held_out = hold_out_latest([[said(letter) for letter in text]], fraction, may_cut=may_cut)
    assert (texts(train), texts(held_out)) == expected


def test_people_are_merged_left_out_and_chosen():
    people = People({"+1 202": "Ann", "Annie": "Ann"}, leave_out=["Cy"], learn=["Ann"])
    names = ["+1\u00a0202", "Annie", "Bo", "Cy"]
    people.check(names)
    kept, left_out = people.apply([said("hi", speaker=name) for name in names])
    assert [(m.speaker, m.learned) for m in kept] == [("Ann", True), ("Ann", True), ("Bo", False)]
    assert left_out == 1


def test_a_misspelt_name_is_refused():
    with pytest.raises(UserError, match=r"leave out 'Anni'.*Did you mean Annie"):
        People(leave_out=["Anni"]).check(["Annie", "Bo"])


def test_the_summary_shows_likely_placeholders():
    messages = [said("Wiadomość usunięta", hour) for hour in (2, 0, 1)] + [said("ok", 1, "b", "Bo")] * 4
    summary = summarise(messages, ["WhatsApp"], 2, None)
    assert (summary.chats, summary.first, summary.last) == (2, "2025-04-17T00:00:00", "2025-04-17T02:00:00")
    assert list(summary.speakers.items()) == [("Bo", 4), ("Ann", 3)]
    assert summary.frequent_lines == {"Wiadomość usunięta": 3}
