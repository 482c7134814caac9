"""What is this data? `detect` answers once, for fit, preview and init, and announces its guesses."""

import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lorakit.data import columns
from lorakit.data.guess import guess
from lorakit.data.records import Row, Stats, plain
from lorakit.data.sources.files import expand, zipped_data
from lorakit.data.sources.kinds import (
    ChatExport,
    Document,
    PlainFile,
    Source,
    Table,
    chats,
    kind_of,
    suffix_of,
)
from lorakit.data.sources.opening import chosen_names, open_file, open_sources
from lorakit.data.sources.tables import may_be_chat, speaker_columns
from lorakit.errors import UserError
from lorakit.recipe import COLUMN_KEYS, IN_MEMORY, TEMPLATE_KEYS, ChatSection, DataSection, Recipe
from lorakit.system.file_names import looks_like_hub_id
from lorakit.system.text_file import TextFile

_SPEAKER = re.compile(r"<[^<>]{1,60}>|\w[\w .'-]{0,30}:(?=\s|$)")
_WRITERS = ("author", "from", "user", "username")
_PEOPLE_KEYS = ("rename", "leave_out", "learn")


class Format(NamedTuple):
    name: str
    summary: str
    """For the recipe that `init` writes."""
    max_length: int
    column_keys: tuple[str, ...]
    holds: Literal["text", "roles", "people"] = "text"

    @property
    def has_roles(self) -> bool:
        return self.holds == "roles"

    @property
    def has_people(self) -> bool:
        return self.holds == "people"


_TEXT, _PAIR = ("text_column",), ("prompt_column", "completion_column")
FORMATS = {
    "lines": Format("lines", "each line or row is an example", 1024, _TEXT),
    "text": Format("text", "one running text, cut into blocks", 256, _TEXT),
    "pairs": Format("pairs", "prompts and completions, which are learned", 2**17, _PAIR, "roles"),
    "chat": Format("chat", "messages with speakers", 256, (*_TEXT, "speaker_column"), "people"),
}
WITH_ROLES = FORMATS["pairs"]._replace(name="chat", summary="conversations with roles")
"""A training set of conversations is called a chat too, but is read as pairs are."""


@dataclass(frozen=True)
class DataSpec:
    format: Format
    sources: list[Source]
    eval_sources: list[Source]
    data: DataSection
    chat: ChatSection
    """These two are the recipe's, with what the model that is trained further hands down."""
    stats: Stats
    """The guesses so far. Reading adds to them."""
    why: str = ""
    """The reason for the format, if it was guessed."""

    @property
    def is_personal(self) -> bool:
        """Whether any of it is people's messages, however it is read."""
        sources = [*self.sources, *self.eval_sources]
        if self.format.holds != "text":
            return self.format.has_people or isinstance(sources[0], ChatExport)
        # To look into every document would be to read it twice.
        sources = [source for source in sources if source is sources[0] or not isinstance(source, Document)]
        return any(_holds_people(source, self.data) for source in sources)


def detect(recipe: Recipe, inherited: Mapping[str, Any] | None = None, *, guesses: bool = True) -> DataSpec:
    """`inherited` has the format, data keys and chat keys of the model that is trained further.

    Without `guesses`, only the sources are found, and no table is read through.
    """
    spec, inherited = _open(recipe.data, recipe.chat), inherited or {}
    if keys := _inherited_data_keys(spec.data, spec.format, spec.sources[0], inherited):
        spec = _open(replace(spec.data, **keys), spec.chat)
    if not guesses:
        return spec
    spec = _with_guessed_columns(spec)
    is_plain = {spec.format.name, inherited.get("format")} == {"lines", "text"}
    if is_plain and spec.data.format == "auto" and not isinstance(spec.sources[0], Document):
        keys["format"] = inherited["format"]
        spec = _open(replace(spec.data, format=inherited["format"]), spec.chat)
    if spec.why:
        spec.stats.remark(f"Format: {spec.format.name}, as {spec.why}. Set data.format for another.")
    _check_keys(spec.format, spec.data, spec.chat, spec.stats)
    chat_keys = _inherited_chat_keys(spec.chat, spec.format, inherited)
    if named := [*(f"data.{key}" for key in keys), *(f"chat.{key}" for key in chat_keys)]:
        spec.stats.remark(
            f"As when the model was trained before: {', '.join(named)}. Set a key to change it."
        )
    return replace(spec, chat=replace(spec.chat, **chat_keys))


