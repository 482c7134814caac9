"""A model and its tokenizer as one GGUF file, which llama.cpp and Ollama run."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from lorakit.adapter.saved import SavedModel
from lorakit.errors import UserError
from lorakit.export import gguf_architecture as architecture
from lorakit.export.gguf_prompt import Prompting
from lorakit.export.gguf_vocabulary import add_vocabulary, splitter_of

try:
    import gguf
except ImportError:
    raise UserError("GGUF files need the gguf package. Run: pip install 'lorakit[gguf]'") from None

_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "q8_0": "Q8_0"}
_Q8_BLOCK = 32


def check_exportable(saved: SavedModel, dtype: str) -> None:
    config, name = saved.source.config, saved.source.name
    if config.model_type not in architecture.ARCHITECTURES:
        raise UserError(
            f"lorakit writes GGUF for GPT-2, Llama, Qwen2 and Qwen3 models, and {name} is a "
            f"{config.model_type} model. Merge without --format, then run llama.cpp's convert_hf_to_gguf.py "
            "on the merged folder."
        )
    if unlike := architecture.unlike_llama_cpp(config) + ["tokenizer"] * (not splitter_of(saved.tokenizer)):
        raise UserError(
            f"lorakit cannot write the {unlike[0]} of {name} as GGUF, so llama.cpp would give other text. "
            "Merge without --format, and run the model with transformers."
        )
    shape = architecture.settings(config)
    heads = shape["attention.head_count"] * shape.get("attention.key_length", 0)
    widths = (shape["embedding_length"], shape["feed_forward_length"], heads)
    if dtype == "q8_0" and any(width % _Q8_BLOCK for width in widths):
        raise UserError(f"q8_0 needs layers whose width is a multiple of {_Q8_BLOCK}. Use --dtype fp16.")


def write_gguf(
    model: PreTrainedModel,
    saved: SavedModel,
    prompting: Prompting,
    dtype: str,
    file: Path,
    notify: Callable[[str], None],
) -> None:
    config, kind = model.config, _TYPES[dtype]
    writer = gguf.GGUFWriter(file, config.model_type)
    adders: dict[type, Callable] = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in architecture.settings(config).items():
        adders[type(value)](f"{config.model_type}.{key}", value)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_vocabulary(writer, saved.template, prompting, config.vocab_size)
    if chat_template := prompting.chat_template(notify):
        writer.add_chat_template(chat_template)
    for name, view in (_tensors(model) | architecture.rope_factors(model)).items():
        stored_as = gguf.GGMLQuantizationType[_kind_of(name, view, kind)]
        tensor = view.flatten(0, -2) if view.dim() > 2 else view
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), stored_as), raw_dtype=stored_as)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


class GGUFFile:
    """A file that lorakit wrote, read back from nothing but itself."""

    def __init__(self, file: Path) -> None:
        reader = gguf.GGUFReader(file)
        self.fields = {name: field.contents() for name, field in reader.fields.items()}
        self._stored = {tensor.name: tensor for tensor in reader.tensors}
        self.config = architecture.read_config(self.fields, is_tied="output.weight" not in self._stored)

    def model(self) -> PreTrainedModel:
        model = AutoModelForCausalLM.from_config(self.config, dtype=torch.float32)
        for name, view in _tensors(model).items():
            view.copy_(self._values(name).view(view.shape))
        if architecture.ROPE_FACTORS in self._stored:
            model.model.rotary_emb.inv_freq /= self._values(architecture.ROPE_FACTORS)
        return model.eval()

    def _values(self, name: str) -> torch.Tensor:
        stored = self._stored[name]
        return torch.from_numpy(np.array(gguf.dequantize(stored.data, stored.tensor_type)))


def _kind_of(name: str, tensor: torch.Tensor, wanted: str) -> str:
    if tensor.dim() == 1 or name == "position_embd.weight":
        return "F32"  # llama.cpp adds these in fp32.
    # With the head in 8 bits too, distilgpt2's predictions diverge fifty times as far.
    return wanted if name.startswith("blk.") or wanted == "F32" else "F16"


def _tensors(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Under llama.cpp's names."""
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    views = architecture.weights(model).items()
    return {str(names.get_name(name, (".weight", ".bias"))): view for name, view in views}
