"""What is to be learned from a table? Where the columns' names leave that open, what they hold decides."""

import hashlib
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from keyword import iskeyword
from pathlib import Path
from typing import Any, NamedTuple

from lorakit.data import columns
from lorakit.data.columns import CLASS_NAMES, PROMPT_NAMES, TEXT_NAMES
from lorakit.data.records import Row, Stats, plain
from lorakit.data.sources.kinds import Table
from lorakit.errors import UserError
from lorakit.recipe import DataSection
from lorakit.system.disk import write_whole
from lorakit.system.file_names import cache_folder

MAX_VALUES, MAX_COLUMNS = 1000, 200
"""What a profile keeps, so that its memory stays flat."""

# What a column is for, by the last word of its name.
_ROLES = {
    word: role
    for role, words in {
        "id": "id uuid guid key index idx no number",
        "aside": "date time timestamp at year month week url link source file filename path lang language "
        "location split author user username name by from to email likes count length confidence meta "
        "metadata note notes explanation rationale tokens embedding license version image audio",
        "speaker": "speaker sender character who role person",
        "rating": "rating score stars grade quality reward",
        "title": "title subject headline",
        "material": "context passage schema choices options",
        "class": " ".join(CLASS_NAMES) + " labels topic type kind department queue priority tag emotion",
        "answer": " ".join(columns.COMPLETION_NAMES) + " answers summary translation sql",
    }.items()
    for word in words.split()
}
# What it holds, by the first of these that most of its values match.
_SHAPES = {
    "number": r"[-+$€£]?[\d,]*\.?\d+%?$|\[[-\d.e]+,",
    "date": r"\d+[-/.:]\d+[-/.:]\d.{0,24}$|"
    r".{0,8}\b(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)\w*\W+\d.{0,22}$",
    "code": r"(https?://\S+|\S+@\S+|(?=(\D*\d){2})[a-z\d_./-]+)$",
    "SQL": r"(?is)select\s.*\b(from|as)\s|select \w+\(",
    "text": r"(?s).*[\s\u0e00-\u9fff]",
}
_SHORT = ("words", "JSON")


class Column(NamedTuple):
    name: str
    field: str
    """How a template writes it. Empty if the cell can be taken as it is."""
    holds: str
    """One of _SHAPES, or labels, words, JSON, or constant: nearly all rows have the same, or nothing."""
    distinct: int = 0
    is_numeric: bool = False

    @property
    def role(self) -> str:
        words = re.findall(r"[^\W\d]+", plain(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name))) or [""]
        if self.holds == "labels" and words[0] in CLASS_NAMES and words[-1] in ("id", "name", "text"):
            return "class"
        if self.holds == "text" and words[-1] in ("source", "email"):
            return ""
        return "answer" if self.holds == "SQL" else _ROLES.get(words[-1], "")


class Guess(NamedTuple):
    what: str
    keys: dict[str, str]
    """Of the recipe's data section."""

    @property
    def flags(self) -> str:
        return " ".join(columns.flag(key, value) for key, value in self.keys.items())


def guess(tables: Sequence[Table], data: DataSection, stats: Stats) -> dict[str, str]:
    """The data keys that say what to learn from tables of the same columns, where any are needed."""
    row = tables[0].first_row
    if not row or columns.holds(row, data) == "messages":
        return {}
    wants_text, text = data.format in ("lines", "text"), columns.text_or_only(row)
    if columns.holds(row, data) == "pairs" and not wants_text:
        return _for_named_pairs(row, data, stats)
    others = [Column(name, "", "") for name in row.cells if name != text]
    if text and (wants_text or all(other.role in ("id", "aside") for other in others)):
        return {"text_column": columns.for_text(row, data, stats)} if others else {}

    dismissed = {*map(plain, data.unused_columns), *columns.SYSTEM_NAMES}
    profile = [column for column in _cached_profile(tables, data) if plain(column.name) not in dismissed]
    guesses, why = _guesses(profile, wants_text)
    if data.format == "pairs":
        guesses = [pair for pair in guesses if columns.names_pairs(DataSection(**pair.keys))]  # type: ignore[arg-type]
    if len(guesses) > 1 and not why:
        raise UserError(
            f"{tables[0].name}: the columns {row.listed()} can be read in several ways. Add the flags of one:"
            + "".join(f"\n  To learn {option.what}:\n    {option.flags}" for option in guesses)
        )
    if not guesses:
        return {}  # Reading will list the columns, and ask.
    instead = "".join(f" To learn {other.what}, add: {other.flags}" for other in guesses[1:2])
    why = why or "no other column looks like a prompt or an answer"
    stats.remark(f"Learning {guesses[0].what}, as {why}.{instead}")
    return guesses[0].keys


