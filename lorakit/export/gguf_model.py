"""A GGUF folder read back from its one file, so that `share` checks the very model that it hands on."""

from functools import cached_property
from pathlib import Path

import torch
from tokenizers import AddedToken
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)

from lorakit.adapter.origin import read_with_origin
from lorakit.adapter.output import check_published
from lorakit.adapter.saved import SavedModel
from lorakit.errors import UserError
from lorakit.model.source import ModelSource, reading
from lorakit.recipe.keys import Quantize
from lorakit.system.hardware import Hardware
from lorakit.system.ledger import GGUF

try:
    import gguf
except ImportError:
    raise UserError("Reading GGUF needs the gguf package. Run: pip install 'lorakit[gguf]'") from None


class _Source(ModelSource):
    @cached_property
    def config(self) -> PreTrainedConfig:
        config = AutoConfig.from_pretrained(self.folder, gguf_file=GGUF)
        if config.model_type == "gpt2":
            config.n_positions = config.n_ctx  # transformers leaves it at 1,024.
        return config


class _Model(SavedModel):
    def load(self, hardware: Hardware, quantize: Quantize = "none") -> PreTrainedModel:
        with reading(self.folder / GGUF, "weights"):
            model = AutoModelForCausalLM.from_pretrained(
                self.folder, gguf_file=GGUF, config=self.source.config, dtype=torch.float32
            )
        return model.to(hardware.device)


def open_gguf(folder: Path, trust_remote_code: bool) -> SavedModel:
    check_published(folder)
    manifest = read_with_origin(folder)
    with reading(folder / GGUF, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(folder, gguf_file=GGUF)
    tokens = manifest.template.tokens if manifest else ()
    tokenizer.add_tokens([AddedToken(each, special=True, normalized=False) for each in tokens], True)
    return _Model(_Source(str(folder), None, folder, trust_remote_code, False), manifest, tokenizer, None)


def gguf_texts(file: Path) -> list[object]:
    """The file's settings and added tokens."""
    fields = {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}
    tokens, types = (fields.pop(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    fields.pop("tokenizer.ggml.merges", None)
    kinds = (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    return [fields, [token for token, kind in zip(tokens, types, strict=True) if kind in kinds]]
