import pytest

from tests.reading import preview

LOG = """--- Log opened
{0} *** Joins: bo (~bo@example.org)
{0} <@ann> bo: is \x02it\x02 \x0304,01red\x03?
{1}  * bo nods
=== cy is now known as dee
{1} < bo>\t<b> is
 bold
{1} <ann>
"""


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
def test_every_clients_stamps(save, facts, stamps):
    found = preview(path := save(LOG.format(*stamps), "chan_2024-01-31.log"))
    assert found.texts == [("ann", "bo: is it red?"), ("bo", "<b> is\n bold")]
    assert found.unsaid == {"join, quit or /me": 4, "without text, such as media": 1}
    chat = facts(path)
    assert (chat.apps, chat.first[:16], chat.last[:16]) == (["IRC"], "2024-01-31T23:59", "2024-02-01T00:01")


def test_logs_without_a_date_follow_each_other_and_get_none(save, facts, tmp_path):
    save("[09:00] <ann> a\n\x1b[32m[09:01] <bo> b\x1b[0m\n[20:00] <ann> c\n", "1.log")
    save("[08:00] <cy> d", "2.log")
    assert preview(tmp_path).said == ["a", "b", "c", "d"]
    assert ((chat := facts(tmp_path)).conversations, chat.first) == (3, None)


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
    assert "Format: chat" not in preview(save(text, "a.txt")).told
