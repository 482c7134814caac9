"""Exports that are rows of JSON or CSV: Telegram, Meta, Slack, Discord, ChatGPT, and any table with speakers.

Each reader says which chat a file holds, and how one of its rows becomes an entry.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime
from functools import lru_cache, partial
from pathlib import PurePosixPath
from typing import Any
from xml.sax.saxutils import unescape

import ijson

from lorakit.chats.export import NOTICE, Entry, Export, parse_time, place
from lorakit.data.records import Message, Row, plain
from lorakit.data.sources import tables
from lorakit.data.sources.json import json_values, read_json
from lorakit.errors import UserError
from lorakit.recipe import DataSection
from lorakit.system.text_file import TextFile

Fields = dict[str, Any]
Entries = list[tuple[int, Entry]]
Parse = Callable[[Fields], Entry]


def parsed(parse: Callable[[Any], Entry], row: object) -> Entry:
    """Apps change their layouts unannounced. One odd row is counted, and does not cost all the others."""
    try:
        entry = parse(row)
    except (AttributeError, LookupError, TypeError, ValueError):
        return "malformed"
    is_sound = isinstance(entry, str) or (isinstance(entry.role, str) and isinstance(entry.content, str))
    return entry if is_sound else "malformed"


# Telegram Desktop's result.json, of one chat or of a whole account.

_TELEGRAM_LISTS = ("messages", "chats.list.item.messages", "left_chats.list.item.messages")
_NOT_CONVERSATIONS = {
    "saved_messages", "replies", "verification_codes", "bot_chat", "private_channel", "public_channel",
}  # fmt: skip


def read_telegram(file: TextFile, export: Export) -> None:
    # An account's id stays out of its name, since names end up in the tokenizer.
    nameless: defaultdict[object, str] = defaultdict(lambda: f"Deleted account {len(nameless) + 1}")

    def parse(row: Fields) -> Entry:
        if row["type"] != "message":
            return NOTICE
        if "forwarded_from" in row:
            return "forwarded"
        text = row.get("text") or ""
        if isinstance(text, list):
            text = "".join(part["text"] if isinstance(part, dict) else part for part in text)
        speaker = row.get("from") or (text and nameless[row["from_id"]])
        return Message(speaker, text, time=parse_time(row.get("date_unixtime") or row["date"]))

    chats = _json_chats(file, _TELEGRAM_LISTS, parse)
    for number, (fields, entries) in enumerate(chats, 1):
        # Someone who exports a single channel means it; in a whole account it is only in the way.
        if len(chats) > 1 and fields.get("type") in _NOT_CONVERSATIONS:
            export.drop("in a channel, bot chat or notes to self", len(entries))
        else:
            export.add(file.path, f"{file.path}#{number}", entries, "record", sort=False)


# Messenger and Instagram: message_N.json, and the download of end-to-end encrypted chats.

_REACTION = re.compile(r"liked a message|reacted [^\w\s]\S{0,15} to (?:your|\S+) message", re.IGNORECASE)
# What follows the sender's name in the notices that nothing else marks.
_DEEDS = (
    r"sent (an attachment|a (photo|video|link|sticker|GIF|voice message|(live )?location)|\d+ photos)",
    r"shared a (story|post|reel)|(un)?pinned a message|unsent a message",
    r"named the group .+|(created|left|joined) the (group|chat)|(added .+ to|removed .+ from) the group",
    r"changed the (group (photo|name to .+)|(chat )?theme( to .+)?)|set the (emoji|quick reaction) to .+",
    r"(set|cleared) (the nickname for .+|(your|his|her|their)( own)? nickname( to .+)?)",
    r"created a poll: .+|(voted for|changed \w+ vote to|removed \w+ vote for) .+ in the poll.*",
    r"(started|joined|missed) (an?|the|your) (video |audio )?(call|chat)",
)
_DEED = re.compile(rf"({'|'.join(_DEEDS)})\.")


def read_meta(file: TextFile, export: Export) -> None:
    for fields, entries in _json_chats(file, ["messages"], _parse_meta):
        # A thread keeps its last folder's name when it moves, say from the inbox to the archive.
        thread, path = PurePosixPath(str(fields.get("thread_path", ""))).name, place(file.path)
        is_page = re.fullmatch(r"message_\d+\.json", path.name)
        export.add(file.path, thread or str(path.parent if is_page else path), entries, "record")


def _parse_meta(row: Fields) -> Entry:
    if row.get("is_unsent") or row.get("isUnsent"):
        return "deleted"
    if row.get("type") in ("Subscribe", "Unsubscribe", "Call") or "users" in row or "call_duration" in row:
        return NOTICE
    if "senderName" in row:
        speaker, text = row["senderName"], row.get("text") or ""
    else:
        speaker, text = _repair(row["sender_name"]), _repair(row.get("content") or "")
    # The rest of a sentence whose subject is its own sender.
    bare, subjects = text.strip(), (f"{speaker} ", f"{speaker.partition(' ')[0]} ", "You ")
    deed = next((bare.removeprefix(subject) for subject in subjects if bare.startswith(subject)), "")
    # Beside a share, such a sentence is the app's in any language.
    is_share = "share" in row and deed.endswith(".") and "://" not in deed
    is_notice = is_share or _REACTION.fullmatch(deed or bare) or _DEED.fullmatch(deed)
    if not (time := parse_time(row.get("timestamp_ms") or row["timestamp"])):
        return "malformed"  # Kept, it would stop the sorting, and Meta lists the newest first.
    return NOTICE if is_notice else Message(speaker, text, time=time)


def _repair(text: str) -> str:
    """Meta escapes the bytes of UTF-8 as if each were a character."""
    try:
        return text.encode("latin-1").decode("utf-8")
    except UnicodeError:
        return text


# A Slack workspace: a folder for each channel, and a file for each day.

_MARKUP = re.compile(r"<([^<>|])([^<>|]*)(?:\|([^<>]*))?>")


def read_slack(file: TextFile, export: Export) -> None:
    if not (users := export.nearest("users.json", file)):
        export.stats.remark("No users.json came with the Slack files, so some people have only an id.")
    names = _slack_names(users) if users else {}

    def expand(markup: re.Match[str]) -> str:
        sign, target, label = markup.groups()
        if sign in "@#":
            return sign + (names.get(target) or label or target)
        return label or (f"@{target}" if sign == "!" else (sign + target).removeprefix("mailto:"))

    def parse(row: Fields) -> Entry:
        if row.get("subtype") == "bot_message" or row.get("bot_id") or row.get("user") == "USLACKBOT":
            return "written by a bot"
        if row.get("subtype") not in (None, "thread_broadcast", "file_share", "me_message"):
            return NOTICE
        speaker = names.get(row["user"]) or _profile_name(row.get("user_profile")) or row["user"]
        return Message(
            speaker, unescape(_MARKUP.sub(expand, row.get("text") or "")), time=parse_time(row["ts"])
        )

    for _, entries in _json_chats(file, [""], parse):
        export.add(file.path, str(place(file.path).parent), entries, "record")


@lru_cache(maxsize=1)
def _slack_names(users: TextFile) -> dict[str, str | None]:
    return {
        user["id"]: _profile_name(user.get("profile")) or user.get("real_name") or user.get("name")
        for user, _ in json_values(users)
        if isinstance(user, dict) and "id" in user
    }


def _profile_name(profile: Fields | None) -> str | None:
    return profile.get("display_name") or profile.get("real_name") if profile else None


# Discord: DiscordChatExporter's JSON and CSV, and the official data package.

# The CSV does not say which rows are notices.
_DISCORD_NOTICE = re.compile(
    r"(?:Pinned a message|Joined the server|Started a thread|Left the group|Changed the channel icon"
    r"|Added .+ to the group|Removed .+ from the group|Started a call that lasted [\d,.\s]+ minutes)\."
    r"|Changed the channel name: .+"
)
_CUSTOM_EMOJI = re.compile(r"<a?(:\w+:)\d+>")
_MENTION = re.compile(r"<(@[!&]?|#)\d+>")
_MENTIONED = {"@": "@someone", "@!": "@someone", "@&": "@role", "#": "#channel"}


def read_discord_json(file: TextFile, export: Export) -> None:
    def parse(row: Fields) -> Entry:
        if row["type"] not in ("Default", "Reply"):
            return NOTICE
        if row["author"].get("isBot"):
            return "written by a bot"
        # A nickname differs from server to server, and the CSV has only the name.
        return Message(row["author"]["name"], row["content"] or "", time=parse_time(row["timestamp"]))

    for fields, entries in _json_chats(file, ["messages"], parse):
        export.add(file.path, f"discord:{fields.get('channel.id', file.path)}", entries, "record")


def read_discord_csv(file: TextFile, export: Export) -> None:
    def parse(row: Fields) -> Entry:
        is_notice = _DISCORD_NOTICE.fullmatch(row["content"])
        return NOTICE if is_notice else Message(row["author"], row["content"], time=parse_time(row["date"]))

    chat = re.sub(r" \[part \d+\]", "", str(file.path))
    export.add(file.path, chat, _entries(_rows(file, export, "content"), parse), "line")


def read_discord_package(file: TextFile, export: Export) -> None:
    # The owner's user name comes before those of their friends, near the top of a long file.
    account = export.nearest("user.json", file)
    found = account and re.search(r'"username"\s*:\s*("(?:[^"\\\n]|\\u[0-9a-fA-F]{4})*")', account.head)
    owner = json.loads(found[1], strict=False) if found else "me"
    export.stats.remark("Discord's data package holds only your own messages, and no replies.")

    def parse(row: Fields) -> Entry:
        # The package cannot say whom an id means, and the id itself would identify them.
        text = _MENTION.sub(lambda mention: _MENTIONED[mention[1]], row["contents"] or "")
        return Message(owner, _CUSTOM_EMOJI.sub(r"\1", text), time=parse_time(row["timestamp"]))

    channel = re.fullmatch(r"c?(\d{15,})", place(file.path).parent.name)
    chat = f"discord:{channel[1] if channel else file.path}"
    export.add(file.path, chat, _entries(_rows(file, export, "contents"), parse), "line")


# ChatGPT's conversations.json. A conversation is a tree, as questions can be edited and answers made again.


def read_chatgpt(file: TextFile, export: Export) -> None:
    for number, (conversation, origin) in enumerate(json_values(file), 1):
        if not (isinstance(conversation, dict) and isinstance(nodes := conversation.get("mapping"), dict)):
            export.drop("malformed")
            continue
        # The branch that was shown last, from its end up.
        branch, key = [], conversation.get("current_node") or next(reversed(nodes), None)
        while isinstance(key, str) and isinstance(node := nodes.pop(key, None), dict):
            branch.append(node.get("message"))
            key = node.get("parent")
        export.drop("edited or answered again", len(nodes))
        # All get the conversation's time, so that no silence cuts it.
        parse = partial(_parse_chatgpt, time=parse_time(conversation.get("create_time")))
        entries = [(origin.line, parsed(parse, message)) for message in reversed(branch) if message]
        export.add(file.path, f"{file.path}#{number}", entries, "line")


def _parse_chatgpt(message: Fields, time: datetime | None) -> Entry:
    role, content = message["author"]["role"], message["content"]
    if role == "tool" or message.get("recipient", "all") != "all":
        return "tool call or result"
    if role == "system" or "parts" not in content:
        return NOTICE
    text = "\n".join(part for part in content["parts"] if isinstance(part, str))
    return Message(role, text, role == "assistant", time=time)


# Any table with a column for the speaker and one for the text.

# Each in order of preference.
_TIMES = ("timestamp", "datetime", "date", "time", "created at")
_CHATS = (
    "chat", "chat id", "conversation", "conversation id", "dialogue id", "channel", "thread", "thread id",
)  # fmt: skip


def table_columns(file: TextFile, data: DataSection, surely_chat: bool) -> tuple[str, str] | None:
    """The speaker's and the text's, if the file is such a table."""
    named = [plain(name) for name in (data.speaker_column, data.text_column) if name]
    wanted = frozenset([*tables.SPEAKER_COLUMNS, *tables.MESSAGE_COLUMNS, *named])
    names = named if data.header is False else tables.column_names(file, wanted, data.delimiter)
    return tables.speaker_columns(names, data, surely_chat)


def read_table(file: TextFile, export: Export) -> None:
    if columns := table_columns(file, export.data, surely_chat=True):
        read_rows(_rows(file, export, columns[1]), str(file.path), export)


def read_rows(rows: Iterator[Row], source: str, export: Export) -> None:
    """They may also come from a sheet, a data set or memory, whose cells may be numbers and dates."""
    if (first := next(rows, None)) is None:
        return
    names = set(map(plain, first.cells))
    if not (columns := tables.speaker_columns(names, export.data, surely_chat=True)):
        raise UserError(
            f"{source}: a chat needs a speaker and a text, and the columns are {first.listed()}. "
            "Set data.speaker_column and data.text_column."
        )
    (speaker, text), time, chat = columns, tables.first_of(_TIMES, names), tables.first_of(_CHATS, names)
    stamp = ["date", "time"] if time == "date" and "time" in names else [time]
    if not (export.data.speaker_column and export.data.text_column):
        export.stats.remark(f"The speaker is in the column {speaker!r}, and the text in {text!r}.")

    def parse(cells: Fields) -> Entry:
        when = " ".join(_as_text(cells.get(name)) for name in stamp)
        return Message(_as_text(cells[speaker]), _as_text(cells[text]), time=parse_time(when))

    chats: defaultdict[str, Entries] = defaultdict(list)
    seen: dict[str, None] = {}
    for row in itertools.chain([first], rows):
        cells = _by_plain_name(row)
        chats[str(cells.get(chat))].append((row.origin.line, parsed(parse, cells)))
        seen |= dict.fromkeys(cells)
    export.stats.name_unused(name for name in seen if name not in (speaker, text, chat, *stamp))
    for name, entries in chats.items():
        export.add(source, f"{source}#{name}", entries, first.origin.unit)


def _rows(file: TextFile, export: Export, text_column: str) -> Iterator[Row]:
    """`text_column` helps to find the header."""
    reader = read_json if tables.json_keys(file.head) else tables.read_csv
    data = DataSection(text_column=text_column, delimiter=export.data.delimiter, header=export.data.header)
    return reader(file, data, export.stats)


def _entries(rows: Iterable[Row], parse: Parse) -> Entries:
    return [(row.origin.line, parsed(parse, _by_plain_name(row))) for row in rows]


def _by_plain_name(row: Row) -> Fields:
    return {plain(name): cell for name, cell in row.cells.items()}


def _as_text(cell: object) -> str:
    if isinstance(cell, list | dict | bytes):
        raise TypeError("not text")
    return "" if cell is None else str(cell)


# Streaming the lists of messages inside a document, which may be gigabytes long.

JsonChat = tuple[Fields, Entries]
"""The plain values beside a list, by dotted path, and the list's entries."""

