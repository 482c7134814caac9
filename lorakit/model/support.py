"""Which models lorakit can use, judged by config.json alone. docs/models.md has the table."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from lorakit.errors import UserError
from lorakit.model.layers import replaced
from lorakit.model.source import ADAPTER_CONFIG, ModelSource, reading
from lorakit.recipe import Quantize
from lorakit.system.file_names import MANIFEST

# Offline, it warns about each kernel that it then does not find.
logging.getLogger("kernels").setLevel(logging.ERROR)


@contextmanager
def building(source: ModelSource, what: str) -> Iterator[None]:
    """Around the making of a model from its files."""
    # A model's own code may lie in another repository.
    with reading(source.name, f"{what} as a causal language model"), offline(not source.trust_remote_code):
        yield


@contextmanager
def offline(wanted: bool = True) -> Iterator[None]:
    """Merely importing bitsandbytes, or GPT-Neo's code, would ask the Hub for native kernels."""
    with replaced([(constants, "HF_HUB_OFFLINE", wanted or constants.HF_HUB_OFFLINE)]):
        yield


def saved_quantization(source: ModelSource) -> Quantize:
    """What the files hold. Of all quantized forms, only that of bitsandbytes can be trained on."""
    saved = getattr(source.config, "quantization_config", None)
    if not saved:
        return "none"
    if saved.get("quant_method", "bitsandbytes") == "bitsandbytes":
        if saved.get("load_in_4bit"):
            return "nf4"
        if saved.get("load_in_8bit"):
            return "int8"
    raise UserError(
        f"{source.name} is saved in a quantized form ({saved.get('quant_method', 'MLX or the like')}) that "
        "lorakit does not read. Name the float model that it was made from; model.quantize saves the memory."
    )


def check_float(source: ModelSource, purpose: str) -> None:
    if saved_quantization(source) != "none":
        where = "in its place"
        if source.adapter:
            where = f"as base_model_name_or_path in {ADAPTER_CONFIG}"
            if (source.adapter / MANIFEST).exists():
                where += f", and set base.fingerprint in {MANIFEST} to null"
        raise UserError(
            f"{source.name} is saved in bitsandbytes form, and {purpose} needs float weights. "
            f"Name the float model that it was made from {where}."
        )


def check_supported(source: ModelSource) -> None:
    config = source.config
    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    if _reads_ahead(config) or not (config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or has_own_code):
        raise UserError(
            f"{source.name} is a {config.model_type} model, which is no causal language model. "
            "Name one of the GPT kind, such as GPT-2, Llama, Qwen or Gemma."
        )
    saved_quantization(source)


def _reads_ahead(config: PreTrainedConfig) -> bool:
    """transformers would load BERT as a causal model, which then sees the very token that it predicts."""
    masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return (
        config.is_encoder_decoder
        or (masked and not getattr(config, "is_decoder", False))
        or getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")
    )
