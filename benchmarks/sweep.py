"""Held-out loss by learning rate, rank and schedule, one at a time: python -m benchmarks.sweep DATA"""

import lorakit
from benchmarks.studies import arguments, print_table, tasks, train

CENTRE = {"train.lr": 2e-3, "lora.rank": 8, "train.schedule": "linear"}
CHANGES = [
    *(("train.lr", lr) for lr in (5e-4, 2e-3, 5e-3, 1.5e-2)),
    *(("lora.rank", rank) for rank in (2, 32)),
    *(("train.schedule", schedule) for schedule in ("cosine", "constant")),
]
LENGTHS = (20, 100)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--quantize", default="none")
    options = parser.parse_args()
    columns = [(name, tasks(options.data)[name], n) for name in ("pairs", "blocks", "dms") for n in LENGTHS]
    rows = []
    for key, value in CHANGES:
        rows.append([f"`{key}: {value}`"])
        for name, task, steps in columns:
            settings = {
                **task,
                **CENTRE,
                key: value,
                "train.max_steps": steps,
                "model.quantize": options.quantize,
            }
            try:
                result = train(
                    options.runs / f"sweep-{options.quantize}-{name}-{steps}-{key}-{value}", settings
                )
                rows[-1].append(f"{result.eval_loss:.3f}")
            except lorakit.RunError:
                rows[-1].append("diverged")
    print_table(["Setting", *(f"{name}, {steps} steps" for name, _, steps in columns)], rows)


if __name__ == "__main__":
    main()
