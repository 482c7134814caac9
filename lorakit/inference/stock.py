"""transformers' own `generate`, on a padded batch: for models that cannot be packed."""

import itertools
from collections.abc import Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList

from lorakit.inference.request import Constraint, Request
from lorakit.model.logprobs import Model, Replacement, base_of, replaced


def next_batch(model: Model, waiting: Sequence[Request], memory: int) -> list[Request]:
    """The first request, and those nearest to it in length that search as it does and fit into memory."""
    first, shape = waiting[0], model.config.get_text_config()

    def search(request: Request) -> object:
        return request.budget, request.stop_ids, request.config.num_beams, request.config.length_penalty

    alike = [request for request in waiting if search(request) == search(first)]
    batch, width = list[Request](), 0
    for request in sorted(alike, key=lambda request: abs(len(request.prompt) - len(first.prompt))):
        width = max(width, len(request.prompt))
        # The attention cache, one layer's activations for the prompt, and a few copies of the logits.
        floats = (width + first.budget) * shape.hidden_size * (2 * shape.num_hidden_layers + 12)
        if batch and 4 * (floats + 8 * shape.vocab_size) * first.config.num_beams * (len(batch) + 1) > memory:
            break
        batch.append(request)
    return batch


def generate(model: Model, batch: Sequence[Request]) -> None:
    """Finishes the requests."""
    first, base = batch[0], base_of(model)
    width, beams = max(len(request.prompt) for request in batch), first.config.num_beams
    padding = [[0] * (width - len(request.prompt)) for request in batch]
    ids = [[*pad, *request.prompt] for pad, request in zip(padding, batch, strict=True)]
    mask = [pad + [1] * (width - len(pad)) for pad in padding]

    def choose(input_ids: Tensor, scores: Tensor) -> Tensor:
        """Each request chooses as it does in the engine, and leaves that token as the only one."""
        position, tokens = input_ids.shape[1] - width, []
        for request, logits in zip(batch, scores.float().cpu().numpy(), strict=True):
            if position == len(request.ids) and not request.finish_reason:
                request.choose(logits)
                if request.on_tokens:
                    request.on_tokens(request)
            tokens.append([first.stop_ids[0] if request.finish_reason else request.ids[position]])
        return torch.full_like(scores, -torch.inf).scatter_(
            1, torch.tensor(tokens, device=scores.device), 0.0
        )

    def narrow(input_ids: Tensor, scores: Tensor) -> Tensor:
        """Each beam's scores under its request's penalties and constraint."""
        narrowed = torch.full(scores.shape, -torch.inf)
        for row, (written, logits) in enumerate(
            zip(input_ids[:, width:].tolist(), scores.cpu(), strict=True)
        ):
            request = batch[row // beams]
            constraint = request.constraint and _after(request.constraint, written, request.stop_ids)
            if constraint or not request.constraint:
                tokens, own = request.candidates(logits.numpy(), written, constraint)
                narrowed.numpy()[row, tokens] = own
        return narrowed.to(scores.device)

    search = {"num_beams": beams, "length_penalty": first.config.length_penalty} if beams > 1 else {}
    settings = GenerationConfig(
        max_new_tokens=first.budget,
        use_cache=True,
        eos_token_id=list(first.stop_ids),
        pad_token_id=first.stop_ids[0],
        **search,
    )
    # Whatever is left unset would be taken from the base's generation_config.json.
    patches: list[Replacement] = [(owner, "generation_config", settings) for owner in {model, base}]
    with replaced([*patches, _prompt_once(base, beams)] if beams > 1 else patches):
        output = model.generate(
            input_ids=torch.tensor(ids, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            generation_config=settings,
            logits_processor=LogitsProcessorList([narrow if beams > 1 else choose]),
        )
    for request, row in zip(batch, output[:, width:].tolist(), strict=True):
        if not request.finish_reason:
            answer = list(itertools.takewhile(lambda token: token not in first.stop_ids, row))
            request.finish_with(answer, request.constraint and _after(request.constraint, answer, ()))


def _after(start: Constraint, written: Sequence[int], stop_ids: Sequence[int]) -> Constraint | None:
    """None for a beam that has ended, or that only fills a place because few tokens were allowed."""
    constraint = start.copy()
    for token in written:
        if token in stop_ids or token not in constraint.allowed():
            return None
        constraint.push(token)
    return constraint


def _prompt_once(base: Any, beams: int) -> Replacement:
    """transformers would put a copy of the prompt through the model for each beam."""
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