def _for_named_pairs(row: Row, data: DataSection, stats: Stats) -> dict[str, str]:
    """Templates for what the names alone would refuse or miss: a nested cell, or a question's schema."""
    found, by_name = (
        columns.find(row, data),
        {column.name: column for column in _profile([row], nested=False)},
    )
    if found.rejected or columns.overlooked(row, data) or not {found.prompt, found.answer} <= by_name.keys():
        return {}
    material = [name for name in found.unused(row) if _ROLES.get(plain(name)) == "material"]
    material = columns.undismissed(material, data) if data.format == "auto" else []
    asked = [by_name[name] for name in by_name if name in (found.prompt, found.context, *material)]
    pair = _pair(asked, by_name[str(found.answer)])
    is_nested = any(column.field for column in asked)
    wanted = ("completion_template", "prompt_template") if material or is_nested else ("completion_template",)
    if keys := {key: value for key, value in pair.keys.items() if key in wanted}:
        stats.remark(f"Learning {pair.what}, by their names: {pair._replace(keys=keys).flags}")
    return keys


def _guesses(profile: list[Column], wants_text: bool) -> tuple[list[Guess], str]:
    """The likeliest first, and why it is. Without a reason, they are about equally likely."""
    usable = [column for column in profile if column.holds != "constant"]
    answers = [] if wants_text else _named_answers(usable)
    if not (texts := _texts([column for column in usable if column not in answers], bool(answers))):
        return [], ""
    if wants_text:
        return [Guess(repr(text.name), {"text_column": text.name}) for text in texts if not text.field], ""
    known = next((text for name in TEXT_NAMES for text in texts if plain(text.name) == name), None)
    main = known or texts[-1]
    alone = [] if main.field else [Guess(f"{main.name!r} alone", {"text_column": main.name})]

    def pair(*wanted: Column) -> Guess:
        """A text that follows the answer is more likely about it than a part of the question."""
        before = [text for text in texts if usable.index(text) < usable.index(wanted[0])] or texts
        asked = [column for column in usable if column in before or column.role in ("title", "material")]
        return _pair([column for column in asked if column not in wanted], *wanted)

    rest = [column for column in usable if column not in (*texts, *answers)]
    ratings = [column for column in rest if column.role == "rating"]
    maybe = [c for c in rest if c.holds in ("labels", "JSON") and c.role in ("", "class", "rating")]
    speakers = [column.name for column in rest if column.role == "speaker" and column.holds == "labels"]
    chats = [Guess("a chat", {"speaker_column": name, "text_column": main.name}) for name in speakers[:1]]
    if len(answers) > 1:
        return [*map(pair, answers[:3]), pair(*answers), *alone], ""
    if answers:
        [answer] = answers
        if plain(main.name) == "prompt" and answer.role == "class" and "label" not in plain(answer.name):
            if maybe:
                return [*alone, pair(answer)], "the other columns seem only to sort the prompts"
            return [pair(answer), *alone], ""
        rivals = [*chats, *map(pair, ratings if answer.holds != "labels" else [])]  # A verdict, perhaps.
        why = f"that column is named like an answer and holds {_held(answer)}"
        return [pair(answer), *rivals, *alone], "" if rivals else why
    if len(texts) > 1:
        is_asked = [plain(text.name) in PROMPT_NAMES for text in texts]
        turned = [_pair(texts[-1:], texts[0])] if is_asked[-1] > is_asked[0] else []
        rivals = [*turned, *map(pair, dict.fromkeys([*ratings, *maybe]))][:3]
        is_sure = len(texts) == 2 and not rivals and (is_asked[0] or not known)
        return [pair(texts[-1]), *rivals, *alone], "it is the second of the two" if is_sure else ""
    beside = [column for column in rest if column.role not in ("id", "title")]
    if len(maybe) == 1 and beside == maybe and not ratings and not (known and maybe[0].holds == "JSON"):
        return [pair(*maybe), *alone], f"that column holds {_held(*maybe)} and stands alone beside the text"
    return [*chats, *map(pair, maybe[:3]), *([pair(*maybe)] if maybe[1:] else []), *alone], ""


