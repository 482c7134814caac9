"""Templates turn records into token ids and a loss mask, and prompts into the very same ids.

Text becomes ids nowhere else, so a model is always prompted as it was trained. Chats have their templates in
chat_template.py.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from lorakit.data import jinja, sample_prompts
from lorakit.data.cutting import blocks
from lorakit.data.records import Conversation, Example, Text, texts_of
from lorakit.data.split import Grouped, passage_group, text_group
from lorakit.data.tally import Tally
from lorakit.data.tokenizer import SafeTokenizer, batched

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Turns = Literal["people", "roles", "model"]


@dataclass(frozen=True)
class TemplateConfig:
    """All that decides how text becomes ids, apart from the tokenizer. It is saved with the adapter."""

    format: str = "text"
    tokens: tuple[str, ...] = ()
    """The special tokens that are recognised in the user's text. In a chat's messages, no <name> is."""
    separator: str = "\n"
    """What follows the prompt of a pair."""
    turns: Turns = "people"
    """Of a chat: people or roles under their names, or roles in the model's own chat template."""
    speakers: tuple[str, ...] = ()
    """Of a chat: those who have a token, with the one who is learned most first."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TemplateConfig":
        tuples: dict[str, Any] = {key: tuple(fields[key]) for key in ("tokens", "speakers")}
        return cls(**fields | tuples)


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
        texts = self.tokenizer.encode([record.text for record in records])
        return [example(context=[self.start_id], target=[*ids, self.end_id]) for ids in texts]

    def examples(self, records: Iterable[Any], max_length: int, tally: Tally) -> Iterator[Grouped]:
        """Each example with its group. A group is held out whole or not at all."""
        for batch in batched(records, texts_of):
            self.tokenizer.count_look_alikes([text for record in batch for text in texts_of(record)], tally)
            yield from zip(self.encode(batch), map(text_group, batch), strict=True)

    def encode_prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        """The ids that stood before the learned tokens in training."""
        # In training a space is part of the next word's token, so the model has to supply it.
        return self._started(self.tokenizer.encode([prompt.removesuffix(" ") for prompt in prompts]))

    def decode_continuation(self, prompt: str, ids: Sequence[int]) -> str:
        """The text that generated `ids` add to `prompt`."""
        text = self.tokenizer.decode(ids)
        return text.removeprefix(" ") if prompt.endswith(" ") else text

    def sample_prompt(self, example: Example) -> str:
        """A prompt that could lead to this example, to show the model's progress with."""
        return sample_prompts.opening_words(example["input_ids"], self.tokenizer, self.config.tokens)

    def jinja(self) -> str | None:
        """The same layout as a chat template for other programs, or None to leave the tokenizer's own."""
        return None

    @property
    def starts_with_token(self) -> bool:
        return True

    def _started(self, prompts: list[list[int]]) -> list[list[int]]:
        return [[self.start_id, *ids] if self.starts_with_token or not ids else ids for ids in prompts]


class PairTemplate(Template):
    """`prompt, line break | completion <end>`. Only what follows the bar is learned."""

    takes_messages = True

    def encode(self, records: Sequence[Conversation]) -> list[Example]:
        # The halves are encoded apart, so that no token spans the place where generation starts.
        prompts = self.encode_prompts([record.messages[0].text for record in records])
        completions = self.tokenizer.encode([record.messages[1].text for record in records])
        return [
            example(context=prompt, target=[*completion, self.end_id])
            for prompt, completion in zip(prompts, completions, strict=True)
        ]

    def encode_prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        return self._started(self.tokenizer.encode([prompt + self.config.separator for prompt in prompts]))

    def decode_continuation(self, prompt: str, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    def sample_prompt(self, example: Example) -> str:
        return sample_prompts.context(example, self.tokenizer, self.config.separator)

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
            stream = itertools.chain([[self.start_id]], encode((record.text for record in own), tally))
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
            yield from ([*ids, self.end_id] for ids in self.tokenizer.encode(batch))


def example(context: list[int], target: list[int]) -> Example:
    """The model sees both, and learns to predict the target."""
    input_ids = np.array(context + target, np.int32)
    return Example(input_ids=input_ids, loss_mask=np.arange(len(input_ids)) >= len(context))
