"""Loading a base model's weights, or making new ones."""

import logging
from collections import Counter
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.pytorch_utils import Conv1D

from lorakit.errors import UserError
from lorakit.kernels.int8_check import int8_obstacle
from lorakit.kernels.int8_linear import Int8Linear
from lorakit.model.source import ModelSource, reading
from lorakit.recipe.keys import Quantize, ScratchSection
from lorakit.system.allocator import close_gaps, discard
from lorakit.system.hardware import Hardware

# It warns about casting its input in every product, and on import about a kernel that training never uses.
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)


def load_base(source: ModelSource, hardware: Hardware, quantize: Quantize = "none") -> PreTrainedModel:
    """The base on its device. Whatever is not quantized is fp32, whatever type it was saved in."""
    if quantize == "int8" and hardware.device.type == "cpu" and not int8_obstacle():
        # In the type it was saved in, a weight is only mapped, and takes no memory until it is read.
        return _to_int8(_load(source, hardware, dtype=_saved_dtype(source)))
    model = _load(source, hardware, dtype=torch.float32, **_bitsandbytes(quantize, hardware))
    for layer in model.modules():
        # On such a CPU, the first evaluation would repack nf4 weights into a form that cannot be trained on.
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = False
    return model


def _load(source: ModelSource, hardware: Hardware, **options: Any) -> PreTrainedModel:
    with reading(source.name, "weights as a causal language model"):
        model, report = AutoModelForCausalLM.from_pretrained(
            source.folder,
            device_map={"": hardware.device},
            use_safetensors=source.weight_files[0].suffix == ".safetensors",
            trust_remote_code=source.trust_remote_code,
            # By default it fetches kernels from the Hub, and each train() or eval() undoes our fused GELU.
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    # transformers fills these in at random, and only logs it.
    if absent := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise UserError(
            f"{source.name}: {len(absent)} weights that a causal language model needs are missing or of "
            f"another shape, such as {absent[0]}. Name a whole model of the GPT kind."
        )
    model.name_or_path = source.name
    return model


def skeleton(source: ModelSource) -> PreTrainedModel:
    """The base's layers without any weights, to check settings against before the long load."""
    with reading(source.name, "config.json as a causal language model"), torch.device("meta"):
        return AutoModelForCausalLM.from_config(source.config, trust_remote_code=source.trust_remote_code)


def new_gpt2(shape: ScratchSection, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    config = GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=shape.context,
        n_embd=shape.width,
        n_layer=shape.layers,
        n_head=shape.heads,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return GPT2LMHeadModel(config)


def block_layers(model: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """Every linear layer but the head, by name. GPT-2's are Conv1D: a Linear with its weight transposed."""
    head = set(model.get_output_embeddings().modules())
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer not in head
    }


def quantization_in_use(model: nn.Module) -> str:
    """For the plan: how the frozen layers are stored, and what multiplies them."""
    if has_int8_kernel(model):
        return "int8, lorakit's integer kernel"
    if getattr(model, "is_loaded_in_8bit", False):
        obstacle = int8_obstacle() if next(model.parameters()).is_cpu else None
        return f"int8, bitsandbytes ({obstacle or 'the integer kernel is for CPUs'})"
    return "nf4, bitsandbytes" if getattr(model, "is_loaded_in_4bit", False) else "none"


def has_int8_kernel(model: nn.Module) -> bool:
    return any(isinstance(layer, Int8Linear) for layer in model.modules())


def linear_weight(layer: nn.Linear | Conv1D) -> Tensor:
    """As (outputs, inputs)."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


@torch.no_grad()
def store_frozen_as(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Rounds the frozen block layers for good, where autocast would round them anew for every product."""
    for name, layer in _convertible(model).items():
        if "lora_" in name:
            continue  # Frozen for now perhaps, but they are what gets saved.
        if layer.weight.dtype != dtype and not any(each.requires_grad for each in layer.parameters()):
            old = layer.weight.data
            for parameter in layer.parameters():
                parameter.data = parameter.to(dtype)
            discard(old)
            # So that the layer also works outside autocast.
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
            layer.register_forward_hook(_widen_outside_autocast)


def _widen_outside_autocast(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output if torch.is_autocast_enabled(output.device.type) else output.float()


def _convertible(model: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """A subclass may compute anything, and a shared weight is still needed by its other owner."""
    owners = Counter(each.data_ptr() for _, each in model.named_parameters(remove_duplicate=False))
    return {
        name: layer
        for name, layer in block_layers(model).items()
        if type(layer) in (nn.Linear, Conv1D) and owners[layer.weight.data_ptr()] == 1
    }


@torch.no_grad()
def _to_int8(model: PreTrainedModel) -> PreTrainedModel:
    for name, layer in _convertible(model).items():
        model.set_submodule(name, Int8Linear(linear_weight(layer), layer.bias))
        discard(layer.weight)
        close_gaps()
    # The file is unmapped once no parameter is a view of it.
    for parameter in model.parameters():
        parameter.data = parameter.to(torch.float32, copy=True)
    model.config.dtype = torch.float32
    model.float()
    return model


def _saved_dtype(source: ModelSource) -> torch.dtype:
    file = source.weight_files[0]
    if file.suffix != ".safetensors":
        return torch.float32
    with reading(file, "weights"), safe_open(file, "pt") as tensors:
        kinds = {tensors.get_slice(name).get_dtype() for name in tensors.keys()}  # noqa: SIM118
    return torch.float32 if "F32" in kinds else torch.bfloat16 if "BF16" in kinds else torch.float16


def _bitsandbytes(quantize: Quantize, hardware: Hardware) -> dict[str, Any]:
    if quantize == "none":
        return {}
    config = BitsAndBytesConfig(
        load_in_8bit=quantize == "int8",
        load_in_4bit=quantize == "nf4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=hardware.dtype,
    )
    return {"quantization_config": config}
