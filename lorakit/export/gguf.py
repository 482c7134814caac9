"""A model and its tokenizer as one GGUF file, which llama.cpp and Ollama run."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.initialization import no_init_weights

from lorakit.adapter.manifest import record_of_weights
from lorakit.adapter.open import SavedModel
from lorakit.errors import UserError
from lorakit.export.gguf_tokenizer import added_tokens, read_tokenizer, write_tokenizer
from lorakit.export.merge import Exporter
from lorakit.export.ollama import MAX_CONTEXT, MODELFILE, modelfile
from lorakit.export.prompts import Prompts
from lorakit.model.files import ModelFiles, reading
from lorakit.model.load import meta_model
from lorakit.system.file_names import GGUF
from lorakit.system.hardware import Hardware

try:
    import gguf

    from lorakit.export import gguf_families as families
except ImportError:
    raise UserError("GGUF files need the gguf package. Run: pip install 'lorakit[gguf]'") from None

logger = logging.getLogger(__name__)

_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "q8_0": "Q8_0"}
_Q8_BLOCK = 32
_VOCABULARY = [f"tokenizer.ggml.{key}" for key in ("tokens", "token_type", "merges", "scores")]


class GGUFExporter(Exporter):
    folder_suffix = "gguf"

    def check(self) -> None:
        self.config, name = self.saved.source.config.get_text_config(), self.saved.source.name
        if (kind := self.saved.source.config.model_type) not in (*families.FAMILIES, "gemma3"):
            raise UserError(
                "lorakit writes GGUF for GPT-2, Llama, Qwen2, Qwen3, Gemma 3, SmolLM3, LFM2, Granite, Phi-3 "
                f"and Phi-4 models, and {name} is a {kind} model. Merge without --format, then run "
                "llama.cpp's convert_hf_to_gguf.py on the merged folder."
            )
        self.family = families.FAMILIES[self.config.model_type]
        self.prompts, self.context = Prompts(self.template), families.context_length(self.config)
        if found := families.unsupported(self.config) if self.prompts.pre_tokenizer else ["tokenizer"]:
            raise UserError(
                f"lorakit cannot write the {found[0]} of {name} as GGUF, so llama.cpp would give other "
                "text. Merge without --format, and run the model with transformers."
            )
        weights = families.weights_of(meta_model(self.saved.spec()))
        if any(self._type(*item) == "Q8_0" and item[1].shape[-1] % _Q8_BLOCK for item in weights.items()):
            raise UserError(f"q8_0 needs layers whose width is a multiple of {_Q8_BLOCK}. Use --dtype fp16.")
        if self.context < self.config.max_position_embeddings:
            logger.info(f"The context is {self.context:,} tokens: llama.cpp would run longer texts wrongly.")

    def write(self, model: PreTrainedModel, folder: Path) -> None:
        writer, kind = gguf.GGUFWriter(folder / GGUF, self.family.architecture), _TYPES[self.dtype]
        tensors = families.weights_of(model) | families.rope_factors(self.config)
        for key, value in families.settings_of(model).items():
            add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
            add.get(type(value), writer.add_array)(f"{writer.arch}.{key}", value)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        write_tokenizer(writer, self.template, self.prompts.pre_tokenizer, len(tensors["token_embd.weight"]))
        writer.add_add_bos_token(bool(self.prompts.added_start))
        writer.add_add_space_prefix(self.prompts.adds_space)
        if (answers := self.saved.answers).is_found:  # llama.cpp takes these for its defaults.
            writer.add_sampling_temp(answers.sampling["temperature"])
            writer.add_sampling_top_p(answers.sampling["top_p"])
            writer.add_sampling_top_k(0)
            writer.add_sampling_min_p(0)
            writer.add_sampling_penalty_repeat(1)
        writer.add_chat_template(self.prompts.gguf_template())
        tensors |= {name: norm + self.family.norm_offset for name, norm in tensors.items() if "norm" in name}
        self.save(writer, tensors, folder, f"FROM {GGUF}")

    def save(self, writer: gguf.GGUFWriter, tensors: dict[str, Tensor], folder: Path, head: str) -> None:
        """Completes the file, and writes a Modelfile that begins with `head`."""
        for name, tensor in tensors.items():
            stored_as = gguf.GGMLQuantizationType[self._type(name, tensor)]
            flat = tensor.flatten(0, -2) if tensor.dim() > 2 else tensor
            writer.add_tensor(name, gguf.quantize(flat.numpy(), stored_as), raw_dtype=stored_as)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        if text := modelfile(head, self.prompts, self.saved.answers, min(self.context, MAX_CONTEXT)):
            (folder / MODELFILE).write_bytes(text.encode())

    def read(self, folder: Path) -> PreTrainedModel:
        return _GGUFFiles(str(folder), None, folder, False).load_model()

    def _type(self, name: str, tensor: Tensor) -> str:
        if self.dtype == "fp32" or tensor.dim() == 1 or "position_embd" in name or ".conv." in name:
            return "F32"  # llama.cpp adds and convolves in fp32.
        # With the head in 8 bits too, distilgpt2's predictions diverge fifty times as far.
        return _TYPES[self.dtype] if name.startswith("blk.") else "F16"


def as_float(tensor: gguf.ReaderTensor) -> Tensor:
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: str | None = None) -> np.ndarray:
        """The library makes several memory maps of each token, which takes half a minute for Gemma's."""
        return np.frombuffer(self.data, dtype, int(count), offset)


