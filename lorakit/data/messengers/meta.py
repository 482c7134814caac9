"""Facebook Messenger and Instagram: message_N.json, and the download of end-to-end encrypted chats."""

import re
from pathlib import PurePosixPath
from typing import Any

from lorakit.data.messengers.export import Drop, Entry, Export, Said, from_epoch, oldest_first
from lorakit.data.messengers.files import ExportFile
from lorakit.data.messengers.json_chats import json_keys, read_json_chats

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


def recognises(head: str) -> bool:
    keys = json_keys(head)
    return "messages" in keys and (
        {"sender_name", "timestamp_ms"} <= keys or {"senderName", "timestamp"} <= keys
    )


def read(file: ExportFile, export: Export) -> None:
    for chat in read_json_chats(file, ["messages"], _parse):
        # A thread keeps its last folder's name when it moves, say from the inbox to the archive.
        thread = PurePosixPath(str(chat.fields.get("thread_path", ""))).name
        is_page = re.fullmatch(r"message_\d+\.json", file.place.name)
        name = f"meta:{thread}" if thread else str(file.place.parent if is_page else file.path)
        export.add(file, name, oldest_first(chat.entries), "record")


def _parse(row: dict[str, Any]) -> Entry:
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
