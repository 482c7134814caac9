"""What the near-exact fast paths cost in held-out loss: python -m benchmarks.quality DATA"""

import lorakit
from benchmarks.studies import arguments, print_table, tasks, train
from benchmarks.workloads import SMOLLM2

STEPS = 200
PATHS = {
    "exact": {"train.precision": "fp32"},
    "default": {},
    "int8": {"model.quantize": "int8"},
}


def main() -> None:
    options = arguments(__doc__).parse_args()
    rows = []
    for name in ("pairs", "dms", "instruct"):
        losses = []
        for path, settings in PATHS.items():
            output = options.runs / f"quality-{name}-{path}"
            model = {"model.name": SMOLLM2} if name == "instruct" else {}
            train(output, {**tasks(options.data)[name], **model, **settings, "train.max_steps": STEPS})
            # `evaluate` always takes the float base and exact arithmetic.
            losses.append(lorakit.evaluate(output).loss)
        rows.append([name, *(f"{loss:.4f} ({loss / losses[0] - 1:+.2%})" for loss in losses)])
    print_table(["Task", *PATHS], rows)


if __name__ == "__main__":
    main()
