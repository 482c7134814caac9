"""Held-out prompts with their references, which a model answers and is scored on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lorakit.console import counted, notice
from lorakit.data.dataset import Split
from lorakit.data.prepare import TokenizedData
from lorakit.data.records import Conversation, Prompt, texts_of
from lorakit.data.sample_prompts import last_exchange
from lorakit.data.split import text_group
from lorakit.data.template import AnswerTemplate
from lorakit.data.tokenizer import batched
from lorakit.errors import UserError
from lorakit.inference.generate import GenerationConfig, generate
from lorakit.inference.metrics import checked_metrics, interval, scorer_for
from lorakit.results import Answer, Scores

UNASKED_PROMPTS = 200
MAX_LABELS = 50
MAX_LABEL_TOKENS = 12


class Question(NamedTuple):
    prompt: Prompt
    references: list[str]


@dataclass(frozen=True)
class Task:
    questions: list[Question]
    template: AnswerTemplate
    metrics: list[str]
    sampling: GenerationConfig
    has_labels: bool

    def answer(self, model: Any, who: str) -> list[str]:
        limit, prompts = self.sampling.max_new_tokens, [question.prompt for question in self.questions]
        notice(f"Answering {counted(len(prompts), 'held-out prompt')} with {who}.")
        new = generate(model, [each.ids for each in prompts], self.sampling, self.template.stop_ids)
        if cut := sum(len(ids) == limit for ids in new):
            notice(f"Answers that had not ended after {counted(limit, 'token')}, and were cut: {cut:,}")
        texts = map(self.template.decode_continuation, (each.text for each in prompts), new)
        return list(map(without_reasoning, texts))

    def score(self, predictions: list[str], base: list[str] | None) -> tuple[Scores, list[Answer]]:
        references, everything = [each.references for each in self.questions], np.arange(len(predictions))
        own, others = (
            {name: scorer_for(name, texts, references) for name in self.metrics} if texts else {}
            for texts in (predictions, base)
        )
        answers = [
            Answer(prompt=question.prompt.text, prediction=text, references=question.references)
            for question, text in zip(self.questions, predictions, strict=True)
        ]
        for index, answer in enumerate(answers):
            if base:
                answer["base_prediction"] = base[index]
            if own:
                answer["score"] = own[self.metrics[0]].score(np.array([index]))
        commonest = Counter(label for each in references for label in set(each)).most_common(1)[0][1]
        scores = Scores(
            scores={name: each.score(everything) for name, each in own.items()},
            base_scores={name: each.score(everything) for name, each in others.items()},
            score_intervals={name: interval(each, len(answers)) for name, each in own.items()},
            base_score_intervals={name: interval(each, len(answers)) for name, each in others.items()},
            score_settings={name: each.settings for name, each in own.items()},
            scored_prompts=len(answers),
            majority_share=commonest / len(answers) if self.has_labels else None,
        )
        return scores, answers


def task_for(
    data: TokenizedData,
    metrics: str | Sequence[str] | None,
    *,
    needs_answers: bool = False,
    max_new_tokens: int | None = None,
    num_beams: int = 1,
) -> Task | None:
    """What to ask a model about the validation split. Without `metrics`, only labels are scored."""
    template, held_out = data.template, data.validation
    names, is_asked = checked_metrics(metrics or ()), bool(metrics) or needs_answers
    if not isinstance(template, AnswerTemplate) or not held_out:
        if is_asked:
            raise UserError(_why_not(data))
        return None
    labelled = has_labels(data.train, template)
    names = ["exact_match"] if metrics is None and labelled else names
    if not (names or is_asked):
        return None
    questions, longest = _questions(_held_out_records(data, held_out), template, data.max_length)
    if not questions:
        if is_asked:
            raise UserError("No held-out example can be scored, for the reasons above.")
        return None
    if not is_asked and len(questions) > UNASKED_PROMPTS:
        notice(
            f"Accuracy is measured on {UNASKED_PROMPTS} of the {len(questions):,} held-out prompts. "
            "To score them all, ask for the metric exact_match."
        )
        questions = [questions[n * len(questions) // UNASKED_PROMPTS] for n in range(UNASKED_PROMPTS)]
    limit = longest + longest // 4 + 1 if max_new_tokens is None else max_new_tokens
    return Task(questions, template, names, GenerationConfig(limit, num_beams=num_beams), labelled)


def has_labels(split: Split, template: AnswerTemplate) -> bool:
    """Whether the answers are a few short texts, over and over."""
    if split.target_count > MAX_LABEL_TOKENS * len(split):
        return False
    picked = np.random.RandomState(0).permutation(len(split))[: 4 * MAX_LABELS].tolist()
    labels = {last_exchange(split.dataset[index], template).answer for index in picked}
    return 2 <= len(labels) <= min(MAX_LABELS, len(picked) // 3)


def without_reasoning(text: str) -> str:
    """What follows a <think> block. Its opening may be in the prompt. If it never ends, nothing does."""
    answer = text.rpartition("</think>")[2].strip()
    return "" if answer.startswith("<think>") else answer


def _held_out_records(data: TokenizedData, held_out: Split) -> list[Conversation]:
    """Read again, since tokens need not decode to the text that they came from."""
    records, groups = data.read_records(), set(held_out.groups.tolist())
    found: list[Any] = list(records.validation) or [
        each for each in records.train if text_group(each) in groups
    ]
    return found


def _questions(
    records: list[Conversation], template: AnswerTemplate, max_length: int
) -> tuple[list[Question], int]:
    """One for each distinct prompt, and the tokens of the longest answer."""
    questions: dict[tuple[int, ...], Question] = {}
    longest, left_out = 0, Counter[str]()
    usable = [record for record in records if _ends_in_text(record)]
    left_out["they end in a tool call, or in no answer"] = len(records) - len(usable)
    for record, ids, length in _encoded(usable, template):
        if length > max_length:
            left_out[f"they are longer than max_length ({max_length:,} tokens)"] += 1
            continue
        question = questions.setdefault(tuple(ids), Question(Prompt(record.prompt, ids), []))
        question.references.append(without_reasoning(record.messages[-1].text))
        longest = max(longest, length - len(ids))
    notice(*(f"Held-out examples that are not scored, as {why}: {n:,}" for why, n in (+left_out).items()))
    return list(questions.values()), longest


def _encoded(
    records: list[Conversation], template: AnswerTemplate
) -> Iterator[tuple[Conversation, list[int], int]]:
    """Each with its prompt's ids and its whole length."""
    for batch in batched(records, texts_of):
        lengths = (len(example["input_ids"]) for example in template.encode(batch))
        yield from zip(
            batch, template.encode_questions([each.question for each in batch]), lengths, strict=True
        )


def _ends_in_text(record: Conversation) -> bool:
    last = record.messages[-1]
    is_text = without_reasoning(last.text) and "tool_calls" not in (last.extras or {})
    return bool(last.speaker == "assistant" and is_text and record.question.messages)


def _why_not(data: TokenizedData) -> str:
    config = data.template.config
    if not data.validation:
        return "Scores need held-out data. Set data.eval or data.eval_fraction, or remove report.metrics."
    if config.turns in ("roles", "model"):
        return "Conversations under data.version 1 cannot be scored. Train again into a new output folder."
    return (
        f"Scores need prompts with answers, and this data is read as {config.format}. "
        "Give pairs or conversations with roles, or ask for no metrics or predictions."
    )
