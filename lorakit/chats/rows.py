"""Exports that are rows of JSON or CSV: Telegram, Meta, Slack, Discord, ChatGPT, and any table with speakers.

Each has a reader, and a function that turns one of its rows into an entry.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import datetime
from functools import lru_cache, partial
from pathlib import PurePosixPath
from typing import Any

import ijson

from lorakit.chats.export import (
    Drop,
    Entries,
    Entry,
    Export,
    ExportFile,
    Said,
    from_epoch,
    from_iso,
    oldest_first,
    parsed,
)
from lorakit.data.records import Row, plain
from lorakit.data.sources import tables
from lorakit.data.sources.json import json_values, read_json
from lorakit.errors import UserError
from lorakit.recipe import DataSection

# Telegram Desktop's result.json, of one chat or of a whole account.

_TELEGRAM_LISTS = ("messages", "chats.list.item.messages", "left_chats.list.item.messages")
_NOT_CONVERSATIONS = {
    "saved_messages", "replies", "verification_codes", "bot_chat", "private_channel", "public_channel",
}  # fmt: skip


def read_telegram(file: ExportFile, export: Export) -> None:
    nameless: dict[str, str] = {}
    chats = _json_chats(file, _TELEGRAM_LISTS, partial(_parse_telegram, nameless=nameless))
    for number, (fields, entries) in enumerate(chats, 1):
        # Someone who exports a single channel means it; in a whole account it is only in the way.
        if len(chats) > 1 and fields.get("type") in _NOT_CONVERSATIONS:
            export.drop(Drop.NOT_A_CONVERSATION, len(entries))
        else:
            export.add(file, f"{file.path}#{number}", entries, "record")


def _parse_telegram(row: dict[str, Any], nameless: dict[str, str]) -> Entry:
    if row["type"] != "message":
        return Drop.CALL if "call" in row.get("action", "") else Drop.NOTICE
    if "forwarded_from" in row:
        return Drop.FORWARDED
    parts = row.get("text") or ""
    text = (
        "".join(p["text"] if isinstance(p, dict) else p for p in parts) if isinstance(parts, list) else parts
    )
    if not text and row.keys() & {"poll", "location_information"}:
        return Drop.POLL
    if not text and row.keys() & {"photo", "file", "contact_information"}:
        return Drop.MEDIA
    # The account's id stays out of the name, since names end up in the tokenizer.
    speaker = row.get("from") or nameless.setdefault(
        str(row["from_id"]), f"Deleted account {len(nameless) + 1}"
    )
    time = from_epoch(int(row["date_unixtime"])) if "date_unixtime" in row else from_iso(row["date"])
    return Said(speaker, text, time)


# Messenger and Instagram: message_N.json, and the download of end-to-end encrypted chats.

_MEDIA_KEYS = ("photos", "videos", "gifs", "audio_files", "files", "sticker", "share", "media")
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


def read_meta(file: ExportFile, export: Export) -> None:
    for fields, entries in _json_chats(file, ["messages"], _parse_meta):
        # A thread keeps its last folder's name when it moves, say from the inbox to the archive.
        thread = PurePosixPath(str(fields.get("thread_path", ""))).name
        is_page = re.fullmatch(r"message_\d+\.json", file.place.name)
        name = f"meta:{thread}" if thread else str(file.place.parent if is_page else file.path)
        export.add(file, name, oldest_first(entries), "record")


def _parse_meta(row: dict[str, Any]) -> Entry:
    if row.get("is_unsent") or row.get("isUnsent"):
        return Drop.DELETED
    if "call_duration" in row:
        return Drop.CALL
    if "senderName" in row:
        speaker, text, milliseconds = row["senderName"], row.get("text") or "", row["timestamp"]
    else:
        speaker, text = _repair(row["sender_name"]), _repair(row.get("content") or "")
        milliseconds = row["timestamp_ms"]
    if not text and any(row.get(key) for key in _MEDIA_KEYS):
        return Drop.MEDIA
    if row.get("type") in ("Subscribe", "Unsubscribe", "Call") or "users" in row:
        return Drop.NOTICE
    deed = _after_name(text.strip(), speaker)
    if _REACTION.fullmatch(deed or text.strip()):
        return Drop.REACTION
    # Beside a share, a sentence about the sender is the app's in any language.
    if deed and "share" in row and deed.endswith(".") and "://" not in deed:
        return Drop.MEDIA
    if deed and _DEED.fullmatch(deed):
        return Drop.NOTICE
    return Said(speaker, text, from_epoch(int(milliseconds) / 1000))


def _after_name(text: str, speaker: str) -> str:
    """The rest of a sentence whose subject is its own sender, or nothing."""
    subjects = (f"{speaker} ", f"{speaker.partition(' ')[0]} ", "You ")
    return next((text.removeprefix(subject) for subject in subjects if text.startswith(subject)), "")


def _repair(text: str) -> str:
    """Meta escapes the bytes of UTF-8 as if each were a character."""
    try:
        return text.encode("latin-1").decode("utf-8")
    except UnicodeError:
        return text


# A Slack workspace: a folder for each channel, and a file for each day.

_SPEECH = (None, "thread_broadcast", "file_share", "me_message")
_MARKUP = re.compile(r"<([^<>|]+)(?:\|([^<>]*))?>")


def read_slack(file: ExportFile, export: Export) -> None:
    users = file.nearest("users.json")
    if users is None:
        export.stats.remark("No users.json came with the Slack files, so some people have only an id.")
    names = _slack_names(users) if users else {}
    for _, entries in _json_chats(file, [""], partial(_parse_slack, names=names)):
        export.add(file, str(file.place.parent), oldest_first(entries), "record")


@lru_cache(maxsize=1)
def _slack_names(users: ExportFile) -> dict[str, str]:
    names: dict[str, str] = {}

    def remember(user: dict[str, Any]) -> Entry:
        names[user["id"]] = _profile_name(user.get("profile") or {}) or user.get("real_name") or user["name"]
        return Drop.NOTICE

    _json_chats(users, [""], remember)
    return names


def _profile_name(profile: dict[str, str]) -> str | None:
    return profile.get("display_name") or profile.get("real_name")


def _parse_slack(row: dict[str, Any], names: Mapping[str, str]) -> Entry:
    subtype = row.get("subtype")
    if subtype in ("tombstone", "message_deleted"):
        return Drop.DELETED
    if subtype == "bot_message" or row.get("bot_id") or row.get("user") == "USLACKBOT":
        return Drop.BOT
    if subtype not in _SPEECH:
        return Drop.NOTICE
    if not row.get("text") and row.get("files"):
        return Drop.MEDIA
    speaker = names.get(row["user"]) or _profile_name(row.get("user_profile") or {}) or row["user"]
    text = _MARKUP.sub(lambda markup: _expand_markup(markup[1], markup[2], names), row.get("text") or "")
    # The ampersand goes last, or a typed "&lt;" would be undone twice.
    text = text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
    return Said(speaker, text, from_epoch(float(row["ts"])))


def _expand_markup(target: str, label: str | None, names: Mapping[str, str]) -> str:
    if target[0] == "@":
        return f"@{names.get(target[1:]) or label or target[1:]}"
    if target[0] == "#":
        return f"#{label or target[1:]}"
    if target[0] == "!":
        return label or f"@{target[1:]}"
    return label or target.removeprefix("mailto:")


# Discord: DiscordChatExporter's JSON and CSV, and the official data package.

# The CSV does not say which rows are notices.
_NOTICE = re.compile(
    r"(?:Pinned a message|Joined the server|Started a thread|Left the group|Changed the channel icon"
    r"|Added .+ to the group|Removed .+ from the group)\.|Changed the channel name: .+"
)
_CALL = re.compile(r"Started a call that lasted [\d,.\s]+ minutes\.")
_PART = re.compile(r" \[part \d+\]")
_CUSTOM_EMOJI = re.compile(r"<a?(:\w+:)\d+>")
_MENTION = re.compile(r"<(@[!&]?|#)\d+>")
_MENTIONED = {"@": "@someone", "@!": "@someone", "@&": "@role", "#": "#channel"}


def read_discord_json(file: ExportFile, export: Export) -> None:
    for fields, entries in _json_chats(file, ["messages"], _parse_discord_json):
        name = f"discord:{fields.get('channel.id', file.path)}"
        export.add(file, name, oldest_first(entries), "record")


def read_discord_csv(file: ExportFile, export: Export) -> None:
    entries = _entries(file, export, "content", _parse_discord_csv)
    export.add(file, _PART.sub("", str(file.path)), oldest_first(entries))


def read_discord_package(file: ExportFile, export: Export) -> None:
    export.stats.remark("Discord's data package holds only your own messages, and no replies.")
    owner = _discord_owner(file.nearest("user.json"))
    if owner is None:
        export.stats.remark("The package has no user.json with your name, so you are called 'me'.")
    entries = _entries(file, export, "contents", partial(_parse_discord_package, owner=owner or "me"))
    channel = re.fullmatch(r"c?(\d{15,})", file.place.parent.name)
    export.add(file, f"discord:{channel[1] if channel else file.path}", oldest_first(entries))


def _parse_discord_json(row: dict[str, Any]) -> Entry:
    if row["type"] not in ("Default", "Reply"):
        return Drop.CALL if row["type"] == "Call" else Drop.NOTICE
    if row["author"].get("isBot"):
        return Drop.BOT
    if not row["content"] and row.get("forwardedMessage"):
        return Drop.FORWARDED
    if not row["content"] and any(row.get(key) for key in ("attachments", "stickers", "embeds")):
        return Drop.MEDIA
    # A nickname differs from server to server, and the CSV has only the name.
    return Said(row["author"]["name"], row["content"], from_iso(row["timestamp"]))


def _parse_discord_csv(cells: dict[str, str]) -> Entry:
    text = cells["content"]
    if _CALL.fullmatch(text):
        return Drop.CALL
    if _NOTICE.fullmatch(text):
        return Drop.NOTICE
    if not text and cells.get("attachments"):
        return Drop.MEDIA
    return Said(cells["author"], text, from_iso(cells["date"]))


def _parse_discord_package(cells: dict[str, str], owner: str) -> Entry:
    if not cells["contents"] and cells["attachments"]:
        return Drop.MEDIA
    # The package cannot say whom an id means, and the id itself would identify them.
    text = _MENTION.sub(lambda mention: _MENTIONED[mention[1]], cells["contents"] or "")
    return Said(owner, _CUSTOM_EMOJI.sub(r"\1", text), from_iso(cells["timestamp"]))


def _discord_owner(account: ExportFile | None) -> str | None:
    """The owner's user name comes before those of their friends, near the top of a long file."""
    found = account and re.search(
        r'"username"\s*:\s*("[^"\\\n]*(?:\\u[0-9a-fA-F]{4}[^"\\\n]*)*")', account.head
    )
    return json.loads(found[1], strict=False) if found else None


