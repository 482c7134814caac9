"""Conversations in the model's own chat template, or in our plain one if it has none.

A conversation is rendered whole and tokenized whole, so its ids are those of `apply_chat_template`. To find
the answers in that text it is rendered a second time, with a mark at the end of each message.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lorakit.data import jinja
from lorakit.data.dialect import ANSWER, QUESTION, Dialect, Turn, call_turn
from lorakit.data.guard import GuardedTokenizer
from lorakit.data.records import Conversation, Example, Message, Origin, map_strings, shared_start, texts_of
from lorakit.data.split import Grouped, text_group
from lorakit.data.tally import Tally
from lorakit.data.template import AnswerTemplate, TemplateConfig
from lorakit.data.tokenizer import batched
from lorakit.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Span = tuple[int, int]
_MARK = "\ufdd1"
_MARKS = re.compile(rf"{_MARK}(\d+){_MARK}")


class RenderedTemplate(AnswerTemplate):
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", config: TemplateConfig) -> None:
        super().__init__(tokenizer, config)
        self._source = None if jinja.has_own_template(tokenizer) else jinja.for_roles()
        self._dialect = Dialect(self._apply)
        added = sorted(filter(str.strip, self.tokenizer.added_ids), key=len, reverse=True)
        tokens = re.compile("|".join(map(re.escape, added)))

        self._header = ""
        """What stands before an answer, in a template that does not write it when asked for a prompt."""
        sample = self._apply([QUESTION, ANSWER, QUESTION, ANSWER], (), False)
        if (prompt := self._apply([QUESTION], (), True)) == self._apply([QUESTION], (), False):
            before = sample.partition(ANSWER["content"])[0]
            self._header = before[len(prompt) :].rstrip(" ") if before.startswith(prompt) else ""
            prompt += self._header
        _, *after_answers = (
            part.partition(QUESTION["content"])[0] for part in sample.split(ANSWER["content"])
        )
        if QUESTION["content"] not in prompt or not after_answers:
            raise _misfit("it does not write out the messages", "Choose another model")
        self._opening = prompt.partition(QUESTION["content"])[2]
        """What follows a question, up to where the model starts to write."""
        first, second, *_ = sample.split(QUESTION["content"])
        self._before_question = shared_start(first[::-1], second[::-1])[::-1]
        self._after_question = shared_start(self._opening, second).rstrip()

        # Some templates end the last answer otherwise than the earlier ones, and a tool call otherwise again.
        ends = [token for after in after_answers for token in tokens.findall(after)[:1]]
        after_call = self._dialect.tried([QUESTION, call_turn({"a": ANSWER["content"]})])
        ends += tokens.findall(after_call.partition(ANSWER["content"])[2])[-1:] if ends else []
        self._ends = list(dict.fromkeys([*ends, tokenizer.eos_token]))
        self._end = re.compile("|".join(map(re.escape, self._ends)))
        self.stop_ids = tokenizer.convert_tokens_to_ids(self._ends)

        frame = tokens.findall(prompt + sample)
        self._guarded = GuardedTokenizer(tokenizer, {*self.tokenizer.unmatched, *frame, *self._ends})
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
        rendered = [self._with_answers(record, tally or Tally()) for record in records]
        examples = []
        for encoding, (_, spans) in zip(
            self._guarded.encode([text for text, _ in rendered]), rendered, strict=True
        ):
            starts, ends = np.array(encoding.offsets).T
            loss_mask = np.zeros(len(starts), np.bool_)
            for start, end in spans:
                loss_mask[np.searchsorted(ends, start, "right") : np.searchsorted(starts, end)] = True
            examples.append(Example(input_ids=np.array(encoding.ids, np.int32), loss_mask=loss_mask))
        return examples

    def encode_questions(self, questions: Sequence[Conversation]) -> list[list[int]]:
        texts = [self._render(*self._turns(question, Tally()), is_prompt=True) for question in questions]
        return [encoding.ids for encoding in self._guarded.encode(texts)]

    def decode_continuation(self, prompt: str, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, continues=True).removeprefix(self._lead)

    def asked_in(self, context: str) -> str | None:
        if not context.rstrip().endswith(self._after_question[-8:]):
            return None
        asked = context.rpartition(self._before_question)[2] if self._before_question else context
        return asked.partition(self._after_question)[0] if self._after_question else asked

    def jinja(self) -> str | None:
        return self._source

    def _with_answers(self, conversation: Conversation, tally: Tally) -> tuple[str, list[Span]]:
        """The rendered text, and where in it each learned turn lies, with the token that ends it."""
        try:
            turns, tools = self._turns(conversation, tally)
            marked = [_marked(turn, number) for number, turn in enumerate(turns)]
            text, (unmarked, places) = self._render(turns, tools), _places(self._render(marked, tools))
            if unmarked != text:
                raise _misfit("it alters the messages in a way that lorakit cannot follow")
            _check_nothing_is_lost(turns, marked, places, text, tally)
            spans: list[Span] = []
            # From the end, as the system prompt may have been added or folded in.
            for number, message in zip(range(len(turns))[::-1], conversation.messages[::-1], strict=False):
                if message.learned:
                    start = self._start(marked[: number + 1], tools, text, places)
                    if not (end := self._end.search(text, max(start, places.get(number, 0)))) and not spans:
                        text += self._ends[0]  # Or the model would never learn to stop.
                    later = min(
                        (place for other, place in places.items() if other > number), default=len(text)
                    )
                    is_own = end and end.end() <= later
                    spans.append(
                        (
                            start,
                            end.end()
                            if end and is_own
                            else places.get(number, start)
                            if spans
                            else len(text),
                        )
                    )
            return text, spans
        except UserError as error:
            raise UserError(f"{conversation.messages[0].origin}: {error}") from error

    def _start(self, marked: list[Turn], tools: list[Any], text: str, places: dict[int, int]) -> int:
        """Of the last of these turns: where `text` parts from the prompt that asks for it."""
        *before, turn = marked
        if turn["role"] != "assistant" or not before:
            written = _MARKS.sub("", turn["content"]).strip()
            return max(0, text.rfind(written, 0, places.get(len(before), len(text))))
        if before[-1]["role"] == "user" and len(before) - 1 in places:
            place = places[len(before) - 1]
            # A template may or may not keep the spaces that end a message.
            trail = before[-1]["content"].rpartition(_MARK)[2]
            opening = (
                trail + self._opening if text.startswith(trail + self._opening[:1], place) else self._opening
            )
        else:
            prompt, in_prompt = _places(self._render(before, tools, is_prompt=True))
            last = max(in_prompt.keys() & places.keys(), default=-1)
            place, opening = places.get(last, 0), prompt[in_prompt.get(last, 0) :]
        shared = len(shared_start(opening, text[place : place + len(opening)]))
        if len(opening) - shared > len(self._opening):
            raise _misfit("it prompts for an answer otherwise than it writes one")
        return place + shared

    def _turns(self, conversation: Conversation, tally: Tally) -> tuple[list[Turn], list[Any]]:
        return map_strings(self._dialect.turns(conversation, tally), self._guarded.guard)

    def _render(self, turns: list[Turn], tools: list[Any], *, is_prompt: bool = False) -> str:
        text = self._apply(turns, tools, is_prompt)
        if is_prompt or turns[0]["role"] != "system" or not self._dialect.writes_system_only_in_prompt:
            return text
        # The model gets its system prompt when it is asked, so it must get it in training too.
        asked = max((n for n, turn in enumerate(turns) if turn["role"] == "user"), default=0) + 1
        without = shared_start(text, self._apply(turns[1:asked], tools, True))
        return self._apply(turns[:asked], tools, True) + text[len(without) :]

    def _apply(self, turns: list[Turn], tools: Sequence[Any], is_prompt: bool) -> str:
        try:
            text = self.tokenizer.pretrained.apply_chat_template(
                turns,
                tools or None,
                chat_template=self._source,
                add_generation_prompt=is_prompt,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise _misfit(str(error)) from error
        return text + self._header * is_prompt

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
            [encoding] = self._guarded.encode([self._render(*self._turns(window(first, last), Tally()))])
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


def _marked(turn: Turn, number: int) -> Turn:
    """Templates trim messages, test whether they are empty, and look for a tag at the end of a question."""
    text = turn["content"].rstrip()
    if not text or (text.endswith("</tool_response>") and turn["role"] == "user"):
        return turn
    return turn | {"content": f"{text}{_MARK}{number}{_MARK}{turn['content'][len(text) :]}"}


def _places(marked: str) -> tuple[str, dict[int, int]]:
    """The text without its marks, and where each stood."""
    parts = _MARKS.split(marked)
    places = zip(map(int, parts[1::2]), itertools.accumulate(map(len, parts[::2])), strict=False)
    return "".join(parts[::2]), dict(places)


def _check_nothing_is_lost(
    turns: list[Turn], marked: list[Turn], places: dict[int, int], text: str, tally: Tally
) -> None:
    for number, turn in enumerate(turns):
        if marked[number] is not turn and number not in places:
            if "tool_calls" not in turn:
                raise _misfit(f"it leaves out a turn by {turn['role']!r}")
            tally.dropped["texts beside a tool call, which the chat template leaves out"] += 1
        inline = turn["content"].rpartition("</think>")[0].replace("<think>", "")
        reasoning = next((turn[key] for key in turn if key.startswith(("reasoning", "thinking"))), inline)
        if turn["role"] == "assistant" and reasoning.strip() not in text:
            tally.dropped["turns' reasoning, which the chat template leaves out"] += 1


def _misfit(
    cause: str, advice: str = "Mend that conversation, or use chat.rename or chat.leave_out"
) -> UserError:
    return UserError(f"The model's chat template cannot be used ({cause}). {advice}.")
