"""What the near-exact fast paths cost in held-out loss: python -m benchmarks.quality DATA"""

from pathlib import Path

import lorakit
from benchmarks.studies import MODEL, arguments, print_table, tasks, train
from benchmarks.workloads import SMOLLM2

PATHS = {
    "exact": {"train.precision": "fp32"},
    "floats": {"model.quantize": "none"},
    "int8": {"model.quantize": "int8"},
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", help="default: distilgpt2, and SmolLM2 for instruct")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    rows = []
    for name in ("pairs", "dms", "instruct"):
        losses = []
        for path, settings in PATHS.items():
            model = options.model or (SMOLLM2 if name == "instruct" else MODEL)
            output = options.runs / f"quality-{Path(model).name}-{name}-{path}-{options.steps}"
            run = {"model.name": model, "train.max_steps": options.steps}
            train(output, tasks(options.data)[name] | settings | run)
            # `evaluate` always takes the float base and exact arithmetic.
            losses.append(lorakit.evaluate(output).loss)
        rows.append([name, *(f"{loss:.4f} ({loss / losses[0] - 1:+.2%})" for loss in losses)])
    print_table(["Task", *PATHS], rows)


if __name__ == "__main__":
    main()
