"""The back ends that keep a base's frozen layers in 8 or 4 bits. The first that can serve is used."""

import copy
from collections.abc import Callable
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel

from lorakit.kernels.self_check import int8_obstacle
from lorakit.model.layers import convertible_layers, linear_weight
from lorakit.model.source import ModelSource, reading
from lorakit.model.support import check_float, saved_quantization
from lorakit.recipe import Quantize
from lorakit.system.allocator import close_gaps, discard, retype
from lorakit.system.hardware import Hardware

Load = Callable[..., PreTrainedModel]
"""`from_pretrained`, with the model and the device filled in."""


class Backend(Protocol):
    name: str

    def obstacle(self, quantize: Quantize, hardware: Hardware) -> str | None:
        """Why it cannot serve, or None if it can."""

    def load(
        self, load: Load, source: ModelSource, quantize: Quantize, hardware: Hardware
    ) -> PreTrainedModel: ...


class IntegerKernel:
    name = "lorakit's integer kernel"

    def obstacle(self, quantize: Quantize, hardware: Hardware) -> str | None:
        if quantize != "int8" or hardware.device.type != "cpu":
            return "the integer kernel is for int8 on a CPU"
        return int8_obstacle()

    @torch.no_grad()
    def load(
        self, load: Load, source: ModelSource, quantize: Quantize, hardware: Hardware
    ) -> PreTrainedModel:
        from lorakit.kernels.compiled.int8_linear import Int8Linear

        # In the type it was saved in, a weight is only mapped, and takes no memory until it is read.
        model = load(dtype=saved_dtype(source))
        for name, layer in convertible_layers(model).items():
            model.set_submodule(name, Int8Linear(linear_weight(layer), layer.bias))
            discard(layer.weight)
            close_gaps()
        # The file is unmapped once no parameter is a view of it.
        for parameter in model.parameters():
            retype(parameter, torch.float32)
        model.config.dtype = torch.float32
        return model.float()


class BitsAndBytes:
    name = "bitsandbytes"

    def obstacle(self, quantize: Quantize, hardware: Hardware) -> None:
        return None

    def load(
        self, load: Load, source: ModelSource, quantize: Quantize, hardware: Hardware
    ) -> PreTrainedModel:
        config = BitsAndBytesConfig(
            load_in_8bit=quantize == "int8",
            load_in_4bit=quantize == "nf4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=hardware.dtype,
        )
        options = {"quantization_config": config} if saved_quantization(source) == "none" else {}
        model = load(dtype=torch.float32, **options)
        for layer in model.modules():
            # On such a CPU, the first evaluation would repack nf4 weights into a form that cannot be trained.
            if getattr(layer, "support_avx512bf16_for_cpu", False):
                layer.support_avx512bf16_for_cpu = False
            # Once only: on a CPU, peft's DoRA renews the weight, and a second time would lose its scales.
            if getattr(getattr(layer, "weight", None), "CB", None) is not None:
                layer.init_8bit_state()
                layer.init_8bit_state = lambda: None
        return model


BACKENDS: list[Backend] = [IntegerKernel(), BitsAndBytes()]


def effective_quantize(source: ModelSource, asked: Quantize) -> Quantize:
    """A base that was saved in bitsandbytes form stays as it is."""
    saved = saved_quantization(source)
    if asked not in ("none", saved):
        check_float(source, f"quantizing to {asked}")
    return asked if saved == "none" else saved


def backend_for(quantize: Quantize, hardware: Hardware, config: PreTrainedConfig | None = None) -> Backend:
    if getattr(config, "quantization_config", None):
        return BitsAndBytes()
    return next(backend for backend in BACKENDS if not backend.obstacle(quantize, hardware))


def describe_quantization(quantize: Quantize, hardware: Hardware) -> str:
    """For the plan: what multiplies the frozen layers, and why no faster back end does."""
    obstacle = BACKENDS[0].obstacle(quantize, hardware)
    return f"{quantize}, {backend_for(quantize, hardware).name}" + (f" ({obstacle})" if obstacle else "")


def uses_int8_kernel(quantize: Quantize, hardware: Hardware, config: PreTrainedConfig | None = None) -> bool:
    return quantize != "none" and isinstance(backend_for(quantize, hardware, config), IntegerKernel)


def has_int8_kernel(model: nn.Module) -> bool:
    return any(map(is_int8, model.modules()))


def is_int8(layer: nn.Module) -> bool:
    """Without importing the class, and with it the compiler."""
    return type(layer).__name__ == "Int8Linear"


def unpacked(layer: Any, dtype: torch.dtype) -> torch.Tensor:
    """The (outputs, inputs) weight of a layer of bitsandbytes."""
    from bitsandbytes.functional import dequantize_4bit

    packed = layer.weight.data
    if packed.dtype == torch.int8:
        return torch.mul(packed, layer.state.SCB[:, None] / 127, out=torch.empty_like(packed, dtype=dtype))
    state = copy.copy(layer.weight.quant_state)
    state.dtype = dtype
    return dequantize_4bit(packed, state)


def saved_dtype(source: ModelSource) -> torch.dtype:
    file = source.weight_files[0]
    if file.suffix != ".safetensors":
        return torch.float32
    with reading(file, "weights"), safe_open(file, "pt") as tensors:
        kinds = {tensors.get_slice(name).get_dtype() for name in tensors.keys()}  # noqa: SIM118
    return torch.float32 if "F32" in kinds else torch.bfloat16 if "BF16" in kinds else torch.float16
