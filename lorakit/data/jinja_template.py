"""Conversations in the model's own chat template, or in our Jinja for roles if it has none.

A conversation is rendered whole and tokenized whole, so its ids are those of `apply_chat_template`. Templates
do not say where the answers lie, so it is rendered a second time, with a mark at the end of each message. An
answer starts where the prompt for it ends, and takes in the token that ends the turn.
"""

import itertools
import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from lorakit.data.records import Conversation, Example, Message, Stats, map_strings, shared_start
from lorakit.data.template import ChatTemplate, TemplateConfig, has_own_template, jinja_for_names, literal
from lorakit.data.turns import decoded
from lorakit.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Turn = dict[str, Any]
Span = tuple[int, int]

MAX_TURNS = 10_000
GUARD, _MARK = "\ufdd0", "\ufdd1"  # Unicode reserves them for a program's own use.
_MARKS = re.compile(rf"{_MARK}(\d+){_MARK}")
THINK_TAGS = ("<think>", "</think>")
_THINK = re.compile("|".join(THINK_TAGS))
_EMPTY_BLOCK = re.compile(r"\s*<think>\s*</think>\s*\Z")
# Both are written into the template, so that other programs prompt the model in the same way.
_SWITCH = "{%- set enable_thinking = false %}"
_CLOSING = "{# It was trained without reasoning. #}"

SYSTEM, QUESTION, ANSWER = (
    {"role": role, "content": f"\ue000{role[0]}"} for role in ("system", "user", "assistant")
)
_SIGN = "qzxjqzxjq"
_TOOL = {"name": "f", "description": _SIGN, "parameters": {"type": "object", "properties": {}}}


