"""Opening an adapter or model that anyone may have made: checked first, and only ever read as data."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from peft import LoraConfig, PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lorakit.adapter.manifest import Manifest
from lorakit.adapter.options import Use, check_options, refusal, rewrites_base
from lorakit.adapter.origin import read_with_origin
from lorakit.adapter.output import check_published
from lorakit.data.formats import template_for
from lorakit.data.template import Template, TemplateConfig
from lorakit.data.tokens import speaker_token
from lorakit.errors import UserError
from lorakit.model.layers import block_layers
from lorakit.model.load import Storage, load_base, skeleton
from lorakit.model.lora import keeping_layout_flag
from lorakit.model.source import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    ModelSource,
    read_json,
    reading,
    resolve_source,
)
from lorakit.model.support import offline
from lorakit.model.tokens import make_rows, move_rows_towards
from lorakit.recipe import ModelSection
from lorakit.system.file_names import MANIFEST
from lorakit.system.hardware import Hardware


@dataclass(frozen=True)
class SavedModel:
    """An adapter or a whole model, with everything but the weights read and checked."""

    source: ModelSource
    manifest: Manifest | None
    tokenizer: PreTrainedTokenizerBase
    lora: LoraConfig | None

    @property
    def folder(self) -> Path:
        return self.source.named_folder

    @property
    def name(self) -> str:
        return str(self.source.adapter or self.source.name)

    @cached_property
    def template_config(self) -> TemplateConfig:
        if self.manifest:
            return self.manifest.template
        return TemplateConfig(tokens=tuple(self.tokenizer.convert_ids_to_tokens(self.added_ids)))

    @cached_property
    def added_ids(self) -> range:
        """The tokens that an adapter has and its base has not."""
        base = replace(self.source, adapter=None).load_tokenizer() if self.lora else self.tokenizer
        return range(len(base), len(self.tokenizer))

    @cached_property
    def template(self) -> Template:
        return template_for(self.tokenizer, self.template_config)

    @property
    def tensor_names(self) -> list[str]:
        with safe_open(self.folder / ADAPTER_WEIGHTS, "pt") as tensors:
            return tensors.keys()

    def check_use(self, use: Use) -> None:
        """Refuses, before any weights load, an adapter that would come out wrong in this use."""
        if not self.lora:
            return
        check_options(read_json(self.folder / ADAPTER_CONFIG), self.folder, use)
        if use < Use.TRAIN:
            return
        base = skeleton(self.source)
        ends = (base.get_input_embeddings(), base.get_output_embeddings())
        places = [f"{name}.lora_" for name in block_layers(base)]
        places += [f"{name}.token_adapter.trainable" for name, layer in base.named_modules() if layer in ends]
        for name in (name.removeprefix("base_model.model.") for name in self.tensor_names):
            if not name.startswith(tuple(places)):
                trait = "holds more than LoRA on the blocks: whole layers, or target_modules outside them"
                raise refusal(self.folder, f"{trait} ({name})", use)

    def load(self, hardware: Hardware, quantize: Storage = "none") -> PeftModel | PreTrainedModel:
        if quantize in ("int8", "nf4") and self.lora and rewrites_base(self.lora.init_lora_weights):
            raise UserError(
                f"{self.folder} rewrites its base when it loads (init_lora_weights), which needs float "
                "weights. Do not quantize it, or run `lorakit merge` on it first."
            )
        base = load_base(self.source, hardware, quantize)
        make_rows(base, range(self.source.vocab_size, len(self.tokenizer)))
        return self._attach(base) if self.lora else base

    @property
    def has_original(self) -> bool:
        return bool(self.lora or (self.manifest and self.manifest.base))

    def load_original(self, hardware: Hardware, storage: Storage = "none") -> PreTrainedModel | None:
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
        model = load_base(source, hardware, storage)
        add_token_rows(model, self.template, range(len(source.load_tokenizer()), len(self.tokenizer)))
        return model

    def _attach(self, base: PreTrainedModel) -> PeftModel:
        with offline(), keeping_layout_flag(self.lora), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*adapter keys")
            try:
                model = PeftModel.from_pretrained(base, str(self.folder), config=self.lora)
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
            f"{self.folder} does not fit the base model {self.source.name} ({cause}). "
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the model that it was trained on."
        )


def add_token_rows(base: PreTrainedModel, template: Template, new_ids: Sequence[int]) -> None:
    """Give the base an embedding row for each of the template's tokens, as training starts with them."""
    tokenizer = template.tokenizer
    rows = base.config.get_text_config().vocab_size
    make_rows(base, sorted({*new_ids, *range(rows, len(tokenizer.pretrained))}))
    names = {tokenizer.added_ids[speaker_token(name)]: f" {name}" for name in template.config.speakers}
    move_rows_towards(base, {id_: tokenizer.encode([names[id_]])[0] for id_ in new_ids if id_ in names})


def open_named(name: str | os.PathLike[str], trust_remote_code: bool) -> SavedModel:
    return open_saved(ModelSection(name=os.fspath(name), trust_remote_code=trust_remote_code))


def open_saved(section: ModelSection, *, allow_pickle: bool = False) -> SavedModel:
    source = resolve_source(section, allow_pickle=allow_pickle)
    folder = source.named_folder
    check_published(folder)
    manifest = read_with_origin(folder)
    saved = SavedModel(
        source, manifest, source.load_tokenizer(), _read_lora(source) if source.adapter else None
    )
    if manifest and (lost := set(manifest.template.tokens) - set(saved.tokenizer.get_added_vocab())):
        raise UserError(f"{folder}: its tokenizer lacks the token {min(lost)}. Copy the whole folder again.")
    trained_on = manifest.base.fingerprint if manifest and manifest.base and source.adapter else None
    if trained_on and trained_on != source.fingerprint:
        raise saved.misfit(f"its weights are not those that {MANIFEST} records")
    return saved


def _read_lora(source: ModelSource) -> LoraConfig:
    folder = source.named_folder
    settings = read_json(folder / ADAPTER_CONFIG)
    # Before peft sees them: with megatron_config set, it imports whatever module the file names.
    check_options(settings, folder, Use.LOAD)
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise UserError(
            f"{folder} has no {ADAPTER_WEIGHTS}. lorakit does not open adapter_model.bin, a pickle, which "
            "can hold code. Ask for the adapter as safetensors."
        )
    with reading(folder / ADAPTER_WEIGHTS, "weights"), safe_open(folder / ADAPTER_WEIGHTS, "pt"):
        pass
    with reading(folder / ADAPTER_CONFIG, "settings"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unexpected keyword")  # Those that got this far are turned off.
        return LoraConfig.from_pretrained(str(folder))
