"""What `lorakit eval` measures of a stored model and of its base, with seen rows apart from unseen ones."""

import gc
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress
from statistics import fmean

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from lorakit.adapter.open import SavedModel
from lorakit.adapter.trained_on import earlier_data, started_from
from lorakit.console import Progress
from lorakit.data.dataset import TokenizedData
from lorakit.data.records import Example
from lorakit.data.template import ChatTemplate
from lorakit.errors import UserError
from lorakit.inference.engine import Engine
from lorakit.inference.request import GenerationConfig, Request
from lorakit.inference.task import Task
from lorakit.model.load import ModelSpec, build_model, choose_speedups, patch
from lorakit.recipe import DpoSection, Quantize
from lorakit.results import Answer, EvalResult, Scores, perplexity
from lorakit.training.collator import MicroBatchSize, collator_for, parity_sample
from lorakit.training.dpo import answer_logprobs, collate_pairs, preference_measures, with_preferences
from lorakit.training.objectives import known_losses, logprobs_of

logger = logging.getLogger(__name__)

OTHERS = "(others)"
SPAN = 8
"""So many tokens in a row, about six words, count as copied. Shorter runs recur in any text."""
PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 32, 4, 48


def evaluate(
    saved: SavedModel,
    data: TokenizedData,
    task: Task | None,
    device: torch.device,
    quantize: Quantize,
    memorization: bool,
) -> tuple[EvalResult, list[Answer]]:
    """On the data's validation split, or on all of it if it has none."""
    split, template, learned = data.validation or data.train, data.template, earlier_data(saved)
    if memorization and not learned:
        raise UserError("Memorization can only be measured where the model's training data is known.")
    seen = _seen(data, learned)
    counts = seen if seen.all() else ~seen  # The examples that the main figures are of.

    # The loss.
    logprobs = _logprobs(own := saved.spec(device), data, "the model")
    base, base_logprobs = (None, []) if saved.manifest else (own, logprobs)  # A plain model is its own base.
    try:
        if original := saved.original_spec(device):
            base, base_logprobs = original, _logprobs(original, data, "its base")
    except UserError as error:
        logger.info(f"The base model is not measured. {error}")
    step, examples = 2 if split.has_rejected else 1, list(compress(split.dataset, counts))
    targets = [torch.from_numpy(row["input_ids"][1:][row["loss_mask"][1:]]) for row in examples]
    losses = (-torch.cat(list(compress(logprobs[::step], counts)))).tolist()
    # The end-of-text token is no text.
    texts = (template.tokenizer.decode(ids[ids != template.tokenizer.end_id].tolist()) for ids in targets)
    new_tokens = [*base.new_tokens, *(saved.manifest.new_tokens if saved.manifest else ())] if base else []

    def perplexity_of(logprobs: list[Tensor]) -> float:
        known = known_losses(list(compress(logprobs[::step], counts)), targets, new_tokens)
        return perplexity(known.double().sum().item() / max(1, len(known)))

    # The answers.
    answers, scores, seen_scores = [], Scores(), Scores()
    if task:
        answers, groups = task.answers(own, base, quantize), set(split.groups[seen].tolist())
        for answer, question in zip(answers, task.questions if learned else (), strict=False):
            answer["seen"] = question.group in groups
        seen_scores = task.score([answer for answer in answers if answer.get("seen")])
        scores = seen_scores if seen.all() else task.score([a for a in answers if not a.get("seen")])
    if split.has_rejected:
        reference, beta = _reference(saved, data, device, base_logprobs)
        after, before = (_preferences(side, reference, beta, counts) for side in (logprobs, base_logprobs))
        scores = with_preferences(scores, after, before, len(examples))

    def copied(spec: ModelSpec | None) -> float | None:
        return (
            copied_share(spec, learned[0].train.dataset, template.end_id) if spec and memorization else None
        )

    return EvalResult(
        **vars(scores),
        loss=fmean(losses),
        perplexity=perplexity_of(logprobs),
        bits_per_byte=sum(losses) / math.log(2) / max(1, len("".join(texts).encode())),
        base_perplexity=perplexity_of(base_logprobs) if base else None,
        tokens=len(losses),
        examples=len(examples),
        held_out=not seen.all() if learned else None,
        seen_examples=int(seen.sum()) if learned else None,
        seen_loss=-torch.cat(list(compress(logprobs[::step], seen))).mean().item() if seen.any() else None,
        seen_scores=seen_scores.scores,
        memorization=copied(own),
        base_memorization=copied(base),
        speaker_loss=loss_by_speaker(losses, examples, template),
    ), answers


def _seen(data: TokenizedData, learned: list[TokenizedData]) -> NDArray[np.bool_]:
    """The examples that the model was trained on."""
    split, by_passage = data.validation or data.train, data.template.config.is_cut_anywhere
    seen = split.found_in((earlier.train for earlier in learned), by_passage=by_passage)
    files = {file for earlier in learned for file in earlier.summary.sources[:1]}
    if not (seen.any() or data.validation) and files & {*data.summary.sources}:
        seen = ~seen  # The very file of training, with its prompts laid out otherwise.
    if seen.all():
        logger.info("All of this data was trained on. The figures say what the model has memorised.")
    elif seen.any():
        logger.info(f"{seen.sum():,} of the {len(seen):,} examples were trained on, and are counted apart.")
    return seen