# ChatGPT's conversations.json. A conversation is a tree, as questions can be edited and answers made again.


def read_chatgpt(file: ExportFile, export: Export) -> None:
    for number, (conversation, origin) in enumerate(json_values(file), 1):
        if not (isinstance(conversation, dict) and isinstance(nodes := conversation.get("mapping"), dict)):
            export.drop(Drop.MALFORMED)
            continue
        # The branch that was shown last, from its end up.
        branch, key = [], conversation.get("current_node") or next(reversed(nodes), None)
        while isinstance(key, str) and isinstance(node := nodes.pop(key, None), dict):
            branch.append(node.get("message"))
            key = node.get("parent")
        export.stats.dropped["messages (edited or answered again)"] += len(nodes)
        # All get the conversation's time, so that no silence cuts it.
        parse = partial(_parse_chatgpt, time=conversation.get("create_time"))
        entries = [(origin.line, parsed(parse, message)) for message in reversed(branch) if message]
        export.add(file, f"{file.path}#{number}", entries)


def _parse_chatgpt(message: dict[str, Any], time: str | None) -> Entry:
    role, content = message["author"]["role"], message["content"]
    if role == "tool" or message.get("recipient", "all") != "all":
        return Drop.TOOL
    if role == "system" or "parts" not in content:
        return Drop.NOTICE
    text = "\n".join(part for part in content["parts"] if isinstance(part, str))
    return Said(role, text, from_epoch(float(time)) if time else None, learned=role == "assistant")


