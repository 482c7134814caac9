"""Templates turn records into token ids and a loss mask, and prompts into the very same ids.

Text becomes ids nowhere else, so a model is always prompted as it was trained. A model's own chat template is
in rendered_template.py, and that of a messenger's chats in chat_template.py.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from lorakit.data import jinja, sample_prompts
from lorakit.data.cutting import blocks
from lorakit.data.records import Conversation, Example, Message, Origin, Prompt, Text, texts_of
from lorakit.data.row_template import row_template
from lorakit.data.split import Grouped, passage_group, text_group
from lorakit.data.tally import Tally
from lorakit.data.tokenizer import SafeTokenizer, batched
from lorakit.errors import UserError
from lorakit.recipe import ROW_KEYS, DataSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Turns = Literal["people", "rendered", "roles", "model"]


@dataclass(frozen=True)
class TemplateConfig:
    """All that decides how text becomes ids, apart from the tokenizer. It is saved with the adapter."""

    format: str = "text"
    tokens: tuple[str, ...] = ()
    """The special tokens that are recognised in the user's text. In a chat's messages, no <name> is."""
    separator: str = "\n"
    """What follows the prompt of a pair."""
    turns: Turns = "people"
    """people: under their names. rendered: roles in a chat template."""
    speakers: tuple[str, ...] = ()
    """Of a chat: those who have a token, with the one who is learned most first."""
    system: str | None = None
    """The system prompt of every training example, which a prompt gets unless it has its own."""
    row_keys: dict[str, str] = field(default_factory=dict, hash=False)
    """The recipe's data keys that turn a row into a conversation, such as prompt_template."""

    @property
    def is_cut_anywhere(self) -> bool:
        """Whether an example is any stretch of a longer text, and not a row of its own."""
        return self.format == "text" or (self.format == "chat" and self.turns == "people")

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TemplateConfig":
        tuples: dict[str, Any] = {key: tuple(fields[key]) for key in ("tokens", "speakers")}
        return cls(**fields | tuples)

    def for_data(self, data: DataSection, format_name: str, tokens: tuple[str, ...]) -> "TemplateConfig":
        """What a model that was prompted so far as this says starts from, before new data is read."""
        return TemplateConfig(
            format_name,
            tokens,
            speakers=self.speakers,
            system=self.system if data.system is None else None,
            row_keys={key: getattr(data, key) for key in ROW_KEYS if getattr(data, key) is not None},
        )


class Template:
    """`<start> text <end>`. The start token lets the first word be learned, and the end teaches stopping."""

    takes_messages = False
    """Whether it is prompted with a user's message, and not with text to continue."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", config: TemplateConfig) -> None:
        self.config = config
        self.tokenizer = SafeTokenizer(tokenizer, config.tokens)
        self.start_id, self.end_id = self.tokenizer.start_id, self.tokenizer.end_id
        self.stop_ids = [self.end_id]

    def encode(self, records: Sequence[Any]) -> list[Example]:
        """An example for each record."""
        texts = self._ended([record.text for record in records])
        return [example(context=[self.start_id], target=self._after_start(ids)) for ids in texts]

    def examples(self, records: Iterable[Any], max_length: int, tally: Tally) -> Iterator[Grouped]:
        """Each example with its group. A group is held out whole or not at all."""
        for batch in batched(records, texts_of):
            self.tokenizer.count_look_alikes([text for record in batch for text in texts_of(record)], tally)
            yield from zip(self.encode(batch), map(text_group, batch), strict=True)

    def encode_prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        """The ids that stood before the learned tokens in training."""
        # In training a space is part of the next word's token, so the model has to supply it.
        return self._started(self.tokenizer.encode([prompt.removesuffix(" ") for prompt in prompts]))

    def prompts(self, texts: Sequence[str]) -> list[Prompt]:
        return list(map(Prompt, texts, self.encode_prompts(texts)))

    def decode_continuation(self, prompt: str, ids: Sequence[int]) -> str:
        """The text that generated `ids` add to `prompt`."""
        text = self.tokenizer.decode(ids, continues=bool(prompt))
        return text.removeprefix(" ") if prompt.endswith(" ") else text

    def sample_prompt(self, example: Example) -> Prompt | None:
        """A prompt that could lead to this example, to show the model's progress with."""
        return self.prompts(
            [sample_prompts.opening_words(example["input_ids"], self.tokenizer, self.config.tokens)]
        )[0]

    def jinja(self) -> str | None:
        """The same layout as a chat template for other programs, or None to leave the tokenizer's own."""
        return None

    @property
    def starts_with_token(self) -> bool:
        return True

    def _started(self, prompts: list[list[int]]) -> list[list[int]]:
        return [
            [self.start_id, *self._after_start(ids)] if self.starts_with_token or not ids else ids
            for ids in prompts
        ]

    def _after_start(self, ids: list[int]) -> list[int]:
        """A text that was laid out beforehand spells its own start and end, which must not be doubled."""
        return ids[1:] if len(ids) > 1 and ids[0] == self.start_id else ids

    def _ended(self, texts: list[str]) -> list[list[int]]:
        if (end := self.tokenizer.pretrained.eos_token) in self.config.tokens:
            texts = [
                text.rstrip().removesuffix(end) if text.rstrip().endswith(end) else text for text in texts
            ]
        return [[*ids, self.end_id] for ids in self.tokenizer.encode(texts)]