def _named_answers(usable: list[Column]) -> list[Column]:
    """Those with the most telling names. Of a label's number and its name, the name."""
    classes = [
        column
        for place, column in enumerate(usable)
        if column.role == "class" and (column.holds == "labels" or (place and column.holds in _SHORT))
    ]
    answers = [c for c in usable if c.role == "answer" and c.holds not in ("number", "date", "code")]
    named = [c for c in usable if plain(c.name) in columns.SURE_ANSWERS] or [*answers, *classes]
    if len(classes) == 2 and classes[0].distinct == classes[1].distinct and {*named} <= {*classes}:
        number, name = sorted(classes, key=lambda column: not column.is_numeric)
        if number.is_numeric > name.is_numeric and plain(number.name)[:5] == plain(name.name)[:5]:
            return [name]
    return named


def _texts(usable: list[Column], has_answer: bool) -> list[Column]:
    """What may be asked or written. A title, or a note, counts only where there is no other text."""
    plain_ones = [column for column in usable if column.role not in ("id", "aside", "title", "speaker")]
    texts = [column for column in plain_ones if column.holds == "text"]
    if len(texts) + has_answer < 2 and not any(plain(text.name) in TEXT_NAMES for text in texts):
        # A word and its definition; facts and their description.
        before = plain_ones[: plain_ones.index(texts[0])] if texts else plain_ones
        texts = [*(column for column in before if column.holds in _SHORT), *texts]
    order = ("text", "words", "labels")
    return texts or [column for holds in order for column in usable if column.holds == holds][:1]


def _held(column: Column) -> str:
    return f"{column.distinct:,} labels" if column.holds == "labels" else column.holds


def _pair(asked: list[Column], *answers: Column) -> Guess:
    """Several answers make one JSON object."""
    keys = {}
    for side, parts in (("prompt", asked), ("completion", answers)):
        fields = [column.field or _field([column.name]) for column in parts]
        if side == "completion" and len(parts) > 1:
            items = (f"{json.dumps(c.name)}: ({field})" for c, field in zip(parts, fields, strict=True))
            fields = [f"{{{', '.join(items)}}}"]
        if len(parts) == 1 and not parts[0].field:
            keys[f"{side}_column"] = parts[0].name
        else:
            keys[f"{side}_template"] = "\n".join(f"{{{{ {field} }}}}" for field in fields)
    names = (" and ".join(repr(column.name) for column in parts) for parts in (answers, asked))
    return Guess(" from ".join(names), keys)


def _field(path: Sequence[str]) -> str:
    """In Jinja."""
    names = [name if re.fullmatch(r"(?a)[A-Za-z]\w*", name) and not iskeyword(name) else "" for name in path]
    names[0] = "" if names[0].lower() in ("row", "range", "self", "true", "false", "none") else names[0]
    steps = (
        f".{name}" if name else f"[{json.dumps(key, ensure_ascii=False)}]"
        for name, key in zip(names, path, strict=True)
    )
    return ("row" + "".join(steps)).removeprefix("row.")


# The profile: what each column holds, in all rows.


