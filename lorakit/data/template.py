"""A chat template turns messages into token ids and a loss mask, and a prompt into the very same ids.

Text becomes ids nowhere else, so a model is always prompted as it was trained. Our own layouts are here, as
lists of segments. The model's own template is in jinja_template.py.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from lorakit.data.columns import templates
from lorakit.data.records import Conversation, Example, Message, Prompt, Stats, with_system
from lorakit.data.tokenizer import SafeTokenizer, speaker_of, speaker_token
from lorakit.recipe import DataSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Turns = Literal["people", "rendered"]
Segment = tuple[str | list[int], bool]
"""Text or ids, and whether the model learns to write them."""

_OURS = "{#- Written by lorakit. -#}\n"
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r"})
_NAMES_JINJA = """\
{{- bos_token or eos_token -}}
{%- for message in messages -%}
  {{- '<' + cast.get(message['role'], message['role']) + '> ' + message['content'] + eos_token -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<' + (speaker or cast.get('assistant', 'assistant')) + '>' -}}
{%- endif -%}
"""
_PAIR_JINJA = """\
{%- set answered = messages[-1]['role'] == 'assistant' -%}
{%- set question = messages[-2] if answered else messages[-1] -%}
{%- set system = messages[0]['content'] + '\\n\\n' if messages[0]['role'] == 'system' else '' -%}
{{- (bos_token if starts else '') + system + question['content'] + separator -}}
{{- messages[-1]['content'] + eos_token if answered else '' -}}
"""


@dataclass(frozen=True)
class TemplateConfig:
    """All that decides how text becomes ids, apart from the tokenizer. It is saved with the adapter."""

    format: str = "text"
    tokens: tuple[str, ...] = ()
    """The special tokens that are recognised in the user's text. In a chat's messages, no <name> is."""
    separator: str = "\n"
    """What follows the prompt of a pair."""
    turns: Turns = "people"
    """people: under their names. rendered: roles, in a Jinja template."""
    speakers: tuple[str, ...] = ()
    """Of a chat: those who have a token, with the one who is learned most first."""
    system: str | None = None
    """The system prompt of every training example, which a prompt gets unless it has its own."""
    row_keys: dict[str, str] = field(default_factory=dict, hash=False)
    """The recipe's data keys that turn a row into a conversation, such as prompt_template."""
    date: str | None = None
    """For a template that writes today's date: the day on which training began, such as 2025-04-17."""
    skips_reasoning: bool = False
    """For a template that can reason, if no answer of training does: the prompt turns that off."""

    @property
    def has_answers(self) -> bool:
        """Whether an assistant answers a user."""
        return self.format == "pairs" or self.turns == "rendered"

    @property
    def has_people(self) -> bool:
        return self.format == "chat" and self.turns == "people"

    @property
    def takes_messages(self) -> bool:
        """Else the model is prompted with text to continue."""
        return self.has_answers or self.has_people

    @property
    def is_cut_anywhere(self) -> bool:
        """Whether an example is any stretch of a longer text, and not a row of its own."""
        return self.format == "text" or self.has_people

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TemplateConfig":
        datetime.fromisoformat(fields.get("date") or "2000-01-01")  # Raises for what is no date.
        tuples: dict[str, Any] = {key: tuple(fields[key]) for key in ("tokens", "speakers")}
        return cls(**fields | tuples)


class ChatTemplate(ABC):
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", config: TemplateConfig) -> None:
        self.config = config
        self.tokenizer = SafeTokenizer(tokenizer, config.tokens)
        self.start_id, self.end_id = self.tokenizer.start_id, self.tokenizer.end_id
        self.stop_ids = [self.end_id]
        self.jinja: str | None = None
        """The same layout for other programs. None leaves the tokenizer's own chat template as it is."""
        self.speaker_ids: dict[str, int] = {}
        self.cast = {"assistant": "assistant", "user": "user"}
        """Among people: who plays these roles unless others are chosen."""
        # The start token lets a line's first word be learned. Elsewhere, a model must expect it.
        self.starts_with_token = config.format in ("lines", "chat") or self.tokenizer.expects_start

    @abstractmethod
    def encode(self, conversations: Sequence[Conversation], stats: Stats | None = None) -> list[Example]:
        """An example for each, however long. The loss is on the messages to train on, and their ends."""

    @abstractmethod
    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Any] = (), role: str = "assistant"
    ) -> list[int]:
        """The ids after which the model writes the next message, by `role`. Text is continued instead."""

    @abstractmethod
    def decode_continuation(self, prompt: str, ids: Sequence[int]) -> str:
        """The text that generated `ids` add to `prompt`."""

    @property
    def turn_stop_ids(self) -> list[int]:
        """A model that has not yet learned to end its turn goes straight on to the next speaker."""
        return [*self.stop_ids, *self.speaker_ids.values()]

    def length(self, conversation: Conversation) -> int:
        return len(self.encode([conversation])[0]["input_ids"])

    def answer_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """What the model writes after a prompt to give each of these answers, up to its stop token."""
        question = Message("user", "?", False)
        examples = self.encode([Conversation([question, Message("assistant", text)]) for text in texts])
        if self.config.has_people:  # The speaker's name is learned too, but the prompt ends with it.
            return [row["input_ids"][len(self.prompt([question])) :].tolist() for row in examples]
        return [row["input_ids"][row["loss_mask"]].tolist() for row in examples]

    def with_defaults(self, messages: Sequence[Message]) -> Sequence[Message]:
        """What someone typed, with the prompt template and the system prompt of training."""
        if source := self.config.row_keys.get("prompt_template"):
            around = templates(DataSection(prompt_template=source))["prompt_template"].around
            messages = [m._replace(content=around(m.content)) if m.role == "user" else m for m in messages]
        return with_system(messages, self.config.system)

    def prompts(self, texts: Sequence[str]) -> list[Prompt]:
        """For what someone typed."""
        return [Prompt(text, self.prompt(self.with_defaults([Message("user", text)]))) for text in texts]