def _open(data: DataSection, chat: ChatSection) -> DataSpec:
    train, held_out = chosen_names(data, stats := Stats())
    app = _messenger(train, data)
    sources = open_sources(train, data, stats, as_exports=bool(app))
    format_, why = _format(sources, data, app)
    as_exports = bool(app) or format_.has_people
    eval_sources = open_sources(held_out, data, stats, held_out=True, as_exports=as_exports)
    return DataSpec(format_, sources, eval_sources, data, chat, stats, why)


def _with_guessed_columns(spec: DataSpec) -> DataSpec:
    """The first table stands for all that have its columns."""
    is_named = spec.data.text_column or columns.names_pairs(spec.data)
    if is_named or spec.format.name == "chat" or not isinstance(spec.sources[0], Table):
        return spec
    if not (tables := [source for source in spec.sources if isinstance(source, Table) and source.first_row]):
        return spec
    alike = [table for table in tables if _names(table) == _names(tables[0])]
    keys: dict[str, Any] = guess(alike, spec.data, spec.stats)
    # Among tables of other columns, each finds its own text by name.
    is_mixed = any(
        isinstance(s, Table) and _names(s) != _names(alike[0]) for s in [*tables, *spec.eval_sources]
    )
    if not keys or (is_mixed and plain(keys.get("text_column", "")) in columns.TEXT_NAMES):
        return spec
    format_, why = _format(alike, data := replace(spec.data, **keys), None)
    return replace(spec, format=format_, data=data, why=why)


def _names(table: Table) -> set[str]:
    return {*map(plain, table.first_row.cells)} if table.first_row else set()


def _format(sources: Sequence[Source], data: DataSection, app: str | None) -> tuple[Format, str]:
    """data.format, or that of the first source with content, and why. A chat may have people or roles."""
    if data.format not in ("auto", "chat"):
        return FORMATS[data.format], ""
    for source in sources:
        if found := _format_of(source, data, app):
            return found[0], f"{source.name} {found[1]}" if data.format == "auto" else ""
    return FORMATS["text"], ""  # Reading will say that the data is empty.


def _format_of(source: Source, data: DataSection, app: str | None) -> tuple[Format, str] | None:
    """The format, and why. None if the source is empty."""
    if isinstance(source, ChatExport):
        return WITH_ROLES if app == "ChatGPT" else FORMATS["chat"], "looks like a chat export"
    if isinstance(source, PlainFile):
        if sign := _sign_of_running_text(source):
            return FORMATS["text"], sign
        return (FORMATS["lines"], "is a list of separate lines") if source.head.strip() else None
    if not (row := source.first_row):
        return None
    if data.format == "auto" and columns.names_pairs(data):
        return FORMATS["pairs"], "has prompts and completions"
    if _has_roles(row, data, or_pairs=data.format == "chat"):
        return WITH_ROLES, "has lists of messages"
    if _asks_for_chat(data) or (_has_speakers(row, data) and not columns.named_columns(data)):
        return FORMATS["chat"], "has speakers"
    if columns.holds(row, data) == "pairs":
        return FORMATS["pairs"], "has prompts and completions"
    return FORMATS["lines"], "has a text in each row"


