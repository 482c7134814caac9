"""From a description of a model to the model: `build_model` is the one place where weights load."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from peft import LoraConfig, PeftModel
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from lorakit.console import no_bars
from lorakit.errors import UserError
from lorakit.model import quantize as quantization
from lorakit.model.embeddings import make_rows, move_rows_towards
from lorakit.model.files import ModelFiles, reading, saved_dtype, saved_quantization
from lorakit.model.lora import add_lora, copy_adapter, load_adapter, offline, rewrites_base
from lorakit.recipe import Quantize, ScratchSection
from lorakit.system.hardware import CPU, DTYPES

Model = PeftModel | PreTrainedModel
Quantization = Quantize | Literal["streamed"]
"""Streamed, the frozen layers stay in their file: exact and small, but slow. That suits a reference."""

# Offline, it warns about each kernel that it then does not find.
logging.getLogger("kernels").setLevel(logging.ERROR)


@dataclass(frozen=True)
class ModelSpec:
    """All that decides a model's weights. The same spec always builds the same model."""

    files: ModelFiles
    """The base, and the saved adapter that goes on it if there is one."""
    device: torch.device = CPU
    vocab_size: int = 0
    """The tokenizer's length. The base gets a row for each token that it has none for."""
    new_tokens: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """Ids whose rows start afresh, each with the old tokens that its row starts near, if any."""
    lora: LoraConfig | None = None
    train: bool = False
    """Whether it is to be trained: LoRA if there is a config, else every weight."""
    seed: int = 0
    scratch: GPT2Config | None = None
    """A new model of this shape takes the base's place."""
    scale: float = 1
    """The weight of a saved adapter's update."""

    @property
    def config(self) -> PreTrainedConfig:
        return self.scratch or self.files.config


def build_model(spec: ModelSpec, precision: str = "fp32", quantize: Quantization = "none") -> Model:
    """A stock transformers or peft model. `precision` and `quantize` say how its frozen layers are kept."""
    if spec.scratch:
        torch.manual_seed(spec.seed)
        base = GPT2LMHeadModel(copy.deepcopy(spec.scratch)).to(spec.device)
    else:
        is_frozen = spec.lora or not spec.train
        base = _load_base(spec, DTYPES[precision], quantize) if is_frozen else _load_base(spec)
        make_rows(base, sorted({*spec.new_tokens, *range(spec.files.vocab_size, spec.vocab_size)}))
        move_rows_towards(base, spec.new_tokens)
    if spec.train:
        turn_off_dropout(base)
    if not spec.lora:
        return base

    config = copy.deepcopy(spec.lora)  # peft writes to it.
    if spec.train:
        torch.manual_seed(spec.seed)
        model = add_lora(base, config, spec.files.revision)
        if spec.files.adapter:
            copy_adapter(model, spec.files)
    else:
        model = load_adapter(base, spec.files, config, spec.scale)
    if precision != "fp32":
        quantization.store_frozen_as(base, DTYPES[precision])
    return model


def meta_model(spec: ModelSpec) -> PreTrainedModel:
    """The base's layers without any weights, to check settings against before the long load."""
    with torch.device("meta"):
        if spec.scratch:
            return GPT2LMHeadModel(copy.deepcopy(spec.scratch))
        _check_supported(spec.files)
        with _building(spec.files, "config.json"):
            return AutoModelForCausalLM.from_config(
                spec.config, trust_remote_code=spec.files.trust_remote_code
            )


def scratch_config(shape: ScratchSection, tokenizer: PreTrainedTokenizerBase) -> GPT2Config:
    return GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=shape.context,
        n_embd=shape.width,
        n_layer=shape.layers,
        n_head=shape.heads,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )


def turn_off_dropout(base: PreTrainedModel) -> None:
    """It costs a seventh of a step, and would make the result depend on the micro-batch. LoRA has its own."""
    for name, module in base.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for rate in ("dropout", "attention_dropout", "hidden_dropout"):
            if isinstance(vars(module).get(rate), float):
                setattr(module, rate, 0.0)


def _load_base(
    spec: ModelSpec, dtype: torch.dtype = torch.float32, quantize: Quantization = "none"
) -> PreTrainedModel:
    """What is not quantized is fp32, but for the frozen blocks on a GPU."""
    files, device = spec.files, spec.device
    _check_supported(files)
    if quantize in ("int8", "nf4") and spec.lora and rewrites_base(spec.lora.init_lora_weights):
        raise UserError(
            f"{files.adapter} rewrites its base when it loads (init_lora_weights), which needs float "
            "weights. Do not quantize it, or run `lorakit merge` on it first."
        )
    bits = quantization.effective_quantize(files, "none" if quantize == "streamed" else quantize)
    if not quantization.kernel_obstacle(bits, device, files.config):
        return quantization.to_int8(_from_pretrained(files, CPU, saved_dtype(files)))
    if bits != "none":
        options = quantization.bitsandbytes_options(files, bits, dtype)
        return quantization.keep_trainable(_from_pretrained(files, device, torch.float32, **options))
    if quantize == "streamed":
        from lorakit.model.streaming import streamed

        return streamed(_from_pretrained(files, CPU, saved_dtype(files)))
    if dtype != torch.float32 and device != CPU:
        return quantization.to_gpu_in_16_bits(_from_pretrained(files, CPU, saved_dtype(files)), dtype, device)
    return _from_pretrained(files, device, torch.float32)


@no_bars()
def _from_pretrained(
    files: ModelFiles, device: torch.device, dtype: torch.dtype, **options: Any
) -> PreTrainedModel:
    use_safetensors = files.weight_files[0].suffix == ".safetensors"
    with _building(files, "weights"):
        model, report = AutoModelForCausalLM.from_pretrained(
            files.folder,
            device_map={"": device},
            dtype=dtype,
            use_safetensors=use_safetensors,
            trust_remote_code=files.trust_remote_code,
            # By default it fetches kernels from the Hub, and each train() or eval() undoes our patches.
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    # transformers fills these in at random, and only logs it.
    if absent := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise UserError(
            f"{files.name}: {len(absent)} weights that a causal language model needs are missing or of "
            f"another shape, such as {absent[0]}. Name a whole model of the GPT kind."
        )
    model.name_or_path = files.name
    return model


@contextmanager
def _building(files: ModelFiles, what: str) -> Iterator[None]:
    """Around the making of a model from its files."""
    # A model's own code may lie in another repository.
    with reading(files.name, f"{what} as a causal language model"), offline(not files.trust_remote_code):
        yield


def _check_supported(files: ModelFiles) -> None:
    config = files.config
    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    if _reads_ahead(config) or not (config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or has_own_code):
        raise UserError(
            f"{files.name} is a {config.model_type} model, which is no causal language model. "
            "Name one of the GPT kind, such as GPT-2, Llama, Qwen or Gemma."
        )
    saved_quantization(files)


def _reads_ahead(config: PreTrainedConfig) -> bool:
    """transformers would load BERT as a causal model, which then sees the very token that it predicts."""
    masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return (
        config.is_encoder_decoder
        or (masked and not getattr(config, "is_decoder", False))
        or getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")
    )
