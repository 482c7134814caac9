"""Generating from a batch of prompts, such that each gets the same text alone as among others."""

import itertools
import logging
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import DynamicCache, LogitsProcessorList, TopPLogitsWarper

from lorakit.console import Progress
from lorakit.data.records import Prompt
from lorakit.data.template import ChatTemplate
from lorakit.errors import UserError
from lorakit.model.embeddings import rows_in_place
from lorakit.model.logprobs import Replacement, replaced

logger = logging.getLogger(__name__)

_BATCH_BYTES = 2**30
"""More rows make each matmul more efficient, and take more memory."""
_MAX_BEAMS = 64
_SECONDS_OF_SILENCE = 3


@dataclass(frozen=True)
class GenerationConfig:
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    allowed_ids: Sequence[int] = ()
    """The only tokens that may be written. Empty allows all."""
    num_beams: int = 1
    """Above 1, beam search takes the place of sampling."""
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


def generate_texts(
    model: Any,
    template: ChatTemplate,
    prompts: Sequence[Prompt],
    config: GenerationConfig,
    on_text: Callable[[str], None] | None = None,
    *,
    quiet: bool = False,
) -> list[str]:
    """The continuations alone. `on_text` gets those of a single prompt piece by piece."""

    def decode(prompt: Prompt, ids: Sequence[int]) -> str:
        # The last token may hold only the first bytes of a character.
        return template.decode_continuation(prompt.text, ids).rstrip("\ufffd")

    stream = TextStream(partial(decode, prompts[0]), on_text) if on_text and len(prompts) == 1 else None
    encoded = [prompt.ids for prompt in prompts]
    continuations = generate(model, encoded, config, template.stop_ids, stream, quiet=quiet)
    return [decode(*pair) for pair in zip(prompts, continuations, strict=True)]


def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    config: GenerationConfig,
    stop_ids: Sequence[int],
    stream: "TextStream | None" = None,
    *,
    quiet: bool = False,
) -> list[list[int]]:
    """The new ids of each prompt, up to but without the first of `stop_ids`."""
    limit, room = _position_limit(model), prompt_room(model, config)
    cut = sum(len(prompt) > room for prompt in prompts)
    if cut and not quiet:
        logger.info(
            f"The model sees {limit:,} tokens at most, so {cut} of the prompts kept only the last {room:,}."
        )
    prompts = [prompt[-room:] for prompt in prompts]
    budgets = [min(config.max_new_tokens, limit - len(prompt)) for prompt in prompts]

    new_ids: dict[int, list[int]] = {}
    batches = list(_batches(model, list(map(len, prompts)), budgets, config.num_beams))
    is_short = quiet or len(batches) == 1
    with Progress(
        "Answering: prompt", len(prompts), delay=math.inf if is_short else _SECONDS_OF_SILENCE
    ) as bar:
        for batch in batches:
            rows = _generate_batch(
                model, [prompts[i] for i in batch], budgets[batch[0]], config, stop_ids, stream
            )
            new_ids.update(zip(batch, rows, strict=True))
            bar.update(len(new_ids))
    hit_limit = any(len(new_ids[i]) == budget < config.max_new_tokens for i, budget in enumerate(budgets))
    if hit_limit and not quiet:
        logger.info(f"Generation stopped early, at the model's limit of {limit:,} tokens.")
    return [new_ids[i] for i in range(len(prompts))]