def _check_keys(format_: Format, data: DataSection, chat: ChatSection, stats: Stats) -> None:
    """No key may do nothing in silence."""
    if data.format != "auto":
        for key in COLUMN_KEYS:
            if getattr(data, key) and key not in FORMATS[data.format].column_keys:
                stats.remark(f"data.{key} is not used, as data.format is {data.format}. Change one of them.")
    elif data.text_column and columns.names_pairs(data):
        raise UserError(
            "data.text_column and the columns of pairs are both set. Keep one, or set data.format."
        )
    if not format_.has_roles and (unfit := [key for key in TEMPLATE_KEYS if getattr(data, key)]):
        raise UserError(
            f"The data is read as {format_.name}, which has no use for data.{unfit[0]}. Remove it, or make "
            "pairs with data.prompt_template and data.completion_template."
        )
    if format_.holds == "text" and (unfit := [key for key in _PEOPLE_KEYS if getattr(chat, key)]):
        raise UserError(
            f"The data is read as {format_.name}, where chat.{unfit[0]} would hide or change nothing. "
            "Set data.format to chat, or remove the key."
        )


# Chats. A messenger's files refer to each other, so an export has to be known before it is opened.


def _messenger(names: list[str], data: DataSection) -> str | None:
    """The app that the first path comes from, if the recipe lets the data be a chat."""
    if not (_asks_for_chat(data) or (data.format == "auto" and not columns.named_columns(data))):
        return None
    local = [Path(name) for name in names if name != IN_MEMORY and not looks_like_hub_id(name)]
    paths = [path for name in local for path in ([name] if name.exists() else expand(name, Stats()))]
    for path in paths[:1] if _asks_for_chat(data) else paths:
        app, is_meant = _app_of(path, data), data.format == "chat" or suffix_of(path) == ".zip"
        if not (app or is_meant or data.speaker_column):
            continue
        # A training set with roles looks like a table of people's messages.
        row = _first_row(path, data) if app in (None, "table") else None
        if row and (_has_roles(row, data, or_pairs=is_meant) or _has_labels(row, data)):
            continue
        if path != paths[0]:
            raise UserError(
                f"{path} is a chat export and {paths[0].name} is not, so they cannot be read "
                "alike. Name only the exports, or set data.format."
            )
        return app or "table"
    return None


def _app_of(path: Path, data: DataSection) -> str | None:
    with suppress(UserError):  # Whoever reads it will say why.
        if not may_be_chat(TextFile(path, data.encoding), data):
            return None
    recognise = chats("recognise", optional=True)
    return recognise and recognise(path, data)


def _first_row(path: Path, data: DataSection) -> Row | None:
    """Of a file, folder or zip, if it were read as a table."""
    with suppress(UserError):  # Likewise.
        for file in (zipped_data(path) if suffix_of(path) == ".zip" else expand(path, Stats()))[:1]:
            if isinstance(source := open_file(file, data, Stats()), Table):
                return source.first_row
    return None


def _asks_for_chat(data: DataSection) -> bool:
    return data.format == "chat" or (data.format == "auto" and bool(data.speaker_column))


def _has_roles(row: Row, data: DataSection, *, or_pairs: bool) -> bool:
    holds = columns.holds(row, data)
    return not data.speaker_column and (holds == "messages" or (or_pairs and holds == "pairs"))


def _has_speakers(row: Row, data: DataSection) -> bool:
    return bool(speaker_columns({*map(plain, row.cells)}, data, False)) and not _has_labels(row, data)


def _has_labels(row: Row, data: DataSection) -> bool:
    """Messages that someone has labelled are no chat, unless the recipe says so."""
    names = {*map(plain, columns.undismissed([*row.cells], data))}
    return not (_asks_for_chat(data) or names.isdisjoint(columns.CLASS_NAMES))


def _holds_people(source: Source, data: DataSection) -> bool:
    """Although it was opened as text or as a table."""
    if isinstance(source, PlainFile) and _is_transcript(source, share=0.1):  # Messages may have many lines.
        return True
    if isinstance(source, Table) and source.first_row:
        names = {*map(plain, source.first_row.cells)}
        if speaker_columns(names, data, not names.isdisjoint(_WRITERS)):
            return True
    return any(not kind_of(TextFile(path)).is_binary and _app_of(path, data) for path in source.files[:1])


# Other guesses.