class PlainTemplate(ChatTemplate):
    """Segments are tokenized apart and joined as ids.

    So no message can forge a turn, and no token spans the place where the model starts to write.
    """

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", config: TemplateConfig, *, by_lines: bool = False
    ) -> None:
        """`by_lines` is for talking to a model of running text, in which each line is a turn."""
        super().__init__(tokenizer, config)
        self._layout, self._encoder = self._text, self.tokenizer
        if config.has_answers:
            self._layout = self._pair
            settings = assign("starts", self.starts_with_token) + assign("separator", config.separator)
            self.jinja = _OURS + settings + _PAIR_JINJA
        elif config.has_people:
            self._layout, ids, people = self._people, self.tokenizer.added_ids, config.speakers
            self._encoder = SafeTokenizer(
                tokenizer, [token for token in config.tokens if not speaker_of(token)]
            )
            self._spelled = lru_cache(4096)(lambda name: self._encoder.encode([speaker_token(name)])[0])
            names = [token for token in config.tokens if ids[token] not in (self.start_id, self.end_id)]
            self.speaker_ids = {name: ids[token] for token in names if (name := speaker_of(token))}
            if people:
                self.cast = {"assistant": people[0], "user": people[:2][-1]}
            self._parts = {role: name for role, name in self.cast.items() if role not in people}
            self.jinja = jinja_for_names(self._parts)
            if by_lines:
                self.start_id = self.tokenizer.encode(["\n"])[0][-1]
                self.stop_ids.insert(0, self.start_id)

    def _text(self, messages: Sequence[Message]) -> list[Segment]:
        return [(self.without_end(messages[-1].content), True), ([self.end_id], True)]

    def _pair(self, messages: Sequence[Message]) -> list[Segment]:
        *context, answer = messages
        prompt = "\n\n".join([message.content for message in context]) + self.config.separator
        return [(prompt, False), (answer.content, True), ([self.end_id], True)]  # Or it never learns to stop.

    def _people(self, messages: Sequence[Message]) -> list[Segment]:
        """`<Ann> hello` and an end token. The name is learned too, so the model knows who speaks next."""
        segments: list[Segment] = []
        for role, content, train, *_ in messages:
            name = [self.speaker_ids[role]] if role in self.speaker_ids else self._spelled(role)
            segments += [(name, train), (content and f" {content}", train), (self.stop_ids[:1], train)]
        return segments

    def encode(self, conversations: Sequence[Conversation], stats: Stats | None = None) -> list[Example]:
        layouts = [self._layout(conversation.messages) for conversation in conversations]
        texts = [part for segments in layouts for part, _ in segments if isinstance(part, str)]
        encoded, examples = iter(self._encoder.encode(texts)), []
        for segments in layouts:
            ids, mask = list[int](), bytearray()
            for part, train in segments:
                ids += next(encoded) if isinstance(part, str) else part
                mask += bytes([train]) * (len(ids) - len(mask))
            if self.starts_with_token:
                ids = self.started(ids)
                mask[: len(mask) + 1 - len(ids)] = b"\0"  # Nothing predicts the first token.
            examples.append(
                Example(input_ids=np.array(ids, np.int32), loss_mask=np.frombuffer(mask, np.bool_))
            )
        return examples

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Any] = (), role: str = "assistant"
    ) -> list[int]:
        if not self.config.takes_messages:
            return self._to_continue(messages[-1].content)
        system = [message for message in messages if message.role == "system"]
        if self.config.has_people:
            turns = [
                m for m in (*messages, Message(role, "")) if m.role != "system" or m.role in self.speaker_ids
            ]
            turns = [turn._replace(role=self._parts.get(turn.role, turn.role)) for turn in turns]
        else:  # It was trained on one prompt at a time.
            turns = [*system[:1], messages[-1], Message(role, "")]
        # An empty answer, without its end.
        return self.encode([Conversation(turns)])[0]["input_ids"][:-1].tolist()

    def prompts(self, texts: Sequence[str]) -> list[Prompt]:
        """Among people too, a prompt is free text. It may name a speaker."""
        if self.config.has_answers:
            return super().prompts(texts)
        return [Prompt(text, self._to_continue(text)) for text in texts]

    def decode_continuation(self, prompt: str, ids: Sequence[int]) -> str:
        if self.config.has_answers:
            return self.tokenizer.decode(ids)
        text = self.tokenizer.decode(ids, continues=bool(prompt))
        return text.removeprefix(" ") if prompt.endswith(" ") else text

    def started(self, ids: list[int]) -> list[int]:
        """A text that was laid out beforehand spells its own start, which must not be doubled."""
        return ids if len(ids) > 1 and ids[0] == self.start_id else [self.start_id, *ids]

    def without_end(self, text: str) -> str:
        """Nor must its end."""
        if self.config.tokens and (end := self.tokenizer.end_token) in self.config.tokens:
            return text.rstrip().removesuffix(end) if text.rstrip().endswith(end) else text
        return text

    def _to_continue(self, text: str) -> list[int]:
        # In training a space is part of the next word's token, so the model has to supply it.
        [ids] = self.tokenizer.encode([text.removesuffix(" ")])
        return self.started(ids) if self.starts_with_token or not ids else ids


