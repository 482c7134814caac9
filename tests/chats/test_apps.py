import json
import zipfile
from pathlib import Path

import pytest

from lorakit.errors import UserError
from tests.reading import learned_texts, preview, zipped

SAMPLES = Path(__file__).parent / "samples"
EXPORTS = sorted(path for path in SAMPLES.glob("*_*.*") if ".expected" not in path.name)
ROLES = [SAMPLES / "sharegpt.json", SAMPLES / "openai_messages.jsonl"]
EXPORTS.remove(ROLES[1])
CHAT = "17/04/2025, 21:05 - Ann: hi\n17/04/2025, 21:06 - Bo: hello\n"


def expected(sample):
    return [json.loads(line) for line in sample.with_suffix(".expected.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize("sample", EXPORTS, ids=lambda path: path.name)
def test_samples_give_their_expected_messages(sample, save, facts):
    nameless = save(sample.read_bytes())
    found = preview(nameless)
    assert found.records == expected(sample)
    assert sample.name.split("_")[0] in facts(nameless).apps[0].lower()
    assert "malformed" not in found.told


@pytest.mark.parametrize("sample", ROLES, ids=lambda path: path.name)
def test_training_sets_with_roles_are_no_exports(sample):
    assert (found := preview(sample)).records == expected(sample)
    assert "chat export" not in found.told


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*.zip")), ids=lambda path: path.name)
def test_a_folder_reads_like_its_zip_and_the_two_count_once(sample, tmp_path, save):
    with zipfile.ZipFile(sample) as archive:
        archive.extractall(folder := tmp_path / "unpacked")
    assert preview(folder).records == expected(sample)
    both = save({"data": {"train": [str(folder), str(sample)]}}, "recipe.yaml")
    assert preview(both).records == expected(sample)


@pytest.mark.parametrize(
    "content",
    [
        "CHAPTER I\n\nAnn: a name, text and more.\nIt was 17/04/2025, 21:05 - late: very.\n",
        "author,text\nAusten,It is a truth\n",
        "id,text\n1,hello\n",
        '{"prompt": "say \\"messages\\": hi", "completion": "role, content"}\n',
        "[2025-04-17 21:05:33] INFO: started\n[2025-04-17 21:05:34] ERROR: stopped\n",
        "17/04/2025 21:05 - walked the dog\n18/04/2025 21:05 - rain\n",
    ],
    ids=range(6),
)
def test_other_data_is_not_claimed(content, save):
    assert "Format: chat" not in preview(save(content)).told


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<!DOCTYPE html>\n<html>", r'(?s)no messages.*"<!DOCTYPE html>".*To export a chat'),
        ("17/04/2025, 21:05 - Ann: <Media omitted>", r"WhatsApp, and had 1 messages \(without text"),
        ((SAMPLES / "telegram_group.json").read_bytes()[:2000], "not valid JSON.*export the chat again"),
        (zipped({"_chat.txt": CHAT})[:-30], "not a readable zip"),
        (zipped({"photo.jpg": "x"}), "no known export"),
    ],
    ids=range(5),
)
def test_unusable_files_say_what_to_do(content, message, save):
    with pytest.raises(UserError, match=message):
        preview(save(content), format="chat")


def test_a_zip_bomb_is_refused_unread(save):
    with pytest.raises(UserError, match="unpacks to more than 200 times"):
        preview(save(zipped({"a.txt": CHAT, "b.txt": bytes(2**26)}), "a.zip"))


def test_zips_are_opened_two_deep(save):
    inner = zipped({"chat.txt": CHAT, "deep.zip": zipped({"chat.txt": CHAT.replace("h", "y")})})
    export = preview(save(zipped({"inner.zip": inner, "__MACOSX/._inner.zip": "x"})))
    assert export.said == ["hi", "hello"]
    assert "deep.zip was not opened" in export.told


