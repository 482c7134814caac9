"""A model and its tokenizer as one GGUF file, which llama.cpp and Ollama run."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.pytorch_utils import Conv1D

from lorakit.adapter.manifest import record_of_weights
from lorakit.adapter.open import SavedModel
from lorakit.console import no_bars
from lorakit.errors import UserError
from lorakit.export.gguf_tokenizer import added_tokens, pre_tokenizer_name, read_tokenizer, write_tokenizer
from lorakit.export.merge import Exporter
from lorakit.model.files import ModelFiles, reading
from lorakit.system.file_names import GGUF
from lorakit.system.hardware import Hardware

try:
    import gguf
except ImportError:
    raise UserError("GGUF files need the gguf package. Run: pip install 'lorakit[gguf]'") from None

ARCHITECTURES = ("gpt2", "llama", "qwen2", "qwen3")
"""transformers and llama.cpp call them the same."""
_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "q8_0": "Q8_0"}
_Q8_BLOCK = 32
_ROPE_FACTORS = "rope_freqs.weight"
_VOCABULARY = [f"tokenizer.ggml.{key}" for key in ("tokens", "token_type", "merges", "scores")]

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


class GGUFExporter(Exporter):
    folder_suffix, weights = "gguf", GGUF

    def check(self) -> None:
        config, name = self.saved.source.config, self.saved.source.name
        if config.model_type not in ARCHITECTURES:
            raise UserError(
                f"lorakit writes GGUF for GPT-2, Llama, Qwen2 and Qwen3 models, and {name} is a "
                f"{config.model_type} model. Merge without --format, then run llama.cpp's "
                "convert_hf_to_gguf.py on the merged folder."
            )
        unsupported = _unsupported(config) if pre_tokenizer_name(self.saved.tokenizer) else ["tokenizer"]
        if unsupported:
            raise UserError(
                f"lorakit cannot write the {unsupported[0]} of {name} as GGUF, so llama.cpp would give other "
                "text. Merge without --format, and run the model with transformers."
            )
        shape = _settings(config)
        heads = shape["attention.head_count"] * shape.get("attention.key_length", 0)
        widths = (shape["embedding_length"], shape["feed_forward_length"], heads)
        if self.dtype == "q8_0" and any(width % _Q8_BLOCK for width in widths):
            raise UserError(f"q8_0 needs layers whose width is a multiple of {_Q8_BLOCK}. Use --dtype fp16.")

    def write(self, model: PreTrainedModel, folder: Path) -> None:
        config, kind = model.config, _TYPES[self.dtype]
        writer = gguf.GGUFWriter(folder / GGUF, config.model_type)
        add: dict[type, Callable] = {
            int: writer.add_uint32,
            float: writer.add_float32,
            str: writer.add_string,
        }
        for key, value in _settings(config).items():
            add[type(value)](f"{config.model_type}.{key}", value)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        write_tokenizer(writer, self.template, config.vocab_size)
        writer.add_add_bos_token(bool(self.prompts.added_start))
        writer.add_add_space_prefix(self.prompts.adds_space)
        if (answers := self.saved.answers).is_found:  # llama.cpp takes these for its defaults.
            writer.add_sampling_temp(answers.sampling["temperature"])
            writer.add_sampling_top_p(answers.sampling["top_p"])
            writer.add_sampling_top_k(0)
            writer.add_sampling_min_p(0)
            writer.add_sampling_penalty_repeat(1)
        if chat_template := self.prompts.gguf_template():
            writer.add_chat_template(chat_template)
        for name, tensor in _tensors(model).items():
            stored_as = gguf.GGMLQuantizationType[_tensor_type(name, tensor, kind)]
            writer.add_tensor(name, gguf.quantize(tensor.numpy(), stored_as), raw_dtype=stored_as)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()

    def read(self, folder: Path) -> PreTrainedModel:
        return _GGUFFiles(str(folder), None, folder, False).load_model()


def _unsupported(config: PreTrainedConfig) -> list[str]:
    """llama.cpp knows one of each architecture. It would run a variant as that one, without a word."""
    if config.model_type == "gpt2":
        alike = {
            "activation": config.activation_function in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
            "attention scale": config.scale_attn_weights and not config.scale_attn_by_inverse_layer_idx,
        }
    else:
        rope, width = config.rope_parameters, _head_dim(config) * config.num_attention_heads
        scalings = ["default", "linear", "yarn"]
        if config.model_type == "llama":
            scalings.append("llama3")
        alike = {
            "activation": config.hidden_act in ("silu", "swish"),
            "bias": not getattr(config, "attention_bias", False) and not getattr(config, "mlp_bias", False),
            "head size": config.model_type != "qwen2" or width == config.hidden_size,
            "sliding window": "sliding_attention" not in (getattr(config, "layer_types", None) or ()),
            "rope scaling": rope["rope_type"] in scalings
            and all(rope.get(key) in (None, value) for key, value in _FIXED_IN_ROPE.items()),
        }
    return [part for part, is_alike in alike.items() if not is_alike]


def _settings(config: PreTrainedConfig) -> dict[str, Any]:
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


def _head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """The weights under llama.cpp's names, with their rows in its order. A tied head is left out."""
    config, tensors = model.config, {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, param in model.named_parameters():
        layer, _, kind = name.rpartition(".")
        tensor = param.data
        if kind == "weight" and isinstance(model.get_submodule(layer), Conv1D):
            tensor = tensor.T
        elif config.model_type == "llama" and layer.endswith(("q_proj", "k_proj")):
            # transformers rotates a head's two halves against each other, and llama.cpp its neighbours.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        tensors[str(names.get_name(name, (".weight", ".bias")))] = tensor
    rope = getattr(config, "rope_parameters", None)
    if rope and rope["rope_type"] == "llama3":  # It slows each rotation by a factor of its own.
        unscaled = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        tensors[_ROPE_FACTORS] = unscaled / model.model.rotary_emb.inv_freq
    return tensors


def _tensor_type(name: str, tensor: Tensor, wanted: str) -> str:
    if tensor.dim() == 1 or name == "position_embd.weight":
        return "F32"  # llama.cpp adds these in fp32.
    # With the head in 8 bits too, distilgpt2's predictions diverge fifty times as far.
    return wanted if name.startswith("blk.") or wanted == "F32" else "F16"


class _GGUFFiles(ModelFiles):
    """Read back from nothing but the file. transformers' reader takes the weights, independently of us.

    It would overlook GPT-2's inner width, Qwen3's head size, rope scaling and how the text is split.
    """

    @cached_property
    def _reader(self) -> gguf.GGUFReader:
        with reading(self.folder / GGUF, "settings"):
            return gguf.GGUFReader(self.folder / GGUF)

    @cached_property
    def fields(self) -> dict[str, Any]:
        return {name: field.contents() for name, field in self._reader.fields.items()}

    @cached_property
    def config(self) -> PreTrainedConfig:
        fields, kind = self.fields, self.fields["general.architecture"]

        def read(names: dict[str, str]) -> dict[str, Any]:
            return {name: fields[f"{kind}.{key}"] for key, name in names.items() if f"{kind}.{key}" in fields}

        rope = {"rope_parameters": {"rope_type": "default"} | read(_ROPE)}
        return AutoConfig.for_model(
            kind,
            **(read(_GPT2) if kind == "gpt2" else read(_LLAMA) | rope),
            **{f"{name}_token_id": fields[f"tokenizer.ggml.{name}_token_id"] for name in ("bos", "eos")},
            vocab_size=len(fields["tokenizer.ggml.tokens"]),
            tie_word_embeddings=all(tensor.name != "output.weight" for tensor in self._reader.tensors),
        )

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        with reading(self.folder / GGUF, "tokenizer"):
            return read_tokenizer(self.fields)

    def load_model(self) -> PreTrainedModel:
        # The reader draws a bar that has no switch.
        with reading(self.folder / GGUF, "weights"), no_bars(), redirect_stderr(io.StringIO()):
            model = AutoModelForCausalLM.from_pretrained(
                self.folder, gguf_file=GGUF, config=self.config, dtype=torch.float32
            )
        for tensor in self._reader.tensors:
            if tensor.name == _ROPE_FACTORS:
                model.model.rotary_emb.inv_freq /= torch.tensor(tensor.data)
        return model


class _GGUFModel(SavedModel):
    source: _GGUFFiles

    def load(self, hardware: Hardware) -> PreTrainedModel:
        return self.source.load_model().to(hardware.device)


def open_gguf(folder: Path, trust_remote_code: bool) -> SavedModel:
    """So that `share` checks the very model that it hands on."""
    source = _GGUFFiles(str(folder), None, folder, trust_remote_code)
    return _GGUFModel(source, record_of_weights(folder), source.load_tokenizer(), None)


def gguf_texts(file: Path) -> list[object]:
    """The file's settings and added tokens."""
    fields = {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}
    return [{name: value for name, value in fields.items() if name not in _VOCABULARY}, added_tokens(fields)]
