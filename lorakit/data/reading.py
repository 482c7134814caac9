"""The format of the data, and its records in that format."""

import re
import statistics
from collections.abc import Iterator, Mapping, Sequence

from lorakit.data import columns
from lorakit.data.records import Origin, Pair, Row, Text
from lorakit.data.sources.opening import ChatExport, PlainFile, Source, Table
from lorakit.data.tally import Tally
from lorakit.errors import UserError
from lorakit.recipe.keys import DataSection, Format
from lorakit.system.text_file import stream_lines, stream_text

_SPEAKER = re.compile(r"<[^<>]{1,60}>|\w[\w .'-]{0,30}:(?=\s|$)")
_COLUMN_FORMATS = {
    "text_column": ("text", "lines", "chat"),
    "prompt_column": ("pairs",),
    "completion_column": ("pairs",),
    "speaker_column": ("chat",),
}


def choose_format(sources: Sequence[Source], data: DataSection, tally: Tally) -> Format:
    """data.format, or under `auto` what the first source that is not empty looks like."""
    if data.text_column and (data.prompt_column or data.completion_column) and data.format == "auto":
        raise UserError(
            "data.text_column and the columns of pairs are both set. Keep one, or set data.format."
        )
    if data.format != "auto":
        for key, formats in _COLUMN_FORMATS.items():
            if getattr(data, key) and data.format not in formats:
                tally.remark(f"data.{key} is not used, as data.format is {data.format}. Change one of them.")
        return data.format
    for source in sources:
        if guess := _guess(source, data):
            format_, reason = guess
            tally.remark(f"Format: {format_}, as {source.name} {reason}. Set data.format for another.")
            return format_
    return "text"


def read_records(source: Source, format_: Format, data: DataSection, tally: Tally) -> Iterator[Text | Pair]:
    """A plain file's running text comes in stretches, which join up to the whole file."""
    if isinstance(source, ChatExport):
        raise UserError(
            f"{source.path}: a chat export cannot be mixed with {format_}. Train on them in turn."
        )
    if isinstance(source, Table):
        return (columns.pairs if format_ == "pairs" else columns.texts)(source.rows(tally), data, tally)
    if format_ == "pairs":
        raise UserError(f"{source.path}: pairs need columns, and this is plain text. Use CSV or JSON Lines.")
    return _stretches(source, tally) if format_ == "text" else _lines(source, tally)


def first_row(table: Table) -> Row | None:
    return next(table.rows(Tally()), None)


def empty_data(sources: Sequence[Source], dropped: Mapping[str, int]) -> UserError:
    names = sources[0].name + (" and the other files" if len(sources) > 1 else "")
    reasons = "".join(f" ({reason}: {count:,})" for reason, count in dropped.items())
    return UserError(f"{names}: the data is empty{reasons}. Give a file that has text in it.")


def _stretches(file: PlainFile, tally: Tally) -> Iterator[Text]:
    if not any(map(str.strip, stream_text(file.path, file.encoding))):
        tally.dropped["files without text"] += 1
        return
    line = 1
    for text in stream_text(file.path, file.encoding):
        yield Text(text, Origin(str(file.path), line))
        line += text.count("\n")


def _lines(file: PlainFile, tally: Tally) -> Iterator[Text]:
    source = str(file.path)
    for number, line in enumerate(stream_lines(file.path, file.encoding), 1):
        if line.strip():
            yield Text(line.removesuffix("\n"), Origin(source, number))
        else:
            tally.dropped["blank lines"] += 1


def _guess(source: Source, data: DataSection) -> tuple[Format, str] | None:
    if isinstance(source, ChatExport):
        return "chat", "looks like a chat export"
    return _guess_plain(source) if isinstance(source, PlainFile) else _guess_table(source, data)


def _guess_table(table: Table, data: DataSection) -> tuple[Format, str] | None:
    if (first := first_row(table)) is None:
        return None
    if data.prompt_column or data.completion_column or (not data.text_column and columns.holds_pairs(first)):
        return "pairs", "has prompts and completions"
    chat_column = columns.known_column(first, columns.CHAT_NAMES)
    if not data.text_column and chat_column and isinstance(first.cells[chat_column], list):
        return "chat", "has lists of messages"
    return "lines", "has a text in each row"


def _guess_plain(file: PlainFile) -> tuple[Format, str] | None:
    """Any sign that lines belong together means running text."""
    head = next(stream_text(file.path, file.encoding), "")[:200_000].strip()
    lines = [line.strip() for line in head.split("\n")]
    filled = [line for line in lines if line]
    if not filled:
        return None
    lengths = sorted(map(len, filled))
    if len(filled) == 1 or statistics.median(lengths) > 400 or lengths[-1] > 10_000:
        return "text", "is one line" if len(filled) == 1 else "has long lines"
    speakers = [match[0] for line in filled if (match := _SPEAKER.match(line))]
    if len(speakers) > len(filled) / 2 and len(set(speakers)) > 1:
        return "text", "is a conversation"
    if len(re.findall(r"\n\s*\n", head)) > max(1, len(filled) / 20):
        return "text", "has paragraphs"
    margin = lengths[len(lengths) * 9 // 10]
    broken_off = sum(len(line) > margin - 15 and line[-1] not in ".!?\"'”)" for line in filled)
    if 55 <= margin <= 120 and broken_off > len(filled) / 2 and head.count(". ") > len(filled) / 10:
        return "text", "is wrapped prose"
    return "lines", "is a list of separate lines"
