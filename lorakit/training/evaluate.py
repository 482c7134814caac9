"""Measuring a model on held-out data: the log-probabilities of its tokens, and its answers to its prompts."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lorakit.console import counted
from lorakit.data.dataset import Question, Split, TokenizedData
from lorakit.data.template import ChatTemplate, without_reasoning
from lorakit.errors import UserError
from lorakit.inference.generate import GenerationConfig, generate
from lorakit.inference.metrics import checked_metrics, interval, scorer_for
from lorakit.model.logprobs import IGNORE_INDEX, Batch, Patches, token_logprobs
from lorakit.results import Answer, Scores, perplexity
from lorakit.system import processes
from lorakit.training.objectives import Objective

logger = logging.getLogger(__name__)

UNASKED_PROMPTS = 200
MAX_LABELS = 50
MAX_LABEL_TOKENS = 12


def logprobs_of(patches: Patches, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Sequence[Tensor]]]:
    """Each batch with its examples' token log-probabilities."""
    patches.model.eval()
    for batch in batches:
        with torch.no_grad(), patches.applied():
            logprobs = token_logprobs(patches.model, batch, patches.head)
        yield batch, logprobs


def validation_metrics(
    patches: Patches, objective: Objective, batches: Iterable[Batch], new_tokens: Sequence[int]
) -> dict[str, float]:
    """Over all processes' batches: the loss, the perplexity, and whatever else the objective measures."""
    own = []
    for batch, logprobs in logprobs_of(patches, batches):
        labels = batch["labels"][:, 1:]
        targets = labels[labels != IGNORE_INDEX].split([*map(len, logprobs)])
        chosen = slice(None, None, objective.sides)
        measures = {"perplexity": known_losses(logprobs[chosen], targets[chosen], new_tokens)}
        measures |= objective.measures(logprobs, batch)
        sums = {name: (values.sum().item(), len(values)) for name, values in measures.items()}
        own.append({"loss": (objective.loss(logprobs, batch).tolist(), objective.count(batch)), **sums})
    every = [sums for part in processes.gather(own) for sums in part]
    totals = {name: np.sum([sums[name] for sums in every], axis=0) for name in every[0]}
    means = {name: float(np.sum(total / np.maximum(count, 1))) for name, (total, count) in totals.items()}
    return means | {"perplexity": perplexity(means["perplexity"])}


def known_losses(logprobs: Sequence[Tensor], targets: Sequence[Tensor], new_tokens: Sequence[int]) -> Tensor:
    """Those that perplexity is taken over. On a token that it has never seen, any trained model would win."""
    is_new = torch.isin(torch.cat(list(targets)).long(), torch.tensor(new_tokens, dtype=torch.long))
    return -torch.cat(list(logprobs)).cpu()[~is_new]


@dataclass(frozen=True)
class Task:
    """Prompts with their references, which a model answers and is scored on."""

    questions: list[Question]
    template: ChatTemplate
    metrics: list[str]
    generation: GenerationConfig
    has_labels: bool

    def answer(self, model: Any, who: str) -> list[str]:
        limit, prompts = self.generation.max_new_tokens, [question.prompt for question in self.questions]
        logger.info(f"Answering {counted(len(prompts), 'prompt')} with {who}.")
        new = generate(model, [prompt.ids for prompt in prompts], self.generation, self.template.stop_ids)
        if cut := sum(len(ids) == limit for ids in new):
            logger.info(f"Answers that had not ended after {counted(limit, 'token')}, and were cut: {cut:,}")
        texts = map(self.template.decode_continuation, (prompt.text for prompt in prompts), new)
        return list(map(without_reasoning, texts))

    def answers(self, predictions: list[str], base: list[str] | None) -> list[Answer]:
        """The lines of a predictions file."""
        references = [question.references for question in self.questions]
        scorer = scorer_for(self.metrics[0], predictions, references) if self.metrics else None
        answers = []
        for index, (question, text) in enumerate(zip(self.questions, predictions, strict=True)):
            answers.append(
                Answer(prompt=question.prompt.text, prediction=text, references=question.references)
            )
            if base:
                answers[-1]["base_prediction"] = base[index]
            if scorer:
                answers[-1]["score"] = scorer.score(np.array([index]))
        return answers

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
    is_asked = bool(names) or needs_answers
    if not template.config.has_answers:
        if is_asked:
            raise UserError(
                f"Scores need prompts with answers, and this data is read as {template.config.format}. "
                "Give pairs or conversations with roles, or ask for no metrics or predictions."
            )
        return None
    labelled = has_labels(data.train)
    names = ["exact_match"] if metrics is None and labelled else names
    if not (names or is_asked):
        return None
    for reason, count in data.summary.unscored.items():
        logger.info(f"Held-out examples that are not scored, as {reason}: {count:,}")
    if not (questions := data.questions()):
        if is_asked and data.summary.unscored:
            raise UserError("No held-out example can be scored, for the reasons above.")
        if is_asked:
            raise UserError(
                "Scores need held-out data. Set data.eval or data.eval_fraction, or remove report.metrics."
            )
        return None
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
