"""A Slack workspace export: a folder for each channel, and a file for each day."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from lorakit.data.messengers.export import Drop, Entry, Export, Said, from_epoch, oldest_first
from lorakit.data.messengers.files import ExportFile
from lorakit.data.messengers.json_chats import json_keys, read_json_chats

_SPEECH = (None, "thread_broadcast", "file_share", "me_message")
_MARKUP = re.compile(r"<([^<>|]+)(?:\|([^<>]*))?>")


def recognises(head: str) -> bool:
    keys = json_keys(head)
    is_list = head.lstrip().startswith("[")
    return is_list and {"ts", "type"} <= keys and bool(keys & {"user", "subtype"}) and "members" not in keys


def read(file: ExportFile, export: Export) -> None:
    users = file.nearest("users.json")
    if users is None:
        export.tally.remark(
            "No users.json came with the Slack files, so some people are known only by their id."
        )
    names = _names(users) if users else {}
    for chat in read_json_chats(file, [""], lambda row: _parse(row, names)):
        export.add(file, str(file.place.parent), oldest_first(chat.entries), "record")


@lru_cache(maxsize=1)
def _names(users: ExportFile) -> dict[str, str]:
    names: dict[str, str] = {}

    def remember(user: dict[str, Any]) -> Entry:
        names[user["id"]] = _name(user.get("profile") or {}) or user.get("real_name") or user["name"]
        return Drop.NOTICE

    read_json_chats(users, [""], remember)
    return names


def _name(profile: dict[str, str]) -> str | None:
    return profile.get("display_name") or profile.get("real_name")


def _parse(row: dict[str, Any], names: Mapping[str, str]) -> Entry:
    subtype = row.get("subtype")
    if subtype in ("tombstone", "message_deleted"):
        return Drop.DELETED
    if subtype == "bot_message" or row.get("bot_id") or row.get("user") == "USLACKBOT":
        return Drop.BOT
    if subtype not in _SPEECH:
        return Drop.NOTICE
    if not row.get("text") and row.get("files"):
        return Drop.MEDIA
    speaker = names.get(row["user"]) or _name(row.get("user_profile") or {}) or row["user"]
    text = _MARKUP.sub(lambda markup: _expand(markup[1], markup[2], names), row.get("text") or "")
    # The ampersand goes last, or a typed "&lt;" would be undone twice.
    text = text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
    return Said(speaker, text, from_epoch(float(row["ts"])))


def _expand(target: str, label: str | None, names: Mapping[str, str]) -> str:
    if target[0] == "@":
        return f"@{names.get(target[1:]) or label or target[1:]}"
    if target[0] == "#":
        return f"#{label or target[1:]}"
    if target[0] == "!":
        return label or f"@{target[1:]}"
    return label or target.removeprefix("mailto:")
