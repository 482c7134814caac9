"""What `lorakit eval` measures of a stored model and of its base, with seen rows apart from unseen ones."""

import gc
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from lorakit.adapter.open import SavedModel
from lorakit.adapter.trained_on import started_from
from lorakit.console import Progress, counted
from lorakit.data.dataset import Split, TokenizedData
from lorakit.data.records import Example
from lorakit.data.template import ChatTemplate
from lorakit.errors import UserError
from lorakit.inference.generate import GenerationConfig, generate
from lorakit.model.load import ModelSpec, build_model, choose_speedups, load_for_generation, patch
from lorakit.recipe import DpoSection, Quantize
from lorakit.results import Answer, EvalResult, Scores, perplexity
from lorakit.training.collator import MicroBatchSize, collator_for, parity_sample
from lorakit.training.dpo import PairCollator, answer_logprobs, preference_measures, with_preferences
from lorakit.training.evaluate import Task, known_losses, logprobs_of

logger = logging.getLogger(__name__)

OTHERS = "(others)"
SPAN = 8
"""So many tokens in a row, about six words, count as copied. Shorter runs recur in any text."""
PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 32, 4, 48


@dataclass(frozen=True)
class Outputs:
    """What one model makes of the data."""

    chosen: list[Tensor]
    """The log-probabilities of each example's learned tokens."""
    pairs: Tensor | None
    """Of preference rows: those of the chosen and the rejected answer, each summed."""
    texts: list[str]
    copied: float | None


