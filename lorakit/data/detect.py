"""What is this data? `detect` answers once, for fit, preview and init, and announces its guesses."""

import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from lorakit.data import columns
from lorakit.data.records import Row, Stats, plain
from lorakit.data.sources.kinds import ChatExport, Document, PlainFile, Source, Table
from lorakit.data.sources.opening import (
    Wanted,
    app_of,
    held_out_sources,
    is_from_a_messenger,
    training_sources,
)
from lorakit.data.sources.tables import kind_of_cell
from lorakit.errors import UserError
from lorakit.recipe import COLUMN_KEYS, TEMPLATE_KEYS, ChatSection, DataSection, Recipe

_SPEAKER = re.compile(r"<[^<>]{1,60}>|\w[\w .'-]{0,30}:(?=\s|$)")
_PEOPLE_KEYS = ("rename", "leave_out", "learn")


class Format(NamedTuple):
    name: str
    summary: str
    """For the recipe that `init` writes."""
    max_length: int
    wants: Wanted
    """How a file is opened when its name does not say."""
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
    "lines": Format("lines", "each line or row is an example", 1024, "any", _TEXT),
    "text": Format("text", "one running text, cut into blocks", 256, "plain", _TEXT),
    "pairs": Format("pairs", "prompts and completions, which are learned", 2**17, "table", _PAIR, "roles"),
    "chat": Format("chat", "messages with speakers", 256, "export", (*_TEXT, "speaker_column"), "people"),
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

    @property
    def is_personal(self) -> bool:
        """Whether any of it is people's messages, however it is read."""
        sources = [*self.sources, *self.eval_sources]
        if self.format.holds != "text":
            return any(isinstance(source, ChatExport) for source in sources)
        # To look into every document would be to read it twice.
        sources = [source for source in sources if source is sources[0] or not isinstance(source, Document)]
        transcripts = (isinstance(source, PlainFile) and _is_transcript(source) for source in sources)
        return any(transcripts) or any(is_from_a_messenger(source, self.data) for source in sources)


def detect(recipe: Recipe, stats: Stats, inherited: Mapping[str, Any] | None = None) -> DataSpec:
    """`inherited` has the format, data keys and chat keys of the model that is trained further."""
    data, chat, inherited = recipe.data, recipe.chat, inherited or {}
    format_, sources = _open(data, told := Stats())
    if keys := _inherited_data_keys(data, format_, sources[0], inherited):
        data = replace(data, **keys)
        format_, sources = _open(data, told := Stats())
    if _holds_unnamed_pairs(sources[0], data):
        data = replace(data, prompt_column="column 1", completion_column="column 2")
        format_, sources = _open(data, told := Stats())
        told.remark(
            "The prompt is 'column 1', and the completion 'column 2'. data.prompt_column overrides that."
        )
    for source in sources:
        if isinstance(source, PlainFile):
            source.notify = stats.remark  # Its encoding may be guessed only now.
    stats.add(told)
    chat_keys = _inherited_chat_keys(chat, format_, inherited)
    if named := [*(f"data.{key}" for key in keys), *(f"chat.{key}" for key in chat_keys)]:
        stats.remark(f"As when the model was trained before: {', '.join(named)}. Set a key to change it.")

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
    wants = "export" if isinstance(sources[0], ChatExport) else format_.wants
    return DataSpec(format_, sources, held_out_sources(data, stats, wants), data, replace(chat, **chat_keys))


def _open(data: DataSection, stats: Stats) -> tuple[Format, list[Source]]:
    """What data.train names, and its format: data.format, or that of the first source with content."""
    if (name := data.format) != "auto":
        for key in COLUMN_KEYS:
            if getattr(data, key) and key not in FORMATS[name].column_keys:
                stats.remark(f"data.{key} is not used, as data.format is {name}. Change one of them.")
        sources = training_sources(data, stats, FORMATS[name].wants)
    elif data.text_column and columns.names_pairs(data):
        raise UserError(
            "data.text_column and the columns of pairs are both set. Keep one, or set data.format."
        )
    else:
        name, sources = "text", training_sources(data, stats)
        for source in sources:
            if guess := _guess(source, data):
                name, reason = guess
                stats.remark(f"Format: {name}, as {source.name} {reason}. Set data.format for another.")
                break
    first = sources[0]
    if isinstance(first, ChatExport):
        has_roles = not first.table and app_of(PlainFile(first.path, data.encoding), data) == "ChatGPT"
        return WITH_ROLES if has_roles else FORMATS[name], sources
    return WITH_ROLES if name == "chat" else FORMATS[name], sources


def _guess(source: Source, data: DataSection) -> tuple[str, str] | None:
    """A format's name, and why."""
    if isinstance(source, ChatExport):
        return "chat", "looks like a chat export"
    if isinstance(source, PlainFile):
        if sign := _sign_of_running_text(source):
            return "text", sign
        return ("lines", "is a list of separate lines") if source.head.strip() else None
    if not source.first_row:
        return None
    if columns.holds_pairs(source.first_row, data):
        return "pairs", "has prompts and completions"
    if columns.holds_messages(source.first_row, data):
        return "chat", "has lists of messages"
    return "lines", "has a text in each row"


def _holds_unnamed_pairs(source: Source, data: DataSection) -> bool:
    """Two columns without names. Unless the recipe says pairs, the first must not be a label or a number."""
    row = source.first_row if isinstance(source, Table) and not columns.named_columns(data) else None
    if not row or list(row.cells) != ["column 1", "column 2"]:
        return False
    return data.format == "pairs" or (
        data.format == "auto" and kind_of_cell(str(row.cells["column 1"])) == "sentence"
    )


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


def _is_transcript(file: PlainFile) -> bool:
    filled = [line.strip() for line in file.head.split("\n") if line.strip()]
    speakers = [match[0] for line in filled if (match := _SPEAKER.match(line))]
    return len(speakers) > len(filled) / 2 and len(set(speakers)) > 1


def _inherited_data_keys(
    data: DataSection, guess: Format, source: Source, inherited: Mapping[str, Any]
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
                [] if columns.names_pairs(data) or guess.has_roles else [("text_column", "speaker_column")]
            )
        for group in [] if names_text else groups:
            old = {key: inherited[key] for key in group if inherited.get(key)}
            if old and not any(getattr(data, key) for key in group) and _has_columns(row, old):
                keys |= old
        # Rows of another shape keep their own system prompt. Those without one get the model's anyway.
        system, is_open = {"system": inherited.get("system")}, data.system is None
        has_own = columns.known_column(row, columns.SYSTEM_NAMES) or columns.holds_messages(row, data)
        is_alike = columns.names_pairs(DataSection(**keys)) or (guess.has_roles and not has_own)
        if is_open and is_alike and system["system"] is not None and _has_columns(row, system):
            keys |= system
        if inherited.get("unused_columns") and not data.unused_columns:
            keys["unused_columns"] = inherited["unused_columns"]
    is_plain = {guess.name, inherited["format"]} == {"lines", "text"} and not isinstance(source, Document)
    return keys | {"format": inherited["format"]} if is_plain and data.format == "auto" else keys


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
