"""The rate at which training would run if it were nothing but its dense matmuls."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.workloads import Row
from lorakit.fast.ops import int8_obstacle
from lorakit.model.files import find_model
from lorakit.model.load import ModelSpec, meta_model
from lorakit.model.lora import block_layers, linear_weight
from lorakit.recipe import ModelSection
from lorakit.system.hardware import Hardware


def matmul_limit(settings: dict[str, Any], rows: list[Row], hardware: Hardware) -> dict[str, float]:
    """Tokens a second, by model.quantize: each frozen layer forward and back, the head on learned tokens."""
    model = meta_model(ModelSpec(find_model(ModelSection(name=settings["model.name"]))))
    steps = len(rows) / settings["train.batch_size"]
    tokens = round(sum(len(row["labels"]) for row in rows) / steps)
    learned = round(sum(label != -100 for row in rows for label in row["labels"][1:]) / steps)
    shapes = Counter(linear_weight(layer).shape for layer in block_layers(model).values())
    matmuls = [(times, tokens, shape) for shape, times in shapes.items()]
    matmuls.append((1, learned, model.get_output_embeddings().weight.shape))

    def as_floats(x: torch.Tensor, weight: torch.Tensor) -> Callable[[], object]:
        x, weight = (t.to(hardware.device, hardware.dtype) for t in (x, weight))
        return lambda: (x @ weight.T)[0, 0].item()

    def as_integers(x: torch.Tensor, weight: torch.Tensor) -> Callable[[], object]:
        from lorakit.fast.int8 import Int8Matrix

        matrix = Int8Matrix(weight)
        return lambda: matrix(x)

    kinds = {"none": as_floats}
    if hardware.device.type == "cpu" and not int8_obstacle():
        kinds["int8"] = as_integers
    return {
        kind: tokens
        / sum(
            times * _seconds(prepare(torch.randn(count, inputs), torch.randn(outputs, inputs)))
            for times, count, shape in matmuls
            for outputs, inputs in (shape, shape[::-1])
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
