"""What `lorakit eval` measures of a stored model and of its base, with seen rows apart from unseen ones."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import compress
from statistics import fmean

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from lorakit.adapter.open import SavedModel
from lorakit.adapter.trained_on import seen_examples, started_from
from lorakit.console import Progress
from lorakit.data.dataset import Split, TokenizedData
from lorakit.data.records import Example
from lorakit.data.template import ChatTemplate
from lorakit.errors import UserError
from lorakit.inference.confidence import calibration_error
from lorakit.inference.engine import Engine
from lorakit.inference.request import GenerationConfig, Request
from lorakit.inference.task import Task, for_base
from lorakit.model.load import ModelSpec, build_model, choose_speedups, load_for_generation, patch
from lorakit.model.logprobs import Model, Patches
from lorakit.recipe import DpoSection, Quantize
from lorakit.results import Answer, EvalResult, Scores, perplexity
from lorakit.system.allocator import let_go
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
    learned: list[TokenizedData],
    task: Task | None,
    device: torch.device,
    quantize: Quantize,
    with_base: bool | None,
    memorization: bool,
) -> tuple[EvalResult, list[Answer]]:
    """On the data's validation split, or on all of it if it has none. Unasked, the base answers a sample."""
    split, template = data.validation or data.train, data.template
    if memorization and not learned:
        raise UserError("Memorization can only be measured where the model's training data is known.")
    seen = seen_examples(data, learned)
    if seen.all():
        logger.info("All of this data was trained on. The figures say what the model has memorised.")
    elif seen.any():
        logger.info(f"{seen.sum():,} of the {len(seen):,} examples were trained on, and are counted apart.")
    counts = seen if seen.all() else ~seen  # The examples that the main figures are of.
    counted = sampled = np.flatnonzero(counts).tolist()
    if quantize in ("int8", "nf4"):
        logger.info(f"The loss is measured in {quantize} too. Without --quantize, it is exact.")

    def measure(spec: ModelSpec, rows: Sequence[int], who: str) -> tuple[list[Tensor], Model]:
        """The loss, and a model to answer with. One is in memory at a time."""
        patches = _loaded(spec, split, quantize)
        logprobs = _logprobs(patches, data, rows, who)
        if not (task and quantize == "auto"):
            return logprobs, patches.model
        del patches
        let_go()
        return logprobs, load_for_generation(spec)

    # The model.
    logprobs, model = measure(own := saved.spec(device), range(len(split)), "the model")
    answers, groups = task.ask(model) if task else [], set(split.groups[seen].tolist())
    for answer, question in zip(answers, task.questions if task and learned else (), strict=False):
        answer["seen"] = question.group in groups
    places = [n for n, answer in enumerate(answers) if seen.all() or not answer.get("seen")]
    del model

    # Its base. A plain model is its own, and DPO's margin needs every row.
    base, base_logprobs, step = None, list[Tensor](), 2 if split.has_rejected else 1
    try:
        if original := with_base is not False and saved.original_spec(device):
            sampled = for_base(counted, with_base or split.has_rejected or not task)
            base_logprobs, model = measure(original, sampled, "its base")
            if task:
                task.ask_base(model, answers, range(len(answers)) if with_base else for_base(places))
            base = original
            del model
        elif with_base is not False and not saved.manifest:
            base, base_logprobs = own, _of(logprobs, counted, step)
            for answer in answers:
                answer["base_prediction"] = answer["prediction"]
    except UserError as error:
        logger.info(f"The base model is not measured. {error}")

    def targets(rows: Sequence[int]) -> list[Tensor]:
        examples = map(split.dataset.__getitem__, rows)
        return [torch.from_numpy(row["input_ids"][1:][row["loss_mask"][1:]]) for row in examples]

    losses = (-torch.cat(_of(logprobs[::step], counted))).tolist()
    # The end-of-text token is no text.
    texts = (
        template.tokenizer.decode(ids[ids != template.tokenizer.end_id].tolist()) for ids in targets(counted)
    )
    new_tokens = [*(base.new_tokens if base else ()), *(saved.manifest.new_tokens if saved.manifest else ())]

    def perplexity_of(logprobs: list[Tensor], rows: Sequence[int]) -> float:
        known = known_losses(logprobs[::step], targets(rows), new_tokens)
        return perplexity(known.double().sum().item() / max(1, len(known)))

    def own_perplexity(rows: Sequence[int]) -> float:
        return perplexity_of(_of(logprobs, rows, step), rows)

    scores, seen_scores, scored = Scores(), Scores(), [answers[place] for place in places]
    if task:
        scores = task.score(scored)
        seen_scores = scores if seen.all() else task.score([a for a in answers if a.get("seen")])
    if split.has_rejected:
        reference, beta = _reference(saved, data, counted, device, quantize, base_logprobs)
        sides = _of(logprobs, counted, step), base_logprobs
        after, before = (_preferences(side, reference, beta) for side in sides)
        scores = with_preferences(scores, after, before, len(counted))
    outcomes = task.outcomes(scored) if task and task.has_confidence and scored else None
    by_key = task.tallies(scored) if task and "field_f1" in task.metrics else {}

    def copied(spec: ModelSpec | None) -> float | None:
        return (
            copied_share(spec, learned[0].train.dataset, template.end_id) if spec and memorization else None
        )

    return EvalResult(
        **vars(scores),
        loss=fmean(losses),
        perplexity=own_perplexity(counted),
        bits_per_byte=sum(losses) / math.log(2) / max(1, len("".join(texts).encode())),
        base_perplexity=perplexity_of(base_logprobs, sampled) if base else None,
        base_examples=len(sampled) if base else None,
        sample_perplexity=own_perplexity(sampled) if base and sampled != counted else None,
        tokens=len(losses),
        examples=len(counted),
        held_out=not seen.all() if learned else None,
        seen_examples=int(seen.sum()) if learned else None,
        seen_loss=-torch.cat(list(compress(logprobs[::step], seen))).mean().item() if seen.any() else None,
        seen_scores=seen_scores.scores,
        memorization=copied(own),
        base_memorization=copied(base),
        speaker_loss=loss_by_speaker(losses, map(split.dataset.__getitem__, counted), template),
        calibration_error=calibration_error(*outcomes) if outcomes else None,
        f1_by_key={key: tally.f1 for key, tally in by_key.items()},
    ), answers


