"""Conversations in the model's own chat template, or in our plain one if it has none.

A conversation is rendered whole and tokenized whole, so its ids are those of `apply_chat_template`.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lorakit.data import jinja
from lorakit.data.dialect import Turn
from lorakit.data.guard import GuardedTokenizer
from lorakit.data.records import Conversation, Example, Message, Origin, map_strings, texts_of
from lorakit.data.rendering import Renderer, Span
from lorakit.data.split import Grouped, text_group
from lorakit.data.tally import Tally
from lorakit.data.template import AnswerTemplate, TemplateConfig
from lorakit.data.tokenizer import batched
from lorakit.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_TURNS = 10_000


class RenderedTemplate(AnswerTemplate):
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", config: TemplateConfig) -> None:
        super().__init__(tokenizer, config)
        self._source = None if jinja.has_own_template(tokenizer) else jinja.for_roles()
        self._renderer = renderer = Renderer(self.tokenizer, self._source)
        self.stop_ids = tokenizer.convert_tokens_to_ids(renderer.end_tokens)
        guarded = {*self.tokenizer.unmatched, *renderer.frame_tokens, *renderer.end_tokens}
        self._guarded = GuardedTokenizer(tokenizer, guarded)
        [trial] = self.encode([Conversation.pair("a", "b", Origin("", 0))])
        answer = self.tokenizer.decode(trial["input_ids"][trial["loss_mask"]], continues=True)
        self._lead = " " if answer.startswith(" ") else ""

    def examples(self, records: Iterable[Conversation], max_length: int, tally: Tally) -> Iterator[Grouped]:
        # Offsets take memory, so these batches are smaller.
        for batch in batched(records, lambda record: texts_of(record) * 4):
            self.tokenizer.count_look_alikes([text for record in batch for text in texts_of(record)], tally)
            for record, example in zip(batch, self.encode(batch, tally), strict=True):
                fits = len(example["input_ids"]) <= max_length
                pieces = [example] if fits else self.encode(self._windows(record, max_length, tally))
                yield from zip(pieces, itertools.repeat(text_group(record)))

    def encode(self, records: Sequence[Conversation], tally: Tally | None = None) -> list[Example]:
        rendered = [self._with_spans(record, tally or Tally()) for record in records]
        encodings, examples = self._guarded.encode([text for text, _ in rendered]), []
        for encoding, (_, spans) in zip(encodings, rendered, strict=True):
            starts, ends = np.array(encoding.offsets).T
            loss_mask = np.zeros(len(starts), np.bool_)
            for start, end in spans:
                loss_mask[np.searchsorted(ends, start, "right") : np.searchsorted(starts, end)] = True
            examples.append(Example(input_ids=np.array(encoding.ids, np.int32), loss_mask=loss_mask))
        return examples

    def encode_questions(self, questions: Sequence[Conversation]) -> list[list[int]]:
        texts = [
            self._renderer.render(*self._turns(question, Tally()), is_prompt=True) for question in questions
        ]
        return [encoding.ids for encoding in self._guarded.encode(texts)]

    def decode_continuation(self, prompt: str, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, continues=True).removeprefix(self._lead)

    def asked_in(self, context: str) -> str | None:
        return self._renderer.asked_in(context)

    def jinja(self) -> str | None:
        return self._source

    def _with_spans(self, conversation: Conversation, tally: Tally) -> tuple[str, list[Span]]:
        messages = conversation.messages
        try:
            if len(messages) > MAX_TURNS:
                raise UserError(f"The conversation has more than the limit of {MAX_TURNS:,} turns. Split it.")
            turns, tools = self._turns(conversation, tally)
            shift = len(turns) - len(messages)  # A system prompt may have been added, or folded in.
            learned = [max(0, number + shift) for number, message in enumerate(messages) if message.learned]
            return self._renderer.with_spans(turns, tools, learned, tally)
        except UserError as error:
            raise UserError(f"{messages[0].origin}: {error}") from error

    def _turns(self, conversation: Conversation, tally: Tally) -> tuple[list[Turn], list[Any]]:
        return map_strings(self._renderer.dialect.turns(conversation, tally), self._guarded.guard)

    def _windows(self, conversation: Conversation, max_length: int, tally: Tally) -> list[Conversation]:
        """A long conversation, cut before questions. Every piece has the system prompt and the tools."""
        system = list(itertools.takewhile(lambda message: message.speaker == "system", conversation.messages))
        exchanges: list[list[Message]] = []
        for message in conversation.messages[len(system) :]:
            if not exchanges or (message.speaker == "user" and exchanges[-1][-1].speaker == "assistant"):
                exchanges.append([])
            exchanges[-1].append(message)

        def window(first: int, last: int) -> Conversation:
            messages = [*system, *itertools.chain(*exchanges[first : last + 1])]
            return replace(conversation, messages=messages)

        def fits(first: int, last: int) -> bool:
            [encoding] = self._guarded.encode(
                [self._renderer.render(*self._turns(window(first, last), Tally()))]
            )
            return len(encoding) < max_length

        answered = [n for n, exchange in enumerate(exchanges) if any(each.learned for each in exchange)]
        spans: list[Span] = []
        for last in answered:
            if spans and fits(spans[-1][0], last):
                spans[-1] = (spans[-1][0], last)
                continue
            first, earliest = last, spans[-1][1] + 1 if spans else 0
            while first > earliest and fits(first - 1, last):
                first -= 1
            tally.dropped["messages (context beyond max_length)"] += sum(map(len, exchanges[earliest:first]))
            spans.append((first, last))
        what = f"Conversations that were cut between turns to fit max_length ({max_length:,} tokens)"
        tally.counted[what] += len(spans) > 1
        return [window(*span) for span in spans]