class JinjaTemplate(ChatTemplate):
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", config: TemplateConfig) -> None:
        """Finds out what the template writes around messages, from a made-up conversation."""
        super().__init__(tokenizer, config)
        source = tokenizer.chat_template
        if not has_own_template(tokenizer):
            self.jinja = jinja_for_names({})
        elif isinstance(source, str):
            self.jinja = self._as_trained(source)
        else:  # It has several, picks one itself, and is saved with them all.
            tokenizer.chat_template = {name: self._as_trained(text) for name, text in source.items()}
        self._capabilities = Capabilities(self._apply)
        added = sorted(filter(str.strip, self.tokenizer.added_ids), key=len, reverse=True)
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
        block = _EMPTY_BLOCK.search(self._opening) if config.skips_reasoning else None
        self._empty_block = block[0].lstrip() if block else ""

        # Some templates end the last answer otherwise than the earlier ones, and a tool call otherwise again.
        after_answers = [part.partition(question)[0] for part in sample.split(answer)[1:]]
        ends = [token for after in after_answers for token in self._added.findall(after)[:1]]
        after_call = self._capabilities.tried([QUESTION, _call_turn({"a": answer})]).partition(answer)[2]
        ends += [token for token in self._added.findall(after_call)[-1:] if token in self.tokenizer.unmatched]
        self._end_tokens = list(dict.fromkeys([*ends, tokenizer.eos_token]))
        self._end_token = re.compile("|".join(map(re.escape, self._end_tokens)))
        self.stop_ids = tokenizer.convert_tokens_to_ids(self._end_tokens)

        guarded = {*self.tokenizer.unmatched, *self._added.findall(prompt + sample), *self._end_tokens}
        self._guarded = GuardedTokenizer(tokenizer, guarded)
        [trial] = self.encode([Conversation([Message("user", "a", False), Message("assistant", "b")])])
        written = self.tokenizer.decode(trial["input_ids"][trial["loss_mask"]], continues=True)
        self._lead = " " if written.startswith(" ") else ""

    def _as_trained(self, source: str) -> str:
        """It may have been saved so before."""
        source = _with_fixed_date(source, self.config.date).removeprefix(_SWITCH).partition(_CLOSING)[0]
        if not self.config.skips_reasoning:
            return source
        source = _SWITCH + source if "enable_thinking" in source else source
        # A template without that switch may still begin each answer with an empty <think> block.
        with suppress(Exception):
            apply = partial(
                self.tokenizer.pretrained.apply_chat_template, chat_template=source, tokenize=False
            )
            prompt, whole = apply([QUESTION], add_generation_prompt=True), apply([QUESTION, ANSWER])
            before = str(whole).partition(ANSWER["content"])[0]
            if (
                _EMPTY_BLOCK.search(before)
                and before.startswith(str(prompt))
                and (rest := before[len(prompt) :]).strip()
            ):
                ending = f"{{{{ {literal(rest)} if add_generation_prompt else '' }}}}"
                return source.removesuffix("\n") + _CLOSING + ending
        return source

    def encode(self, conversations: Sequence[Conversation], stats: Stats | None = None) -> list[Example]:
        rendered = [self._rendered(conversation, stats or Stats()) for conversation in conversations]
        encodings, examples = self._guarded.encode([text for text, _ in rendered]), []
        for encoding, (_, spans) in zip(encodings, rendered, strict=True):
            starts, ends = np.array(encoding.offsets).T.copy()
            loss_mask = np.zeros(len(starts), np.bool_)
            for start, end in spans:
                loss_mask[np.searchsorted(ends, start, "right") : np.searchsorted(starts, end)] = True
            examples.append(Example(input_ids=np.array(encoding.ids, np.int32), loss_mask=loss_mask))
        return examples

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Any] = (), role: str = "assistant"
    ) -> list[int]:
        text = self._render(*self._turns(Conversation(messages, tools), Stats()), is_prompt=True)
        return self._guarded.encode([text])[0].ids

    def length(self, conversation: Conversation) -> int:
        # One more, for an end token that the template may lack.
        return len(self._guarded.encode([self._render(*self._turns(conversation, Stats()))])[0]) + 1

    def decode_continuation(self, prompt: str, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, continues=True).removeprefix(self._lead)

    def _rendered(self, conversation: Conversation, stats: Stats) -> tuple[str, list[Span]]:
        messages = conversation.messages
        try:
            if len(messages) > MAX_TURNS:
                raise UserError(f"The conversation has more than the limit of {MAX_TURNS:,} turns. Split it.")
            turns, tools = self._turns(conversation, stats)
            shift = len(turns) - len(messages)  # A system prompt may have been added, or folded in.
            trained = [max(0, number + shift) for number, message in enumerate(messages) if message.train]
            return self._with_spans(turns, tools, trained, stats)
        except UserError as error:
            raise UserError(f"{conversation.origin}: {error}") from error

    def _turns(self, conversation: Conversation, stats: Stats) -> tuple[list[Turn], list[Any]]:
        return map_strings(self._capabilities.turns(conversation, stats), self._guarded.guard)

    def _render(self, turns: list[Turn], tools: list[Any], *, is_prompt: bool = False) -> str:
        text = self._apply(turns, tools, is_prompt)
        if is_prompt or turns[0]["role"] != "system" or not self._capabilities.writes_system_only_in_prompt:
            return text
        # The model gets its system prompt when it is asked, so it must get it in training too.
        asked = max((n for n, turn in enumerate(turns) if turn["role"] == "user"), default=0) + 1
        without = shared_start(text, self._apply(turns[1:asked], tools, True))
        return self._apply(turns[:asked], tools, True) + text[len(without) :]

    def _with_spans(
        self, turns: list[Turn], tools: list[Any], trained: Sequence[int], stats: Stats
    ) -> tuple[str, list[Span]]:
        """The rendered text, and where in it each of the `trained` turns lies."""
        marked = [_marked(turn, number) for number, turn in enumerate(turns)]
        text, (unmarked, places) = self._render(turns, tools), _places(self._render(marked, tools))
        if unmarked != text:
            raise _misfit("it alters the messages in a way that lorakit cannot follow")
        _check_nothing_is_lost(turns, marked, places, text, stats)
        starts = [self._start(marked, number, tools, text, places) for number in trained]
        if not self._end_token.search(text, places.get(trained[-1], starts[-1])):
            text += self._end_tokens[0]  # Or the model would never learn to stop.
        ends = [
            self._end(turns, n, tools, text, start, places) for n, start in zip(trained, starts, strict=True)
        ]
        return text, list(zip(starts, ends, strict=True))

    def _start(
        self, marked: list[Turn], number: int, tools: list[Any], text: str, places: dict[int, int]
    ) -> int:
        """Of that turn: where `text` parts from the prompt that asks for it."""
        if marked[number]["role"] != "assistant" or not number:
            written = _MARKS.sub("", marked[number]["content"]).strip()
            return max(0, text.rfind(written, 0, places.get(number, len(text))))
        if marked[number - 1]["role"] == "user" and number - 1 in places:
            place = places[number - 1]
            # A template may or may not keep the spaces that end a message.
            trail = marked[number - 1]["content"].rpartition(_MARK)[2]
            opening = (trail if text.startswith(trail + self._opening[:1], place) else "") + self._opening
        else:
            prompt, in_prompt = _places(self._render(marked[:number], tools, is_prompt=True))
            last = max(in_prompt.keys() & places.keys(), default=-1)
            place, opening = places.get(last, 0), prompt[in_prompt.get(last, 0) :]
        if not text.startswith(opening, place):  # Earlier answers have no <think> block.
            opening = opening.removesuffix(self._empty_block)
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
        place = max(place, len(shared_start(self._render(turns[: number + 1], tools), text)))
        return opening.end() if (opening := self._added.match(text, place)) else place

    def _apply(self, turns: list[Turn], tools: Sequence[Any], is_prompt: bool) -> str:
        try:
            text = self.tokenizer.pretrained.apply_chat_template(
                turns,
                tools or None,
                chat_template=self.jinja,
                add_generation_prompt=is_prompt,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise _misfit(str(error)) from error
        return text + self._header if is_prompt else text


def _with_fixed_date(source: str, day: str | None) -> str:
    """Llama 3.2's writes today's date, so the prompts of tomorrow would not be those of training."""
    if not day or "strftime_now" not in source:
        return source
    date = datetime.fromisoformat(day)
    source = re.sub(
        r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: literal(date.strftime(call[2])), source
    )
    # llama.cpp passes a date_string of its own.
    return source.replace("strftime_now is defined", "true").replace("date_string is defined", "false")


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
    turns: list[Turn], marked: list[Turn], places: dict[int, int], text: str, stats: Stats
) -> None:
    for number, turn in enumerate(turns):
        if marked[number] is not turn and number not in places:
            if "tool_calls" not in turn:
                raise _misfit(f"it leaves out a turn by {turn['role']!r}")
            stats.dropped["texts beside a tool call, which the chat template leaves out"] += 1
        inline = turn["content"].rpartition("</think>")[0].replace("<think>", "")
        reasoning = next((turn[key] for key in turn if key.startswith(("reasoning", "thinking"))), inline)
        if turn["role"] == "assistant" and reasoning.strip() not in text:
            stats.dropped["turns' reasoning, which the chat template leaves out"] += 1


