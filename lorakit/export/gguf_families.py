"""A model's settings and weights under llama.cpp's names, and back. Each family is a row of one table."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.pytorch_utils import Conv1D

# llama.cpp's name for each setting, and transformers'.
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
}
_GEMMA = _LLAMA | {"attention.sliding_window": "sliding_window"}
_LFM2 = _LLAMA | {"attention.layer_norm_rms_epsilon": "norm_eps", "shortconv.l_cache": "conv_L_cache"}
_GRANITE = _LLAMA | {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_SCALINGS = ("linear", "yarn")
_ROPE_FACTORS = {"llama3": ["rope_freqs"], "longrope": ["rope_factors_short", "rope_factors_long"]}
"""These scalings slow each rotation by a factor of its own. The factors are tensors of these names."""
_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_name_map = cache(gguf.get_tensor_name_map)

# What llama.cpp takes for granted in every family that has the setting.
_USUAL = {
    **dict.fromkeys(("activation_function", "hidden_activation"), _GELUS),
    **dict.fromkeys(("attention_bias", "mlp_bias", "conv_bias", "scale_attn_by_inverse_layer_idx"), (False,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "num_local_experts"), (None, 0)),
    "hidden_act": ("silu", "swish"),
    "scale_attn_weights": (True,),
    "position_embedding_type": ("rope",),
}
_USUAL_IN_ROPE: dict[str, Any] = {
    "partial_rotary_factor": 1,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
}
_USUAL_IN_ROPE |= dict.fromkeys(("attention_factor", "mscale"))
_LOCAL_ROPE = {"rope_type": "default", "rope_theta": 10_000}


def _whole_heads(config: Any) -> dict[str, Any]:
    return {"head_dim": config.hidden_size // config.num_attention_heads}


def _every_fourth(config: Any) -> dict[str, Any]:
    return {"no_rope_layers": [int(n % 4 != 3) for n in range(config.num_hidden_layers)]}


def _every_sixth(config: Any) -> dict[str, Any]:
    """The attention's scale is another in the 27B model, which llama.cpp knows by its depth."""
    depth = config.num_hidden_layers
    return {
        "layer_types": ["full_attention" if n % 6 == 5 else "sliding_attention" for n in range(depth)],
        "query_pre_attn_scalar": _whole_heads(config)["head_dim"] if depth == 62 else config.head_dim,
    }


class Family(NamedTuple):
    architecture: str
    """llama.cpp's name for it."""
    settings: dict[str, str]
    rope_scalings: tuple[str, ...] = ()
    fixed: Callable[[Any], dict[str, Any]] = lambda config: {}
    """Further settings that llama.cpp takes for granted, which follow from the others."""
    other_layers: str | None = None
    """The type of layer that it has beside full attention."""
    interleaves: bool = False
    """transformers rotates a head's two halves against each other, and llama.cpp here its neighbours."""
    norm_offset: int = 0
    """What transformers adds to the weights of each norm."""


FAMILIES = {
    "gpt2": Family("gpt2", _GPT2),
    "llama": Family("llama", _LLAMA, (*_SCALINGS, "llama3"), interleaves=True),
    "qwen2": Family("qwen2", _LLAMA, _SCALINGS, _whole_heads),
    "qwen3": Family("qwen3", _LLAMA, _SCALINGS),
    "smollm3": Family("smollm3", _LLAMA, _SCALINGS, _every_fourth, interleaves=True),
    "gemma3_text": Family("gemma3", _GEMMA, ("linear",), _every_sixth, "sliding_attention", norm_offset=1),
    "lfm2": Family("lfm2", _LFM2, (), _whole_heads, "conv"),
    "phi3": Family("phi3", _LLAMA, ("longrope",), _whole_heads),
    "granite": Family("granite", _GRANITE, interleaves=True),
    "granitemoehybrid": Family("granite", _GRANITE, interleaves=True),  # Granite 4, without Mamba or experts.
}
"""By transformers' model type. A file is read back as the first that has its architecture."""


def unsupported(config: PreTrainedConfig) -> list[str]:
    """llama.cpp knows one of each architecture. It would run a variant as that one, without a word."""
    family, rope = FAMILIES[config.model_type], _rope(config)
    usual: dict[str, Any] = {key: values for key, values in _USUAL.items() if hasattr(type(config), key)}
    usual |= {key: [value] for key, value in family.fixed(config).items()}
    found = [key for key, values in usual.items() if getattr(config, key, values[0]) not in values]
    if {*(getattr(config, "layer_types", None) or ())} - {"full_attention", family.other_layers}:
        found.insert(0, "layer_types")
    usual_rope = {} if family.architecture == "phi3" else _USUAL_IN_ROPE
    if (
        rope.get("rope_type", "default") not in ("default", *family.rope_scalings)
        or any(rope.get(key) not in (None, value) for key, value in usual_rope.items())
        or (family.settings is _GEMMA and config.rope_parameters["sliding_attention"] != _LOCAL_ROPE)
    ):
        found.append("rope_parameters")
    return found


