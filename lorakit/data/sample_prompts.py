"""Prompts from the data, with which to compare the model before and after training."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorakit.data.records import Example, Prompt
from lorakit.data.tokenizer import SafeTokenizer

if TYPE_CHECKING:
    from lorakit.data.dataset import Split
    from lorakit.data.template import AnswerTemplate

CANDIDATES = 50
SHORT_CHARACTERS = 200
OPENING_WORDS = 5


class Exchange(NamedTuple):
    prompt: Prompt | None
    """None for a later piece of an answer that was cut."""
    answer: str
    is_whole: bool


def choose_prompts(splits: Sequence["Split"], prompt_of: Callable[[Example], Prompt | None]) -> list[Prompt]:
    """Four different prompts from across the first split that has any, and short ones if there are such."""
    for split in splits:
        prompts = {each.text: each for each in map(prompt_of, _spread(split)) if each}
        if usable := [text for text in prompts if text.strip() and "\ufffd" not in text]:
            short = [text for text in usable if len(text) <= SHORT_CHARACTERS]
            if len(short) < 2:
                return [prompts[text] for text in sorted(usable, key=len)[:2]]
            chosen = dict.fromkeys(short[len(short) * quarter // 4] for quarter in (0, 2, 1, 3))
            return [prompts[text] for text in chosen]
    return []


def expected_answers(split: "Split", template: "AnswerTemplate") -> dict[str, str]:
    """By prompt, for all that `choose_prompts` chooses among."""
    exchanges = (last_exchange(example, template) for example in _spread(split))
    return {each.prompt.text: each.answer + " …" * (not each.is_whole) for each in exchanges if each.prompt}


def last_exchange(example: Example, template: "AnswerTemplate") -> Exchange:
    """An example's last answer, and the very ids that led to it."""
    ids = example["input_ids"].tolist()
    *_, start, end = np.flatnonzero(np.diff(example["loss_mask"], prepend=False, append=False))
    asked, is_whole = (
        template.asked_in(template.tokenizer.decode(ids[:start])),
        ids[end - 1] in template.stop_ids,
    )
    answer = template.decode_continuation("", ids[start : end - is_whole])
    return Exchange(None if asked is None else Prompt(asked, ids[:start]), answer, is_whole)


def opening_words(ids: NDArray[np.integer], tokenizer: SafeTokenizer, tokens: Sequence[str]) -> str:
    lines = [line for line in _text(ids, tokenizer).split("\n") if line.strip()] or [""]
    starts_mid_line = len(lines) > 1 and ids[0] != tokenizer.start_id
    words = (max(lines[1:], key=len) if starts_mid_line else lines[0]).strip().split(" ")
    count = min(OPENING_WORDS, max(1, len(words) // 2))
    while count < len(words) and _ends_inside(" ".join(words[:count]), tokens):
        count += 1
    return " ".join(words[:count]) if len(words) > 1 else words[0][:20]


def _spread(split: "Split") -> Iterator[Example]:
    return (split.dataset[index] for index in range(0, len(split), max(1, len(split) // CANDIDATES)))


def _text(ids: NDArray[np.integer], tokenizer: SafeTokenizer) -> str:
    return tokenizer.decode(ids[(ids != tokenizer.start_id) & (ids != tokenizer.end_id)])


def _ends_inside(text: str, tokens: Sequence[str]) -> bool:
    """Whether the text breaks off in an added token with a space, such as <Lady Capulet>."""
    return any(
        text.endswith(token[:i]) for token in tokens for i, char in enumerate(token) if i and char == " "
    )