# Any table with a column for the speaker and one for the text.

# Each in order of preference.
_TIMES = ("timestamp", "datetime", "date", "time", "created at")
_CHATS = (
    "chat", "chat id", "conversation", "conversation id", "dialogue id", "channel", "thread", "thread id",
)  # fmt: skip


def table_columns(file: ExportFile, surely_chat: bool) -> tuple[str, str] | None:
    """The speaker's and the text's, if the file is such a table."""
    data = file.data
    named = [plain(name) for name in (data.speaker_column, data.text_column) if name]
    wanted = frozenset([*tables.SPEAKER_COLUMNS, *tables.MESSAGE_COLUMNS, *named])
    names = named if data.header is False else tables.column_names(file, wanted, data.delimiter)
    return tables.speaker_columns(names, data, surely_chat)


def read_table(file: ExportFile, export: Export) -> None:
    columns = table_columns(file, surely_chat=True)
    assert columns, "only recognised files are read"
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

    def parse(cells: dict[str, Any]) -> Said:
        when = " ".join(_as_text(cells.get(name)) for name in stamp)
        return Said(_as_text(cells[speaker]), _as_text(cells[text]), _time(when))

    chats: defaultdict[str, Entries] = defaultdict(list)
    seen: dict[str, None] = {}
    for row in itertools.chain([first], rows):
        cells = {plain(name): cell for name, cell in row.cells.items()}
        chats[str(cells.get(chat))].append((row.origin.line, parsed(parse, cells)))
        seen |= dict.fromkeys(cells)
    export.stats.name_unused(name for name in seen if name not in (speaker, text, chat, *stamp))
    for name, entries in chats.items():
        export.add(source, f"{source}#{name}", oldest_first(entries), first.origin.unit)