def _misfit(
    cause: str, advice: str = "Mend that conversation, or use chat.rename or chat.leave_out"
) -> UserError:
    return UserError(f"The model's chat template cannot be used ({cause}). {advice}.")


class Capabilities:
    """What a template knows how to write. Whatever it would lose is spelled out in the messages instead.

    Each trait is found by rendering a made-up conversation, when the data first needs it.
    """

    def __init__(self, render: Callable[[list[Turn], Sequence[Any], bool], str]) -> None:
        self._render = render

    def turns(self, conversation: Conversation, stats: Stats) -> tuple[list[Turn], list[Any]]:
        """The messages and tools to give the template. All but a spelled-out system prompt keep a turn."""
        turns = [self._turn(message, stats) for message in conversation.messages]
        tools = list(conversation.tools)
        if tools and not self._writes_tools:
            _count("Tool definitions", "the system prompt", stats)
            system = turns.pop(0)["content"] if turns[0]["role"] == "system" else ""
            listed = _tagged("tools", "\n".join(map(_json, tools)))
            turns, tools = [{"role": "system", "content": _joined(system, listed)}, *turns], []
        if turns[0]["role"] == "system" and len(turns) > 1 and not self._writes_system:
            _count("System prompts", "the first message", stats)
            system, first, *others = turns
            turns = [first | {"content": _joined(system["content"], first["content"])}, *others]
        return turns, tools

    @cached_property
    def writes_system_only_in_prompt(self) -> bool:
        return self._writes_system and SYSTEM["content"] not in self.tried([SYSTEM, QUESTION, ANSWER])

    def tried(self, turns: list[Turn], tools: Sequence[Any] = (), *, is_prompt: bool = False) -> str:
        with suppress(UserError):
            return self._render(turns, tools, is_prompt)
        return ""

    def _turn(self, message: Message, stats: Stats) -> Turn:
        turn: Turn = {"role": message.role, "content": message.content, **(message.extras or {})}
        if reasoning := turn.pop("reasoning_content", None):
            if self._reasoning_key:
                turn[self._reasoning_key] = reasoning
            else:
                _count("Turns with reasoning", "the answer", stats)
                turn["content"] = _joined(_tagged("think", reasoning), message.content)
        if calls := turn.pop("tool_calls", None):
            functions = [call["function"] for call in calls]
            parsed = [call | {"arguments": decoded(call.get("arguments") or {})} for call in functions]
            if self._writes_calls:
                given = functions if self._takes_json_arguments else parsed
                if not self._takes_objects:
                    given = [call | {"arguments": _json(call["arguments"])} for call in parsed]
                turn["tool_calls"] = [
                    call | {"function": function} for call, function in zip(calls, given, strict=True)
                ]
            else:
                _count("Turns with tool calls", "the answer", stats)
                turn["content"] = _joined(
                    turn["content"], *(_tagged("tool_call", _json(call)) for call in parsed)
                )
        if message.role == "tool" and not self._writes_results:
            _count("Tool results", "a turn of the user", stats)
            return {"role": "user", "content": _tagged("tool_response", message.content)}
        return turn

    @cached_property
    def _writes_system(self) -> bool:
        return SYSTEM["content"] in self.tried([SYSTEM, QUESTION], is_prompt=True)

    @cached_property
    def _reasoning_key(self) -> str | None:
        keys = ("reasoning_content", "thinking", "reasoning")
        return next((key for key in keys if _SIGN in self.tried([QUESTION, ANSWER | {key: _SIGN}])), None)

    @cached_property
    def _writes_tools(self) -> bool:
        return _SIGN in self.tried([QUESTION, ANSWER], [{"type": "function", "function": _TOOL}])

    @cached_property
    def _writes_calls(self) -> bool:
        return self._takes_json_arguments or self._takes_objects

    @cached_property
    def _takes_objects(self) -> bool:
        return _SIGN in self.tried([QUESTION, _call_turn({"a": _SIGN})])

    @cached_property
    def _takes_json_arguments(self) -> bool:
        """OpenAI's files have them as a string, which most templates would put in quotes a second time."""
        arguments = _json({"a": _SIGN})
        return arguments in self.tried([QUESTION, _call_turn(arguments)])

    @cached_property
    def _writes_results(self) -> bool:
        before = _call_turn({} if self._takes_objects else "{}") if self._writes_calls else ANSWER
        result = {"role": "tool", "content": _SIGN, "name": "f", "tool_call_id": "a" * 9}
        return _SIGN in self.tried([QUESTION, before, result, ANSWER])


