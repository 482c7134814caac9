"""Opening an adapter or model that anyone may have made: checked first, and only ever read as data."""

import os
import warnings
from dataclasses import dataclass, replace
from functools import cached_property

from peft import LoraConfig, PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lorakit.adapter.manifest import Manifest, read_manifest
from lorakit.adapter.output import is_half_published
from lorakit.adapter.speaker_rows import start_from_names
from lorakit.data.template import Layout, Template
from lorakit.errors import UserError
from lorakit.model.load import load_base
from lorakit.model.lora import keeping_layout_flag
from lorakit.model.source import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    ModelSource,
    read_json,
    reading,
    resolve_source,
)
from lorakit.model.tokens import make_rows
from lorakit.recipe.keys import ModelSection, Quantize
from lorakit.system.file_names import MANIFEST
from lorakit.system.hardware import Hardware


@dataclass(frozen=True)
class Stored:
    """An adapter or a whole model, with everything but the weights read and checked."""

    source: ModelSource
    manifest: Manifest | None
    tokenizer: PreTrainedTokenizerBase
    lora: LoraConfig | None

    @cached_property
    def layout(self) -> Layout:
        if self.manifest:
            return self.manifest.template
        return Layout(tokens=tuple(self.tokenizer.convert_ids_to_tokens(self.added_ids)))

    @cached_property
    def added_ids(self) -> range:
        """The tokens that an adapter has and its base has not."""
        base = replace(self.source, adapter=None).load_tokenizer() if self.lora else self.tokenizer
        return range(len(base), len(self.tokenizer))

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self.layout)

    @property
    def tensor_names(self) -> list[str]:
        with safe_open(self.source.named_folder / ADAPTER_WEIGHTS, "pt") as tensors:
            return tensors.keys()

    def load(self, hardware: Hardware, quantize: Quantize = "none") -> PeftModel | PreTrainedModel:
        base = load_base(self.source, hardware, quantize)
        make_rows(base, range(self.source.config.vocab_size, len(self.tokenizer)))
        return self._attach(base) if self.lora else base

    def load_original(self, hardware: Hardware) -> PreTrainedModel | None:
        """The base as it was before the first step, added tokens included, if there is one."""
        if self.lora:
            source = replace(self.source, adapter=None)
        elif base := self.manifest and self.manifest.base:
            trusted = self.source.trust_remote_code
            source = resolve_source(
                ModelSection(name=base.name, revision=base.revision, trust_remote_code=trusted)
            )
        else:
            return None
        model, new_ids = load_base(source, hardware), range(len(source.load_tokenizer()), len(self.tokenizer))
        make_rows(model, new_ids)
        start_from_names(model, self.template, new_ids)
        return model

    def _attach(self, base: PreTrainedModel) -> PeftModel:
        folder = self.source.named_folder
        with keeping_layout_flag(self.lora), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*adapter keys")
            try:
                model = PeftModel.from_pretrained(base, str(folder), config=self.lora)
            except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
                raise self.misfit(" ".join(str(error).split())[:300]) from error
        self.check_tensor_names(model)
        return model.eval()

    def check_tensor_names(self, model: PeftModel) -> None:
        """peft would leave missing layers untrained, and pass over those that have no place."""
        stored = {name for name in self.tensor_names if ".lora_" in name}
        needed = {
            name for name in get_peft_model_state_dict(model, save_embedding_layers=False) if ".lora_" in name
        }
        if unmatched := sorted(stored ^ needed):
            raise self.misfit(f"{len(unmatched)} tensors have no counterpart, such as {unmatched[0]}")

    def misfit(self, cause: str) -> UserError:
        return UserError(
            f"{self.source.named_folder} does not fit the base model {self.source.name} ({cause}). "
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the model that it was trained on."
        )


def open_named(name: str | os.PathLike[str], trust_remote_code: bool) -> Stored:
    return open_stored(ModelSection(name=os.fspath(name), trust_remote_code=trust_remote_code))


def open_stored(section: ModelSection, *, allow_pickle: bool = False) -> Stored:
    source = resolve_source(section, allow_pickle=allow_pickle)
    folder = source.named_folder
    if is_half_published(folder):
        raise UserError(f"{folder} was left half written. Run the command that wrote it again.")
    manifest = read_manifest(folder)
    stored = Stored(source, manifest, source.load_tokenizer(), _read_lora(source) if source.adapter else None)
    if manifest and (lost := set(manifest.template.tokens) - set(stored.tokenizer.get_added_vocab())):
        raise UserError(f"{folder}: its tokenizer lacks the token {min(lost)}. Copy the whole folder again.")
    trained_on = manifest.base.fingerprint if manifest and manifest.base and source.adapter else None
    if trained_on and trained_on != source.fingerprint:
        raise stored.misfit(f"its weights are not those that {MANIFEST} records")
    return stored


def _read_lora(source: ModelSource) -> LoraConfig:
    folder = source.named_folder
    settings = read_json(folder / ADAPTER_CONFIG)
    # With megatron_config set, peft imports whatever module the file names.
    if settings.get("peft_type") != "LORA" or settings.get("megatron_config"):
        raise UserError(
            f"{folder / ADAPTER_CONFIG}: lorakit reads plain LoRA adapters only. Use peft for this."
        )
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise UserError(
            f"{folder} has no {ADAPTER_WEIGHTS}. lorakit does not open adapter_model.bin, a pickle, which "
            "can hold code. Ask for the adapter as safetensors."
        )
    with reading(folder / ADAPTER_WEIGHTS, "weights"), safe_open(folder / ADAPTER_WEIGHTS, "pt"):
        pass
    with reading(folder / ADAPTER_CONFIG, "settings"):
        return LoraConfig.from_pretrained(str(folder))
