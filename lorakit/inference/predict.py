"""A table's rows with their predictions. None is left out.

They are read as training read its own, and answered a batch at a time, with a journal to go on from.
"""

import hashlib
import itertools
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lorakit.console import Progress, counted
from lorakit.data import columns
from lorakit.data.answers import AnswerConfig
from lorakit.data.grammar import referred
from lorakit.data.records import LosslessStats, Number, Origin, Prompt, Row, Stats, drops, plain, with_system
from lorakit.data.rows import RowQuestion, questions
from lorakit.data.schema import respelled
from lorakit.data.sources import files
from lorakit.data.sources.kinds import Table, chats, kind_of, suffix_of
from lorakit.data.sources.opening import open_sources, split_names
from lorakit.data.sources.tables import column_names, json_keys, starts_with_header
from lorakit.data.template import ChatTemplate, without_reasoning
from lorakit.data.writers import Cells, Column, Layout, by_column
from lorakit.errors import UserError
from lorakit.inference.metrics import matches
from lorakit.inference.request import GenerationConfig
from lorakit.recipe import IN_MEMORY, ChatSection, DataSection
from lorakit.system.file_names import looks_like_hub_id
from lorakit.system.text_file import TextFile

if TYPE_CHECKING:  # A wrong file is refused before torch is loaded.
    from lorakit.adapter.manifest import Manifest
    from lorakit.inference.generate import Answerer

logger = logging.getLogger(__name__)

_ROWS_PER_NOTICE = 200_000
_SCRUBBED = "Private values that the model gets scrubbed, as in training (the rows keep them)"
_PROMPT_KEYS, _ANSWER_KEYS = (
    ("prompt_column", "prompt_template"),
    ("completion_column", "completion_template"),
)
JOURNAL = "journal.jsonl"
MOST_BATCH_ROWS, _FEWEST_BATCH_ROWS, _BATCH_TOKENS = 256, 32, 2**15
_EXAMPLES = {"string": "?", "integer": 0, "number": 0.0, "boolean": False}


# Reading the rows.


def locate(rows: Any, **reading: Any) -> DataSection:
    """Where the rows are: in files, in a data set or in memory. `reading` has keys of the data section."""
    data = DataSection(**{key: value for key, value in reading.items() if value is not None})
    if isinstance(rows, str | os.PathLike):
        rows = [Path(rows)]
    # Walked through, a DataFrame or a dict would give its columns' names.
    elif isinstance(rows, Mapping) or hasattr(rows, "columns") or hasattr(rows, "cache_files"):
        return replace(data, train=[IN_MEMORY], rows={"train": rows})
    if not ((rows := list(rows)) and all(isinstance(row, os.PathLike) for row in rows)):
        records = [row if isinstance(row, Mapping | list | tuple) else {"prompt": row} for row in rows]
        return replace(data, train=[IN_MEMORY], rows={"train": records, "given": rows})

    names, stats = [], Stats()
    for path in (Path(row).expanduser() for row in rows):
        if path.parent.name and not path.parent.exists() and looks_like_hub_id(path.as_posix()):
            names.append(path.as_posix())
        else:
            found = [path] if files.is_dataset_folder(path) else files.expand(path, stats)
            names += [str(file.absolute()) for file in found]
    _tell(stats)
    if not reading.get("split") and (splits := split_names(names[0], data)):
        split = next((name for name in ("test", "validation") if name in splits), splits[0])
        logger.info(f"The data's splits are {', '.join(splits)}. This is {split}.")
        data = replace(data, split=split)
    return replace(data, train=list(dict.fromkeys(names)))


def typed_prompts(data: DataSection) -> list[str] | None:
    """For `generate`: the prompts themselves, if they are strings or the lines of text files."""
    if data.train == [IN_MEMORY]:
        texts = vars(data)["rows"].get("given", [None])
        return texts if all(isinstance(text, str) for text in texts) else None
    if not all(_has_lines(name, data) for name in data.train or ()):
        return None
    rows = (row for name in data.train or () for row in _lines(Path(name), data, Stats()))
    lines = [str(row.cells["prompt"]) for row in rows]
    if not (texts := [line for line in lines if line.strip()]):
        raise UserError(f"{', '.join(data.train or ())} holds no prompts. Write one on each line.")
    if len(texts) < len(lines):
        logger.info(f"Passed over {counted(len(lines) - len(texts), 'empty line')}.")
    return texts