def context_length(config: PreTrainedConfig) -> int:
    """llama.cpp runs Phi without its window, and picks longrope's factors by the context, not by the text."""
    limits = [config.max_position_embeddings]
    if config.model_type == "phi3":
        limits += [config.sliding_window, _rope(config).get("original_max_position_embeddings")]
    return min(filter(None, limits))


def settings_of(model: PreTrainedModel) -> dict[str, Any]:
    config = model.config.get_text_config()
    family, rope, head = FAMILIES[config.model_type], _rope(config), _head_dim(config)
    found = {key: getattr(config, name, None) or head for key, name in family.settings.items()}
    found |= {key: float(value) for key, value in found.items() if key.endswith("scale")}
    found["context_length"] = context_length(config)
    found["feed_forward_length"] = weights_of(model)["blk.0.ffn_down.weight"].shape[1]
    if family.other_layers == "conv":
        heads = [0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types]
        found["attention.head_count_kv"] = heads
    if rope:
        found["rope.freq_base"] = float(rope["rope_theta"])
        found["rope.dimension_count"] = int(head * rope.get("partial_rotary_factor", 1))
    if (scaling := rope.get("rope_type")) in _SCALINGS:
        found |= {"rope.scaling.type": scaling, "rope.scaling.factor": float(rope["factor"])}
    if scaling == "yarn":
        found["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if scaling == "longrope":
        found["rope.scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[scaling](config)[1])
    return found


def config_of(architecture: str, settings: dict[str, Any], **more: Any) -> PreTrainedConfig:
    """The model that llama.cpp makes of a file's settings."""
    kind, family = next(row for row in FAMILIES.items() if row[1].architecture == architecture)
    more |= {name: settings[key] for key, name in family.settings.items()}
    if rope := {name: settings[key] for key, name in _ROPE.items() if key in settings}:
        rope = {"rope_type": "default"} | rope
        if (share := settings["rope.dimension_count"] / more["head_dim"]) < 1:
            rope["partial_rotary_factor"] = share
        more["rope_parameters"] = {"full_attention": rope} if "sliding_window" in more else rope
    if isinstance(heads := more.get("num_key_value_heads"), list):
        more |= {"num_key_value_heads": max(heads), "block_auto_adjust_ff_dim": False}
        more["layer_types"] = ["full_attention" if count else "conv" for count in heads]
    config = AutoConfig.for_model(kind, **more)
    config.update(family.fixed(config))
    return config


def weights_of(model: PreTrainedModel) -> dict[str, Tensor]:
    """Views, so that a file can be read into them too. A tied head and an image encoder are left out."""
    config, found = model.config.get_text_config(), dict[str, Tensor]()
    for name, param in model.named_parameters():
        is_transposed = param.dim() == 2 and isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D)
        if not name.startswith(("model.vision_tower.", "model.multi_modal_projector.")):
            found |= arranged(config, name, param.data.T if is_transposed else param.data)
    return found


def arranged(config: PreTrainedConfig, name: str, rows: Tensor) -> dict[str, Tensor]:
    """A weight's rows, or LoRA's B, as llama.cpp names and orders them. The rows may span several axes."""
    family, name = FAMILIES[config.model_type], name.replace("language_model.", "")
    name = name.replace("shared_mlp.output_linear", "mlp.down_proj")
    if (fused := "shared_mlp.input_linear") in name:
        gate, up = (name.replace(fused, f"mlp.{part}_proj") for part in ("gate", "up"))
        return arranged(config, gate, rows.chunk(2)[0]) | arranged(config, up, rows.chunk(2)[1])
    if family.interleaves and name.endswith(("q_proj.weight", "k_proj.weight")):
        rows = rows.unflatten(0, (-1, 2, _head_dim(config) // 2)).transpose(1, 2)
    names = _name_map(gguf.MODEL_ARCH[family.architecture.upper()], config.num_hidden_layers)
    return {str(names.get_name(name, (".weight", ".bias"))): rows}


def rope_factors(config: PreTrainedConfig) -> dict[str, Tensor]:
    """Those of a short text, whatever context llama.cpp is started with."""
    if (scaling := _rope(config).get("rope_type")) not in _ROPE_FACTORS:
        return {}
    scaled = ROPE_INIT_FUNCTIONS[scaling](config)[0]
    unscaled = config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
    return {f"{name}.weight": unscaled / scaled for name in _ROPE_FACTORS[scaling]}


def _rope(config: PreTrainedConfig) -> dict[str, Any]:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention", rope)


def _head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
