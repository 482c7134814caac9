"""Continuing prompts, such that each gets the same text alone as among others."""

import itertools
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TopPLogitsWarper,
)

from lorakit.data.records import Prompt
from lorakit.data.template import Template
from lorakit.errors import UserError
from lorakit.model.embeddings import rows_in_place
from lorakit.model.layers import Replacement, replaced

_BATCH_BYTES = 2**30
"""More rows make each product more efficient, and take more memory."""
_MAX_BEAMS = 64
_SECONDS_OF_SILENCE = 30


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    among: Sequence[int] = ()
    """The only tokens that may be written. Empty allows all."""
    num_beams: int = 1
    """Above 1, a search takes the place of drawing."""
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        rules = {
            "max_new_tokens must be at least 1": self.max_new_tokens >= 1,
            "temperature must be 0 (greedy) or above": 0 <= self.temperature < float("inf"),
            "top_p must be above 0 and at most 1": 0 < self.top_p <= 1,
            f"num_beams must be from 1 to {_MAX_BEAMS}": 1 <= self.num_beams <= _MAX_BEAMS,
            "repetition_penalty must be above 0": 0 < self.repetition_penalty < float("inf"),
            "seed must be at least 0 and below 2**63": 0 <= (self.seed or 0) < 2**63,
        }
        for rule, holds in rules.items():
            if not holds:
                raise UserError(f"{rule}.")


def continue_texts(
    model: Any,
    template: Template,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    notify: Callable[[str], None],
    on_text: Callable[[str], None] | None = None,
) -> list[str]:
    """The continuations alone. `on_text` gets those of a single prompt piece by piece."""

    def decode(prompt: Prompt, ids: Sequence[int]) -> str:
        # The last token may hold only the first bytes of a character.
        return template.decode_continuation(prompt.text, ids).rstrip("\ufffd")

    stream = TextStream(partial(decode, prompts[0]), on_text) if on_text and len(prompts) == 1 else None
    encoded = [prompt.ids for prompt in prompts]
    continuations = continue_ids(model, encoded, sampling, template.stop_ids, notify, stream)
    return [decode(*pair) for pair in zip(prompts, continuations, strict=True)]