def _rows(file: ExportFile, export: Export, text_column: str) -> Iterator[Row]:
    """`text_column` helps to find the header."""
    reader = read_json if tables.json_keys(file.head) else tables.read_csv
    data = DataSection(text_column=text_column, delimiter=export.data.delimiter, header=export.data.header)
    return reader(file, data, export.stats)


def _entries(file: ExportFile, export: Export, text_column: str, parse: Callable[[Any], Entry]) -> Entries:
    return [
        (row.origin.line, parsed(parse, {plain(name): cell for name, cell in row.cells.items()}))
        for row in _rows(file, export, text_column)
    ]


def _as_text(cell: object) -> str:
    if isinstance(cell, list | dict | bytes):
        raise TypeError("not text")
    return "" if cell is None else str(cell)


def _time(stamp: str) -> datetime | None:
    epoch = re.fullmatch(r"(\d{9,10})(\.\d+|\d{3})?", stamp)
    return from_epoch(int(epoch[1])) if epoch else from_iso(stamp)


# Streaming the lists of messages inside a document, which may be gigabytes long.

JsonChat = tuple[dict[str, Any], Entries]
"""The plain values beside a list, by dotted path, and the list's entries."""

# Sound escapes are matched too, so that none of them is mistaken for the start of a broken one.
_FLAW = re.compile(
    r"(?P<sound>\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)|\\x(?P<control>[0-9a-fA-F]{2})"
    r'|(?P<half>\\u[dD][89a-fA-F]\w\w)|(?P<key>^\s*"document_id": ?)(?P<bare>[^"\s].*?)(?=,?$)'
)


def _json_chats(file: ExportFile, lists: Collection[str], parse: Callable[[Any], Entry]) -> list[JsonChat]:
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


def _chats(text: Iterable[str], lists: Collection[str], parse: Callable[[Any], Entry]) -> Iterator[JsonChat]:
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
