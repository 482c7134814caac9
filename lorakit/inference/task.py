"""Held-out prompts, which a model answers and is scored on. `fit`, `eval` and `compare` share this."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from lorakit.console import counted
from lorakit.data.answers import AnswerConfig
from lorakit.data.dataset import Question, TokenizedData
from lorakit.data.template import ChatTemplate, without_reasoning
from lorakit.errors import UserError
from lorakit.inference.confidence import coverage
from lorakit.inference.engine import CACHE_BYTES
from lorakit.inference.generate import Answerer, Reply, generation_config
from lorakit.inference.metrics import (
    Pairs,
    checked_metrics,
    fields,
    interval,
    matches,
    nearest,
    scorer_for,
)
from lorakit.inference.request import GenerationConfig
from lorakit.model.logprobs import Model
from lorakit.results import Answer, Scores, Tally

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BASE_ROWS, _BASE_SAMPLE = 200, 50
"""Of more rows, a sample shows what training changed. The base rambles, so each costs twice the model's."""
_DEFAULT_METRICS = {"labels": ["exact_match"], "json": ["json_match", "field_f1"], "text": ["exact_match"]}


@dataclass(frozen=True)
class Task:
    questions: list[Question]
    template: ChatTemplate
    metrics: list[str]
    asked: AnswerConfig
    """What the answers are held to."""
    expected: AnswerConfig
    """What they should be. A model that writes freely may be expected to give labels all the same."""
    generation: GenerationConfig
    cache_bytes: int = CACHE_BYTES

    def answerer(self, model: Model) -> Answerer:
        return Answerer(model, self.template, self.asked, self.cache_bytes)

    def ask(self, model: Model, who: str = "the model") -> list[Answer]:
        """The lines of a predictions file."""
        answers = []
        for question, reply in zip(self.questions, self._replies(model, self.questions, who), strict=True):
            text = without_reasoning(reply.text)
            answer = Answer(prompt=question.prompt.text, prediction=text, references=question.references)
            if self.generation.num_beams == 1:
                answer["confidence"] = 0.0 if reply.is_cut else self.asked.confidence(reply.logprob)
            if reply.is_cut:
                answer["cut"] = True
            answers.append(answer)
        if self.metrics:
            scorer = scorer_for(self.metrics[0], *columns(answers))
            for index, answer in enumerate(answers):
                answer["score"] = scorer.score(np.array([index]))
        return answers

    def ask_base(self, base: Model, answers: list[Answer], places: Sequence[int]) -> None:
        """Adds its predictions to the answers in these places."""
        replies = self._replies(base, [self.questions[place] for place in places], "its base")
        for place, reply in zip(places, replies, strict=True):
            answers[place]["base_prediction"] = without_reasoning(reply.text)

    def _replies(self, model: Model, questions: Sequence[Question], who: str) -> list[Reply]:
        logger.info(f"Answering {counted(len(questions), 'prompt')} with {who}.")
        prompts = [question.prompt for question in questions]
        return self.answerer(model).answer(prompts, self.generation)

    def score(self, answers: Sequence[Answer]) -> Scores:
        if not (answers and self.metrics):
            return Scores()
        predictions, references = columns(answers)
        kind, sampled = self.expected.kind, [answer for answer in answers if "base_prediction" in answer]
        before = [answer["base_prediction"] for answer in sampled]
        own, base, alike = (
            {name: scorer_for(name, texts, right) for name in self.metrics} if texts else {}
            for texts, right in [
                (predictions, references),
                (before, columns(sampled)[1]),
                columns(sampled if len(sampled) < len(answers) else []),
            ]
        )
        commonest = Counter(label for labels in references for label in set(labels)).most_common(1)[0][1]
        return Scores(
            scores={name: scorer.score(np.arange(len(answers))) for name, scorer in own.items()},
            base_scores={name: scorer.score(np.arange(len(sampled))) for name, scorer in base.items()},
            score_intervals={name: interval(scorer, len(answers)) for name, scorer in own.items()},
            base_score_intervals={name: interval(scorer, len(sampled)) for name, scorer in base.items()},
            score_settings={name: scorer.settings for name, scorer in own.items()},
            scored_prompts=len(answers),
            base_prompts=len(sampled) or None,
            sample_scores={name: scorer.score(np.arange(len(sampled))) for name, scorer in alike.items()},
            majority_share=commonest / len(answers) if kind == "labels" else None,
            invalid_answers=None if kind == "text" else self._count_invalid(predictions),
            cut_answers=sum("cut" in answer for answer in answers),
            coverage=coverage(*self.outcomes(answers)) if self.has_confidence else [],
        )

    def _count_invalid(self, predictions: Sequence[str]) -> int:
        if self.expected.schema is None:
            labels = set(map(str.strip, self.expected.labels))
            return sum(text not in labels for text in predictions)
        from lorakit.data.schema import violation

        return sum(bool(violation(self.expected.schema, text)) for text in predictions)

    @property
    def has_confidence(self) -> bool:
        """Free text has many right answers, so the chance of one says little."""
        return self.expected.kind != "text" and self.generation.num_beams == 1

    def outcomes(self, answers: Sequence[Answer]) -> tuple[list[float], list[bool]]:
        """Each answer's confidence, and whether it is right."""
        return [answer["confidence"] for answer in answers], [*map(self.is_right, answers)]

    def is_right(self, answer: Answer) -> bool:
        text, references = answer["prediction"], answer["references"]
        return matches(text, references) if self.expected.kind == "json" else text in references

    def pairs(self, answer: Answer) -> tuple[Pairs, Pairs]:
        """What was expected and what was given: a label, or the fields of JSON."""
        text, references = answer["prediction"], answer["references"]
        if self.expected.kind == "json" or "field_f1" in self.metrics:
            return nearest(given := fields(text), references), given
        if self.expected.kind == "labels":
            return Pairs([(text if text in references else references[0], None)]), Pairs([(text, None)])
        return Pairs(), Pairs()

    def tallies(self, answers: Sequence[Answer]) -> dict[str, Tally]:
        """By label or key, the lowest F1 first. Of equals, the commonest."""
        counts = Counter[str](), Counter[str](), Counter[str]()
        for expected, given in map(self.pairs, answers):
            for count, pairs in zip(counts, (expected, given, expected & given), strict=True):
                count.update(name for name, _ in pairs.elements())
        tallies = {name: Tally(*(count[name] for count in counts)) for name in counts[0] | counts[1]}
        return dict(sorted(tallies.items(), key=lambda item: (item[1].f1, -item[1].expected, item[0])))


