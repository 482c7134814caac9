"""A chat template as text: what it writes for a conversation, and where in that the answers lie.

Templates do not say where. So a conversation is rendered a second time, with a mark at the end of each
message. An answer starts where the prompt for it ends, and takes in the token that ends the turn.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from lorakit.data.dialect import ANSWER, QUESTION, Dialect, Turn, call_turn
from lorakit.data.records import shared_start
from lorakit.data.tally import Tally
from lorakit.data.tokenizer import SafeTokenizer
from lorakit.errors import UserError

Span = tuple[int, int]
_MARK = "\ufdd1"
_MARKS = re.compile(rf"{_MARK}(\d+){_MARK}")


class Renderer:
    def __init__(self, tokenizer: SafeTokenizer, source: str | None) -> None:
        """`source` is a template to use in place of the tokenizer's."""
        self._tokenizer, self._source = tokenizer.pretrained, source
        self.dialect = Dialect(self._apply)
        added = sorted(filter(str.strip, tokenizer.added_ids), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, added)))
        question, answer = QUESTION["content"], ANSWER["content"]

        self._header = ""
        """What stands before an answer, in a template that does not write it when asked for a prompt."""
        sample = self._apply([QUESTION, ANSWER, QUESTION, ANSWER], (), False)
        if sample.count(question) < 2 or answer not in sample:
            raise _misfit("it does not write out the messages", "Choose another model")
        if (prompt := self._apply([QUESTION], (), True)) == self._apply([QUESTION], (), False):
            before = sample.partition(answer)[0]
            self._header = before[len(prompt) :].rstrip(" ") if before.startswith(prompt) else ""
        self._opening = prompt.partition(question)[2] + self._header
        """What follows a question, up to where the model starts to write."""
        first, second, *_ = sample.split(question)
        self._before_question = shared_start(first[::-1], second[::-1])[::-1]
        self._after_question = shared_start(self._opening, second).rstrip()
        self.frame_tokens = self._added.findall(prompt + sample)

        # Some templates end the last answer otherwise than the earlier ones, and a tool call otherwise again.
        after_answers = [part.partition(question)[0] for part in sample.split(answer)[1:]]
        ends = [token for after in after_answers for token in self._added.findall(after)[:1]]
        after_call = self.dialect.tried([QUESTION, call_turn({"a": answer})]).partition(answer)[2]
        ends += [token for token in self._added.findall(after_call)[-1:] if token in tokenizer.unmatched]
        self.end_tokens = list(dict.fromkeys([*ends, self._tokenizer.eos_token]))
        self._end_token = re.compile("|".join(map(re.escape, self.end_tokens)))

    def render(self, turns: list[Turn], tools: list[Any], *, is_prompt: bool = False) -> str:
        text = self._apply(turns, tools, is_prompt)
        if is_prompt or turns[0]["role"] != "system" or not self.dialect.writes_system_only_in_prompt:
            return text
        # The model gets its system prompt when it is asked, so it must get it in training too.
        asked = max((n for n, turn in enumerate(turns) if turn["role"] == "user"), default=0) + 1
        without = shared_start(text, self._apply(turns[1:asked], tools, True))
        return self._apply(turns[:asked], tools, True) + text[len(without) :]

    def with_spans(
        self, turns: list[Turn], tools: list[Any], learned: Sequence[int], tally: Tally
    ) -> tuple[str, list[Span]]:
        """The rendered text, and where in it each of the `learned` turns lies."""
        marked = [_marked(turn, number) for number, turn in enumerate(turns)]
        text, (unmarked, places) = self.render(turns, tools), _places(self.render(marked, tools))
        if unmarked != text:
            raise _misfit("it alters the messages in a way that lorakit cannot follow")
        _check_nothing_is_lost(turns, marked, places, text, tally)
        starts = [self._start(marked[: number + 1], tools, text, places) for number in learned]
        if not self._end_token.search(text, places.get(learned[-1], starts[-1])):
            text += self.end_tokens[0]  # Or the model would never learn to stop.
        ends = [
            self._end(turns, n, tools, text, start, places) for n, start in zip(learned, starts, strict=True)
        ]
        return text, list(zip(starts, ends, strict=True))

    def asked_in(self, context: str) -> str | None:
        """The last question in a rendered prompt. None if the text is no prompt."""
        _, closed, rest = context.rpartition(self._after_question) if self._after_question else ("", " ", "")
        if not (closed and rest.strip() in self._opening):
            return None
        asked = context.rpartition(self._before_question)[2] if self._before_question else context
        return asked.partition(self._after_question)[0] if self._after_question else asked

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
            opening = trail * text.startswith(trail + self._opening[:1], place) + self._opening
        else:
            prompt, in_prompt = _places(self.render(before, tools, is_prompt=True))
            last = max(in_prompt.keys() & places.keys(), default=-1)
            place, opening = places.get(last, 0), prompt[in_prompt.get(last, 0) :]
        shared = len(shared_start(opening, text[place : place + len(opening)]))
        if len(opening) - shared > len(self._opening):
            raise _misfit("it prompts for an answer otherwise than it writes one")
        return place + shared

    def _end(
        self, turns: list[Turn], number: int, tools: list[Any], text: str, start: int, places: dict[int, int]
    ) -> int:
        place = places.get(number, start)
        limit = next((places[later] for later in range(number + 1, len(turns)) if later in places), len(text))
        for call in turns[number].get("tool_calls", ()):
            place = max(place, text.find(call["function"]["name"], place + 1, limit))
        if end := self._end_token.search(text, place, limit):
            return end.end()
        # Without an end token, the turn goes on until the next one opens.
        place = max(place, len(shared_start(self.render(turns[: number + 1], tools), text)))
        return opening.end() if (opening := self._added.match(text, place)) else place

    def _apply(self, turns: list[Turn], tools: Sequence[Any], is_prompt: bool) -> str:
        options = {"chat_template": self._source, "add_generation_prompt": is_prompt, "tokenize": False}
        try:
            return (
                self._tokenizer.apply_chat_template(turns, tools or None, **options)
                + self._header * is_prompt
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise _misfit(str(error)) from error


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
