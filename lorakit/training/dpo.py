"""Direct preference optimization (Rafailov et al. 2023): learning which of two answers is the better one.

An answer's reward is beta * log(its probability now / its probability under the reference), and the loss is
-log sigmoid(the chosen answer's reward - the rejected one's). The reference is the model before the first
step. So it scores every answer once before training, and no second model is needed.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from lorakit.console import Progress
from lorakit.data.dataset import content_digest
from lorakit.data.records import Example, sides
from lorakit.evaluation.loss import scored
from lorakit.evaluation.preferences import answer_logprobs, margins, preference_measures
from lorakit.model.logprobs import Batch, to_device
from lorakit.recipe import Recipe
from lorakit.system import processes
from lorakit.training.batches import Collator
from lorakit.training.objectives import Objective

if TYPE_CHECKING:
    from lorakit.training.trainer import LoraTrainer

REFERENCE = "reference_logprobs.json"


@dataclass(frozen=True)
class PairCollator:
    """Puts each chosen answer and its rejected one next to each other, as two examples."""

    collator: Collator

    @property
    def packs(self) -> bool:
        return getattr(self.collator, "packs", False)

    def __call__(self, pairs: list[Example]) -> Batch:
        examples = [side for pair in pairs for side in sides(pair)]
        return {
            **self.collator(examples),
            "digests": [str(content_digest(example)) for example in examples],
            "chosen_tokens": sum(int(pair["loss_mask"][1:].sum()) for pair in pairs),
        }


class DirectPreference(Objective):
    """Two terms: DPO's own, a mean over pairs, and the chosen answers' cross-entropy, a mean over tokens."""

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
        answers, chosen = answer_logprobs(logprobs).cpu(), super().measures(logprobs[::2], batch)
        return chosen | preference_measures(answers, self._reference(batch), self.beta)

    def collator(self, collator: Collator) -> Collator:
        return PairCollator(collator)

    def begin(self, trainer: "LoraTrainer", checkpoint: Path | None) -> None:
        """Scores what the run will see and the checkpoint lacks, in the very batches that it will come in."""
        known = json.loads((checkpoint / REFERENCE).read_bytes()) if checkpoint else {}
        steps = range(min(trainer.args.max_steps, len(trainer.loader)))
        batches = itertools.chain(
            trainer.eval_batches(), itertools.chain.from_iterable(map(trainer.loader.micro_batches, steps))
        )
        new = (batch for batch in batches if not all(digest in known for digest in batch["digests"]))
        total = min(len(trainer.train_dataset), len(steps) * trainer.loader.sampler.batch_size)
        total += len(trainer.eval_dataset or ())
        found: dict[str, float] = {}
        done = len(known) // 2
        with Progress("Scoring with the reference model: pair", total, done=done) as progress:
            for batch, logprobs in scored(trainer.model, trainer.patches, new):
                found.update(zip(batch["digests"], answer_logprobs(logprobs).flatten().tolist(), strict=True))
                done += len(logprobs) // 2 * processes.count()
                progress.update(done)
        self.reference = {
            key: each for part in (*processes.gather(found), known) for key, each in part.items()
        }

    def save(self, checkpoint: Path) -> None:
        (checkpoint / REFERENCE).write_text(json.dumps(self.reference), encoding="utf-8")

    def _reference(self, batch: Batch) -> Tensor:
        return torch.tensor([self.reference[digest] for digest in batch["digests"]]).view(-1, 2)
