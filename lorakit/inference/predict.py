"""A table's rows with their predictions: a batch at a time, and with a journal to go on from."""

import hashlib
import itertools
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lorakit.console import Progress, counted
from lorakit.data.answers import AnswerConfig
from lorakit.data.grammar import referred
from lorakit.data.records import LosslessStats, Number, Prompt, Row
from lorakit.data.rows import RowQuestion
from lorakit.data.schema import respelled
from lorakit.data.template import without_reasoning
from lorakit.data.writers import Cells, Column, Layout, by_column
from lorakit.inference.engine import Engine
from lorakit.inference.generate import Answerer
from lorakit.inference.metrics import matches
from lorakit.inference.questions import Questions
from lorakit.inference.request import GenerationConfig

logger = logging.getLogger(__name__)

JOURNAL = "journal.jsonl"
MOST_BATCH_ROWS, _FEWEST_BATCH_ROWS, _BATCH_TOKENS = 256, 32, 2**15
_EXAMPLES = {"string": "?", "integer": 0, "number": 0.0, "boolean": False}


class Outcome(NamedTuple):
    prediction: str = ""
    confidence: float | None = None
    problem: str = ""
    answer_probability: float | None = None
    is_right: bool | None = None


class Predictor:
    def __init__(self, questions: Questions, answers: AnswerConfig, output: Path | None) -> None:
        """Goes through the rows once, so that nothing in them can end the work when it is half done."""
        self.questions, self.layout, self._has_answers = questions, Layout(output), False
        self.marked, self.verdicts = Counter[str](), Counter[bool]()
        for question in questions.checked():
            self.layout.add(_stored(question.row))
            self._has_answers |= bool(question.answer.strip())
        self.layout.copied = set(self.layout.types)

        self._labels = {label.strip(): label for label in answers.labels}
        self._folded_labels = {_folded(label): label for label in answers.labels}
        self._schema = answers.schema or {}
        self._keys = _top_level_keys(self._schema)
        examples = {"prediction": "?", "confidence": 0.0}
        examples |= {f"prediction.{key}": example for key, example in self._keys.items()}
        examples |= {"answer_probability": 0.0} if self._has_answers else {}
        self._columns: dict[str, Column] = {}
        for name, example in (examples | {"prediction_problem": "?"}).items():
            names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
            column = self._columns[name] = next(
                (free, 0) for free in names if (free, 0) not in self.layout.types
            )
            self.layout.add_column(column, example)
            if column[0] != name:
                logger.info(f"The rows have a column {name!r}, which stays. The new one is {column[0]!r}.")

    def rows(self, answerer: Answerer, config: GenerationConfig, journal: "Journal") -> Iterator[Cells]:
        """Rounding depends on a row's neighbours, so a batch is always the same rows, and starts afresh."""
        size = max(_FEWEST_BATCH_ROWS, min(MOST_BATCH_ROWS, _BATCH_TOKENS // config.max_new_tokens))
        questions, done = self.questions.read(LosslessStats()), 0
        with Progress("Predicting: row", self.layout.row_count) as bar:
            while batch := list(itertools.islice(questions, size)):
                if not (outcomes := journal.recall(batch)):
                    answerer.engine = Engine(answerer.engine.model)
                    outcomes = self._answer(batch, answerer, config, lambda more: bar.update(done + more))
                    journal.keep(outcomes)
                bar.update(done := done + len(batch))
                yield from map(self._cells, batch, outcomes)

    def _answer(
        self,
        batch: Sequence[RowQuestion],
        answerer: Answerer,
        config: GenerationConfig,
        show: Callable[[int], None],
    ) -> list[Outcome]:
        engine, template = answerer.engine, answerer.template.config
        outcomes, prompts = {}, dict[int, Prompt]()
        for place, prompt in enumerate(map(self.questions.prompt, batch)):
            if isinstance(prompt, str):
                outcomes[place] = Outcome(problem=prompt)
            elif len(prompt.ids) >= engine.context_length:
                outcomes[place] = Outcome(
                    problem=f"too long for the model's {engine.context_length:,} tokens"
                )
            else:
                prompts[place] = prompt

        def confidence(logprob: float) -> float:
            return float(f"{answerer.answers.confidence(logprob):.6g}")

        doubted = {}
        for place, reply in zip(prompts, answerer.stream(prompts.values(), config), strict=True):
            text = without_reasoning(reply.text) if template.has_answers else reply.text
            is_cut = reply.is_cut and template.takes_messages  # Running text has no end to reach.
            outcome = (
                Outcome(text, 0.0, "the answer was cut")
                if is_cut
                else Outcome(text, confidence(reply.logprob), "")
            )
            if answer := without_reasoning(batch[place].answer):
                answer = self._as_trained(answer, reply.text)
                is_right = answer.strip() == text or (bool(self._schema) and matches(text, [answer]))
                outcome = outcome._replace(answer_probability=outcome.confidence, is_right=is_right)
                if not is_right:
                    doubted[place] = answerer.request(prompts[place], config, given=answer)
            outcomes[place] = outcome
            show(len(outcomes))
        for place, request in zip(doubted, engine.run(doubted.values()), strict=True):
            is_whole = request.finish_reason == "stop"
            probability = confidence(sum(request.logprobs)) if is_whole else None
            outcomes[place] = outcomes[place]._replace(answer_probability=probability)
        return [outcomes[place] for place in range(len(batch))]

    def _as_trained(self, answer: str, prediction: str) -> str:
        """In any other spelling, the model could not give even a right answer."""
        if self._schema:
            return respelled(answer, self._schema, like=prediction)
        return self._labels.get(answer) or self._folded_labels.get(_folded(answer), answer)

    def _cells(self, question: RowQuestion, outcome: Outcome) -> Cells:
        new = outcome._asdict() | {"prediction_problem": outcome.problem}
        with suppress(ValueError, AttributeError, RecursionError):  # A cut answer has no fields.
            fields = json.loads(outcome.prediction, parse_float=Number) if self._keys else {}
            new |= {f"prediction.{key}": value for key, value in fields.items()}
        if outcome.problem:
            self.marked[outcome.problem.partition(":")[0]] += 1
        if outcome.is_right is not None:
            self.verdicts[outcome.is_right] += 1
        return by_column(_stored(question.row)) | {
            column: new.get(name) for name, column in self._columns.items()
        }


class Journal:
    """A line for each batch, with a hash of all that decided its outcomes. It ends where that has changed."""

    def __init__(self, file: Path | None, settings: object) -> None:
        self._file, self._settings, self._hash = file, ascii(settings), ""
        self._offset = self.row_count = 0
        self._is_replaying = bool(file and file.exists())

    def recall(self, batch: Sequence[RowQuestion]) -> list[Outcome]:
        asked = [
            ([(m.role, m.content, m.extras) for m in conversation.messages], conversation.tools, *rest)
            for _, conversation, *rest in batch
        ]
        self._hash = hashlib.sha256(f"{self._settings}{asked!a}".encode()).hexdigest()
        if not (self._file and self._is_replaying):
            return []
        with self._file.open("rb+") as stream:
            stream.seek(self._offset)
            line = stream.readline()
            with suppress(ValueError):  # A kill may have torn the last line.
                known, outcomes = json.loads(line)
                if known == self._hash and line.endswith(b"\n"):
                    self._offset, self.row_count = stream.tell(), self.row_count + len(batch)
                    return [Outcome(*outcome) for outcome in outcomes]
            stream.truncate(self._offset)
        self._is_replaying = False
        kept = counted(self.row_count, "row")
        logger.info(
            f"Going on after {kept}."
            if self.row_count
            else "The stopped command had other rows, flags or weights, so this one starts afresh."
        )
        return []

    def keep(self, outcomes: Sequence[Outcome]) -> None:
        if self._file:
            with self._file.open("a", encoding="ascii", newline="") as stream:
                stream.write(json.dumps([self._hash, outcomes]) + "\n")
            self.row_count += len(outcomes)


def _stored(row: Row) -> Iterable[tuple[str, object]]:
    return row.cells.items() if row.stored is None else row.stored


def _folded(label: str) -> str:
    return " ".join(label.casefold().split())


def _top_level_keys(schema: dict[str, Any]) -> dict[str, object]:
    """Each with an example of its type. A text, unless all of the schema's options agree on another."""
    types: dict[str, set[str]] = {}
    options, seen = [schema], set()
    for option in options:  # It grows.
        if not isinstance(option, dict) or id(option) in seen:
            continue
        seen.add(id(option))
        options += [part for word in ("anyOf", "oneOf", "allOf") for part in option.get(word, ())]
        with suppress(LookupError, TypeError, ValueError):  # The constraint will refuse the schema.
            options.append(referred(option, schema))
        for key, value in option.get("properties", {}).items():
            kinds = value.get("type", "") if isinstance(value, dict) else ""
            types.setdefault(key, set()).update([kinds] if isinstance(kinds, str) else kinds)
    only = {key: "".join(kinds - {"null"}) if "" not in kinds else "" for key, kinds in types.items()}
    return {key: _EXAMPLES.get(kind, "?") for key, kind in only.items()}
