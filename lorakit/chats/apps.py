"""The table of apps. An export is known by its content, and each of its files goes to its app's reader."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from lorakit.chats import logs, rows, whatsapp
from lorakit.chats.export import Drop, Export, ExportFile, merge_overlaps
from lorakit.data.records import Row, Stats
from lorakit.data.sources.files import is_zip, unzip, visible_files
from lorakit.data.sources.kinds import suffix_of
from lorakit.data.sources.tables import column_names, json_keys
from lorakit.errors import UserError
from lorakit.recipe import DataSection

_HOW_TO_EXPORT = """To export a chat:
  WhatsApp: open the chat, then its menu or its name, then Export chat.
  Telegram Desktop: the chat's menu, Export chat history, and JSON as the format.
  Messenger, Instagram: Accounts Center, Export your information, and JSON as the format.
  Discord: DiscordChatExporter with JSON or CSV, or request your data in the settings.
  Slack: Workspace settings, Import/Export Data.
A table needs columns named speaker and text. For other text, set data.format to text or lines."""
_SUFFIXES = (".txt", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".log", ".mbox", ".eml", ".gz", ".zip")
_PROSE = (".txt", ".text", ".md", ".pdf", ".docx", ".html", ".htm", ".xhtml", ".srt", ".vtt")


class App(NamedTuple):
    name: str
    recognises: Callable[[ExportFile], object]
    """By the file's start."""
    read: Callable[[ExportFile, Export], None]
    stands_alone: bool = False
    """Whether the app writes no other files beside its chats."""


def _keys(*signs: str) -> Callable[[ExportFile], bool]:
    """For JSON that has all the keys of one of the signs."""
    return lambda file: any(json_keys(file.head).issuperset(sign.split()) for sign in signs)


def _columns(*signs: set[str]) -> Callable[[ExportFile], bool]:
    return lambda file: any(sign <= column_names(file, frozenset(sign)) for sign in signs)


def _is_slack(file: ExportFile) -> bool:
    """Its list of channels has messages too, as pins."""
    is_list = file.head.lstrip().startswith("[")
    return is_list and _keys("ts type user", "ts type subtype")(file) and not _keys("members")(file)


_TELEGRAM_ACCOUNT = ("personal_information", "about list chats", "about list contacts")
_TELEGRAM = _keys(*_TELEGRAM_ACCOUNT, "messages type date from_id", "messages type date actor_id")
_DISCORD_JSON = _keys("guild channel messages", "messages timestampEdited isBot")
_DISCORD_CSV = _columns(*({"author", id_, "date", "content"} for id_ in ("authorid", "author id")))
_DISCORD_PACKAGE = _columns({"id", "timestamp", "contents", "attachments"})
_META = _keys("messages sender_name timestamp_ms", "messages senderName timestamp")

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
    App("Slack", _is_slack, rows.read_slack),
    App("ChatGPT", _keys("mapping author role parent"), rows.read_chatgpt),
]
# Tried last, as most of the others are tables too.
TABLE = App("table", partial(rows.table_columns, surely_chat=True), rows.read_table, stands_alone=True)


def recognise(source: Path, data: DataSection) -> str | None:
    """The app that a file, folder or zip comes from, or None."""
    apps = [*APPS, TABLE._replace(recognises=partial(rows.table_columns, surely_chat=False))]
    found = (_app_of(file, apps) for file in _open(source, data, Stats()))
    return next((app.name for app in found if app), None)


def files(source: Path) -> list[Path]:
    """What is read of an export on disk: a folder's text files and zips, but not its media."""
    return list(filter(_may_hold_chats, visible_files(source))) if source.is_dir() else [source]


def read(sources: Iterable[Path], data: DataSection, stats: Stats) -> Export:
    """All the chats in these files, folders and zips. What they have twice is kept once."""
    export = Export(data, stats)
    errors: list[UserError] = []
    for source in {source.resolve(): source for source in sources}.values():
        messages_before, dropped_before = len(export.messages), stats.dropped.copy()
        members = list(_open(source, data, stats))
        used = _read_files(source, members, export)
        export.apps = list(dict.fromkeys([*export.apps, *(app.name for app in used)]))
        if len(export.messages) == messages_before:
            reasons = ", ".join(f"{n:,} {why}" for why, n in (stats.dropped - dropped_before).items())
            errors.append(_no_messages(source, members, used, reasons))
            stats.remark(f"{source} holds no messages.")
    if errors and not export.messages:
        raise errors[0]
    return _finished(export)


