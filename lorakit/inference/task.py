"""Held-out prompts, which a model and its base answer and are scored on. `fit` and `eval` share this."""

import gc
import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lorakit.console import counted
from lorakit.data.answers import AnswerConfig
from lorakit.data.dataset import Question, Split, TokenizedData
from lorakit.data.template import ChatTemplate, without_reasoning
from lorakit.errors import UserError
from lorakit.inference.generate import Answerer
from lorakit.inference.metrics import checked_metrics, interval, scorer_for
from lorakit.inference.request import GenerationConfig
from lorakit.model.load import ModelSpec, load_for_generation
from lorakit.recipe import Quantize
from lorakit.results import Answer, Scores

logger = logging.getLogger(__name__)

UNASKED_PROMPTS = 200
MAX_LABELS = 50
MAX_LABEL_TOKENS = 12


@dataclass(frozen=True)
class Task:
    questions: list[Question]
    template: ChatTemplate
    metrics: list[str]
    generation: GenerationConfig
    has_labels: bool

    def answers(
        self,
        own: ModelSpec,
        base: ModelSpec | None,
        quantize: Quantize,
        patches: Collection[str] | None = None,
    ) -> list[Answer]:
        """The lines of a predictions file. The models are loaded afresh, one at a time."""

        def texts(spec: ModelSpec, who: str) -> list[str]:
            gc.collect()
            logger.info(f"Answering {counted(len(self.questions), 'prompt')} with {who}.")
            return self._texts(load_for_generation(spec, quantize, patches))

        predictions = texts(own, "the model")
        answers = [
            Answer(prompt=question.prompt.text, prediction=text, references=question.references)
            for question, text in zip(self.questions, predictions, strict=True)
        ]
        if base:
            for answer, text in zip(
                answers, predictions if base is own else texts(base, "its base"), strict=True
            ):
                answer["base_prediction"] = text
        if self.metrics:
            scorer = scorer_for(self.metrics[0], predictions, [answer["references"] for answer in answers])
            for index, answer in enumerate(answers):
                answer["score"] = scorer.score(np.array([index]))
        return answers

    def _texts(self, model: Any) -> list[str]:
        prompts = [question.prompt for question in self.questions]
        replies = Answerer(model, self.template, AnswerConfig()).answer(prompts, self.generation)
        return [without_reasoning(reply.text) for reply in replies]

    def score(self, answers: Sequence[Answer]) -> Scores:
        if not answers:
            return Scores()
        references, everything = [answer["references"] for answer in answers], np.arange(len(answers))
        predictions = [answer["prediction"] for answer in answers]
        before = [answer["base_prediction"] for answer in answers if "base_prediction" in answer]
        own, base = (
            {name: scorer_for(name, texts, references) for name in self.metrics} if texts else {}
            for texts in (predictions, before)
        )
        commonest = Counter(label for labels in references for label in set(labels)).most_common(1)[0][1]
        return Scores(
            scores={name: scorer.score(everything) for name, scorer in own.items()},
            base_scores={name: scorer.score(everything) for name, scorer in base.items()},
            score_intervals={name: interval(scorer, len(answers)) for name, scorer in own.items()},
            base_score_intervals={name: interval(scorer, len(answers)) for name, scorer in base.items()},
            score_settings={name: scorer.settings for name, scorer in own.items()},
            scored_prompts=len(answers),
            majority_share=commonest / len(answers) if self.has_labels else None,
        )


def task_for(
    data: TokenizedData,
    metrics: str | Sequence[str] | None,
    *,
    needs_answers: bool = False,
    max_new_tokens: int | None = None,
    num_beams: int = 1,
) -> Task | None:
    """What to ask a model about the data's questions. Without `metrics`, only labels are scored."""
    template, names = data.template, checked_metrics(metrics or ())
    is_asked, labelled = bool(names) or needs_answers, template.config.has_answers and has_labels(data.train)
    if not (is_asked or (metrics is None and labelled)):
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
    names = ["exact_match"] if metrics is None and labelled else names
    longest = max(question.answer_tokens for question in questions)
    if not is_asked and len(questions) > UNASKED_PROMPTS:
        logger.info(
            f"Accuracy is measured on {UNASKED_PROMPTS} of the {len(questions):,} held-out prompts. "
            "To score them all, ask for the metric exact_match."
        )
        questions = [questions[n * len(questions) // UNASKED_PROMPTS] for n in range(UNASKED_PROMPTS)]
    limit = longest + longest // 4 + 1 if max_new_tokens is None else max_new_tokens
    return Task(questions, template, names, GenerationConfig(limit, num_beams=num_beams), labelled)


def has_labels(split: Split) -> bool:
    """Whether the answers are a few short texts, over and over."""
    if split.target_count > MAX_LABEL_TOKENS * len(split):
        return False
    picked = np.random.RandomState(0).permutation(len(split))[: 4 * MAX_LABELS].tolist()
    labels = {row["input_ids"][row["loss_mask"]].tobytes() for row in map(split.dataset.__getitem__, picked)}
    return 2 <= len(labels) <= min(MAX_LABELS, len(picked) // 3)
