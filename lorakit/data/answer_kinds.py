"""Telling from the training rows whether their answers are labels, JSON or free text.

A model that is held to labels can give no other answer. So the guess is made only where the rows show that
no other is to come.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from lorakit.data.answers import MAX_LABEL_CHARACTERS, MAX_LABELS, AnswerConfig, combined, may_be_label
from lorakit.data.records import Conversation, Stats
from lorakit.data.schema import SchemaBuilder, violation
from lorakit.data.split import text_group
from lorakit.errors import UserError

MOST_UNSEEN = 0.05
"""The share of new prompts that may have an answer which training lacks."""
FEW_COPIED, FEW_NUMBERS = 4, 12
"""So few are labels even if they stand in the prompts, or if they are numbers, such as marks out of ten."""
_TWO_NUMBERS = re.compile(r"\d\D+\d")


class LabelCounter:
    def __init__(self, known: Iterable[str]) -> None:
        self.counts, self._known = Counter[str](), set(known)
        self._only_prompt: dict[str, int] = {}
        """Of the answers that only one prompt has. A row that is repeated is no new evidence."""
        self._copied, self._computed = Counter[str](), Counter[str]()
        self._last = self._other = ""

    def add(self, row: Conversation, answer: str) -> bool:
        if answer not in self.counts:
            self._only_prompt[answer] = text_group(row)
        elif answer in self._only_prompt and self._only_prompt[answer] != text_group(row):
            del self._only_prompt[answer]
        self.counts[answer] += 1
        if (folded := answer.strip().casefold()) != self._last:
            self._last, self._other = folded, self._last
        prompt = row.prompt.casefold()
        # With another answer in it too, the prompt lists the choices.
        self._copied[answer] += folded in prompt and self._other not in prompt
        self._computed[answer] += not any(map(str.isalpha, folded)) and bool(_TWO_NUMBERS.search(prompt))
        return may_be_label(answer) and len(self.counts) <= MAX_LABELS

    @property
    def is_closed(self) -> bool:
        """By Good and Turing, unseen answers are as likely as the share of those that were seen only once."""
        total, distinct = self.counts.total(), len(self._known | {*self.counts})
        once = sum(self.counts[label] for label in self._only_prompt if label not in self._known)
        # Names that are copied and sums that are worked out have no end, however often some of them repeat.
        is_derived = self._is_usual(self._copied, FEW_COPIED) or self._is_usual(self._computed, FEW_NUMBERS)
        return distinct > 1 and once - 1 <= MOST_UNSEEN * total and (bool(self._known) or not is_derived)

    def _is_usual(self, rows: Counter[str], few: int) -> bool:
        """Among the labels and not the rows, most of which may be a "none"."""
        labels = sum(rows[label] > count / 2 for label, count in self.counts.items())
        return len(self.counts) > few and labels > len(self.counts) / 2


def find_answers(
    rows: Iterable[Conversation], asked: str, given: dict[str, Any] | None, earlier: Sequence[AnswerConfig]
) -> AnswerConfig:
    """The kind, with its labels or schema. `asked` is data.answers, and `earlier` what the model learned."""
    labels, schema = LabelCounter(label for old in earlier for label in old.labels), SchemaBuilder()
    kinds = {"auto": {"labels", "json"}, "text": set()}.get(asked, {asked})
    for row in rows if kinds else ():
        answer = plain_answer(row)
        if "labels" in kinds and not (answer and labels.add(row, answer)):
            kinds.remove("labels")
        if "json" in kinds and not (answer and schema.add(row.prompt, answer)):
            kinds.remove("json")
        if not kinds and asked == "auto":
            return AnswerConfig()
        if not kinds:
            raise UserError(f"{row.origin}: {_problem(answer, asked)}. Mend that row, or {_way_out(given)}.")
        if given is not None and (problem := violation(given, answer)):
            raise UserError(
                f"{row.origin}: the answer does not meet data.schema ({problem}). Mend one of them."
            )
    if "json" in kinds:
        found = AnswerConfig("json", greedy=True, schema=schema.schema(given))
    elif "labels" in kinds and (asked == "labels" or labels.is_closed):
        found = AnswerConfig("labels", 1, True, tuple(sorted(labels.counts)))
    else:
        return AnswerConfig()
    alike = [old for old in earlier if old.kind == found.kind and given is None]
    return combined([*alike, found]) if alike else found


def plain_answer(row: Conversation) -> str:
    """Nothing unless the row learns one answer, without reasoning or a tool call before it."""
    *context, last = row.messages
    if last.role != "assistant" or any(message.train for message in context):
        return ""
    return "" if last.has_reasoning or "tool_calls" in (last.extras or ()) else last.content


def count_unknown(held_out: Iterable[Conversation], labels: Sequence[str], stats: Stats) -> None:
    known = set(labels)
    unknown = Counter(label for row in held_out if (label := row.messages[-1].content) not in known)
    shown = ", ".join(repr(label[:60]) for label, _ in unknown.most_common(5)) + (
        ", ..." if len(unknown) > 5 else ""
    )
    stats.counted[f"Held-out rows with a label that training lacks, and so is never given ({shown})"] = (
        unknown.total()
    )


def _problem(answer: str, asked: str) -> str:
    if not answer:
        return f"data.answers: {asked} needs one answer a row, without reasoning or a tool call"
    if asked == "json":
        return "the answer is no JSON object or array"
    if may_be_label(answer):
        return f"there are more than {MAX_LABELS:,} labels"
    return f"the answer is too long for a label, which has at most {MAX_LABEL_CHARACTERS} characters"


def _way_out(given: dict[str, Any] | None) -> str:
    return "set data.answers to text" if given is None else "remove data.schema"
