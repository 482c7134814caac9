"""LoRA against full fine-tuning, by BLEU on E2E's test set: python -m benchmarks.bleu DATA"""

import csv
import json
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from sacrebleu.metrics import BLEU

import lorakit
from benchmarks.studies import arguments, print_table, train
from benchmarks.workloads import GPT2

METHODS: dict[str, tuple[dict[str, Any], float]] = {
    "full": ({"train.method": "full"}, 1e-4),
    "LoRA": ({}, 2e-3),
    "LoRA, int8": ({"model.quantize": "int8"}, 2e-3),
}
"""Each one's settings, and the learning rate at which its search starts."""
MAX_NEW_TOKENS = 80


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default=GPT2)
    parser.add_argument("--train", default="devset.csv", help="the file in e2e/ to train on")
    parser.add_argument("--steps", type=int, default=300, help="of 8 examples each")
    parser.add_argument("--beams", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--lr", type=float, help="a rate that an earlier search chose: skips the search")
    options = parser.parse_args()
    references = read_references(options.data / "e2e/testset_w_refs.csv")
    common = {
        "model.name": options.model,
        "data.train": options.data / "e2e" / options.train,
        "data.prompt_column": "mr",
        "data.completion_column": "ref",
        "data.eval_fraction": 0.04,
        "train.batch_size": 8,
        "train.max_steps": options.steps,
        "train.seed": options.seed,
    }
    study = f"bleu-{Path(options.model).name}-{Path(options.train).stem}-{options.steps}-{options.seed}"

    metric, rows = BLEU(lowercase=True), []
    for method in options.methods:
        settings, first_lr = METHODS[method]
        folder = options.runs / study / method.replace(", ", "-")
        loss_at = partial(held_out_loss, folder, common | settings)
        losses = {options.lr: loss_at(options.lr)} if options.lr else search_learning_rate(loss_at, first_lr)
        best = min(losses, key=losses.__getitem__)
        texts = describe(folder / f"{best:g}", list(references), options.beams)
        # Inputs have unequal numbers of references. sacrebleu passes over None, but would count "".
        score = metric.corpus_score(texts, list(zip_longest(*references.values())))
        tried = ", ".join(f"{lr:g}: {loss:.3f}" for lr, loss in sorted(losses.items()))
        rows.append([method, tried, f"{best:g}", f"{score.score:.1f}"])
        print(rows[-1], score, file=sys.stderr)
    print(f"{len(references)} test inputs, {options.beams} beams, {metric.get_signature()}\n")
    print_table(["Method", "Held-out loss by learning rate", "Chosen", "Test BLEU"], rows)


def read_references(file: Path) -> dict[str, list[str]]:
    references = defaultdict(list)
    with file.open(encoding="utf-8", newline="") as lines:
        for row in csv.DictReader(lines):
            references[row["mr"]].append(row["ref"])
    return references


def held_out_loss(folder: Path, settings: dict[str, Any], lr: float) -> float:
    return train(folder / f"{lr:g}", settings | {"train.lr": lr}).eval_loss


def search_learning_rate(loss_at: Callable[[float], float], lr: float) -> dict[float, float]:
    """Held-out losses of whole runs, by factors of two, until the best rate has a worse one on each side."""
    losses: dict[float, float] = {}
    while untried := [each for each in (lr, lr * 2, lr / 2) if each not in losses]:
        losses[untried[0]] = loss_at(untried[0])
        lr = min(losses, key=losses.__getitem__)
    return losses


def describe(run: Path, inputs: list[str], beams: int) -> list[str]:
    """Kept with the run, to be read, and because the search takes as long as the training."""
    file = run / f"run/test-{beams}-beams.json"
    if not file.exists():
        texts = lorakit.generate(run, prompts=inputs, num_beams=beams, max_new_tokens=MAX_NEW_TOKENS).texts
        file.write_text(json.dumps(dict(zip(inputs, texts, strict=True)), indent=1), encoding="utf-8")
    described = json.loads(file.read_bytes())
    return [described[each] for each in inputs]


if __name__ == "__main__":
    main()
