"""Telegram Desktop's result.json, of one chat or of a whole account."""

from typing import Any

from lorakit.data.messengers.export import Drop, Entry, Export, Said, from_epoch, from_iso
from lorakit.data.messengers.files import ExportFile
from lorakit.data.messengers.json_chats import json_keys, read_json_chats

_LISTS = ("messages", "chats.list.item.messages", "left_chats.list.item.messages")
_NOT_CONVERSATIONS = {
    "saved_messages", "replies", "verification_codes", "bot_chat", "private_channel", "public_channel",
}  # fmt: skip


def recognises(head: str) -> bool:
    keys = json_keys(head)
    is_account = "personal_information" in keys or (
        {"about", "list"} <= keys and keys & {"chats", "contacts"}
    )
    return bool(is_account or ({"messages", "type", "date"} <= keys and keys & {"from_id", "actor_id"}))


def read(file: ExportFile, export: Export) -> None:
    nameless: dict[str, str] = {}
    chats = [
        chat for chat in read_json_chats(file, _LISTS, lambda row: _parse(row, nameless)) if chat.entries
    ]
    for number, chat in enumerate(chats, 1):
        # Someone who exports a single channel means it; in a whole account it is only in the way.
        if len(chats) > 1 and chat.fields.get("type") in _NOT_CONVERSATIONS:
            export.drop(Drop.NOT_A_CONVERSATION, len(chat.entries))
        else:
            export.add(file, f"{file.path}#{number}", chat.entries, "record")


def _parse(row: dict[str, Any], nameless: dict[str, str]) -> Entry:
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