def _cached_profile(tables: Sequence[Table], data: DataSection) -> list[Column]:
    """That of a large table is kept beside the tokens, so that they spare the reading too."""
    files = [Path(__file__), *(file for table in tables for file in table.files)]
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    reading = [data.encoding, data.delimiter, data.header, data.sheet, [t.name + t.identity for t in tables]]
    key = hashlib.sha256(ascii([stamps, reading, data.split]).encode()).hexdigest()[:32]
    entry = cache_folder() / "data" / f"{key}.columns"
    with suppress(OSError, TypeError, ValueError):
        return [Column(*fields) for fields in json.loads(entry.read_bytes())]
    profile = _profile(row for table in tables for row in table.rows(Stats()))
    if sum(size for _, size, _ in stamps) > 2**19:
        with suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            write_whole(entry, json.dumps(profile))
    return profile


def _profile(rows: Iterable[Row], *, nested: bool = True) -> list[Column]:
    values: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    objects: dict[tuple[str, ...], Any] = {}
    present, count = Counter[tuple[str, ...]](), 0
    for count, row in enumerate(rows, 1):
        if count == 1:  # Beside a text, an object is more likely its answer than a group of columns.
            nested &= not any(isinstance(cell, str) and " " in cell.strip() for cell in row.cells.values())
        for path, cell in itertools.islice(_cells(row.cells, nested), MAX_COLUMNS):
            if path not in values and len(values) == MAX_COLUMNS:
                continue
            present[path] += 1
            if isinstance(cell, list | dict) and not objects.get(path):
                objects[path] = cell
            value, seen = "" if cell is None else str(cell)[:200].strip().casefold(), values[path]
            if len(seen) < MAX_VALUES or value in seen:
                seen[value] += 1

    profile = []
    for path, seen in values.items():
        field = _object_field(path, objects[path]) if path in objects else _field(path)
        field += " | default('')" if present[path] < count and " if " not in field else ""
        is_plain = len(path) == 1 and path not in objects and present[path] == count
        seen[""] += count - present[path]
        shape = _shape([value for value in seen if value])
        holds = _holds(plain(path[-1]), shape, seen, count, path in objects)
        profile.append(
            Column(".".join(path), "" if is_plain else field, holds, len(seen) - 1, shape == "number")
        )
    return profile


def _cells(cells: Mapping[str, Any], nested: bool, *above: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, cell in cells.items():
        if nested and isinstance(cell, dict) and len(above) < 3 and plain(name) not in columns.SURE_ANSWERS:
            yield from _cells(cell, nested, *above, name)
        else:
            yield (*above, name), cell


def _object_field(path: tuple[str, ...], cell: Any) -> str:
    """As JSON. But a list of answers gives its first, and without the offsets that SQuAD's have."""
    field, first = _field(path), cell[0] if cell and isinstance(cell, list) else cell
    text = ".text" if isinstance(first, dict) and {"text", "answer_start"} <= first.keys() else ""
    if text and first is cell:
        field, cell, text = field + text, cell["text"], ""
    is_listed = isinstance(cell, list) and plain(path[-1]) in ("answer", "answers")
    return f"{field}[0]{text} if {field}" if is_listed else field


def _shape(values: list[str]) -> str:
    for shape, sign in _SHAPES.items():
        if 2 * sum(bool(re.match(sign, value)) for value in values) >= len(values):
            return shape
    return "words"


def _holds(name: str, shape: str, seen: Counter[str], rows: int, is_object: bool) -> str:
    filled = [value for value in seen if value]
    is_short = sum(map(len, filled)) < columns.MAX_LABEL_CHARACTERS * len(filled)
    # In a few rows, one value that recurs must do.
    recur = len(filled) < min(seen.total() - seen[""], max(rows / 3, 4) + 1, MAX_VALUES - 1)
    if filled and name in TEXT_NAMES and not is_object and shape != "number":
        return "text"
    is_rare = _ROLES.get(name) in ("class", "answer") or name in columns.SURE_ANSWERS  # It may be the point.
    if not filled or (rows > 2 and max(seen.values()) > (rows - 1 if is_rare else 0.95 * rows)):
        return "constant"
    if is_object:
        return "number" if shape == "number" else "JSON"
    return "labels" if is_short and recur and shape not in ("date", "SQL") else shape
