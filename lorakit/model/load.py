"""Loading a base model's weights, or making new ones."""

import itertools
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from lorakit.console import no_bars
from lorakit.errors import UserError
from lorakit.model.layers import convertible_layers, hold_in
from lorakit.model.quantize import backend_for, effective_quantize, saved_dtype
from lorakit.model.source import ModelSource
from lorakit.model.streaming import streamed
from lorakit.model.support import building, check_supported
from lorakit.recipe import Quantize, ScratchSection
from lorakit.system.hardware import Hardware

Storage = Quantize | Literal["streamed"]
"""How the frozen layers are kept. Streamed, they stay in their file: exact and small, but slow."""


def load_base(
    source: ModelSource, hardware: Hardware, storage: Storage = "none", *, is_frozen: bool = False
) -> PreTrainedModel:
    """The base on its device. What is not quantized is fp32, but for a frozen base's blocks on a GPU."""
    check_supported(source)
    load = partial(_from_pretrained, source, hardware.device)
    quantize = effective_quantize(source, "none" if storage == "streamed" else storage)
    if quantize == "none" and is_frozen and hardware.precision != "fp32" and hardware.device.type != "cpu":
        return _sent_in_16_bits(source, hardware)
    if quantize == "none":
        return (
            streamed(load(dtype=saved_dtype(source))) if storage == "streamed" else load(dtype=torch.float32)
        )
    return backend_for(quantize, hardware, source.config).load(load, source, quantize, hardware)


def skeleton(source: ModelSource) -> PreTrainedModel:
    """The base's layers without any weights, to check settings against before the long load."""
    check_supported(source)
    with building(source, "config.json"), torch.device("meta"):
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


def turn_off_dropout(base: PreTrainedModel) -> None:
    """It costs a seventh of a step, and would make the result depend on the micro-batch. LoRA has its own."""
    for name, module in base.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for rate in ("dropout", "attention_dropout", "hidden_dropout"):
            if isinstance(vars(module).get(rate), float):
                setattr(module, rate, 0.0)


def _sent_in_16_bits(source: ModelSource, hardware: Hardware) -> PreTrainedModel:
    """Layer by layer from the mapped file, or the GPU would need room for all of it in fp32."""
    model = _from_pretrained(source, torch.device("cpu"), dtype=saved_dtype(source))
    rounded = convertible_layers(model).values()
    for layer in rounded:
        hold_in(layer, hardware.dtype, hardware.device)
    kept = {id(each) for layer in rounded for each in layer.parameters()}
    for each in itertools.chain(model.parameters(), model.buffers()):
        if id(each) not in kept and each.is_floating_point():
            each.data = each.data.float()
    model.config.dtype = torch.float32
    return model.to(hardware.device)


@no_bars()
def _from_pretrained(source: ModelSource, device: torch.device, **options: Any) -> PreTrainedModel:
    use_safetensors = source.weight_files[0].suffix == ".safetensors"
    with building(source, "weights"):
        model, report = AutoModelForCausalLM.from_pretrained(
            source.folder,
            device_map={"": device},
            use_safetensors=use_safetensors,
            trust_remote_code=source.trust_remote_code,
            # By default it fetches kernels from the Hub, and each train() or eval() undoes our patches.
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