def _logprobs(spec: ModelSpec, data: TokenizedData, who: str) -> list[Tensor]:
    """Those of each example's learned tokens. Of preference rows: chosen and rejected, in turn."""
    gc.collect()  # One model in memory at a time.
    split, logprobs = data.validation or data.train, list[Tensor]()
    speedups = choose_speedups(spec, parity_sample(split), "fp32")
    patches = patch(build_model(spec), speedups)
    collator = collator_for(data.template.tokenizer.pretrained, packs=patches.packs)
    collator = partial(collate_pairs, collator) if split.has_rejected else collator
    batches = MicroBatchSize(patches.packs).collate(split.dataset, collator)
    with Progress(
        f"Measuring the loss of {who}: sequence", len(split) * (1 + split.has_rejected)
    ) as progress:
        for _, batch in logprobs_of(patches, batches):
            logprobs += (tokens.cpu() for tokens in batch)
            progress.update(len(logprobs))
    return logprobs


def _reference(
    saved: SavedModel, data: TokenizedData, device: torch.device, base: list[Tensor]
) -> tuple[list[Tensor], float]:
    """The log-probabilities of the model that DPO began with, or else the base's. And DPO's beta."""
    record = saved.manifest
    beta = (record.section("dpo") if record else {}).get("beta", DpoSection.beta)
    if not (record and record.section("train").get("objective") == "dpo"):
        return base, beta
    try:
        start = started_from(record, saved.source.trust_remote_code)
    except UserError as error:
        logger.info(f"{error} So there is no reference to measure DPO's margin from.")
        return [], beta
    return _logprobs(start.spec_with(data.template, device), data, "the reference") if start else base, beta


def _preferences(
    logprobs: list[Tensor], reference: list[Tensor], beta: float, counts: NDArray[np.bool_]
) -> dict[str, float]:
    if not logprobs:
        return {}
    against = answer_logprobs(reference) if reference else None
    measures = preference_measures(answer_logprobs(logprobs), against, beta)
    return {name: values[torch.from_numpy(counts)].mean().item() for name, values in measures.items()}


def loss_by_speaker(
    losses: Sequence[float], examples: Sequence[Example], template: ChatTemplate
) -> dict[str, float] | None:
    """From each learned token's loss to each speaker's mean. Those without a token count as one."""
    if template.config.format != "chat":
        return None
    if not template.config.has_people:
        return {"assistant": fmean(losses)}
    by_speaker = defaultdict(list)
    for loss, speaker in zip(losses, _speakers(examples, template), strict=True):
        by_speaker[speaker].append(loss)
    return {name: fmean(own) for name, own in sorted(by_speaker.items(), key=lambda item: -len(item[1]))}


def _speakers(examples: Sequence[Example], template: ChatTemplate) -> Iterator[str]:
    """Who wrote each learned token. A long message goes on in the next example."""
    names = {id_: name for name, id_ in template.speaker_ids.items()}
    speaker = OTHERS
    for example in examples:
        before = None
        for id_, learned in zip(example["input_ids"].tolist(), example["loss_mask"].tolist(), strict=True):
            if id_ in names or before in (template.start_id, template.end_id):
                speaker = names.get(id_, OTHERS)
            if learned and before is not None:
                yield speaker
            before = id_


def copied_share(spec: ModelSpec, train: Sequence[Example], end_id: int) -> float:
    """Starts the model on the openings of training examples, and looks its greedy text up in all of them."""
    picked = np.random.default_rng(0).choice(len(train), min(PROMPTS, len(train)), replace=False)
    prompts = [_opening(train[int(index)]) for index in picked]
    gc.collect()
    requests = (Request(prompt, GenerationConfig(NEW_TOKENS), [end_id]) for prompt in prompts)
    continuations = [request.ids for request in Engine(build_model(spec)).run(requests)]
    # The end of the prompt counts towards a span, so that a short answer can be a copy too.
    texts = [[*prompt[1 - SPAN :], *new] for prompt, new in zip(prompts, continuations, strict=True)]
    written = {span for text in texts for span in _spans(np.array(text))}
    found = {span for example in train for span in written.intersection(_spans(example["input_ids"]))}

    copied = 0
    for text, new in zip(texts, continuations, strict=True):
        starts = [start for start, span in enumerate(_spans(np.array(text))) if span in found]
        covered = {position for start in starts for position in range(start, start + SPAN)}
        copied += sum(position >= len(text) - len(new) for position in covered)
    return copied / max(1, sum(map(len, continuations)))


def _opening(example: Example) -> list[int]:
    """A pair's prompt, or else the first few tokens."""
    given = 1 + int(np.argmax(example["loss_mask"][1:]))
    ids = example["input_ids"]
    return ids[: given if given > 1 else min(PROMPT_TOKENS + 1, len(ids) - 1)].tolist()


def _spans(ids: NDArray[np.integer]) -> list[bytes]:
    if len(ids) < SPAN:
        return []
    windows = np.ascontiguousarray(sliding_window_view(ids.astype(np.int32), SPAN))
    return windows.view(f"V{4 * SPAN}").ravel().tolist()
