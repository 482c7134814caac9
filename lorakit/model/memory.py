"""How much memory a run will take."""

from transformers import PreTrainedModel

from lorakit.kernels.head_logprobs import CHUNK
from lorakit.model.layers import block_layers
from lorakit.model.quantize import IntegerKernel
from lorakit.recipe.keys import Quantize
from lorakit.system.hardware import Hardware

_LIBRARIES = 560 * 2**20
"""Python with torch, transformers, peft and a tokenizer loaded."""
_GAPS = 1.35
"""Freed blocks that the allocator cannot reuse, as micro-batches differ in size."""


def estimate_peak(
    skeleton_model: PreTrainedModel,
    *,
    hardware: Hardware,
    quantize: Quantize,
    trainable_parameters: int,
    train_all: bool,
    tokens: int,
    checkpointing: bool,
) -> int:
    """Bytes at the peak, with `tokens` in a micro-batch: the process's RSS, or what a GPU allocates."""
    on_cpu = hardware.device.type == "cpu"
    integer_kernel = not IntegerKernel().obstacle(quantize, hardware)
    layers = block_layers(skeleton_model).values()
    in_blocks = sum(layer.weight.numel() for layer in layers)
    vocabulary, width = skeleton_model.get_output_embeddings().weight.shape
    size = hardware.dtype.itemsize

    per_weight = {"none": 4 if train_all else size, "int8": 2 if integer_kernel else 1, "nf4": 0.57}[quantize]
    others = (skeleton_model.num_parameters() - in_blocks) * 4
    # The int8 head adds a byte for each weight, and takes two off the embedding.
    head_copy = vocabulary * width * (1 - 2 if integer_kernel else size if size < 4 else 0)
    # A gradient and Adam's two averages. An adapter's weights come on top, and a trained head has its
    # gradient made three times before the sum.
    learning = trainable_parameters * (12 if train_all else 16) + train_all * 2 * vocabulary * width * 4

    # The backward pass keeps about as many numbers as the block layers take in and give out.
    per_token = sum(sum(layer.weight.shape) for layer in layers) * (2 if integer_kernel else size)
    if checkpointing:
        depth = skeleton_model.config.get_text_config().num_hidden_layers
        per_token = 2 * per_token // depth + depth * width * 4
    passing = (tokens * per_token + min(tokens, CHUNK) * vocabulary * 4) * _GAPS
    training = in_blocks * per_weight + others + head_copy + learning + passing

    # bitsandbytes reads the whole mapped file before letting go of it, and a GPU gets floats in fp32 first.
    whole_at_first = (on_cpu and quantize != "none" and not integer_kernel) or (
        not on_cpu and quantize == "none"
    )
    loading = others + in_blocks * (4 + on_cpu * per_weight) if whole_at_first else 0
    return int(_LIBRARIES * on_cpu + max(training, loading))
