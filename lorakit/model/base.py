"""Loading a base model's weights, or making new ones."""

import logging
from typing import Any

import torch
from torch import nn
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
from lorakit.model.hardware import Hardware
from lorakit.model.source import ModelSource, reading
from lorakit.recipe import Quantize, ScratchSection


def load_base(source: ModelSource, hardware: Hardware, quantize: Quantize = "none") -> PreTrainedModel:
    """The base on its device. Whatever is not quantized is fp32, whatever type it was saved in."""
    with reading(source.name, "weights as a causal language model"):
        model, report = AutoModelForCausalLM.from_pretrained(
            source.folder,
            dtype=torch.float32,
            device_map={"": hardware.device},
            use_safetensors=source.weight_files[0].suffix == ".safetensors",
            trust_remote_code=source.trust_remote_code,
            # By default it fetches kernels from the Hub, and each train() or eval() undoes our fused GELU.
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **_quantization(quantize, hardware),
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


def block_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Every linear layer but the head, by name. GPT-2's are Conv1D: a Linear with its weight transposed."""
    head = set(model.get_output_embeddings().modules())
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer not in head
    }


def quantization_in_use(model: nn.Module) -> str:
    """For the plan: how the frozen layers are stored, and what multiplies them."""
    if getattr(model, "is_loaded_in_4bit", False):
        return "nf4, bitsandbytes"
    return "int8, bitsandbytes" if getattr(model, "is_loaded_in_8bit", False) else "none"


def _quantization(quantize: Quantize, hardware: Hardware) -> dict[str, Any]:
    if quantize == "none":
        return {}
    # It logs a line about casting its input for every product.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    config = BitsAndBytesConfig(
        load_in_8bit=quantize == "int8",
        load_in_4bit=quantize == "nf4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=hardware.dtype,
    )
    return {"quantization_config": config}
