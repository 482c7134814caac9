"""A file without columns: as separate lines or as running text, and how to tell which it is."""

import re
import statistics
from collections.abc import Iterator

from lorakit.data.records import Origin, Text
from lorakit.data.sources.source import Document, PlainFile
from lorakit.data.tally import Tally

_SPEAKER = re.compile(r"<[^<>]{1,60}>|\w[\w .'-]{0,30}:(?=\s|$)")


def lines(file: PlainFile, tally: Tally) -> Iterator[Text]:
    tally.add(file.losses)
    source = str(file.path)
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield Text(line.removesuffix("\n"), Origin(source, number))
        else:
            tally.dropped["blank lines"] += 1


def stretches(file: PlainFile, tally: Tally) -> Iterator[Text]:
    tally.add(file.losses)
    if not file.head.strip() and not any(map(str.strip, file.text())):
        tally.dropped["files without text"] += 1
        return
    line = 1
    for text in file.text():
        yield Text(text, Origin(str(file.path), line), is_stretch=True)
        line += text.count("\n")


def sign_of_running_text(file: PlainFile) -> str | None:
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
    speakers = [match[0] for line in filled if (match := _SPEAKER.match(line))]
    if len(speakers) > len(filled) / 2 and len(set(speakers)) > 1:
        return "is a conversation"
    if len(re.findall(r"\n\s*\n", head)) > max(1, len(filled) / 20):
        return "has paragraphs"
    margin = lengths[len(lengths) * 9 // 10]
    broken_off = sum(len(line) > margin - 15 and line[-1] not in ".!?\"'”)" for line in filled)
    if 55 <= margin <= 120 and broken_off > len(filled) / 2 and head.count(". ") > len(filled) / 10:
        return "is wrapped prose"
    return None
