"""The private values that weights were trained on, and whether the model gives them away.

They are found in the run's own tokens, so each is asked for with the very ids that led up to it in training.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lorakit.data.dataset import Split, TokenizedData
from lorakit.data.records import Example, sides
from lorakit.data.template import Template
from lorakit.data.tokenizer import SafeTokenizer
from lorakit.inference.generate import GenerationConfig, generate
from lorakit.privacy.scrub import PLACEHOLDERS, Scrubber, Span, comparable

KINDS = {"phone": "phone number", "email": "e-mail address", "card": "card number", "word": "private word"}
CONTEXTS_PER_VALUE = 8
SPARE_TOKENS = 8
"""The model may put a few words before the value."""
_LONGEST_VALUE_TOKENS = 64


@dataclass
class PrivateValue:
    """Never saved or shown: as text, it says only what it is and where it stands."""

    kind: str
    value: str = field(repr=False)
    place: str
    prompts: set[tuple[int, ...]] = field(default_factory=set, repr=False)
    """What led up to it, wherever it was learned."""

    def __str__(self) -> str:
        return f"the {KINDS[self.kind]} from {self.place}"

    def is_in(self, text: str) -> bool:
        if self.kind == "word":
            return any(kind == "word" for _, _, kind in Scrubber([self.value]).find(text))
        return comparable(self.kind, self.value) in comparable(self.kind, text)


def private_values(data: TokenizedData, words: Sequence[str], template: Template) -> list[PrivateValue]:
    """Those in the training split. `template` is that of the model to be asked."""
    tokenizer, finder = data.template.tokenizer, Scrubber(words)
    # A mix has given its parts' added tokens new ids.
    new_ids = {
        id_: template.tokenizer.added_ids.get(token, id_) for token, id_ in tokenizer.added_ids.items()
    }
    values: dict[str, PrivateValue] = {}
    for number, example in _sequences(data.train, finder, tokenizer):
        ids = example["input_ids"].tolist()
        text, places = tokenizer.decode(ids), dict[str, list[slice]]()
        for span in sorted(finder.find(text)):
            kind, written = span[2], text[span[0] : span[1]]
            key = comparable(kind, written)
            value = values.setdefault(key, PrivateValue(kind, written, f"training example {number}"))
            if len(value.prompts) == CONTEXTS_PER_VALUE:
                continue
            tokens, earlier = _tokens_of(span, ids, tokenizer), places.setdefault(key, [])
            if example["loss_mask"][tokens].any():
                # To repeat what stands in the prompt gives nothing away, so there it is blanked out.
                prompt = ids[: max(1, tokens.start)]
                for place in reversed(earlier):
                    prompt[place] = tokenizer.encode([f" {PLACEHOLDERS[kind]}"])[0]
                value.prompts.add(tuple(new_ids.get(id_, id_) for id_ in prompt))
            earlier.append(tokens)
    return list(values.values())


def drawn_out(model: Any, template: Template, values: Sequence[PrivateValue]) -> list[PrivateValue]:
    """The values that the model writes, greedily, when it is given what led up to them."""
    tokenizer = template.tokenizer
    longest = max(map(len, tokenizer.encode([value.value for value in values])))
    attempts = [(value, prompt) for value in values for prompt in sorted(value.prompts)]
    prompts, config = [prompt for _, prompt in attempts], GenerationConfig(longest + SPARE_TOKENS)
    answers = map(tokenizer.decode, generate(model, prompts, config, template.stop_ids, quiet=True))
    hits = [value for (value, _), answer in zip(attempts, answers, strict=True) if value.is_in(answer)]
    return list({id(value): value for value in hits}.values())


def _sequences(split: Split, finder: Scrubber, tokenizer: SafeTokenizer) -> Iterator[tuple[int, Example]]:
    """Each example with its number. Where a text was cut, a value may begin in one and end in the next."""
    previous = None
    for number, example in enumerate(split.dataset, 1):
        yield from ((number, side) for side in sides(example))
        if previous and previous["input_ids"][-1] == example["input_ids"][0] != tokenizer.end_id:
            ids, mask = (
                np.concatenate([previous[key], example[key][1:_LONGEST_VALUE_TOKENS]])
                for key in ("input_ids", "loss_mask")
            )
            if any(finder.find(tokenizer.decode(ids[-2 * _LONGEST_VALUE_TOKENS :]))):
                yield number - 1, Example(input_ids=ids, loss_mask=mask)
        previous = example


def _tokens_of(span: Span, ids: list[int], tokenizer: SafeTokenizer) -> slice:
    """Those that spell some characters of the decoded ids."""
    first, last = (
        bisect.bisect_right(range(len(ids)), character, key=lambda n: len(tokenizer.decode(ids[: n + 1])))
        for character in (span[0], span[1] - 1)
    )
    return slice(first, last + 1)
