"""LoRA against full fine-tuning, by BLEU on E2E's test set: python -m benchmarks.bleu DATA"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lorakit
from benchmarks.studies import arguments, print_table, train
from benchmarks.workloads import GPT2

METHODS: dict[str, tuple[dict[str, Any], float]] = {
    "full": ({"train.method": "full"}, 1e-4),
    "LoRA": ({"model.quantize": "none"}, 2e-3),
    "LoRA, int8": ({"model.quantize": "int8"}, 2e-3),
}
"""Each one's settings, and the learning rate at which its search starts."""
METRIC, MAX_NEW_TOKENS = "bleu_uncased", 80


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

    rows = []
    for method in options.methods:
        settings, first_lr = METHODS[method]
        folder = options.runs / study / method.replace(", ", "-")
        loss_at = partial(held_out_loss, folder, common | settings)
        losses = {options.lr: loss_at(options.lr)} if options.lr else search_learning_rate(loss_at, first_lr)
        best = min(losses, key=losses.__getitem__)
        result = lorakit.evaluate(
            folder / f"{best:g}",
            options.data / "e2e/testset_w_refs.csv",
            metrics=[METRIC],
            predictions=folder / f"test-{options.beams}-beams.jsonl",
            num_beams=options.beams,
            max_new_tokens=MAX_NEW_TOKENS,
            base=False,
            quantize="none",
        )
        tried = ", ".join(f"{lr:g}: {loss:.3f}" for lr, loss in sorted(losses.items()))
        rows.append([method, tried, f"{best:g}", f"{result.scores[METRIC]:.1f}"])
        print(rows[-1], file=sys.stderr)
    print(f"{result.scored_prompts} test inputs, {options.beams} beams, {result.score_settings[METRIC]}\n")
    print_table(["Method", "Held-out loss by learning rate", "Chosen", "Test BLEU"], rows)


def held_out_loss(folder: Path, settings: dict[str, Any], lr: float) -> float:
    return train(folder / f"{lr:g}", settings | {"train.lr": lr}).eval_loss


def search_learning_rate(loss_at: Callable[[float], float], lr: float) -> dict[float, float]:
    """Held-out losses of whole runs, by factors of two, until the best rate has a worse one on each side."""
    losses: dict[float, float] = {}
    while untried := [each for each in (lr, lr * 2, lr / 2) if each not in losses]:
        losses[untried[0]] = loss_at(untried[0])
        lr = min(losses, key=losses.__getitem__)
    return losses


if __name__ == "__main__":
    main()