class Questions:
    """They can be gone through again, and are never in memory all at once."""

    def __init__(self, data: DataSection, template: ChatTemplate, trained: "Manifest | None" = None) -> None:
        """With the record of how the model was `trained`, rows are scrubbed if its own were."""
        self._data, self._template, self._scrubber = data, template, None
        if trained:
            chat = ChatSection(
                scrub=trained.section("chat").get("scrub"), private_words=trained.private_words
            )
            if chat.scrubs(by_default=template.config.has_people or trained.is_scrubbed):
                self._scrubber = chats("scrubber")(chat.private_words)

    def read(self, stats: Stats) -> Iterator[RowQuestion]:
        for name in self._data.train or ():
            table, data, is_typed = self._open(name, stats)
            for question in questions(table.rows(stats), data, stats):
                if self._scrubber:
                    question = question._replace(
                        conversation=self._scrubber.scrub(question.conversation, True),
                        answer=self._scrubber.scrub_text(question.answer),
                    )
                    stats.counted[_SCRUBBED] += self._scrubber.replaced.total()
                    self._scrubber.replaced.clear()
                if is_typed:
                    messages = self._template.with_defaults(question.conversation.messages)
                    question = question._replace(
                        conversation=question.conversation._replace(messages=messages)
                    )
                yield question

    def checked(self) -> Iterator[RowQuestion]:
        """The first time through: it tells its guesses, and refuses rows that are all malformed."""
        stats, problems, first = LosslessStats(), Counter[str](), None
        for question in self.read(stats):
            problems[question.problem.partition(":")[0]] += 1
            first = first or question
            if not problems.total() % _ROWS_PER_NOTICE:
                logger.info(f"Checking the rows: {problems.total():,} so far.")
            yield question
        if not first:
            raise UserError(f"{', '.join(self._data.train or ())} holds no rows. Give one for each prompt.")
        if problems["malformed"] == problems.total():
            cause = first.problem.partition(": ")[2]
            raise UserError(f"No row can be asked. {first.row.origin}: {cause}. Mend the rows.")
        _tell(stats)

    def prompt(self, question: RowQuestion) -> Prompt | str:
        """Or else why there is none."""
        conversation, config = question.conversation, self._template.config
        if question.problem:
            return question.problem
        if not config.has_answers:
            return self._template.prompts([conversation.prompt])[0]
        try:
            messages = with_system(conversation.messages, config.system)
            ids = self._template.prompt(messages, conversation.tools)
            return Prompt(conversation.prompt, ids, conversation.tools or None)
        except UserError as error:  # The model's template may refuse the order of the turns.
            return f"malformed: {error}"

    def prompts(self) -> list[Prompt | str]:
        prompts = list(map(self.prompt, self.checked()))
        for problem, count in Counter(prompt for prompt in prompts if isinstance(prompt, str)).items():
            logger.info(f"Rows that get no prediction ({problem}): {count:,}.")
        return prompts

    def _open(self, name: str, stats: Stats) -> tuple[Table, DataSection, bool]:
        """With training's keys where the table has their columns. Else its prompts count as typed."""
        given, keys = self._data, dict[str, Any](self._template.config.row_keys)
        for column, template in (_PROMPT_KEYS, _ANSWER_KEYS):
            if own := getattr(given, column):
                keys |= {column: own, template: None}
        data, is_typed = replace(given, **keys), bool(given.prompt_column)
        table, rows = _table(name, data, stats)
        for column in filter(None, (given.prompt_column, given.completion_column)) if rows else ():
            columns.existing(next((row for row in rows if column in row.cells), rows[0]), column)
        if _lacks(rows, data, _PROMPT_KEYS):
            # A file of prompts need not have the columns from which training made them.
            first, bare = rows[0], replace(given, system=data.system)
            table, rows = _table(name, bare, stats)
            if not any(map(_is_prompt, rows)):
                raise _no_prompts(first, data)
            data, is_typed = bare, not columns.known_column(rows[0], columns.CHAT_NAMES)
        if _lacks(rows, data, ["system"]) and _is_prompt(rows[0]):
            data = replace(data, system=None)
        if rows and not any(_can_ask(row, data) for row in rows):
            raise _no_prompts(rows[0], data)
        return table, data, is_typed