# Sound escapes are matched too, so that none of them is mistaken for the start of a broken one.
_FLAW = re.compile(
    r"(?P<sound>\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)|\\x(?P<control>[0-9a-fA-F]{2})"
    r'|(?P<half>\\u[dD][89a-fA-F]\w\w)|(?P<key>^\s*"document_id": ?)(?P<bare>[^"\s].*?)(?=,?$)'
)


def _json_chats(file: TextFile, lists: Collection[str], parse: Parse) -> list[JsonChat]:
    """`lists` are ijson prefixes, such as "messages", or "" for a document that is itself the list."""
    try:
        return list(_chats(file.text(), lists, parse))
    except (ijson.JSONError, UnicodeDecodeError):
        pass
    try:
        return list(_chats((_FLAW.sub(_mend, line) for line in file.lines()), lists, parse))
    except (ijson.JSONError, UnicodeDecodeError) as error:
        detail = " ".join(" ".join(str(error).splitlines()[:2]).split())
        raise UserError(
            f"{file.path}: not valid JSON ({detail}). If it was cut short or edited, export the chat again."
        ) from None


def _chats(text: Iterable[str], lists: Collection[str], parse: Parse) -> Iterator[JsonChat]:
    owners = {prefix.rpartition(".")[0] for prefix in lists}
    # Events that pile up keep the garbage collector busy, so the parser gets a little at a time.
    slices = (chunk[n : n + 2048].encode() for chunk in text for n in range(0, len(chunk), 2048))
    events = ijson.parse(ijson.from_iter(slices))
    fields: dict[str, Any] = {}
    entries: Entries = []
    owner = ""
    for prefix, event, value in events:
        if event == "start_array" and prefix in lists:
            inside = itertools.takewhile((prefix, "end_array", None).__ne__, events)
            rows = ijson.items(inside, f"{prefix}.item".lstrip("."))
            entries += enumerate((parsed(parse, row) for row in rows), 1)
        elif event in ("start_map", "end_map") and prefix in owners:
            if entries:
                yield fields, entries
            fields, entries, owner = {}, [], prefix
        elif event in ("string", "number"):
            fields[prefix.removeprefix(f"{owner}.")] = value
    if entries:
        yield fields, entries


def _mend(flaw: re.Match[str]) -> str:
    """Some Telegram versions write \\xNN and unquoted values. Cutting a text can leave half an emoji."""
    if flaw["control"]:
        return f"\\u00{flaw['control']}"
    if flaw["half"]:
        return "\\ufffd"
    return flaw["sound"] or f"{flaw['key']}null"