def _count(what: str, where: str, stats: Stats) -> None:
    stats.counted[f"{what} that were written into {where}, as the chat template has no place for them"] += 1


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _call_turn(arguments: object) -> Turn:
    call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class GuardedTokenizer:
    """Tokenizes a whole rendered conversation, such that only the template's own special tokens count.

    Where a user's text spells one, a guard character is put inside it. The tokenizer looks for special tokens
    before it normalizes, so it misses that one. It then removes the guard, and encodes the text as written.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", guarded: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._guarded = {token for token in guarded if len(token.strip()) > 1 and token not in THINK_TAGS}
        firsts = re.escape("".join({token[0] for token in self._guarded}) or GUARD)
        self._starts = re.compile(f"[{firsts}](?<=(?={'|'.join(map(re.escape, self._guarded))}).)", re.DOTALL)

    def guard(self, text: str) -> str:
        text = self._starts.sub(rf"\g<0>{GUARD}", text)
        # A template that takes these tags out would join what stands around them.
        if self._starts.search(_THINK.sub("", text)):
            return _THINK.sub(rf"{GUARD}\g<0>", text)
        return text

    def encode(self, texts: Sequence[str]) -> list[Encoding]:
        plain = [text for text in texts if GUARD not in text]
        encoded = iter(self._plain.encode_batch(plain, add_special_tokens=False))
        return [
            self._unguarding.encode(text, add_special_tokens=False) if GUARD in text else next(encoded)
            for text in texts
        ]

    @cached_property
    def _plain(self) -> Tokenizer:
        plain = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        plain.no_truncation()
        plain.no_padding()
        plain.post_processor = None  # It would trim the spaces from the tokens' offsets.
        return plain

    @cached_property
    def _unguarding(self) -> Tokenizer:
        definition = json.loads(self._plain.to_str())
        for token in definition["added_tokens"]:
            token["normalized"] = token["normalized"] and token["content"] not in self._guarded
        steps = [{"type": "Replace", "pattern": {"String": GUARD}, "content": ""}, definition["normalizer"]]
        definition["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
        return Tokenizer.from_str(json.dumps(definition))