def _table(name: str, data: DataSection, stats: Stats) -> tuple[Table, list[Row]]:
    """With some of its first rows, as those of a JSON file need not all have the same fields."""
    if _has_lines(name, data):
        source: Any = Table(name, (), partial(_lines, Path(name), data))
    else:
        [source] = open_sources([name], data, stats)
    return source, [row for row in itertools.islice(source.rows(LosslessStats()), 100) if row.cells]


def _has_lines(name: str, data: DataSection) -> bool:
    """Whether it is a text file, and no table under another name."""
    if not (path := Path(name)).is_file() or data.delimiter or suffix_of(path) == ".zip":
        return False
    if (kind := kind_of(file := TextFile(path, data.encoding))).text:
        raise UserError(f"{path} is a document. Give a table, or a text file with a prompt on each line.")
    if kind.rows or starts_with_header(file, frozenset()) or json_keys(file.head) & columns.KNOWN_NAMES:
        return False
    named = columns.named_columns(data)
    return not (named & (names := column_names(file, named)) and len(names) > 1)


def _lines(path: Path, data: DataSection, stats: Stats) -> Iterator[Row]:
    for number, line in enumerate(TextFile(path, data.encoding, stats.remark).lines(), 1):
        yield Row({"prompt": line.removesuffix("\n")}, Origin(str(path), number))


def _named(data: DataSection, keys: Iterable[str]) -> frozenset[str]:
    return columns.named_columns(DataSection(**{key: getattr(data, key) for key in keys}))


def _lacks(rows: list[Row], data: DataSection, keys: Iterable[str]) -> bool:
    """Whether they have none of the columns of these keys. A template need not find all that it names."""
    named = _named(data, keys)
    return bool(rows and named) and not any(plain(name) in named for row in rows for name in row.cells)


def _is_prompt(row: Row) -> bool:
    return len(row.cells) == 1 or bool(columns.known_column(row, ["prompt", *columns.CHAT_NAMES]))


def _can_ask(row: Row, data: DataSection) -> bool:
    with suppress(UserError):
        return bool(columns.for_asking(row, replace(data, completion_column=None, completion_template=None)))
    return False


def _no_prompts(row: Row, data: DataSection) -> UserError:
    named = ", ".join(map(repr, sorted(_named(data, _PROMPT_KEYS))))
    wanted = f"In training, they were made from {named}. " if named else ""
    return UserError(
        f"{row.origin}: none of the columns {row.listed()} is known to hold the prompts. {wanted}"
        "Rename that column to prompt, or name it in `predict`'s --prompt_column."
    )


def _tell(stats: Stats) -> None:
    for message in [*stats.notices(), *drops(stats.dropped)]:
        logger.info(re.sub(r"data\.(delimiter|encoding|header|sheet):?", r"predict's --\1", message))


# Answering them.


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

    def rows(self, answerer: "Answerer", config: GenerationConfig, journal: "Journal") -> Iterator[Cells]:
        """Rounding depends on a row's neighbours, so a batch is always the same rows, and starts afresh."""
        from lorakit.inference.engine import Engine

        size = max(_FEWEST_BATCH_ROWS, min(MOST_BATCH_ROWS, _BATCH_TOKENS // config.max_new_tokens))
        questions, done = self.questions.read(LosslessStats()), 0
        with Progress("Predicting: row", self.layout.row_count, at_once=size) as bar:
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
        answerer: "Answerer",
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
