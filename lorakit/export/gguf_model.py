"""A GGUF folder read back from its one file, so that `share` checks the very model that it hands on."""

from functools import cached_property
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lorakit.adapter.origin import read_with_origin
from lorakit.adapter.output import check_published
from lorakit.adapter.saved import SavedModel
from lorakit.export.gguf_file import GGUFFile
from lorakit.export.gguf_vocabulary import added_tokens, read_vocabulary
from lorakit.model.files import ModelFiles, reading
from lorakit.system.hardware import Hardware
from lorakit.system.ledger import GGUF

_VOCABULARY = [f"tokenizer.ggml.{key}" for key in ("tokens", "token_type", "merges", "scores")]


class _Source(ModelFiles):
    @cached_property
    def file(self) -> GGUFFile:
        with reading(self.folder / GGUF, "settings"):
            return GGUFFile(self.folder / GGUF)

    @cached_property
    def config(self) -> PreTrainedConfig:
        return self.file.config

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        fields = self.file.fields
        with reading(self.folder / GGUF, "tokenizer"):
            return read_vocabulary(fields)


class _Model(SavedModel):
    source: _Source

    def load(self, hardware: Hardware) -> PreTrainedModel:
        with reading(self.folder / GGUF, "weights"):
            return self.source.file.model().to(hardware.device)


def open_gguf(folder: Path, trust_remote_code: bool) -> SavedModel:
    check_published(folder)
    source = _Source(str(folder), None, folder, trust_remote_code)
    return _Model(source, read_with_origin(folder), source.load_tokenizer(), None)


def gguf_texts(file: Path) -> list[object]:
    """The file's settings and added tokens."""
    fields = GGUFFile(file).fields
    return [{name: each for name, each in fields.items() if name not in _VOCABULARY}, added_tokens(fields)]