def test_a_chat_that_was_sent_as_a_file_is_not_read(save):
    transcript = "18/04/2025, 09:00 - Cy: a.txt (file attached)\n18/04/2025, 09:01 - Cy: read that"
    export = preview(save(zipped({"a.txt": CHAT, "WhatsApp Chat with Cy.txt": transcript})))
    assert export.said == ["read that"]


def test_utf16_is_read_inside_a_zip(save):
    assert preview(save(zipped({"chat.txt": CHAT.encode("utf-16")}))).said == ["hi", "hello"]


def telegram_row(text, **more):
    return {
        "type": "message",
        "date": "2020-01-01T10:00:00",
        "from": "Ann",
        "from_id": 1,
        "text": text,
        **more,
    }


def test_telegram_flaws_are_mended(save):
    rows = [telegram_row(["BELL \\x41 \udc00", {"text": "🙂", "document_id": "BARE"}])]
    text = json.dumps({"messages": rows}, indent=1).replace("BELL", "\\x07").replace('"BARE"', "files/a.webp")
    assert preview(save(text)).said == ["\x07 \\x41 \ufffd🙂"]


def test_a_telegram_account_keeps_only_conversations(save):
    group = [telegram_row("a", **{"from": None, "from_id": number}) for number in (7, 8, 7)]
    group += [telegram_row("b", forwarded_from="Cy"), telegram_row(5)]
    account = {
        "personal_information": {},
        "chats": {"list": [{"messages": [telegram_row("news")], "type": "public_channel"}]},
        "left_chats": {"list": [{"type": "private_group", "messages": group}]},
    }
    export = preview(save(account))
    assert [speaker for speaker, _ in export.texts] == [f"Deleted account {n}" for n in (1, 2, 1)]
    assert export.unsaid == {"forwarded": 1, "malformed": 1, "in a channel, bot chat or notes to self": 1}


def test_encrypted_messenger_chats(save):
    rows = [
        {"senderName": "Zoë", "text": "café", "timestamp": 1700000002000},
        {"senderName": "Bo", "text": "User unsent a message", "timestamp": 1700000001500, "isUnsent": True},
        {"senderName": "Bo", "text": "when?", "timestamp": None},
        {"senderName": "Bo", "text": "Bo is my name.", "timestamp": 1700000001000},
    ]
    export = preview(save({"participants": ["Zoë", "Bo"], "threadName": "Bo", "messages": rows}))
    assert export.said == ["Bo is my name.", "café"]


def test_an_old_discord_package_without_its_account(save):
    table = "ID,Timestamp,Contents,Attachments\n2,2020-01-01 10:01:00.5+00:00,<@12> <:wave:34>,\n"
    table += "1,2020-01-01 10:00:00+00:00,NA,\n"
    export = preview(save(zipped({"Nachrichten\\900000000000000001\\messages.csv": table})))
    assert export.records == [{"speaker": "me", "text": "NA"}, {"speaker": "me", "text": "@someone :wave:"}]


def test_slack_channels_stay_apart_and_markup_is_expanded(save, facts):
    def day(text):
        return [{"type": "message", "user": "U1", "ts": "1712566993.1", "text": text}]

    members = {
        "users.json": [{"id": "U1", "name": "ann"}],
        "a/2024-04-08.json": day("<#C1|b> <!here> &amp;lt;"),
        "b/2024-04-08.json": day("<https://example.org|this> <mailto:a@example.org>"),
    }
    export = preview(path := save(zipped(members)))
    assert export.said == ["#b @here &lt;", "this a@example.org"]
    assert facts(path).chats == 2


