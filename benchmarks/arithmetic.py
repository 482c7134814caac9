"""Whether what the gate lets through trains as fp32 does: python -m benchmarks.arithmetic DATA [MODEL ...]"""

import math

import lorakit
from benchmarks.studies import arguments, print_table, tasks, train
from lorakit.errors import UserError

MODELS = [
    "distilbert/distilgpt2",
    "EleutherAI/pythia-70m",
    "EleutherAI/gpt-neo-125m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
PATHS = {"fp32": {"train.precision": "fp32"}, "default": {}, "int8": {"model.quantize": "int8"}}
SHORT_RUN = {"train.max_steps": 30, "train.batch_size": 1, "data.eval_fraction": 0.004}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    options = parser.parse_args()
    rows = []
    for model in options.models:
        losses = {}
        for path, settings in PATHS.items():
            output = options.runs / f"arithmetic-{model.rpartition('/')[2]}-{path}"
            try:
                run = train(
                    output, {**tasks(options.data)["pairs"], **SHORT_RUN, "model.name": model, **settings}
                )
            except UserError as error:
                rows.append([model, path, f"declined ({error})", "", ""])
                continue
            # `evaluate` always takes the float base and exact arithmetic.
            exact = lorakit.evaluate(output)
            losses[path] = exact.loss
            before = math.log(run.base_perplexity) / math.log(exact.base_perplexity) - 1
            ended = f"{exact.loss:.4f} ({exact.loss / losses['fp32'] - 1:+.2%})"
            rows.append([model, path, ended, f"{before:+.2%}", f"{run.eval_loss / exact.loss - 1:+.2%}"])
    print_table(["Model", "Setting", "Held-out loss", "fit against eval, before", "After"], rows)


if __name__ == "__main__":
    main()