def _loaded(spec: ModelSpec, split: Split, quantize: Quantize) -> Patches:
    """For the loss, which is exact unless the user names a quantization."""
    let_go()
    quantize = "none" if quantize == "auto" else quantize
    speedups = choose_speedups(spec, parity_sample(split), "fp32", quantize)
    return patch(build_model(spec, quantize=quantize), speedups)


def _logprobs(patches: Patches, data: TokenizedData, rows: Sequence[int], who: str) -> list[Tensor]:
    """Those of each example's learned tokens. Of preference rows: chosen and rejected, in turn."""
    split, logprobs = data.validation or data.train, list[Tensor]()
    collator = collator_for(data.template.tokenizer.pretrained, packs=patches.packs)
    collator = partial(collate_pairs, collator) if split.has_rejected else collator
    order, step = np.argsort(split.lengths[rows], kind="stable"), 1 + split.has_rejected  # For less padding.
    batches = MicroBatchSize(patches.packs).collate((split.dataset[rows[n]] for n in order), collator)
    with Progress(f"Measuring the loss of {who}: sequence", len(rows) * step) as progress:
        for _, batch in logprobs_of(patches, batches):
            logprobs += (tokens.cpu() for tokens in batch)
            progress.update(len(logprobs))
    return _of(logprobs, np.argsort(order), step)


def _of(logprobs: list[Tensor], rows: Iterable[int], step: int = 1) -> list[Tensor]:
    """Of some examples, each of which has `step` sequences."""
    return [logprobs[step * row + side] for row in rows for side in range(step)]


def _reference(
    saved: SavedModel,
    data: TokenizedData,
    rows: Sequence[int],
    device: torch.device,
    quantize: Quantize,
    base: list[Tensor],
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
    if not start:
        return base, beta
    patches = _loaded(start.spec_with(data.template, device), data.validation or data.train, quantize)
    return _logprobs(patches, data, rows, "the reference"), beta


def _preferences(logprobs: list[Tensor], reference: list[Tensor], beta: float) -> dict[str, float]:
    if not logprobs:
        return {}
    against = answer_logprobs(reference) if reference else None
    measures = preference_measures(answer_logprobs(logprobs), against, beta)
    return {name: values.mean().item() for name, values in measures.items()}


def loss_by_speaker(
    losses: Sequence[float], examples: Iterable[Example], template: ChatTemplate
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


def _speakers(examples: Iterable[Example], template: ChatTemplate) -> Iterator[str]:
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
    let_go()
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
