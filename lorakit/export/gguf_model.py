"""A GGUF folder read back from its one file, so that `share` checks the very model that it hands on."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken, Tokenizer
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from lorakit.adapter.origin import read_with_origin
from lorakit.adapter.output import check_published
from lorakit.adapter.saved import SavedModel
from lorakit.errors import UserError
from lorakit.model.load import Storage
from lorakit.model.source import ModelSource, reading
from lorakit.system.hardware import Hardware
from lorakit.system.ledger import GGUF
from lorakit.system.quiet import no_bars

try:
    import gguf
except ImportError:
    raise UserError("Reading GGUF needs the gguf package. Run: pip install 'lorakit[gguf]'") from None

_TOKENS, _TYPES, _MERGES = (f"tokenizer.ggml.{key}" for key in ("tokens", "token_type", "merges"))


class _Source(ModelSource):
    @cached_property
    @no_bars()
    def config(self) -> PreTrainedConfig:
        config = AutoConfig.from_pretrained(self.folder, gguf_file=GGUF)
        if config.model_type == "gpt2":
            config.n_positions = config.n_ctx  # transformers leaves it at 1,024.
        return config

    @no_bars()
    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        with reading(self.folder / GGUF, "tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self.folder, gguf_file=GGUF, config=self.config)
            added = _added_tokens(_fields(self.folder / GGUF))
        # transformers respells an added token that has a space or an accent, and so loses it.
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        vocabulary = definition["model"]["vocab"]
        definition["model"]["vocab"] = {added.get(id_, text): id_ for text, id_ in vocabulary.items()}
        tokenizer.backend_tokenizer.model = Tokenizer.from_str(json.dumps(definition)).model
        tokenizer.add_tokens(
            [AddedToken(text, special=True, normalized=False) for text in added.values()], True
        )
        return tokenizer


class _Model(SavedModel):
    @no_bars()
    def load(self, hardware: Hardware, quantize: Storage = "none") -> PreTrainedModel:
        with reading(self.folder / GGUF, "weights"):
            model = AutoModelForCausalLM.from_pretrained(
                self.folder, gguf_file=GGUF, config=self.source.config, dtype=torch.float32
            )
        return model.to(hardware.device)


def open_gguf(folder: Path, trust_remote_code: bool) -> SavedModel:
    check_published(folder)
    source = _Source(str(folder), None, folder, trust_remote_code, False)
    return _Model(source, read_with_origin(folder), source.load_tokenizer(), None)


def gguf_texts(file: Path) -> list[object]:
    """The file's settings and added tokens."""
    fields = _fields(file)
    settings = {name: each for name, each in fields.items() if name not in (_TOKENS, _TYPES, _MERGES)}
    return [settings, list(_added_tokens(fields).values())]


def _fields(file: Path) -> dict[str, Any]:
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


def _added_tokens(fields: dict[str, Any]) -> dict[int, str]:
    kinds = (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    return {id_: fields[_TOKENS][id_] for id_, kind in enumerate(fields[_TYPES]) if kind in kinds}