def prompt_room(model: Any, config: GenerationConfig) -> int:
    """The most tokens of a prompt: what the answer leaves, and at least half of what the model sees."""
    limit = _position_limit(model)
    return max(limit - config.max_new_tokens, limit // 2)


def _batches(model: Any, lengths: list[int], budgets: list[int], beams: int) -> Iterator[list[int]]:
    """The indices of prompts that are of like length, may write as many tokens, and fit into memory."""
    shape = model.config.get_text_config()
    shortest_first = sorted(range(len(lengths)), key=lengths.__getitem__)
    for budget, group in itertools.groupby(shortest_first, key=budgets.__getitem__):
        indices = list(group)
        tokens = lengths[indices[-1]] + budget
        # The attention cache, one layer's activations for the prompt, and a few copies of the logits.
        floats = tokens * shape.hidden_size * (2 * shape.num_hidden_layers + 12) + 8 * shape.vocab_size
        rows = max(1, _BATCH_BYTES // (4 * floats * beams))
        for start in range(0, len(indices), rows):
            yield indices[start : start + rows]


def _position_limit(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


class TextStream:
    """Hands on text as its tokens arrive, but never half a character."""

    def __init__(self, decode: Callable[[Sequence[int]], str], on_text: Callable[[str], None]) -> None:
        self._decode, self._on_text = decode, on_text
        self.shown = ""

    def show(self, ids: Sequence[int]) -> None:
        text = self._decode(ids).rstrip("\ufffd")
        if new := text[len(self.shown) :]:
            self._on_text(new)
            self.shown = text


class _Sampler:
    """Draws each row's token from that row's own generator, and leaves it as the only choice."""

    def __init__(self, config: GenerationConfig, rows: int) -> None:
        self._temperature, self._nucleus = config.temperature, TopPLogitsWarper(config.top_p)
        seeds = (secrets.randbits(63) if config.seed is None else config.seed for _ in range(rows))
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tempered = (scores - scores.amax(-1, keepdim=True)) / max(self._temperature, 1e-6)
        rows = zip(self._nucleus(input_ids, tempered).softmax(-1).cpu(), self._generators, strict=True)
        drawn = torch.stack([torch.multinomial(row, 1, generator=generator) for row, generator in rows])
        return torch.full_like(scores, -torch.inf).scatter_(1, drawn.to(scores.device), 0.0)


def _prompt_once(model: Any, beams: int) -> Replacement:
    """transformers would put a copy of the prompt through the model for each beam."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    plain, calls = base.forward, itertools.count()

    @wraps(plain)
    def forward(**inputs: Any) -> Any:
        cache = next((value for value in inputs.values() if type(value) is DynamicCache), None)
        if next(calls) or cache is None:
            return plain(**inputs)
        batched = inputs.keys() & {"input_ids", "attention_mask", "position_ids"}
        outputs = plain(
            **inputs | {name: inputs[name][::beams] for name in batched if inputs[name] is not None}
        )
        sources = torch.arange(len(inputs["input_ids"]), device=outputs.logits.device) // beams
        cache.reorder_cache(sources)
        outputs.logits = outputs.logits[sources]
        return outputs

    return base, "forward", forward


def _generate_batch(
    model: Any,
    prompts: Sequence[Sequence[int]],
    budget: int,
    config: GenerationConfig,
    stop_ids: Sequence[int],
    stream: TextStream | None,
) -> list[list[int]]:
    width, stops, searching = max(map(len, prompts)), set(stop_ids), config.num_beams > 1
    # Padded with a token of its own, so that the repetition penalty finds nothing new there.
    ids = [[prompt[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]

    def new_ids(row: Tensor) -> list[int]:
        return list(itertools.takewhile(lambda id_: id_ not in stops, row[width:].tolist()))

    def watch(input_ids: Tensor, scores: Tensor) -> Tensor:
        if stream and not searching:
            stream.show(new_ids(input_ids[0]))
        return scores

    # Spelled out, because whatever is left unset is taken from the model's own generation_config.json.
    settings = transformers.GenerationConfig(
        max_new_tokens=budget,
        do_sample=False,
        num_beams=config.num_beams,
        repetition_penalty=float(config.repetition_penalty),
        use_cache=True,
        eos_token_id=list(stop_ids),
        pad_token_id=stop_ids[0],
    )
    processors = LogitsProcessorList([watch])
    if config.temperature and not searching:
        processors.append(_Sampler(config, len(prompts)))
    patches = list(getattr(model, "generation_patches", list)())
    if searching:
        patches.append(_prompt_once(model, config.num_beams))
    with rows_in_place(model), replaced(patches):
        output = model.eval().generate(
            input_ids=torch.tensor(ids, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            generation_config=settings,
            prefix_allowed_tokens_fn=(lambda *_: list(config.allowed_ids)) if config.allowed_ids else None,
            logits_processor=processors,
        )
    if stream:
        stream.show(new_ids(output[0]))
    return [new_ids(row) for row in output]
