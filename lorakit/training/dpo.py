"""Direct preference optimization (Rafailov et al. 2023): learning which of two answers is the better one.

An answer's reward is beta * log(its probability now / its probability under the reference), and the loss is
-log sigmoid(the chosen answer's reward - the rejected one's). The reference is the model before the first
step. So it scores every answer once before training, and no second model is needed.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from lorakit.console import Progress
from lorakit.data.dataset import content_digest
from lorakit.data.records import Example, sides
from lorakit.inference.metrics import interval, mean_of
from lorakit.model.logprobs import Batch, Patches, to_device
from lorakit.recipe import Recipe
from lorakit.results import Scores
from lorakit.system import processes
from lorakit.training.collator import Collator, StepLoader
from lorakit.training.objectives import Objective, logprobs_of

REFERENCE = "reference_logprobs.json"
_SHARES = ("preference_accuracy", "chosen_likelier")


class DPOLoss(Objective):
    """Two terms: DPO's own, a mean over pairs, and the chosen answers' cross-entropy, a mean over tokens."""

    sequences = 2
    scores_data_first = True

    def __init__(self, name: str, recipe: Recipe) -> None:
        super().__init__(name, recipe)
        self.beta, self.sft_weight = recipe.dpo.beta, recipe.dpo.sft_weight
        # Until `begin`, steps are only timed, and any number will do.
        self.reference: dict[str, float] = defaultdict(float)

    def loss(self, logprobs: Sequence[Tensor], batch: Batch) -> Tensor:
        answers = answer_logprobs(logprobs)
        preference = -F.logsigmoid(margins(answers, to_device(self._reference(batch), answers), self.beta))
        return torch.stack([preference.sum(), -self.sft_weight * answers[:, 0].sum()])

    def count(self, batch: Batch) -> tuple[int, int]:
        return len(batch["digests"]) // 2, batch["chosen_tokens"]

    def measures(self, logprobs: Sequence[Tensor], batch: Batch) -> dict[str, Tensor]:
        return preference_measures(answer_logprobs(logprobs).cpu(), self._reference(batch), self.beta)

    def collator(self, collator: Collator) -> Collator:
        return partial(collate_pairs, collator)

    def begin(
        self,
        patches: Patches,
        loader: StepLoader,
        steps: range,
        validation: Iterable[Batch],
        checkpoint: Path | None,
    ) -> None:
        """Scores what the run will see and the checkpoint lacks, in the very batches that it will come in."""
        known = json.loads((checkpoint / REFERENCE).read_bytes()) if checkpoint else {}
        found: dict[str, float] = {}
        with Progress("Scoring with the reference model: step", len(steps)) as progress:
            for done, batches in enumerate(itertools.chain([validation], map(loader.micro_batches, steps))):
                new = (batch for batch in batches if not all(digest in known for digest in batch["digests"]))
                for batch, logprobs in logprobs_of(patches, new):
                    answers = answer_logprobs(logprobs).flatten().tolist()
                    found.update(zip(batch["digests"], answers, strict=True))
                progress.update(done)
        self.reference = {
            key: value for part in (*processes.gather(found), known) for key, value in part.items()
        }

    def save(self, checkpoint: Path) -> None:
        (checkpoint / REFERENCE).write_text(json.dumps(self.reference), encoding="utf-8")

    def _reference(self, batch: Batch) -> Tensor:
        return torch.tensor([self.reference[digest] for digest in batch["digests"]]).view(-1, 2)


def collate_pairs(collator: Collator, pairs: list[Example]) -> Batch:
    """Puts each chosen answer and its rejected one next to each other, as two examples."""
    examples = [side for pair in pairs for side in sides(pair)]
    return {
        **collator(examples),
        "digests": [str(content_digest(example)) for example in examples],
        "chosen_tokens": sum(int(pair["loss_mask"][1:].sum()) for pair in pairs),
    }


def answer_logprobs(logprobs: Iterable[Tensor]) -> Tensor:
    """From the tokens of chosen and rejected answers in turn, to a row for each pair: (chosen, rejected)."""
    return torch.stack([tokens.sum() for tokens in logprobs]).view(-1, 2)


def margins(answers: Tensor, reference: Tensor, beta: float) -> Tensor:
    """By how much each chosen answer's reward exceeds the rejected one's."""
    chosen, rejected = (beta * (answers - reference)).unbind(1)
    return chosen - rejected


def preference_measures(answers: Tensor, reference: Tensor | None, beta: float) -> dict[str, Tensor]:
    """A value for each pair: how the model has moved from its reference, and where it stands."""
    moved = {}
    if reference is not None:
        margin = margins(answers, reference, beta)
        moved = {"preference_accuracy": _wins(margin), "preference_margin": margin}
    return moved | {"chosen_likelier": _wins(answers[:, 0] - answers[:, 1])}


def with_preferences(
    scores: Scores, means: Mapping[str, float], base_means: Mapping[str, float], pairs: int
) -> Scores:
    """`scores`, with the means of those measures over so many held-out pairs."""
    wins = {name: round(means[name] * pairs) for name in _SHARES if name in means}
    intervals = {name: interval(mean_of([1] * n + [0] * (pairs - n), ""), pairs) for name, n in wins.items()}
    return replace(
        scores,
        scores={**means, **scores.scores},
        base_scores={**base_means, **scores.base_scores},
        score_intervals=intervals | scores.score_intervals,
        scored_prompts=scores.scored_prompts or pairs,
    )


def _wins(lead: Tensor) -> Tensor:
    """A tie counts half, so the reference itself scores what guessing would. Rounding breaks no tie."""
    return (lead.round(decimals=5).sign() + 1) / 2
