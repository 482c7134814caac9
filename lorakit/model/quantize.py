"""Keeping a base's frozen layers in 16, 8 or 4 bits, or in their file. A run in fp32 needs none of it."""

from collections import Counter
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel

from lorakit.model import fast
from lorakit.model.embeddings import token_tables
from lorakit.model.files import ModelFiles, read_json, saved_quantization, saved_tensors
from lorakit.model.lora import block_layers, is_plain_linear, linear_weight
from lorakit.model.streamed import Streamed, replace_parameters, stored
from lorakit.recipe import Quantize
from lorakit.system.allocator import close_gaps, discard, mapped_files


def streamed_weights(files: ModelFiles) -> dict[str, Tensor]:
    """A state dict in fp32, whose matrices take no memory until they are read."""
    paths, weights = files.weight_files, {}
    if paths[1:] and (index := files.folder / "model.safetensors.index.json").exists():
        paths = [path for path in paths if path.name in {*read_json(index)["weight_map"].values()}]
    for path in paths:
        tensors = dict(saved_tensors(path)) if path.suffix == ".bin" else load_file(path)
        spans = mapped_files()
        for name, tensor in tensors.items():
            pages = tensor if any(tensor.data_ptr() in span for span in spans) else None
            is_matrix = tensor.dim() > 1 and tensor.is_floating_point()
            weights[name] = Streamed(tensor, pages) if is_matrix else tensor.clone()
    return weights


@torch.no_grad()
def to_int8(model: PreTrainedModel) -> PreTrainedModel:
    """Rounds one layer at a time out of a streamed model, so that the float model is never in memory."""
    for name, layer in _convertible_layers(model).items():
        model.set_submodule(name, fast("int8_layer")(stored(linear_weight(layer)), layer.bias))
        discard(stored(layer.weight))
        close_gaps()
    # The tables stay in the file: the head gets a copy in int8, and else only a few rows are looked up.
    replace_parameters({*model.modules()} - token_tables(model), Tensor.clone)
    return model


def bitsandbytes_options(files: ModelFiles, quantize: Quantize, dtype: torch.dtype) -> dict[str, Any]:
    """For `from_pretrained`. A base that was saved quantized brings its own."""
    if saved_quantization(files) != "none":
        return {}
    config = BitsAndBytesConfig(
        load_in_8bit=quantize == "int8",
        load_in_4bit=quantize == "nf4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config}


def keep_trainable(model: PreTrainedModel) -> PreTrainedModel:
    """Stops two things that the layers of bitsandbytes would do on a CPU."""
    for layer in model.modules():
        # On such a CPU, the first evaluation would repack nf4 weights into a form that cannot be trained.
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = False
        # Once only: on a CPU, peft's DoRA renews the weight, and a second time would lose its scales.
        if getattr(getattr(layer, "weight", None), "CB", None) is not None:
            layer.init_8bit_state()
            layer.init_8bit_state = lambda: None
    return model


def to_gpu_in_16_bits(model: PreTrainedModel, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    """Layer by layer from the mapped file, or the GPU would need room for all of it in fp32."""
    replace_parameters(model.modules(), stored)
    rounded = _convertible_layers(model).values()
    for layer in rounded:
        _hold_in(layer, dtype, device)
    kept = {id(param) for layer in rounded for param in layer.parameters()}
    for tensor in (*model.parameters(), *model.buffers()):
        if id(tensor) not in kept and tensor.is_floating_point():
            tensor.data = tensor.data.float()
    return model.to(device)


def store_frozen_as(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Rounds the frozen block layers for good, where autocast would round them anew for every matmul."""
    for name, layer in _convertible_layers(model).items():
        if "lora_" in name:
            continue  # Frozen for now perhaps, but they are what gets saved.
        if layer.weight.dtype != dtype and not any(param.requires_grad for param in layer.parameters()):
            old = layer.weight.data
            _hold_in(layer, dtype, old.device)
            discard(old)


def _hold_in(layer: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Keeps a frozen layer in 16 bits. It still works outside autocast, where it takes and gives fp32."""

    def widen(_: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return output if torch.is_autocast_enabled(device.type) else output.float()

    layer.to(dtype).to(device)
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
    layer.register_forward_hook(widen)


def _convertible_layers(model: PreTrainedModel) -> dict[str, Any]:
    """The block layers that can be held in fewer bits. A shared weight is still needed by its other owner."""
    owners = Counter(stored(param).data_ptr() for _, param in model.named_parameters(remove_duplicate=False))
    return {
        name: layer
        for name, layer in block_layers(model).items()
        if is_plain_linear(layer) and owners[stored(layer.weight).data_ptr()] == 1
    }
