"""A model's settings and weights in llama.cpp's terms, and back."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

ARCHITECTURES = ("gpt2", "llama", "qwen2", "qwen3")
"""transformers and llama.cpp call them the same."""
ROPE_FACTORS = "rope_freqs.weight"

_SHAPE = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
_GPT2 = _SHAPE | {"feed_forward_length": "n_inner", "attention.layer_norm_epsilon": "layer_norm_epsilon"}
_LLAMA = _SHAPE | {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "rope.dimension_count": "head_dim",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_FIXED_IN_ROPE = {
    "partial_rotary_factor": 1,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
}


def unlike_llama_cpp(config: PreTrainedConfig) -> list[str]:
    """llama.cpp knows one of each architecture. It would run a variant as that one, without a word."""
    if config.model_type == "gpt2":
        alike = {
            "activation": config.activation_function in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
            "attention scale": config.scale_attn_weights and not config.scale_attn_by_inverse_layer_idx,
        }
    else:
        rope, width = config.rope_parameters, _head_dim(config) * config.num_attention_heads
        scalings = ("default", "linear", "yarn", *["llama3"] * (config.model_type == "llama"))
        alike = {
            "activation": config.hidden_act in ("silu", "swish"),
            "bias": not getattr(config, "attention_bias", False) and not getattr(config, "mlp_bias", False),
            "head size": config.model_type != "qwen2" or width == config.hidden_size,
            "sliding window": "sliding_attention" not in (getattr(config, "layer_types", None) or ()),
            "rope scaling": rope["rope_type"] in scalings
            and all(rope.get(key) in (None, value) for key, value in _FIXED_IN_ROPE.items()),
        }
    return [part for part, is_alike in alike.items() if not is_alike]


def settings(config: PreTrainedConfig) -> dict[str, Any]:
    if config.model_type == "gpt2":
        found = {key: getattr(config, name) for key, name in _GPT2.items()}
        return found | {"feed_forward_length": config.n_inner or 4 * config.n_embd}
    found = {key: getattr(config, name, None) or _head_dim(config) for key, name in _LLAMA.items()}
    rope = config.rope_parameters
    found["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        found |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
    if rope["rope_type"] == "yarn":
        found["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return found


def read_config(fields: dict[str, Any], *, is_tied: bool) -> PreTrainedConfig:
    kind = fields["general.architecture"]

    def read(names: dict[str, str]) -> dict[str, Any]:
        return {name: fields[f"{kind}.{key}"] for key, name in names.items() if f"{kind}.{key}" in fields}

    rope = {"rope_parameters": {"rope_type": "default"} | read(_ROPE)}
    return AutoConfig.for_model(
        kind,
        **(read(_GPT2) if kind == "gpt2" else read(_LLAMA) | rope),
        **{f"{name}_token_id": fields[f"tokenizer.ggml.{name}_token_id"] for name in ("bos", "eos")},
        vocab_size=len(fields["tokenizer.ggml.tokens"]),
        tie_word_embeddings=is_tied,
    )


def weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """Views of the weights, with their rows in llama.cpp's order. A tied head is left out."""
    views = {}
    for name, parameter in model.named_parameters():
        layer, _, kind = name.rpartition(".")
        view = parameter.data
        if kind == "weight" and isinstance(model.get_submodule(layer), Conv1D):
            view = view.T
        elif model.config.model_type == "llama" and layer.endswith(("q_proj", "k_proj")):
            # transformers rotates a head's two halves against each other, and llama.cpp its neighbours.
            view = view.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2)
        views[name] = view
    return views


def rope_factors(model: PreTrainedModel) -> dict[str, Tensor]:
    """Llama 3 slows each rotation by a factor of its own, which the file holds as a tensor."""
    rope = getattr(model.config, "rope_parameters", None)
    if not rope or rope["rope_type"] != "llama3":
        return {}
    size = model.config.head_dim
    unscaled = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    return {ROPE_FACTORS: unscaled / model.model.rotary_emb.inv_freq}


def _head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
