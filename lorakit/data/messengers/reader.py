"""Recognises exports by their content, and hands each file to its app's reader."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from lorakit.data.messengers import discord, irc, meta, roles, slack, speaker_table, telegram, whatsapp
from lorakit.data.messengers.export import Drop, Export
from lorakit.data.messengers.files import HEAD_CHARACTERS, ExportFile, open_files, visible_files
from lorakit.data.messengers.overlaps import merge_overlaps
from lorakit.data.sources.kinds import KINDS, suffix_of
from lorakit.data.sources.source import ChatExport
from lorakit.data.tally import Tally
from lorakit.errors import UserError
from lorakit.recipe import DataSection
from lorakit.system.text_file import TextFile

_HOW_TO_EXPORT = """To export a chat:
  WhatsApp: open the chat, then its menu or its name, then Export chat.
  Telegram Desktop: the chat's menu, Export chat history, and JSON as the format.
  Messenger, Instagram: Accounts Center, Export your information, and JSON as the format.
  Discord: DiscordChatExporter with JSON or CSV, or request your data in the settings.
  Slack: Workspace settings, Import/Export Data.
A table needs columns named speaker and text. For other text, set data.format to text or lines."""


class App(NamedTuple):
    name: str
    recognises: Callable[[str], bool]
    """Given the start of a file."""
    read: Callable[[ExportFile, Export], None]
    role_based: bool = False
    stands_alone: bool = False
    """Whether the app writes no other files beside its chats."""


def _apps(data: DataSection, surely_chat: bool) -> list[App]:
    """The table comes last, as most of the others are tables too."""
    return [
        *[App("IRC", irc.recognises, irc.read, stands_alone=True)] * (data.version != 1),
        App("WhatsApp", whatsapp.recognises, whatsapp.read, stands_alone=True),
        App("Telegram", telegram.recognises, telegram.read),
        App("Discord (DiscordChatExporter)", discord.recognises_exporter_json, discord.read_exporter_json),
        App("Discord (DiscordChatExporter)", discord.recognises_exporter_csv, discord.read_exporter_csv),
        App("Discord (data package)", discord.recognises_package, discord.read_package),
        App("Messenger or Instagram", meta.recognises, meta.read),
        App("Slack", slack.recognises, slack.read),
        App("OpenAI messages", roles.recognises_openai, roles.read, role_based=True),
        App("ShareGPT", roles.recognises_sharegpt, roles.read, role_based=True),
        App(
            "table",
            partial(speaker_table.recognises, data, surely_chat),
            speaker_table.read,
            stands_alone=True,
        ),
    ]


def recognise_export(source: Path, data: DataSection) -> str | None:
    """The app that a file, folder or zip comes from, judged by the start of its files, or None."""
    with open_files(source, data.encoding, notify=lambda _: None) as files:
        return next(filter(None, (recognise_file(file, data) for file in _without_logs(files, source))), None)


def recognise_file(file: TextFile, data: DataSection) -> str | None:
    app = _app_of(file, _apps(data, surely_chat=False))
    return app.name if app else None


def read_exports(sources: Iterable[ChatExport], data: DataSection, tally: Tally) -> Export:
    """All the chats in these files, folders and zips. What they have twice is kept once."""
    export, apps = Export(data, tally), _apps(data, surely_chat=True)
    used: list[App] = []
    empty: list[UserError] = []
    for source in {source.table or source.path.resolve(): source for source in sources}.values():
        if source.table:
            speaker_table.read_opened(source.table, export)
            used.append(apps[-1])
            continue
        with open_files(source.path, data.encoding, tally.remark) as files:
            messages_before, dropped_before = len(export.messages), tally.dropped.copy()
            read_here = _read_files(source.path, _without_logs(files, source.path), apps, export)
            if len(export.messages) == messages_before:
                reasons = ", ".join(f"{n:,} {why}" for why, n in (tally.dropped - dropped_before).items())
                empty.append(_no_messages(source.path, files, read_here, reasons))
                tally.remark(f"{source.path} holds no messages.")
            used += read_here
    if not export.messages:
        raise empty[0] if empty else UserError(f"The data holds no messages. {_HOW_TO_EXPORT}")
    export.apps = list(dict.fromkeys(app.name for app in used))
    export.role_based = all(app.role_based for app in used)
    if not export.role_based and (untimed := sum(message.time is None for message in export.messages)):
        tally.remark(
            f"{untimed:,} messages have no time written like 2025-04-17 21:05. They keep the file's order, "
            "and are not cut at silences."
        )
    count, export.messages = len(export.messages), merge_overlaps(export.messages)
    if count > len(export.messages):
        export.drop(Drop.OVERLAP, count - len(export.messages))
    return export


def _without_logs(files: Sequence[ExportFile], source: Path) -> list[ExportFile]:
    """A .log file among others is a program's, unless it is IRC's."""
    only_irc = [App("IRC", irc.recognises, irc.read)]
    return [
        file
        for file in files
        if file.place.suffix.lower() != ".log" or file.path == source or _app_of(file, only_irc)
    ]


def _read_files(source: Path, files: Sequence[ExportFile], apps: Sequence[App], export: Export) -> list[App]:
    used, unknown = [], []
    # Beside an app's chats, its other files could pass for tables.
    if len(files) > 1 and any(_app_of(file, apps[:-1]) for file in files):
        apps = apps[:-1]
    attachments: set[object] = set()
    # A transcript goes first, to name the files that were only sent in it. They may be chats themselves.
    for file in sorted(files, key=_transcripts_first):
        if attachments.intersection([file.place, *file.place.parents]):
            continue
        if app := _app_of(file, apps):
            app.read(file, export)
            used.append(app)
            attachments.update(file.place.parent / name for name in file.attachments)
        else:
            unknown.append(file.place)
    if used and source.is_dir():
        seen = {file.place for file in files} | attachments
        others = (PurePosixPath(path.as_posix()) for path in visible_files(source) if path.suffix != ".zip")
        unknown += [place for place in others if place not in seen]
        if all(app.stands_alone for app in used):
            _refuse_prose(source, unknown, export.data)
    if used and unknown:
        export.tally.remark(f"Files that hold no chat, such as {unknown[0]}, were not read.")
        export.tally.dropped["files that hold no chat"] += len(unknown)
    return used


def _refuse_prose(folder: Path, unread: list[PurePosixPath], data: DataSection) -> None:
    """One chat among a folder's stories does not make the folder a chat."""
    prose = {suffix for kind in KINDS if not kind.rows for suffix in kind.suffixes}
    texts = [
        each for each in unread if suffix_of(each) in prose and each.stem.lower() not in ("readme", "license")
    ]
    if texts and data.format == "auto" and data.version != 1 and not data.speaker_column:
        raise UserError(
            f"{folder} holds chats and other text, such as {texts[0].name}. Name the files of one kind, "
            "or set data.format: chat reads only the chats, and text reads everything, unscrubbed."
        )


def _transcripts_first(file: ExportFile) -> tuple[bool, bool, int]:
    name = file.place.name
    return name != "_chat.txt", "WhatsApp" not in name, len(file.place.parts)


def _app_of(file: TextFile, apps: Sequence[App]) -> App | None:
    try:
        head = file.head[:HEAD_CHARACTERS]
    except UserError:
        return None  # Not text. If nothing else is found, _no_messages says why.
    return next((app for app in apps if app.recognises(head)), None)


def _no_messages(source: Path, files: Sequence[ExportFile], used: Sequence[App], reasons: str) -> UserError:
    if not files:
        return UserError(f"{source}: no messages, for it holds no .txt, .json or .csv file. {_HOW_TO_EXPORT}")
    file = min(files, key=_transcripts_first)
    first_line = file.head.strip().partition("\n")[0][:120]
    why = (
        f"It was read as {used[0].name}, and had {reasons or 'no rows'}" if used else "It is no known export"
    )
    start = (
        f'The first line of {file.place.name} is "{first_line}"'
        if first_line
        else f"{file.place.name} is empty"
    )
    return UserError(f"{source}: no messages. {why}. {start}.\n{_HOW_TO_EXPORT}")
