"""The table of apps. An export is known by its content, and each of its files goes to its app's reader."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lorakit.chats import logs, rows, whatsapp
from lorakit.chats.export import Export, place
from lorakit.data.sources.files import is_zip, unzip, visible_files
from lorakit.data.sources.kinds import suffix_of
from lorakit.data.sources.tables import column_names, json_keys
from lorakit.errors import UserError
from lorakit.recipe import DataSection
from lorakit.system.text_file import Notify, TextFile

_HOW_TO_EXPORT = """To export a chat:
  WhatsApp: open the chat, then its menu or its name, then Export chat.
  Telegram Desktop: the chat's menu, Export chat history, and JSON as the format.
  Messenger, Instagram: Accounts Center, Export your information, and JSON as the format.
  Discord: DiscordChatExporter with JSON or CSV, or request your data in the settings.
  Slack: Workspace settings, Import/Export Data.
A table needs columns named speaker and text. For other text, set data.format to text or lines."""
_SUFFIXES = (".txt", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".log", ".mbox", ".eml", ".gz", ".zip")
_PROSE = (".txt", ".text", ".md", ".pdf", ".docx", ".html", ".htm", ".xhtml", ".srt", ".vtt")
_NO_PROSE = ("readme", "license")


class App(NamedTuple):
    name: str
    recognises: Callable[[TextFile], object]
    """By the file's start."""
    read: Callable[[TextFile, Export], None]
    stands_alone: bool = False
    """Whether the app writes no other files beside its chats."""


def _keys(*signs: str, without: str = "") -> Callable[[TextFile], bool]:
    """For JSON that has all the keys of one of the signs."""
    return lambda file: (
        without not in (keys := json_keys(file.head)) and any(keys.issuperset(sign.split()) for sign in signs)
    )


def _columns(*signs: set[str]) -> Callable[[TextFile], bool]:
    return lambda file: any(sign <= column_names(file, frozenset(sign)) for sign in signs)


_TELEGRAM_ACCOUNT = ("personal_information", "about list chats", "about list contacts")
_TELEGRAM = _keys(*_TELEGRAM_ACCOUNT, "messages type date from_id", "messages type date actor_id")
_DISCORD_JSON = _keys("guild channel messages", "messages timestampEdited isBot")
_DISCORD_CSV = _columns(*({"author", id_, "date", "content"} for id_ in ("authorid", "author id")))
_DISCORD_PACKAGE = _columns({"id", "timestamp", "contents", "attachments"})
_META = _keys("messages sender_name timestamp_ms", "messages senderName timestamp")
# Slack's list of channels has messages too, as pins.
_SLACK = _keys("ts type user", "ts type subtype", without="members")

IRC = App("IRC", logs.is_irc, logs.read_irc, stands_alone=True)
APPS = [
    IRC,
    App("WhatsApp", whatsapp.recognises, whatsapp.read, stands_alone=True),
    App("e-mail", logs.is_mail, logs.read_mail, stands_alone=True),
    App("Telegram", _TELEGRAM, rows.read_telegram),
    App("Discord (DiscordChatExporter)", _DISCORD_JSON, rows.read_discord_json),
    App("Discord (DiscordChatExporter)", _DISCORD_CSV, rows.read_discord_csv),
    App("Discord (data package)", _DISCORD_PACKAGE, rows.read_discord_package),
    App("Messenger or Instagram", _META, rows.read_meta),
    App("Slack", lambda file: _SLACK(file) and file.head.lstrip()[0] == "[", rows.read_slack),
    App("ChatGPT", _keys("mapping author role parent"), rows.read_chatgpt),
]


def _table(data: DataSection, surely_chat: bool) -> App:
    """It is tried last, as most of the others are tables too."""
    return App("table", lambda file: rows.table_columns(file, data, surely_chat), rows.read_table, True)


def recognise(source: Path, data: DataSection) -> str | None:
    """The app that a file, folder or zip comes from, or None."""
    apps = [*APPS, _table(data, surely_chat=False)]
    found = (_app_of(file, source, apps) for file in _open(source, data, lambda notice: None))
    return next((app.name for app in found if app), None)


def files(source: Path) -> list[Path]:
    """What is read of an export on disk: a folder's text files and zips, but not its media."""
    return list(filter(_may_hold_chats, visible_files(source))) if source.is_dir() else [source]


def read(source: Path, export: Export) -> None:
    """Adds the chats of a file, folder or zip."""
    stats, count = export.stats, len(export.messages)
    # A transcript goes first, to name the files that were only sent in it. They may be chats themselves.
    members = sorted(_open(source, export.data, stats.remark), key=_transcripts_first)
    export.files = {}
    for file in members:
        export.files.setdefault(place(file.path).name, []).append(file)
    # Beside an app's chats, its other files could pass for tables.
    has_app = len(members) > 1 and any(_app_of(file, source, APPS) for file in members)
    apps = APPS if has_app else [*APPS, _table(export.data, surely_chat=True)]
    used, unread = [], []
    for file in members:
        path = place(file.path)
        if export.attachments.intersection([path, *path.parents]):
            continue
        if app := _app_of(file, source, apps):
            app.read(file, export)
            used.append(app)
        else:
            unread.append(path)
    export.apps = list(dict.fromkeys([*export.apps, *(app.name for app in used)]))
    if len(export.messages) == count:
        stats.remark(f"{source} holds no messages.")
    if not (used and unread):
        return
    # One chat among a folder's stories does not make the folder a chat.
    prose = [path for path in unread if suffix_of(path) in _PROSE and path.stem.lower() not in _NO_PROSE]
    is_guess = export.data.format == "auto" and not export.data.speaker_column
    if prose and is_guess and source.is_dir() and all(app.stands_alone for app in used):
        raise UserError(
            f"{source} holds chats and other text, such as {prose[0].name}. To learn only the chats, add "
            "--data.format chat. To learn every file as running text, add --data.format text."
        )
    stats.remark(f"Files that hold no chat, such as {unread[0]}, were not read.")
    stats.dropped["files that hold no chat"] += len(unread)


def no_messages(source: Path, export: Export) -> UserError:
    reasons = ", ".join(f"{count:,} {why}" for why, count in (+export.stats.dropped).items()) or "no rows"
    why = f"It was read as {export.apps[0]}, and had {reasons}" if export.apps else "It is no known export"
    if not export.apps and source.is_file() and not is_zip(source):
        first_line = TextFile(source, export.data.encoding).head.strip().partition("\n")[0][:120]
        why += f', and starts with "{first_line}"' if first_line else ", and is empty"
    return UserError(f"{source}: no messages. {why}.\n{_HOW_TO_EXPORT}")


def _open(source: Path, data: DataSection, notify: Notify) -> Iterator[TextFile]:
    for path in visible_files(source) if source.is_dir() else [source]:
        is_packed = (path is source or _may_hold_chats(path)) and is_zip(path)
        for member in unzip(path, notify) if is_packed else [path]:
            yield TextFile(member, data.encoding, notify)


def _may_hold_chats(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def _transcripts_first(file: TextFile) -> tuple[bool, bool, int]:
    path = place(file.path)
    return path.name != "_chat.txt", "WhatsApp" not in path.name, len(path.parts)


def _app_of(file: TextFile, source: Path, apps: Sequence[App]) -> App | None:
    if file.path is not source:
        # A .log file among others is a program's, unless it is IRC's.
        apps = [IRC] if file.name.lower().endswith(".log") else apps if _may_hold_chats(file.path) else []
    with suppress(UserError):  # It is not text.
        return next((app for app in apps if app.recognises(file)), None)
    return None