def continue_ids(
    model: Any,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    stop_ids: Sequence[int],
    notify: Callable[[str], None],
    stream: "TextStream | None" = None,
) -> list[list[int]]:
    """The new ids of each prompt, up to but without the first of `stop_ids`."""
    limit, room = _position_limit(model), prompt_room(model, sampling)
    if cut := sum(len(prompt) > room for prompt in prompts):
        notify(
            f"The model sees {limit:,} tokens at most, so {cut} of the prompts kept only the last {room:,}."
        )
    prompts = [prompt[-room:] for prompt in prompts]
    budgets = [min(sampling.max_new_tokens, limit - len(prompt)) for prompt in prompts]

    results: dict[int, list[int]] = {}
    last_word = time.monotonic()
    shortest_first = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    for budget, group in itertools.groupby(shortest_first, key=budgets.__getitem__):
        indices = list(group)
        row_bytes = _row_bytes(model, len(prompts[indices[-1]]) + budget) * sampling.num_beams
        rows = max(1, _BATCH_BYTES // row_bytes)
        for batch in (indices[start : start + rows] for start in range(0, len(indices), rows)):
            new = _generate(model, [prompts[index] for index in batch], budget, sampling, stop_ids, stream)
            results.update(zip(batch, new, strict=True))
            if len(results) < len(prompts) and time.monotonic() - last_word >= _SECONDS_OF_SILENCE:
                notify(f"{len(results):,} of {len(prompts):,} prompts are done.")
                last_word = time.monotonic()
    if any(len(results[index]) == budget < sampling.max_new_tokens for index, budget in enumerate(budgets)):
        notify(f"Generation stopped early, at the model's limit of {limit:,} tokens.")
    return [results[index] for index in range(len(prompts))]


def prompt_room(model: Any, sampling: Sampling) -> int:
    """The most tokens of a prompt: what the answer leaves, and at least half of what the model sees."""
    limit = _position_limit(model)
    return max(limit - sampling.max_new_tokens, limit // 2)


def _row_bytes(model: Any, tokens: int) -> int:
    """The attention cache, one layer's activations for the prompt, and a few copies of the scores."""
    config = model.config.get_text_config()
    return 4 * (tokens * config.hidden_size * (2 * config.num_hidden_layers + 12) + 8 * config.vocab_size)


def _position_limit(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


class TextStream:
    """Hands on text as its tokens arrive, but never half a character."""

    def __init__(self, decode: Callable[[Sequence[int]], str], on_text: Callable[[str], None]) -> None:
        self._decode, self._on_text = decode, on_text
        self._sent = 0

    def show(self, ids: Sequence[int], *, finished: bool = False) -> None:
        text = self._decode(ids) if finished else self._decode(ids).rstrip("\ufffd")
        if len(text) > self._sent:
            self._on_text(text[self._sent :])
            self._sent = len(text)


class _Sampler:
    """Draws each row's token from that row's own generator, and leaves it as the only choice."""

    def __init__(self, sampling: Sampling, rows: int) -> None:
        self._temperature, self._nucleus = sampling.temperature, TopPLogitsWarper(sampling.top_p)
        seeds = (secrets.randbits(63) if sampling.seed is None else sampling.seed for _ in range(rows))
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tempered = (scores - scores.amax(-1, keepdim=True)) / max(self._temperature, 1e-6)
        rows = zip(self._nucleus(input_ids, tempered).softmax(-1).cpu(), self._generators, strict=True)
        drawn = torch.stack([torch.multinomial(row, 1, generator=generator) for row, generator in rows])
        return torch.full_like(scores, -torch.inf).scatter_(1, drawn.to(scores.device), 0.0)


class _Penalty(RepetitionPenaltyLogitsProcessor):
    """transformers' own would take the padding for tokens that were said, and so hold back the end token."""

    def __init__(self, penalty: float, mask: list[list[int]], beams: int) -> None:
        super().__init__(float(penalty))
        self._padding = torch.tensor([row.count(0) for row in mask]).repeat_interleave(beams)[:, None]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        is_said = torch.arange(input_ids.shape[1]) >= self._padding
        return super().__call__(input_ids.where(is_said.to(input_ids.device), input_ids[:, -1:]), scores)


def _prompt_once(model: Any, beams: int) -> Replacement:
    """transformers would put a copy of the prompt through the model for each beam."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    plain, calls = base.forward, itertools.count()

    @wraps(plain)
    def forward(**inputs: Any) -> Any:
        cache = next((each for each in inputs.values() if type(each) is DynamicCache), None)
        if next(calls) or cache is None:
            return plain(**inputs)
        of_rows = inputs.keys() & {"input_ids", "attention_mask", "position_ids"}
        outputs = plain(
            **inputs | {name: inputs[name][::beams] for name in of_rows if inputs[name] is not None}
        )
        sources = torch.arange(len(inputs["input_ids"]), device=outputs.logits.device) // beams
        cache.reorder_cache(sources)
        outputs.logits = outputs.logits[sources]
        return outputs

    return base, "forward", forward


def _generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    budget: int,
    sampling: Sampling,
    stop_ids: Sequence[int],
    stream: TextStream | None,
) -> list[list[int]]:
    width, stops, searching = max(map(len, prompts)), set(stop_ids), sampling.num_beams > 1
    ids = [[stop_ids[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]

    def new_ids(row: Tensor) -> list[int]:
        return list(itertools.takewhile(lambda id_: id_ not in stops, row[width:].tolist()))

    def watch(input_ids: Tensor, scores: Tensor) -> Tensor:
        if stream and not searching:
            stream.show(new_ids(input_ids[0]))
        return scores

    # Spelled out, because whatever is left unset is taken from the model's own generation_config.json.
    config = GenerationConfig(
        max_new_tokens=budget,
        do_sample=False,
        num_beams=sampling.num_beams,
        repetition_penalty=1.0,
        use_cache=True,
        eos_token_id=list(stop_ids),
        pad_token_id=stop_ids[0],
    )
    samplers = [_Sampler(sampling, len(prompts))] if sampling.temperature and not searching else []
    penalties = [_Penalty(sampling.repetition_penalty, mask, sampling.num_beams)] * (
        sampling.repetition_penalty != 1
    )
    patches = [
        *getattr(model, "generation_patches", list)(),
        *[_prompt_once(model, sampling.num_beams)] * searching,
    ]
    with rows_in_place(model), replaced(patches):
        output = model.eval().generate(
            input_ids=torch.tensor(ids, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            generation_config=config,
            prefix_allowed_tokens_fn=(lambda *_: list(sampling.among)) if sampling.among else None,
            logits_processor=LogitsProcessorList([watch, *penalties, *samplers]),
        )
    if stream:
        stream.show(new_ids(output[0]), finished=True)
    return [new_ids(row) for row in output]
