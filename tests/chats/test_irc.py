from datetime import datetime, timedelta

import pytest

import lorakit
from tests.exports import dropped, read_exports, recognise_export

LOG = """--- Log opened
{0} *** Joins: bo (~bo@example.org)
{0} <@ann> bo: is \x02it\x02 \x0304,01red\x03?
{1}  * bo nods
=== cy is now known as dee
{1} < bo>\t<b> is
 bold
{1} <ann>
"""


@pytest.fixture
def save(tmp_path):
    def save(text, name="chan.log"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "stamps",
    [
        ("[23:59]", "[00:01]"),
        ("23:59:10", "00:01:10"),
        ("[11:59 PM]", "[12:01 AM]"),
        ("[2024-01-31 23:59:00]", "[2024-02-01 00:01:00]"),
        ("2024-01-31T23:59:00.5Z", "2024-02-01T00:01:00.5Z"),
        ("[31/01/2024 23:59]", "[01/02/2024 00:01]"),
        ("Jan 31 23:59:00", "Feb 01 00:01:00"),
    ],
)
def test_every_clients_stamps(save, stamps):
    path = save(LOG.format(*stamps))
    first, second = (export := read_exports([path])).messages
    assert recognise_export(path) == recognise_export(path.parent) == "IRC"
    assert [(m.role, m.content) for m in export.messages] == [
        ("ann", "bo: is it red?"),
        ("bo", "<b> is\n bold"),
    ]
    assert second.time - first.time == timedelta(minutes=2)
    assert dropped(export) == {"written by the app": 3, "/me action": 1, "empty": 1}


def test_the_date_comes_from_the_path_or_is_not_made_up(save, tiny):
    text = "[09:00] <ann> a\n[09:01] <bo> b\n[20:00] <ann> c\n"
    assert read_exports([save(text, "chan_20240131.log")]).messages[0].time == datetime(2024, 1, 31, 9)
    facts = lorakit.preview([save(text), save("[08:00] <cy> d", "later.log")], model={"name": tiny}).chat
    assert (facts.conversations, facts.first) == (3, None)


@pytest.mark.parametrize(
    "text",
    [
        "[00:40] <INFO> started\n[00:41] <warn> slow\n",
        "<Ann> hi\n<Bo> hello\n",
        "[00:40] The film opens.\n[00:45] <i>Music</i>\n[00:50] <music> plays\n",
        "A story\nabout a line\nlike this:\n[00:40] <ann> hi\n",
    ],
)
def test_other_text_is_not_claimed(save, text):
    assert recognise_export(save(text, "a.txt")) is None
