"""A JSON Schema as a grammar for llguidance.

llguidance has a compiler of its own, but that fixes the order of keys and cannot quote a prompt. So objects,
arrays and plain values are laid out here, and the rest, such as a pattern or a range, is handed on to it.
"""

import json
import re
from functools import reduce
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from lorakit.errors import UserError

if TYPE_CHECKING:
    from llguidance import LLMatcher

Schema = dict[str, Any]

_WORDS = re.compile(r"\w+|.", re.DOTALL)
_TERMINALS = r"""
STRING: /"([^"\\\x00-\x1f]|\\["\\\/bfnrt])*/ (ESCAPE /([^"\\\x00-\x1f]|\\["\\\/bfnrt])*/)* "\""
ESCAPE: /\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2})|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})/
INTEGER: /-?(0|[1-9][0-9]{0,39})/
NUMBER: INTEGER /(\.[0-9]{1,40})?([eE](-[0-9]{1,3}|\+?1?[0-9]{1,2}))?/
"""
_SCALARS = {"string": "STRING", "integer": "INTEGER", "number": "NUMBER", "boolean": '"true" | "false"'}
_SCALARS["null"] = '"null"'
_ANY_SPACE = r"( |\n[ \t]{0,32})?"  # With a limit, or a model may write nothing else.
_GAPS = {"comma": "," + _ANY_SPACE, "colon": ": ?", "open": _ANY_SPACE, "close": _ANY_SPACE}
_LAID_OUT = {"type", "properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
_RESTRICTS = re.compile(
    r"\$ref|const|enum|format|pattern|(any|one|all|multiple)Of|(min|max|exclusive|pattern|prefix|additional)\w+"
)
_BITS = 64


class Grammar:
    """Rules in llguidance's Lark. `value` is the one for the whole schema."""

    def __init__(self, schema: Schema, *, is_judge: bool = False) -> None:
        """A judge accepts all that the schema does. Else no key is made up where some are listed."""
        self._root, self._is_judge = schema, is_judge
        self._names: dict[str, str] = {}
        self._rules = [_TERMINALS]
        self._spans: dict[str, bool] = {}
        spelling = {} if is_judge else schema.get("x-spelling", {})
        self._ascii = spelling.get("ensure_ascii") or [False]
        self._gaps = {
            name: "|".join(map(_pattern, spelling[name])) if spelling.get(name) else default
            for name, default in _GAPS.items()
        }
        self.value = self.rule(schema)
        self.has_spans = bool(self._spans)

    def lark(self, start: str, prompt: str | None = None) -> str:
        """With the rule `start`. Without a prompt, or a word in it, a copied field is any string."""
        spans = [f"{name}: {self._span(prompt or '', words)}" for name, words in self._spans.items()]
        return "\n".join([f"start: {start}", *self._rules, *spans])

    def byte_matcher(self) -> "LLMatcher":
        """For which each byte is a token."""
        from llguidance import LLMatcher, LLTokenizer

        return LLMatcher(LLTokenizer("byte"), self.lark(self.value), log_level=0)

    def rule(self, schema: Schema | bool) -> str:
        """Equal parts share one, as a grammar with spans is compiled for each prompt."""
        schema = {} if schema is True else schema
        if (key := json.dumps(schema)) not in self._names:
            name = self._names[key] = f"v{len(self._names)}"
            self._rules.append(f"{name}: {self._body(schema, name)}")
        return self._names[key]

    def _body(self, schema: Any, name: str) -> str:
        keywords = restrictions(schema)
        if keywords == {"$ref"} and (target := referred(schema, self._root)) is not None:
            return self.rule(target)
        # llguidance refuses a oneOf whose choices overlap, so any other is an anyOf.
        if keywords in ({"anyOf"}, {"oneOf"}) or (keywords == {"allOf"} and len(schema["allOf"]) == 1):
            return " | ".join(self.rule(choice) for choice in schema[keywords.pop()] if choice is not False)
        values = schema.get("enum", [schema.get("const")])
        kinds = schema.get("type", [*_SCALARS, "object", "array"])
        is_text = all(
            "string" in kinds if isinstance(v, str) else v is None and "null" in kinds for v in values
        )
        if keywords - {"type"} in ({"enum"}, {"const"}) and is_text:
            self._rules.append(f"{name.upper()}: {self._strings(values)}")
            return name.upper()
        parts = [schema.get("items", True), *schema.get("properties", {}).values()]
        if keywords - _LAID_OUT or any(part is False or isinstance(part, list) for part in parts):
            return self._handed_on(schema)
        kinds = [kinds] if isinstance(kinds, str) else kinds
        return " | ".join(self._of(kind, schema, name) for kind in kinds)

    def _of(self, kind: str, schema: Schema, name: str) -> str:
        if kind == "string" and schema.get("x-copied") and not self._is_judge:
            by_words = schema["x-copied"] == "words"
            self._spans[terminal := "WORDS" if by_words else "CHARACTERS"] = by_words
            return terminal + (r' | "\"\""' if schema.get("x-may-be-empty") else "")
        if kind in _SCALARS:
            return _SCALARS[kind]
        if kind == "array":
            least, most = schema.get("minItems", 0), schema.get("maxItems")
            item = self.rule(schema.get("items", True))
            more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
            items = item if most == 1 else f"{item} ({self._gap('comma')} {item}){more}"
            return self._between("[", "" if most == 0 else items, "]", may_be_empty=not least)
        return self._between("{", self._members(schema, name), "}", may_be_empty=not schema.get("required"))

    def _between(self, left: str, content: str, right: str, *, may_be_empty: bool) -> str:
        full = f'"{left}" {self._gap("open")} {content} {self._gap("close")} "{right}"'
        empty = f'"{left}" {self._gap("close")} "{right}" | "{left}" "{right}"'
        return " | ".join(filter(None, [content and full, empty if may_be_empty else ""]))

    def _members(self, schema: Schema, name: str) -> str:
        """A rule's parameter says which keys are written: a bit for each, or how far their order has got."""
        listed, required = schema.get("properties", {}), list(dict.fromkeys(schema.get("required", [])))
        is_open = self._is_judge or schema.get("x-open")
        others = schema.get("additionalProperties", bool(is_open or not listed))
        keys = list(dict.fromkeys([*required, *listed]))
        order = schema.get("x-order", [])
        if (sorted(order) == sorted(keys) and order and not self._is_judge) or len(required) > _BITS:
            keys, steps, needed = order or keys, [], 0
            for n, key in enumerate(keys):
                steps.append((hex(n + 1), f"and(ge(_, {needed}), le(_, {n}))"))
                needed = n + 1 if key in required else needed
            may_end, may_go_on = f"ge(_, {needed})", f"lt(_, {len(keys)})"
        else:
            steps = [
                (f"set_bit({n})", f"bit_clear({n})") if n < _BITS else ("_", "true") for n in range(len(keys))
            ]
            may_end = f"is_ones([0:{len(required)}])" if required else "true"
            may_go_on = f"not(is_ones([0:{len(keys)}]))" if 0 < len(keys) <= _BITS else "true"
        unlisted = schema.get("additionalProperties", True)
        members = [
            (self._strings([key]), listed.get(key, unlisted), *step)
            for key, step in zip(keys, steps, strict=True)
        ]
        if others is not False:
            # An escape could spell a listed key again.
            known = rf"& ~({self._strings(keys, both=True)} | /.*\\u00[2-7].*/)" if keys else ""
            self._rules.append(f"{name.upper()}_KEY: STRING {known}")
            members.append((f"{name.upper()}_KEY", others, "_", "true" if is_open else may_end))
            may_go_on = "true"
        if not members:
            return ""
        choices = [
            f"({key}) {self._gap('colon')} {self.rule(value)} {name}_more::{after} %if {condition}"
            for key, value, after, condition in members
        ]
        self._rules.append(f"{name}_member::_: " + "\n | ".join(choices))
        more = f'{self._gap("comma")} {name}_member::_ %if {may_go_on} | "" %if {may_end}'
        self._rules.append(f"{name}_more::_: {more}")
        return f"{name}_member::0x0"

    def _gap(self, name: str) -> str:
        pattern = self._gaps[name]
        return f"/{pattern}/" if pattern else ""

    def _strings(self, texts: list[str], *, both: bool = False) -> str:
        styles = [False, True] if both else self._ascii
        return " | ".join(dict.fromkeys(quoted(json.dumps(t, ensure_ascii=s)) for t in texts for s in styles))

    def _span(self, prompt: str, by_words: bool) -> str:
        if not prompt.strip():
            return "STRING"
        pieces = _WORDS.findall(prompt) if by_words else prompt
        spelled = {tuple(json.dumps(p, ensure_ascii=style)[1:-1] for p in pieces) for style in self._ascii}
        spans = " | ".join(f"%regex {json.dumps({'substring_chunks': chunks})}" for chunks in spelled)
        return rf'"\"" (({spans}) & /[^ ](.*[^ ])?/) "\""'

    def _handed_on(self, schema: Schema) -> str:
        options = {
            "item_separator": self._gaps["comma"],
            "key_separator": self._gaps["colon"],
            "whitespace_flexible": False,
            "json_allow_general_unicode_escapes": True,
        }
        whole = moved(schema, "#/$defs/root") | {"x-guidance": options}
        if '"$ref"' in json.dumps(schema):
            whole["$defs"] = {"root": moved(self._root, "#/$defs/root")}
        return f"%json {json.dumps(whole)}"


def restrictions(schema: Schema) -> set[str]:
    """Its keywords, without those that only describe."""
    return {key for key in schema if key in _LAID_OUT or _RESTRICTS.fullmatch(key)}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def _pattern(text: str) -> str:
    return "".join(rf"\x{ord(character):02x}" for character in text)


def referred(schema: Schema, root: Schema) -> Any:
    """What its $ref points to, if that is a path within the root."""
    if not re.fullmatch("#(/.*)?", path := schema.get("$ref", "")):
        return None
    steps = [unquote(step).replace("~1", "/").replace("~0", "~") for step in path.split("/")[1:]]
    return reduce(lambda part, step: part[int(step) if isinstance(part, list) else step], steps, root)


def moved(part: Any, place: str) -> Any:
    """A schema whose references still hold once it is put at `place` in another."""
    if isinstance(part, list):
        return [moved(item, place) for item in part]
    if not isinstance(part, dict):
        return part
    kept = {
        k: moved(v, place) for k, v in part.items() if not (k in ("$id", "$schema") and isinstance(v, str))
    }
    return kept | ({"$ref": place + part["$ref"][1:]} if str(part.get("$ref")).startswith("#") else {})


def check_schema(schema: object) -> None:
    """Raises for one that is not valid, or cannot be enforced. llguidance fetches no $ref."""
    from llguidance import LLMatcher

    if not isinstance(schema, dict):
        raise UserError('A JSON Schema must be an object, such as {"type": "object"}.')
    try:
        # Its own options could make llguidance skip what it cannot enforce.
        problem = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema | {"x-guidance": {}}))
        if not problem:
            matcher = Grammar(schema).byte_matcher()
            matcher.compute_bitmask()
            problem = matcher.get_error()
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        problem = str(error)
    if problem:
        cause = " ".join(problem.strip().splitlines()[0].split())[:200]
        raise UserError(f"The schema cannot be enforced ({cause}). Mend or remove that part of it.")