def task_for(
    data: TokenizedData,
    own: AnswerConfig,
    metrics: str | Sequence[str] | None,
    *,
    asked: AnswerConfig | None = None,
    learned: Sequence[TokenizedData] = (),
    needs_answers: bool = False,
    **decoding: Any,
) -> Task | None:
    """For a model whose answers are `own`. Unless more is asked for, only labels and JSON are scored."""
    template, names = data.template, checked_metrics(metrics or ())
    # An earlier release did not record what a model's answers are, so its data or this data has to tell.
    known = (own, *(earlier.answers for earlier in learned[:1]), data.answers)
    expected = next((answers for answers in known if answers.kind != "text"), own)
    is_asked = bool(names) or needs_answers
    if not (is_asked or (metrics is None and expected.kind != "text" and template.config.has_answers)):
        return None
    if not template.config.has_answers:
        raise UserError(
            f"Scores need prompts with answers, and this data is read as {template.config.format}. "
            "Give pairs or conversations with roles, or ask for no metrics or predictions."
        )
    for reason, count in data.summary.unscored.items():
        logger.info(f"Held-out examples that are not scored, as {reason}: {count:,}")
    if not (questions := data.questions()):
        if is_asked:
            raise UserError(
                "Scores need held-out data that can be scored. Set data.eval or data.eval_fraction."
            )
        return None
    longest = max(question.answer_tokens for question in questions)
    limit = max(longest + longest // 4 + 1, own.max_tokens if own.is_found else 0)
    generation = generation_config(replace(own, max_tokens=limit, greedy=True), **decoding)
    names = _DEFAULT_METRICS[expected.kind] if metrics is None else names
    return Task(questions, template, names, asked or own, expected, generation)


def columns(answers: Sequence[Answer]) -> tuple[list[str], list[list[str]]]:
    """What a metric takes."""
    return [answer["prediction"] for answer in answers], [answer["references"] for answer in answers]


def sample(items: Sequence[T], count: int) -> list[T]:
    """At most so many, in their order, and the same ones each time."""
    return [items[place] for place in sorted(np.random.RandomState(0).permutation(len(items))[:count])]


def for_base(places: Sequence[int], whole: bool = False) -> list[int]:
    """Those that the base is measured on."""
    return [*places] if whole or len(places) <= _BASE_ROWS else sample(places, _BASE_SAMPLE)