def _sign_of_running_text(file: PlainFile) -> str | None:
    """Anything that says that the lines belong together."""
    if isinstance(file, Document):
        return "is a document"
    head = file.head.strip()
    filled = [line.strip() for line in head.split("\n") if line.strip()]
    if len(filled) <= 1:
        return "is one line" if filled else None
    lengths = sorted(map(len, filled))
    if statistics.median(lengths) > 400 or lengths[-1] > 10_000:
        return "has long lines"
    if _is_transcript(file):
        return "is a conversation"
    if len(re.findall(r"\n\s*\n", head)) > max(1, len(filled) / 20):
        return "has paragraphs"
    margin = lengths[len(lengths) * 9 // 10]
    broken_off = sum(len(line) > margin - 15 and line[-1] not in ".!?\"'”)" for line in filled)
    if 55 <= margin <= 120 and broken_off > len(filled) / 2 and head.count(". ") > len(filled) / 10:
        return "is wrapped prose"
    return None


def _is_transcript(file: PlainFile, share: float = 0.5) -> bool:
    """Whether over that share of the lines begin with a name. Under half, only names that recur count."""
    filled = [line.strip() for line in file.head.split("\n") if line.strip()]
    speakers = Counter(match[0] for line in filled if (match := _SPEAKER.match(line)))
    if speakers.total() <= len(filled) / 2:
        speakers = Counter({name: count for name, count in speakers.items() if count > 2})
    return speakers.total() > len(filled) * share and len(speakers) > 1


# What a model that is trained further hands down.


def _inherited_data_keys(
    data: DataSection, format_: Format, source: Source, inherited: Mapping[str, Any]
) -> dict[str, Any]:
    """Those that the recipe leaves open, and that the new data has the columns for."""
    if not inherited or data.format not in ("auto", inherited["format"]):
        return {}
    keys: dict[str, Any] = {}
    if isinstance(source, Table) and (row := source.first_row):
        names_text = data.text_column or data.speaker_column
        groups = [("prompt_column", "prompt_template"), ("completion_column", "completion_template")]
        if inherited["format"] in ("lines", "text") or inherited["has_people"]:
            groups = (
                [] if columns.names_pairs(data) or format_.has_roles else [("text_column", "speaker_column")]
            )
        for group in [] if names_text else groups:
            old = {key: inherited[key] for key in group if inherited.get(key)}
            if old and not any(getattr(data, key) for key in group) and _has_columns(row, old):
                keys |= old
        if columns.names_pairs(both := replace(data, **keys)) and not columns.has_both_sides(row, both):
            keys = keys if columns.holds(row, both) == "messages" else {}
        # Rows of another shape keep their own system prompt. Those without one get the model's anyway.
        system, is_open = {"system": inherited.get("system")}, data.system is None
        has_own = columns.known_column(row, columns.SYSTEM_NAMES) or columns.holds(row, data) == "messages"
        is_alike = columns.names_pairs(DataSection(**keys)) or (format_.has_roles and not has_own)
        if is_open and is_alike and system["system"] is not None and _has_columns(row, system):
            keys |= system
        if inherited.get("unused_columns") and not data.unused_columns:
            keys["unused_columns"] = inherited["unused_columns"]
    return keys


def _has_columns(row: Row, keys: dict[str, Any]) -> bool:
    """A template need not find every field that it names, as some rows may lack one."""
    present, wanted = set(map(plain, row.cells)), columns.named_columns(DataSection(**keys))
    return not wanted or bool(wanted & present) if keys.keys() & {*TEMPLATE_KEYS} else wanted <= present


def _inherited_chat_keys(chat: ChatSection, format_: Format, inherited: Mapping[str, Any]) -> dict[str, Any]:
    """What was private stays so. That earlier data was not scrubbed says nothing about this."""
    keys: dict[str, Any] = {"scrub": True} if inherited.get("scrub") and chat.scrub is None else {}
    if words := [word for word in inherited.get("private_words", ()) if word not in chat.private_words]:
        keys["private_words"] = [*chat.private_words, *words]
    if format_.has_people if inherited.get("has_people") else format_.has_roles:
        keys |= {key: inherited[key] for key in _PEOPLE_KEYS if inherited.get(key) and not getattr(chat, key)}
    return keys