def read_rows(table: Iterable[Row], name: str, data: DataSection, stats: Stats) -> Export:
    """A table with speakers that is no text file: a sheet, a data set, or rows in memory."""
    export = Export(data, stats, [TABLE.name])
    rows.read_rows(iter(table), name, export)
    return _finished(export)


def _finished(export: Export) -> Export:
    if not export.messages:
        raise UserError(f"The data holds no messages. {_HOW_TO_EXPORT}")
    if untimed := sum(message.time is None for message in export.messages):
        export.stats.remark(
            f"{untimed:,} messages have no time written like 2025-04-17 21:05. They keep the file's order, "
            "and are not cut at silences."
        )
    count, export.messages = len(export.messages), merge_overlaps(export.messages)
    if count > len(export.messages):
        export.drop(Drop.OVERLAP, count - len(export.messages))
    return export


def _open(source: Path, data: DataSection, stats: Stats) -> Iterator[ExportFile]:
    by_name: defaultdict[str, list[ExportFile]] = defaultdict(list)
    for path in files(source):
        for member in filter(_may_hold_chats, unzip(path, stats.remark)) if is_zip(path) else [path]:
            file = ExportFile(member, data.encoding, stats.remark, data, by_name)
            by_name[file.place.name].append(file)
            # A .log file among others is a program's, unless it is IRC's.
            if member is source or file.place.suffix.lower() != ".log" or _app_of(file, [IRC]):
                yield file


def _may_hold_chats(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def _read_files(source: Path, members: Sequence[ExportFile], export: Export) -> list[App]:
    used, unknown = [], []
    # Beside an app's chats, its other files could pass for tables.
    has_app = len(members) > 1 and any(_app_of(file, APPS) for file in members)
    apps = APPS if has_app else [*APPS, TABLE]
    attachments: set[object] = set()
    # A transcript goes first, to name the files that were only sent in it. They may be chats themselves.
    for file in sorted(members, key=_transcripts_first):
        if attachments.intersection([file.place, *file.place.parents]):
            continue
        if app := _app_of(file, apps):
            app.read(file, export)
            used.append(app)
            attachments.update(file.place.parent / name for name in file.attachments)
        else:
            unknown.append(file.place)
    if used and source.is_dir():
        seen = {file.place for file in members} | attachments
        others = (PurePosixPath(path.as_posix()) for path in visible_files(source) if path.suffix != ".zip")
        unknown += [place for place in others if place not in seen]
        if all(app.stands_alone for app in used):
            _refuse_prose(source, unknown, export.data)
    if used and unknown:
        export.stats.remark(f"Files that hold no chat, such as {unknown[0]}, were not read.")
        export.stats.dropped["files that hold no chat"] += len(unknown)
    return used


def _refuse_prose(folder: Path, unread: list[PurePosixPath], data: DataSection) -> None:
    """One chat among a folder's stories does not make the folder a chat."""
    texts = [
        path
        for path in unread
        if suffix_of(path) in _PROSE and path.stem.lower() not in ("readme", "license")
    ]
    if texts and data.format == "auto" and not data.speaker_column:
        raise UserError(
            f"{folder} holds chats and other text, such as {texts[0].name}. Name the files of one kind, "
            "or set data.format: chat reads only the chats, and text reads everything as it stands."
        )


def _transcripts_first(file: ExportFile) -> tuple[bool, bool, int]:
    name = file.place.name
    return name != "_chat.txt", "WhatsApp" not in name, len(file.place.parts)


def _app_of(file: ExportFile, apps: Sequence[App]) -> App | None:
    try:
        return next((app for app in apps if app.recognises(file)), None)
    except UserError:
        return None  # Not text. If nothing else is found, _no_messages says why.


def _no_messages(source: Path, members: Sequence[ExportFile], used: Sequence[App], reasons: str) -> UserError:
    if not members:
        return UserError(f"{source}: no messages, for it holds no .txt, .json or .csv file. {_HOW_TO_EXPORT}")
    file = min(members, key=_transcripts_first)
    first_line = file.head.strip().partition("\n")[0][:120]
    why = (
        f"It was read as {used[0].name}, and had {reasons or 'no rows'}" if used else "It is no known export"
    )
    start = f'starts with "{first_line}"' if first_line else "is empty"
    return UserError(f"{source}: no messages. {why}. {file.place.name} {start}.\n{_HOW_TO_EXPORT}")