class AnswerTemplate(Template):
    """For a model that answers questions. A pair is a conversation of two turns."""

    takes_messages = True

    def encode_questions(self, questions: Sequence[Conversation]) -> list[list[int]]:
        """The ids after which the model writes the assistant's next turn."""
        raise NotImplementedError

    def encode_prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        return self.encode_questions([self.question([("user", prompt)]) for prompt in prompts])

    def question(self, said: Sequence[tuple[str, str]]) -> Conversation:
        """What someone typed, by role, with the prompt template and the system prompt of training."""
        source = self.config.row_keys.get("prompt_template")
        filled = row_template("prompt_template", source).around if source else str
        messages = [
            Message(role, filled(text) if role == "user" else text, Origin("", 0)) for role, text in said
        ]
        return Conversation(messages).with_system(self.config.system)

    def asked_in(self, context: str) -> str | None:
        """What the user said last in a decoded prompt. None if it is no whole prompt."""
        raise NotImplementedError

    def sample_prompt(self, example: Example) -> Prompt | None:
        return sample_prompts.last_exchange(example, self).prompt


class PairTemplate(AnswerTemplate):
    """`system, blank line, prompt, line break | completion <end>`. Only what follows the bar is learned."""

    def encode(self, records: Sequence[Conversation]) -> list[Example]:
        if odd := next((record for record in records if not record.is_pair), None):
            raise UserError(
                f"{odd.messages[0].origin}: this is more than a pair, unlike the first row. "
                "Set data.format to chat."
            )
        # The halves are encoded apart, so that no token spans the place where generation starts.
        prompts = self._encode_prompts(texts_of(record)[:-1] for record in records)
        completions = self.tokenizer.encode([record.messages[-1].text for record in records])
        return [
            example(context=prompt, target=[*completion, self.end_id])
            for prompt, completion in zip(prompts, completions, strict=True)
        ]

    def encode_questions(self, questions: Sequence[Conversation]) -> list[list[int]]:
        return self._encode_prompts(map(texts_of, questions))

    def _encode_prompts(self, prompts: Iterable[list[str]]) -> list[list[int]]:
        texts = ["\n\n".join(parts) + self.config.separator for parts in prompts]
        return self._started(self.tokenizer.encode(texts))

    def decode_continuation(self, prompt: str, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    def asked_in(self, context: str) -> str | None:
        start, separator = self.tokenizer.decode([self.start_id]), self.config.separator
        text = context.removeprefix(start).removeprefix(" " if self.starts_with_token else "")
        text = text.removeprefix(f"{self.config.system}\n\n" if self.config.system else "")
        return text.removesuffix(separator) if text.endswith(separator) else None

    def jinja(self) -> str:
        return jinja.for_pairs(self.config.separator, starts=self.starts_with_token)

    @property
    def starts_with_token(self) -> bool:
        return self.tokenizer.expects_start


class RunningTextTemplate(Template):
    """`<start> text <end> text <end> ...` for each source, cut into blocks of max_length."""

    def examples(self, records: Iterable[Text], max_length: int, tally: Tally) -> Iterator[Grouped]:
        sources = itertools.groupby(records, lambda record: (record.origin.source, record.is_stretch))
        for (_, in_stretches), own in sources:
            encode = self._one_text if in_stretches else self._many_texts
            texts = encode((record.text for record in own), tally)
            stream = itertools.chain([[self.start_id, *self._after_start(next(texts))]], texts)
            yield from ((block, passage_group(block)) for block in blocks(stream, max_length))

    @property
    def starts_with_token(self) -> bool:
        return self.tokenizer.expects_start

    def _one_text(self, stretches: Iterable[str], tally: Tally) -> Iterator[list[int]]:
        for batch in batched(self.tokenizer.pieces(stretches, tally)):
            self.tokenizer.count_look_alikes(batch, tally)
            yield from self.tokenizer.encode_pieces(batch)
        yield [self.end_id]

    def _many_texts(self, texts: Iterable[str], tally: Tally) -> Iterator[list[int]]:
        for batch in batched(texts):
            self.tokenizer.count_look_alikes(batch, tally)
            yield from self._ended(batch)


def without_reasoning(text: str) -> str:
    """What follows a <think> block. Its opening may be in the prompt. If it never ends, nothing does."""
    answer = text.rpartition("</think>")[2].strip()
    return "" if answer.startswith("<think>") else answer


def example(context: list[int], target: list[int]) -> Example:
    """The model sees both, and learns to predict the target."""
    input_ids = np.array(context + target, np.int32)
    return Example(input_ids=input_ids, loss_mask=np.arange(len(input_ids)) >= len(context))
