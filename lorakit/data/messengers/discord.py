"""Discord: DiscordChatExporter's JSON and CSV, and the official data package."""

import json
import re
from typing import Any

from lorakit.data.messengers.export import Drop, Entry, Export, Said, from_iso, oldest_first, parsed
from lorakit.data.messengers.files import ExportFile
from lorakit.data.messengers.json_chats import json_keys, read_json_chats
from lorakit.data.messengers.tables import possible_headers, read_table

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


def recognises_exporter_json(head: str) -> bool:
    keys = json_keys(head)
    return {"guild", "channel", "messages"} <= keys or {"messages", "timestampEdited", "isBot"} <= keys


def recognises_exporter_csv(head: str) -> bool:
    return any(
        {"author", "date", "content"} <= names and names & {"authorid", "author id"}
        for names in possible_headers(head)
    )


def recognises_package(head: str) -> bool:
    return any({"id", "timestamp", "contents", "attachments"} <= names for names in possible_headers(head))


def read_exporter_json(file: ExportFile, export: Export) -> None:
    for chat in read_json_chats(file, ["messages"], _parse_exporter_json):
        name = f"discord:{chat.fields.get('channel.id', file.path)}"
        export.add(file, name, oldest_first(chat.entries), "record")


def read_exporter_csv(file: ExportFile, export: Export) -> None:
    rows = read_table(file, export, "content")
    entries = [(row.origin.line, parsed(_parse_exporter_csv, row.cells)) for row in rows]
    export.add(file, _PART.sub("", str(file.path)), oldest_first(entries))


def read_package(file: ExportFile, export: Export) -> None:
    export.tally.remark(
        "Discord's data package holds only your own messages, so there are no replies to learn from."
    )
    owner = _owner(file.nearest("user.json"))
    if owner is None:
        export.tally.remark("The package has no user.json with your name, so you are called 'me'.")
    entries = [
        (row.origin.line, parsed(lambda cells: _parse_package(cells, owner or "me"), row.cells))
        for row in read_table(file, export, "contents")
    ]
    channel = re.fullmatch(r"c?(\d{15,})", file.place.parent.name)
    export.add(file, f"discord:{channel[1] if channel else file.path}", oldest_first(entries))


def _parse_exporter_json(row: dict[str, Any]) -> Entry:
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


def _parse_exporter_csv(cells: dict[str, str]) -> Entry:
    text = cells["content"]
    if _CALL.fullmatch(text):
        return Drop.CALL
    if _NOTICE.fullmatch(text):
        return Drop.NOTICE
    if not text and cells.get("attachments"):
        return Drop.MEDIA
    return Said(cells["author"], text, from_iso(cells["date"]))


def _parse_package(cells: dict[str, str], owner: str) -> Entry:
    if not cells["contents"] and cells["attachments"]:
        return Drop.MEDIA
    # The package cannot say whom an id means, and the id itself would identify them.
    text = _MENTION.sub(lambda mention: _MENTIONED[mention[1]], cells["contents"] or "")
    return Said(owner, _CUSTOM_EMOJI.sub(r"\1", text), from_iso(cells["timestamp"]))


def _owner(account: ExportFile | None) -> str | None:
    """The owner's user name comes before those of their friends, near the top of a long file."""
    found = account and re.search(
        r'"username"\s*:\s*("[^"\\\n]*(?:\\u[0-9a-fA-F]{4}[^"\\\n]*)*")', account.head
    )
    return json.loads(found[1], strict=False) if found else None
