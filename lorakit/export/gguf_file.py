"""A GPT-2 model and its tokenizer as one GGUF file, which llama.cpp and Ollama run."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from lorakit.adapter.saved import SavedModel
from lorakit.errors import UserError

try:
    import gguf
except ImportError:
    raise UserError("--format gguf needs the gguf package. Run: pip install 'lorakit[gguf]'") from None

_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "q8_0": "Q8_0"}
_Q8_BLOCK = 32


def check_exportable(saved: SavedModel, dtype: str) -> None:
    """llama.cpp knows one GPT-2. It would run any variant as that one, and give other text without a word."""
    config, definition = saved.source.config, _definition(saved.tokenizer)
    splitter = definition["pre_tokenizer"] or {}
    if config.model_type != "gpt2":
        raise UserError(
            f"lorakit writes GGUF for GPT-2 models, and {saved.source.name} is a {config.model_type} model. "
            "Merge without --format, then run llama.cpp's convert_hf_to_gguf.py on the merged folder."
        )
    like_gpt2 = {
        "activation": config.activation_function in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
        "attention scale": config.scale_attn_weights and not config.scale_attn_by_inverse_layer_idx,
        "tokenizer": definition["model"]["type"] == "BPE"
        and not definition["normalizer"]
        and splitter.get("type") == "ByteLevel"
        and not splitter["add_prefix_space"],
    }
    if unlike := [part for part, alike in like_gpt2.items() if not alike]:
        raise UserError(
            f"The {unlike[0]} of {saved.source.name} is not GPT-2's, which is the one that llama.cpp would "
            "use. Merge without --format, and run the model with transformers."
        )
    if dtype == "q8_0" and (config.n_embd % _Q8_BLOCK or (config.n_inner or 0) % _Q8_BLOCK):
        raise UserError(f"q8_0 needs layers whose width is a multiple of {_Q8_BLOCK}. Use --dtype fp16.")


def write_gguf(model: PreTrainedModel, saved: SavedModel, dtype: str, file: Path) -> None:
    config, kind = model.config, _TYPES[dtype]
    writer = gguf.GGUFWriter(file, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_tokenizer(writer, saved, config.vocab_size)
    for name, tensor in _tensors(model).items():
        stored_as = gguf.GGMLQuantizationType[_kind_of(name, tensor, kind)]
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), stored_as), raw_dtype=stored_as)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def read_gguf(file: Path, config: PreTrainedConfig) -> PreTrainedModel:
    """The file's weights in a float model, to check what was written."""
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    found = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for name, tensor in _tensors(model).items():
        values = gguf.dequantize(found[name].data, found[name].tensor_type)
        tensor.copy_(torch.from_numpy(np.array(values)))
    return model


def _kind_of(name: str, tensor: torch.Tensor, wanted: str) -> str:
    if tensor.dim() == 1 or name == "position_embd.weight":
        return "F32"  # llama.cpp adds these in fp32.
    # With the head in 8 bits too, distilgpt2's predictions diverge fifty times as far.
    return wanted if name.startswith("blk.") or wanted == "F32" else "F16"


def _tensors(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Views of the weights, under llama.cpp's names and as (outputs, inputs). A tied head is left out."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, model.config.n_layer)
    tensors = {}
    for name, parameter in model.named_parameters():
        layer, _, kind = name.rpartition(".")
        transposed = kind == "weight" and isinstance(model.get_submodule(layer), Conv1D)
        tensors[f"{names[layer]}.{kind}"] = parameter.data.T if transposed else parameter.data
    return tensors


def _add_tokenizer(writer: "gguf.GGUFWriter", saved: SavedModel, rows: int) -> None:
    """One token for each embedding row. llama.cpp does not print control tokens, so ours are not such."""
    tokenizer, template, types = saved.tokenizer, saved.template, gguf.TokenType
    definition = _definition(tokenizer)
    tokens = {id_: (f"[unused {id_}]", types.UNUSED) for id_ in range(rows)}
    tokens |= {id_: (text, types.NORMAL) for text, id_ in definition["model"]["vocab"].items()}
    tokens |= {
        id_: (text, types.CONTROL if id_ in (template.start_id, template.end_id) else types.USER_DEFINED)
        for text, id_ in template.tokenizer.added_ids.items()
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([text for text, _ in tokens.values()])
    writer.add_token_types([kind for _, kind in tokens.values()])
    writer.add_token_merges([" ".join(pair) for pair in definition["model"]["merges"]])
    writer.add_bos_token_id(template.start_id)
    writer.add_eos_token_id(template.end_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _definition(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    return json.loads(tokenizer.backend_tokenizer.to_str())
