"""What an answer may be: one of the labels, or JSON that meets a schema."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lorakit.data.answers import AnswerConfig
from lorakit.data.grammar import Grammar, Schema, check_schema
from lorakit.data.records import Message, Prompt
from lorakit.data.template import ChatTemplate
from lorakit.inference.guided import Guided, vocabulary_of
from lorakit.inference.request import Constraint

Trie: TypeAlias = dict[int, "Trie"]

_FIRST_VALUE = re.compile(rb'\{\s*"(?:[^"\\]|\\.)*"\s*:\s*("(?:[^"\\]|\\.)*")')
_LONGEST_QUOTED = 20_000
"""Characters of a prompt. The grammar of its spans grows with them."""


class OneOf:
    """One of some token sequences, each with its stop token."""

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        self._next: Trie = {}
        for sequence in sequences:
            node = self._next
            for token in sequence:
                node = node.setdefault(token, {})

    def allowed(self) -> NDArray[np.integer]:
        return np.fromiter(self._next, np.int64)

    def forced(self) -> Sequence[int]:
        return [*self._next] if len(self._next) == 1 else []

    def push(self, token: int) -> None:
        self._next = self._next[token]

    def ending(self) -> Sequence[int]:
        return []

    def copy(self) -> Self:
        return copy.copy(self)


def constraints_for(answers: AnswerConfig, template: ChatTemplate) -> Callable[[Prompt], Constraint | None]:
    """Does the slow work once. What it returns makes a fresh constraint for each prompt."""
    if answers.kind == "labels":
        labels = OneOf(template.answer_ids(answers.labels))
        return lambda prompt: labels.copy()
    if answers.kind == "json":
        return json_constraints(answers.schema or {}, template)
    return lambda prompt: None


def json_constraints(schema: Schema, template: ChatTemplate) -> Callable[[Prompt], Constraint]:
    """Raises for a schema that cannot be enforced."""
    check_schema(schema)
    grammar, vocabulary, spelling = Grammar(schema), vocabulary_of(template), schema.get("x-spelling", {})
    # What the template makes of the white space around an answer. It may put an empty <think> block first.
    starts = [vocabulary.written(f"{start}{{}}").rpartition("{")[0] for start in spelling.get("start", [""])]
    ends = [vocabulary.written(f"{{}}{end}").rpartition("}")[2] for end in spelling.get("end", [""])]
    rule = f"{vocabulary.one_of(starts)} {grammar.value} {vocabulary.one_of(ends)}"
    plain, variants = Guided(vocabulary, grammar.lark(rule)), _by_first_value(schema)

    def constraint(prompt: Prompt) -> Constraint:
        if not grammar.has_spans or len(prompt.text) > _LONGEST_QUOTED:
            return plain.copy()
        # Training saw the text within its prompt template.
        text = template.with_defaults([Message("user", prompt.text)])[-1].content

        def narrowed(written: bytes) -> str | None:
            first = _FIRST_VALUE.search(written)
            return first and variants.get(json.loads(first[1]), grammar).lark(rule, text)

        if variants:
            return plain.until(narrowed)
        quoting = Guided(vocabulary, grammar.lark(rule, text))
        return plain.copy() if quoting.error else quoting

    return constraint


def _by_first_value(schema: Schema) -> dict[str, Grammar]:
    """If that picks a variant, such as a function. A prompt's spans are then compiled for that one alone."""
    variants = defaultdict[str, list[Schema]](list)
    for variant in schema.get("anyOf", ()):
        try:
            variants[variant["properties"][variant["x-order"][0]]["const"]].append(variant)
        except (LookupError, TypeError):
            return {}
    if not all(isinstance(value, str) for value in variants):
        return {}
    return {value: Grammar(schema | {"anyOf": own}) for value, own in variants.items()}
