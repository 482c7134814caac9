"""The rate at which training would run if it were nothing but its dense matrix products."""

import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.workloads import Row
from lorakit.kernels.int8 import Int8Matrix, to_bytes
from lorakit.kernels.int8_check import int8_obstacle
from lorakit.model.source import resolve_source
from lorakit.recipe.keys import ModelSection
from lorakit.system.hardware import Hardware


def product_limit(settings: dict[str, Any], rows: list[Row], hardware: Hardware) -> dict[str, float]:
    """Tokens a second, by model.quantize: each frozen layer forward and back, the head on learned tokens."""
    config = resolve_source(ModelSection(name=settings["model.name"])).config
    steps = len(rows) / settings["train.batch_size"]
    tokens = round(sum(len(row["labels"]) for row in rows) / steps)
    learned = round(sum(label != -100 for row in rows for label in row["labels"][1:]) / steps)
    width = config.hidden_size
    block = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    products = [(config.num_hidden_layers, tokens, shape) for shape in block]
    products.append((1, learned, (width, config.vocab_size)))

    def as_floats(x: torch.Tensor, weight: torch.Tensor) -> Callable[[], object]:
        x, weight = (each.to(hardware.device, hardware.dtype) for each in (x, weight))
        return lambda: (x @ weight.T)[0, 0].item()

    def as_integers(x: torch.Tensor, weight: torch.Tensor) -> Callable[[], object]:
        rounded, matrix = to_bytes(x), Int8Matrix(weight)
        return lambda: matrix(rounded)

    kinds = {"none": as_floats}
    if hardware.device.type == "cpu" and not int8_obstacle():
        kinds["int8"] = as_integers
    return {
        kind: tokens
        / sum(
            times * _seconds(prepare(torch.randn(count, inputs), torch.randn(outputs, inputs)))
            for times, count, shape in products
            for inputs, outputs in (shape, shape[::-1])
        )
        for kind, prepare in kinds.items()
    }


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
