"""The JSON Schema of a task's answers: found in the training data, or read from a file.

What else training shows is kept in keys that validators ignore:
  x-copied        the string is a span of the prompt, of whole "words" or of any "characters"
  x-may-be-empty  or it is empty
  x-order         the keys always come in this order
  x-open          there are keys that the user's schema allows but does not list
  x-spelling      the white space between the parts, and whether characters beyond ASCII are escaped
"""

import json
import re
from collections import Counter, defaultdict
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from lorakit.data.grammar import Grammar, Schema, check_schema, referred, restrictions
from lorakit.data.records import Number
from lorakit.errors import UserError

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_SCHEMA_BYTES = 1_000_000
_EVIDENCE = 30
"""What holds so many times in a row is taken for a rule."""
_REPEATS = 5
"""A set is closed if its rarest value came so often. An open set has a tail of rare ones."""
_MOST_DISTINCT = 256
_DEEPEST = 16
_MOST_REMEMBERED = 100_000

_TYPES = {dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean"}
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_NUMERIC = re.compile(r"\d\d|^\d")
_IN_WORD = re.compile(r"\w\w")
_GAPS = {
    "comma": re.compile(r" *,\s*"),
    "colon": re.compile(r" *:\s*"),
    "open": re.compile(r"[{\[](\s*)(?=[^\s}\]])"),
    "close": re.compile(r"(?<=[^\s{\[])(\s*)[}\]]"),
    "start": re.compile(r"\A\s*"),
    "end": re.compile(r"(?<=\S)\s*\Z"),
}


class _Source(NamedTuple):
    prompt: str
    folded: str
    odd: set[str]
    """The answer's strings with escapes that json.dumps would not write, such as \\/."""


class _Place:
    """What has stood at one place in the answers."""

    def __init__(self, depth: int = 0, *, has_variants: bool = True) -> None:
        self.depth, self.has_variants = depth, has_variants
        self.types = Counter[str]()
        self.strings: Counter[str] | None = Counter()
        """None once they are clearly no closed set."""
        self.mentioned = Counter[str]()
        """How often the prompt had each of them, in any case."""
        self.empty = self.copied = self.whole_words = 0
        self.items: _Place | None = None
        self.keys: dict[str, _Place] | None = {}
        """None once there are too many to be anything but a map's."""
        self.neighbours = set[tuple[str, str]]()
        self.member_types = set[type]()
        self.variants: dict[tuple[str, str], _Place] | None = {} if has_variants else None
        """The objects again, by their first key and its value, such as a function's name."""

    def add(self, value: Any, source: _Source) -> None:
        self.types[_TYPES.get(type(value), "null")] += 1
        if isinstance(value, str):
            self._add_string(value, source)
        elif self.depth == _DEEPEST:
            self.keys = None
        elif isinstance(value, dict):
            self._add_object(value, source)
        elif isinstance(value, list):
            for item in value:
                self.items = self.items or self._below()
                self.items.add(item, source)

    def _below(self) -> "_Place":
        return _Place(self.depth + 1, has_variants=self.has_variants)

    def _add_string(self, text: str, source: _Source) -> None:
        if self.strings is not None:
            self.strings[text] += 1
            folded = text.casefold()
            # Many other scripts have no spaces between words, or put endings on them.
            is_there = _has_words(source.folded, folded) if text.isascii() else folded in source.folded
            self.mentioned[text] += bool(text) and is_there
            if len(self.strings) > _MOST_DISTINCT or text in source.odd:
                self.strings = None
        if not text:
            self.empty += 1
        elif text in source.prompt and text == text.strip(" ") and text not in source.odd:
            self.copied += 1
            self.whole_words += _has_words(source.prompt, text)

    def _add_object(self, members: dict[str, Any], source: _Source) -> None:
        self.member_types.update(map(type, members.values()))
        if self.keys is not None:
            self.neighbours.update(pairwise(members))
            for key, value in members.items():
                (self.keys.get(key) or self.keys.setdefault(key, self._below())).add(value, source)
            if len(self.keys) > _MOST_DISTINCT or not source.odd.isdisjoint(members):
                self.keys = None
        if self.variants is not None:
            first: tuple[str, Any] = next(iter(members.items()), ("", None))
            if not isinstance(first[1], str) or len(self.variants) > _MOST_DISTINCT:
                self.variants = None
            else:
                if first not in self.variants:
                    self.variants[first] = _Place(self.depth, has_variants=False)
                self.variants[first].add(members, source)

    @property
    def is_closed(self) -> bool:
        """Not names, dates or amounts, even if few were seen: the prompt has those, or they have digits."""
        if not self.strings or self.types["string"] < _EVIDENCE or min(self.strings.values()) < _REPEATS:
            return False
        # By values and not by rows, most of which may be a "none".
        quoted = sum(self.mentioned[text] >= count / 2 for text, count in self.strings.items())
        return quoted < len(self.strings) / 2 and not any(map(_NUMERIC.search, self.strings))

    @property
    def is_map(self) -> bool:
        """Whether new keys kept coming."""
        once = sum(place.types.total() == 1 for place in (self.keys or {}).values())
        return self.keys is None or once >= max(_REPEATS, self.types["object"] / 100)

    def schema(self) -> Schema:
        types = set(self.types)
        if 0 < self.types["integer"] < _EVIDENCE:  # A few round prices do not rule out 9.99.
            types.add("number")
        schema = _typed(types)
        if self.is_closed and schema["type"] in ("string", ["null", "string"]):
            return schema | {"enum": [*sorted(self.strings or ()), *([None] if self.types["null"] else [])]}
        if schema["type"] == "object" and (variants := self._variants()):
            return {"anyOf": variants}
        if self.types["object"]:
            schema |= self._object()
        return schema | ({"items": self.items.schema()} if self.items else {}) | _copying([self])

    def _object(self) -> Schema:
        if self.keys is None or self.is_map:
            types = {_TYPES.get(kind, "null") for kind in self.member_types}
            return {"additionalProperties": _typed(types) if types else True}
        schema = {
            "properties": {key: place.schema() for key, place in self.keys.items()},
            "required": [k for k, place in self.keys.items() if place.types.total() == self.types["object"]],
            "additionalProperties": False,
        }
        sorter = TopologicalSorter[str](dict.fromkeys(self.keys, ()))
        for before, after in self.neighbours:
            sorter.add(after, before)
        with suppress(CycleError):
            order = list(sorter.static_order())
            if len(order) > 1 and self.neighbours.issuperset(pairwise(order)):  # Then no other order fits.
                schema["x-order"] = order
        return schema

    def _variants(self) -> list[Schema]:
        """A schema for each value of the first key, if that decides which other keys there are."""
        variants, firsts = self.variants or {}, {key for key, _ in self.variants or {}}
        if len(firsts) != 1 or not self.keys or not self.keys[firsts.pop()].is_closed:
            return []
        if any(place.is_map or place.types.total() < _EVIDENCE for place in variants.values()):
            return []
        if len({place._paths() for place in variants.values()}) == 1:
            return []
        schemas = {first: variants[first].schema() for first in sorted(variants)}
        for (key, value), schema in schemas.items():
            schema["properties"][key] = {"const": value}
        return list(schemas.values())

    def _paths(self) -> frozenset[Any]:
        return frozenset((key, place._paths()) for key, place in (self.keys or {}).items())


def _typed(types: set[str]) -> Schema:
    names = sorted(types - {"integer"} if "number" in types else types)
    return {"type": names[0] if len(names) == 1 else names}


def _has_words(prompt: str, text: str) -> bool:
    """Whether the text stands in the prompt without cutting a word."""
    start = prompt.find(text)
    while start >= 0 and any(n and _IN_WORD.match(prompt, n - 1) for n in (start, start + len(text))):
        start = prompt.find(text, start + 1)
    return start >= 0


def _copying(places: list[_Place]) -> Schema:
    """The annotations of a string that was always copied from the prompt."""
    copied, empty = sum(place.copied for place in places), sum(place.empty for place in places)
    if copied < _EVIDENCE or copied + empty < sum(place.types["string"] for place in places):
        return {}
    unit = "words" if sum(place.whole_words for place in places) == copied else "characters"
    return {"x-copied": unit} | ({"x-may-be-empty": True} if empty else {})


class SchemaBuilder:
    """Its memory is bounded, whatever the number of answers."""

    def __init__(self) -> None:
        self._root = _Place()
        self._spelling = defaultdict[str, set[Any]](set)
        self._seen = set[int]()

    def add(self, prompt_text: str, answer_text: str) -> bool:
        """False if the answer is no JSON object or array. The prompt is the user's last message."""
        try:
            answer = _loads(answer_text)
        except ValueError:
            return False
        if not isinstance(answer, dict | list):
            return False
        if (row := hash((prompt_text, answer_text))) in self._seen:  # A repeated row is no new evidence.
            return True
        if len(self._seen) < _MOST_REMEMBERED:
            self._seen.add(row)
        for name, gaps in _gaps_in(answer_text).items():
            if len(self._spelling[name]) < _MOST_DISTINCT:
                self._spelling[name].update(gaps)
        odd = set[str]()
        for spelled in (
            _STRING.findall(answer_text) if "\\" in answer_text or not answer_text.isascii() else ()
        ):
            text = json.loads(spelled)
            styles = [style for style in (False, True) if json.dumps(text, ensure_ascii=style) == spelled]
            if not styles:
                odd.add(text)
            elif len(styles) == 1:
                self._spelling["ensure_ascii"].update(styles)
        self._root.add(answer, _Source(prompt_text, prompt_text.casefold(), odd))
        return True

    def schema(self, given: Schema | None = None) -> Schema:
        """The keys and types that were seen, or the given schema. Either has the annotations."""
        if not self._root.types:
            return given or {}
        schema = self._root.schema() if given is None else self._annotated(deepcopy(given))
        return schema | {"x-spelling": {name: sorted(seen) for name, seen in self._spelling.items() if seen}}

    def _annotated(self, root: Schema) -> Schema:
        """Through a $ref, one part of a schema may serve several places. An annotation must hold for all."""
        served: dict[int, tuple[Schema, list[_Place]]] = {}
        pending: list[tuple[Any, _Place | None]] = [(root, self._root)]
        while pending:
            part, place = pending.pop()
            if not (place and isinstance(part, dict)) or place in served.setdefault(id(part), (part, []))[1]:
                continue
            served[id(part)][1].append(place)
            choices = [choice for key in ("anyOf", "oneOf", "allOf") for choice in part.get(key, ())]
            pending += [(same, place) for same in (referred(part, root), *choices)]
            pending.append((part.get("items"), place.items))
            listed = part.get("properties", {})
            pending += [(listed.get(key), below) for key, below in (place.keys or {}).items()]
            if listed:  # In the order of training, for the objects whose order llguidance fixes.
                part["properties"] = {key: listed[key] for key in place.keys or () if key in listed} | listed
            is_open = listed and part.get("additionalProperties") is not False
            if is_open and (place.keys is None or place.keys.keys() - listed):
                part["x-open"] = True
        for part, places in served.values():
            part |= _copying(places) if "string" in part.get("type", "") else {}
        return root


def _gaps_in(text: str) -> dict[str, list[str]]:
    skeleton = _STRING.sub('""', text)
    return {name: gap.findall(skeleton) for name, gap in _GAPS.items()}


def respelled(answer: str, schema: Schema, like: str) -> str:
    """A JSON answer as the model would write it: by the schema's notes, and `like` an answer of its own."""
    trained, own = schema.get("x-spelling", {}), _gaps_in(like)
    usual = {"comma": [", "], "colon": [": "]}

    def gap(name: str, depth: int = 0) -> str:
        """Indentation grows with the depth, and what is kept on one line comes deepest."""
        seen = set(own[name] or trained.get(name) or usual.get(name, [""]))
        by_depth = sorted(seen, key=lambda gap: ("\n" not in gap, len(gap)))
        return by_depth[min(depth, len(by_depth) - 1)]

    def written(value: Any, part: Schema, other: Any, depth: int) -> str:
        if isinstance(value, dict):
            part, other = _shape_of(value, part, schema), other if isinstance(other, dict) else {}
            order = part.get("x-order") or list(other)
            ordered = (key for key in order if key in value)
            items = [
                written(key, {}, None, depth)
                + gap("colon")
                + written(value[key], part.get("properties", {}).get(key, {}), other.get(key), depth + 1)
                for key in (next(ordered) if key in order else key for key in value)
            ]
        elif isinstance(value, list):
            part, other = _shape_of({}, part, schema), other[0] if other and isinstance(other, list) else None
            items = [written(item, part.get("items", {}), other, depth + 1) for item in value]
        elif isinstance(value, Number):
            return value
        else:
            return json.dumps(value, ensure_ascii=trained.get("ensure_ascii") == [True])
        inner = gap("open", depth) + gap("comma", depth).join(items) + gap("close", depth) if items else ""
        return f"{{{inner}}}" if isinstance(value, dict) else f"[{inner}]"

    try:
        text = written(json.loads(answer, parse_float=Number), schema, _loads(like), 0)
    except (ValueError, RecursionError):
        return answer
    return trained.get("start", [""])[0] + text + trained.get("end", [""])[0]


def _shape_of(members: dict[str, Any], part: Any, root: Schema) -> Schema:
    """The part itself, or what it refers to, or its variant whose constants the object has."""
    if not isinstance(part, dict):
        return {}
    for variant in part.get("anyOf", ()):
        fields = variant.get("properties", {}) if isinstance(variant, dict) else {}
        constants = {k: v["const"] for k, v in fields.items() if isinstance(v, dict) and "const" in v}
        if fields and all(members.get(key) == value for key, value in constants.items()):
            return variant
    return target if isinstance(target := referred(part, root), dict) else part


def _loads(text: str | bytes) -> Any:
    """Without the NaN and Infinity that Python allows."""

    def refuse(name: str) -> NoReturn:
        raise ValueError(f"{name} is not a JSON value")

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_schema(path: str | Path) -> Schema:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_SCHEMA_BYTES + 1)
        if len(content) > MAX_SCHEMA_BYTES:
            raise UserError(f"It is larger than the limit of {MAX_SCHEMA_BYTES:,} bytes for a schema.")
        check_schema(schema := _loads(content))
        if schema and not restrictions(schema):
            raise UserError('It has no keyword such as "type", so any answer would do. Give a JSON Schema.')
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Give data.schema the path of a JSON Schema.") from error
    except ValueError as error:
        raise UserError(f"{path}: It is not JSON ({error}). Mend it.") from error
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    return schema


def violation(schema: Schema, text: str) -> str | None:
    """Why the text does not meet the schema, if it does not."""
    try:
        answer = _loads(text)
    except ValueError as error:
        return f"it is not JSON ({error})"
    listing = json.dumps(schema)

    def as_listed(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return dict(sorted(pairs, key=lambda pair: listing.find(f"{json.dumps(pair[0])}: {{") % len(listing)))

    # An object that llguidance lays out itself, such as an allOf, has its keys in the schema's order.
    why = _departure(listing, answer)
    return why and _departure(listing, json.loads(text, object_pairs_hook=as_listed)) and why


def _departure(schema: str, answer: object) -> str | None:
    content = json.dumps(answer, ensure_ascii=False).encode(errors="replace")
    matcher = _judge(schema).deep_copy()
    good = matcher.try_consume_tokens(list(content))
    if good == len(content) and matcher.is_accepting():
        return None
    before, after = content[:good].decode(errors="ignore"), content[good:].decode(errors="ignore")
    return f"the schema does not allow `{after[:30] or 'the end'}` after `{before[-60:]}`"


@lru_cache(1)
def _judge(schema: str) -> "LLMatcher":
    return Grammar(json.loads(schema), is_judge=True).byte_matcher()
