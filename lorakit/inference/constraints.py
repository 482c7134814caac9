"""What an answer may be: one of the labels, or JSON that meets a schema."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lorakit.data.answers import AnswerConfig
from lorakit.data.records import Prompt
from lorakit.data.template import ChatTemplate
from lorakit.inference.request import Constraint

Trie: TypeAlias = dict[int, "Trie"]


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

    def copy(self) -> Self:
        return copy.copy(self)


def constraints_for(answers: AnswerConfig, template: ChatTemplate) -> Callable[[Prompt], Constraint | None]:
    """Does the slow work once. What it returns makes a fresh constraint for each prompt."""
    if answers.kind == "labels":
        labels = OneOf(template.answer_ids(answers.labels))
        return lambda prompt: labels.copy()
    return lambda prompt: None