@dataclass(frozen=True)
class Evaluation:
    split: Split
    template: ChatTemplate
    sources: list[str]
    """The hashes of the split's files, if the user named them."""
    task: Task | None
    learned: list[TokenizedData]
    """What the model is known to have been trained on."""
    quantize: Quantize
    memorization: bool

    def run(self, saved: SavedModel, device: torch.device) -> tuple[EvalResult, list[Answer]]:
        seen, counts = self._seen()
        own = self._outputs(saved.spec(device), saved.name)
        base = None if saved.manifest else own  # A model that lorakit knows nothing about is its own base.
        new_tokens: list[int] = []
        try:
            if spec := saved.original_spec(device):
                base, new_tokens = (
                    self._outputs(spec, "the base model"),
                    [*spec.new_tokens, *(saved.manifest.new_tokens if saved.manifest else ())],
                )
        except UserError as error:
            logger.info(f"The base model was not measured. {error}")

        answers = self.task.answers(own.texts, base and base.texts) if self.task else []
        if self.task and self.learned:
            seen_groups = set(self.split.groups[seen].tolist())
            for answer, question in zip(answers, self.task.questions, strict=True):
                answer["seen"] = question.group in seen_groups
        known = [answer for answer in answers if answer.get("seen")]
        new = [answer for answer in answers if not answer.get("seen")]
        scores = self.task.score(known if seen.all() else new) if self.task else Scores()
        if own.pairs is not None:
            scores = self._with_preferences(scores, saved, device, own, base, torch.from_numpy(counts))

        examples = list(compress(self.split.dataset, counts))
        targets = [torch.from_numpy(row["input_ids"][1:][row["loss_mask"][1:]]) for row in examples]
        losses = (-torch.cat(list(compress(own.chosen, counts)))).tolist()
        tokenizer = self.template.tokenizer
        # The end-of-text token is no text.
        text_bytes = sum(
            len(tokenizer.decode(ids[ids != tokenizer.end_id].tolist()).encode()) for ids in targets
        )

        def perplexity_of(outputs: Outputs) -> float:
            known = known_losses(list(compress(outputs.chosen, counts)), targets, new_tokens)
            return perplexity(known.double().sum().item() / max(1, len(known)))

        return EvalResult(
            **vars(scores),
            loss=fmean(losses),
            perplexity=perplexity_of(own),
            bits_per_byte=sum(losses) / math.log(2) / max(1, text_bytes),
            base_perplexity=base and perplexity_of(base),
            tokens=len(losses),
            examples=len(examples),
            held_out=not seen.all() if self.learned else None,
            seen_examples=int(seen.sum()) if self.learned else None,
            seen_loss=-torch.cat(list(compress(own.chosen, seen))).mean().item() if seen.any() else None,
            seen_scores=self.task.score(known).scores if self.task else {},
            memorization=own.copied,
            base_memorization=base and base.copied,
            speaker_loss=loss_by_speaker(losses, examples, self.template),
        ), answers

    def _seen(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """The examples that the model was trained on, and those that count for the main figures."""
        by_passage = self.template.config.is_cut_anywhere
        seen = self.split.found_in((data.train for data in self.learned), by_passage=by_passage)
        if not seen.any() and any({*data.summary.sources[:1]} & {*self.sources} for data in self.learned):
            seen = ~seen  # The very file of training, with its prompts laid out otherwise.
        if seen.all():
            logger.info("All of this data was trained on. The figures say what the model has memorised.")
            return seen, seen
        if seen.any():
            logger.info(
                f"{seen.sum():,} of the {counted(len(seen), 'example')} were trained on. They have figures "
                f"of their own, and the main ones are of the other {len(seen) - seen.sum():,}."
            )
        return seen, ~seen

    def _outputs(self, spec: ModelSpec, who: str, *, loss_only: bool = False) -> Outputs:
        split, task, texts = self.split, None if loss_only else self.task, []
        if task and self.quantize != "none":
            texts = task.answer(load_for_generation(spec, self.quantize), who)
            gc.collect()  # One model in memory at a time.
        speedups = choose_speedups(spec, parity_sample(split), "fp32")
        model = build_model(spec)
        if task and self.quantize == "none":
            texts = task.answer(model, who)
        copied = None
        if self.memorization and not loss_only:
            copied = copied_share(model, self.learned[0].train.dataset, self.template.end_id)

        patches, sides = patch(model, speedups), 2 if split.has_rejected else 1
        collator = collator_for(self.template.tokenizer.pretrained, packs=patches.packs)
        batches = MicroBatchSize().collate(split.dataset, PairCollator(collator) if sides == 2 else collator)
        logprobs: list[Tensor] = []
        with Progress(f"Measuring the loss of {who}: example", len(split)) as progress:
            for _, batch in logprobs_of(patches, batches):
                logprobs += (tokens.cpu() for tokens in batch)
                progress.update(len(logprobs) // sides)
        return Outputs(logprobs[::sides], answer_logprobs(logprobs) if sides == 2 else None, texts, copied)

    def _with_preferences(
        self,
        scores: Scores,
        saved: SavedModel,
        device: torch.device,
        own: Outputs,
        base: Outputs | None,
        counts: Tensor,
    ) -> Scores:
        """The reference is the model that DPO began with, as in training, and otherwise the base."""
        manifest, reference = saved.manifest, base
        beta = manifest.section("dpo").get("beta", DpoSection.beta) if manifest else DpoSection.beta
        try:
            is_dpo = manifest and manifest.section("train").get("objective") == "dpo"
            if manifest and is_dpo and (start := started_from(manifest, saved.source.trust_remote_code)):
                reference = self._outputs(
                    start.spec_with(self.template, device), "the reference", loss_only=True
                )
        except UserError as error:
            logger.info(f"{error} So there is no reference to measure DPO's margin from.")
            reference = None

        def means(outputs: Any) -> dict[str, float]:
            against: Any = reference and reference.pairs
            measures = preference_measures(outputs.pairs, against, beta)
            return {name: values[counts].mean().item() for name, values in measures.items()}

        return with_preferences(scores, means(own), means(base) if base else {}, int(counts.sum()))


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


def copied_share(model: Any, train: Sequence[Example], end_id: int) -> float:
    """Starts the model on the openings of training examples, and looks its greedy text up in all of them."""
    picked = np.random.default_rng(0).choice(len(train), min(PROMPTS, len(train)), replace=False)
    prompts = [_opening(train[int(index)]) for index in picked]
    continuations = generate(model, prompts, GenerationConfig(NEW_TOKENS), [end_id], quiet=True)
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