def test_chatgpt_gives_the_branch_that_was_shown_last(save, tiny):
    def node(parent, role, text):
        return {"parent": parent, "message": {"author": {"role": role}, "content": {"parts": [text]}}}

    mapping = {
        "root": {"parent": None, "message": None},
        "q": node("root", "user", "Why is it flat?"),
        "new": node("q", "assistant", "Old yeast."),
        "old": node("q", "assistant", "No idea."),
    }
    export = preview(path := save([{"create_time": 1.7e9, "mapping": mapping, "current_node": "new"}]))
    assert export.texts == [("user", "Why is it flat?"), ("assistant", "Old yeast.")]
    [learned] = learned_texts(path, tiny)
    assert "Old yeast." in learned and "flat" not in learned
    assert export.unsaid == {"edited or answered again": 1}


MAILBOX = """From ann@example.org Mon Mar  1 09:00:00 2021
From: Ann Lee <ann@example.org>
Date: Mon, 1 Mar 2021 09:00:00 +0100
Message-ID: <1@example.org>
Content-Type: text/plain; charset=iso-8859-1
Content-Transfer-Encoding: quoted-printable

At the caf=E9? Write to desk@example.org.

>From noon on.
--=20
Ann, 1 High Street

From bo@example.org Thu Mar  4 09:00:00 2021
From: Bo <bo@example.org>
Date: Thu, 4 Mar 2021 09:00:00 +0100
In-Reply-To: <1@example.org>

Yes.

On 1 March 2021, Ann Lee wrote:
> At the café?
"""


@pytest.mark.parametrize(
    "content",
    [
        MAILBOX,
        MAILBOX.replace("\n", "\r\n"),
        MAILBOX.replace("\n", "\r"),
        MAILBOX.replace("printable", "printable "),
        MAILBOX.encode("utf-16"),
    ],
    ids=range(5),
)
def test_a_mailbox_is_what_people_wrote(save, content):
    assert preview(save(content)).texts == [
        ("Ann Lee", "At the café? Write to desk@example.org.\n\nFrom noon on."),
        ("Bo", "Yes."),
    ]


@pytest.mark.parametrize("name", ["a.mbox", "Inbox"])
def test_a_thread_of_mail_is_one_conversation_and_scrubbed(save, tiny, facts, name):
    path = save(MAILBOX.replace("From: Bo <bo@example.org>", "From: bo@example.org"), name)
    learned = "".join(learned_texts(path, tiny))
    assert "Yes." in learned and "@" not in learned
    assert ((chat := facts(path)).chats, chat.first, chat.last) == (1, *["2021-03-01T08:00:00"] * 2)


def test_a_table_with_times_and_chats(save, facts):
    table = "Chat;Date;Sender;Message\na;2025-04-17 10:01;Bo;2\na;2025-04-17 10:00;Ann;1\nb;2025-04-18;Cy;3\n"
    path = save(table)
    export = preview(path)
    assert export.said == ["1", "2", "3"]
    assert ((chat := facts(path)).apps, chat.chats, chat.first) == (["table"], 2, "2025-04-17T10:00:00")


@pytest.mark.parametrize("table", ["wer,was\nAnn,hi\n", '{"wer": "Ann", "was": "hi"}\n'])
def test_a_tables_columns_can_be_named(table, save):
    export = preview(save(table), speaker_column="wer", text_column="was")
    assert export.records == [{"speaker": "Ann", "text": "hi"}]


def test_a_chat_among_stories_does_not_make_the_folder_a_chat(save, tmp_path):
    save("speaker,text,mood\nAnn,hi,glad\n", "talk.csv")
    save("2025-04-17 21:05 - main: started\n", "app.log")
    assert preview(tmp_path).said == ["hi"]
    save("Once upon a time.", "story.md")
    with pytest.raises(UserError, match=r"chats and other text, such as story\.md\. To learn only the chats"):
        preview(tmp_path)
    found = preview(tmp_path, format="chat")
    assert found.dropped == {"files that hold no chat": 2} and "'mood'" in found.told


def test_an_export_is_known_whatever_it_is_called(save):
    assert preview(save(CHAT, "chat.csv")).texts == [("Ann", "hi"), ("Bo", "hello")]
