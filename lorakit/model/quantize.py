"""Keeping a base's frozen layers in 16, 8 or 4 bits: with lorakit's int8 kernel, or else bitsandbytes."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel

from lorakit.model import fast, has_fast
from lorakit.model.files import ModelFiles, check_float, saved_quantization
from lorakit.model.layers import convertible_layers, linear_weight
from lorakit.recipe import Quantize
from lorakit.system.allocator import close_gaps, discard, retype


def effective_quantize(files: ModelFiles, asked: Quantize) -> Quantize:
    """A base that was saved in bitsandbytes form stays as it is."""
    saved = saved_quantization(files)
    if asked not in ("none", saved):
        check_float(files, f"quantizing to {asked}")
    return asked if saved == "none" else saved


def kernel_obstacle(quantize: Quantize, device: torch.device, config: PreTrainedConfig | None) -> str | None:
    """Why the int8 kernel cannot hold this base, or None if it can."""
    if quantize != "int8" or device.type != "cpu":
        return "the integer kernel is for int8 on a CPU"
    if getattr(config, "quantization_config", None):
        return "the model is saved in its form"
    return fast("int8_obstacle")() if has_fast() else "the integer kernel is not installed"


def describe_backend(quantize: Quantize, device: torch.device, config: PreTrainedConfig | None = None) -> str:
    """What multiplies the quantized layers, and why nothing faster does."""
    obstacle = kernel_obstacle(quantize, device, config)
    return f"bitsandbytes ({obstacle})" if obstacle else "lorakit's integer kernel"


def has_int8_kernel(model: nn.Module) -> bool:
    return any(map(is_int8, model.modules()))


def is_int8(layer: nn.Module) -> bool:
    """Without importing the class, and with it the compiler."""
    return type(layer).__name__ == "Int8Linear"


@torch.no_grad()
def to_int8(model: PreTrainedModel) -> PreTrainedModel:
    """Rounds one layer at a time out of the mapped file, so that the float model is never in memory."""
    for name, layer in convertible_layers(model).items():
        model.set_submodule(name, fast("int8_layer")(linear_weight(layer), layer.bias))
        discard(layer.weight)
        close_gaps()
    # The file is unmapped once no parameter is a view of it.
    for param in model.parameters():
        retype(param, torch.float32)
    model.config.dtype = torch.float32
    return model.float()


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
    rounded = convertible_layers(model).values()
    for layer in rounded:
        _hold_in(layer, dtype, device)
    kept = {id(param) for layer in rounded for param in layer.parameters()}
    for tensor in (*model.parameters(), *model.buffers()):
        if id(tensor) not in kept and tensor.is_floating_point():
            tensor.data = tensor.data.float()
    model.config.dtype = torch.float32
    return model.to(device)


def store_frozen_as(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Rounds the frozen block layers for good, where autocast would round them anew for every product."""
    for name, layer in convertible_layers(model).items():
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