class _GGUFFiles(ModelFiles):
    """Read back from nothing but the file. transformers' reader lacks families and settings."""

    @cached_property
    def _reader(self) -> gguf.GGUFReader:
        with reading(self.folder / GGUF, "settings"):
            return _Reader(self.folder / GGUF)

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The architecture's own settings are without its name."""
        prefix = self._reader.fields["general.architecture"].contents() + "."
        return {name.removeprefix(prefix): field.contents() for name, field in self._reader.fields.items()}

    @cached_property
    def config(self) -> PreTrainedConfig:
        return families.config_of(
            self.fields["general.architecture"],
            self.fields,
            **{f"{name}_token_id": self.fields[f"tokenizer.ggml.{name}_token_id"] for name in ("bos", "eos")},
            pad_token_id=None,
            vocab_size=len(self.fields["tokenizer.ggml.tokens"]),
            tie_word_embeddings=all(tensor.name != "output.weight" for tensor in self._reader.tensors),
        )

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        with reading(self.folder / GGUF, "tokenizer"):
            return read_tokenizer(self.fields)

    def load_model(self) -> PreTrainedModel:
        with reading(self.folder / GGUF, "weights"):
            with no_init_weights():
                model = AutoModelForCausalLM.from_config(self.config, dtype=torch.float32)
            model.tie_weights()
            stored = {tensor.name: tensor for tensor in self._reader.tensors}
            offset = families.FAMILIES[self.config.model_type].norm_offset
            for name, weight in families.weights_of(model).items():
                weight.copy_(as_float(stored[name]).view(weight.shape)).sub_(offset if "norm" in name else 0)
        if factors := [tensor for name, tensor in stored.items() if name.startswith("rope_")]:
            model.model.rotary_emb.inv_freq /= as_float(factors[0])
            model.model.rotary_emb.attention_scaling = self.fields.get("rope.scaling.attn_factor", 1.0)
        return model.eval()


class _GGUFModel(SavedModel):
    source: _GGUFFiles

    def load(self, hardware: Hardware) -> PreTrainedModel:
        return self.source.load_model().to(hardware.device)


def open_gguf(folder: Path, trust_remote_code: bool) -> SavedModel:
    """So that `share` checks the very model that it hands on."""
    if not (folder / GGUF).exists():
        raise UserError(f"{folder} cannot be checked without its base. Share the adapter; merge the copy.")
    source = _GGUFFiles(str(folder), None, folder, trust_remote_code)
    return _GGUFModel(source, record_of_weights(folder), source.load_tokenizer(), None)


def gguf_texts(file: Path) -> list[object]:
    """The file's settings and added tokens."""
    fields = {name: field.contents() for name, field in _Reader(file).fields.items()}
    return [{name: value for name, value in fields.items() if name not in _VOCABULARY}, added_tokens(fields)]