def template_for(tokenizer: "PreTrainedTokenizerBase", config: TemplateConfig) -> ChatTemplate:
    if config.turns == "rendered":
        return pkgutil.resolve_name("lorakit.data.jinja_template:JinjaTemplate")(tokenizer, config)
    return PlainTemplate(tokenizer, config)


def template_for_talking(trained: ChatTemplate) -> ChatTemplate | None:
    """The trained one, if that has turns. Else running text with speakers, or the model's own."""
    config, tokenizer = trained.config, trained.tokenizer.pretrained
    if config.takes_messages:
        return trained
    names = (token for token in config.tokens if token not in (tokenizer.bos_token, tokenizer.eos_token))
    if config.format == "text" and (speakers := tuple(filter(None, map(speaker_of, names)))):
        return PlainTemplate(tokenizer, replace(config, format="chat", speakers=speakers), by_lines=True)
    return template_for(tokenizer, replace(config, turns="rendered")) if has_own_template(tokenizer) else None


def without_reasoning(text: str) -> str:
    """What follows a <think> block. Its opening may be in the prompt. If it never ends, nothing does."""
    answer = text.rpartition("</think>")[2].strip()
    return "" if answer.startswith("<think>") else answer


def has_own_template(tokenizer: "PreTrainedTokenizerBase") -> bool:
    return bool(tokenizer.chat_template) and not str(tokenizer.chat_template).startswith(_OURS)


def jinja_for_names(cast: dict[str, str]) -> str:
    return _OURS + assign("cast", cast) + _NAMES_JINJA


def assign(name: str, value: bool | str | dict[str, str]) -> str:
    return f"{{%- set {name} = {literal(value)} -%}}\n"


def literal(value: bool | str | dict[str, str]) -> str:
    """In Jinja. Not by repr, which writes escapes such as \\u200d that llama.cpp's Jinja lacks."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(text)}" for key, text in value.items()) + "}"
    return f"'{value.translate(_ESCAPES)}'" if isinstance(value, str) else str(value)
