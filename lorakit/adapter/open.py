"""Opening an adapter or model that anyone may have made: checked first, and only ever read as data."""

import copy
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from safetensors import safe_open
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lorakit.adapter.manifest import Manifest, read_manifest, record_of_weights
from lorakit.adapter.options import Use, check_options, refusal
from lorakit.data.answers import AnswerConfig
from lorakit.data.template import ChatTemplate, TemplateConfig, template_for, template_for_talking
from lorakit.data.tokenizer import speaker_token
from lorakit.errors import UserError
from lorakit.model.embeddings import trainable_rows
from lorakit.model.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    ModelFiles,
    find_model,
    read_json,
    reading,
)
from lorakit.model.load import ModelSpec, build_model, meta_model
from lorakit.model.logprobs import Model
from lorakit.model.lora import block_layers
from lorakit.recipe import LoraSection, ModelSection, Recipe
from lorakit.system.file_names import MANIFEST
from lorakit.system.hardware import CPU, Hardware

_RELATIVE_TOLERANCE = 1e-4


@dataclass(frozen=True)
class SavedModel:
    """An adapter or a whole model, with everything but the weights read and checked."""

    source: ModelFiles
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

    @property
    def answers(self) -> AnswerConfig:
        return self.manifest.answers if self.manifest else AnswerConfig()

    @cached_property
    def added_ids(self) -> range:
        """The tokens that an adapter has and its base has not."""
        base = replace(self.source, adapter=None).load_tokenizer() if self.lora else self.tokenizer
        return range(len(base), len(self.tokenizer))

    @cached_property
    def template(self) -> ChatTemplate:
        return template_for(self.tokenizer, self.template_config)

    @property
    def template_for_rows(self) -> ChatTemplate:
        """Rows are questions, so a model that lorakit did not train gets them in its own chat template."""
        return self.template if self.manifest else template_for_talking(self.template) or self.template

    def check_use(self, use: Use) -> None:
        """Refuses, before any weights load, an adapter that would come out wrong in this use."""
        if not self.lora and use == Use.WEIGHT:
            raise UserError(
                f"{self.folder} is a whole model, so there is no update to weight. Name an adapter."
            )
        if not self.lora:
            return
        check_options(read_json(self.folder / ADAPTER_CONFIG), self.folder, use)
        if use < Use.TRAIN:
            return
        base = meta_model(self.spec())
        ends = (base.get_input_embeddings(), base.get_output_embeddings())
        places = [f"{name}.lora_" for name in block_layers(base)]
        places += [f"{name}.token_adapter.trainable" for name, layer in base.named_modules() if layer in ends]
        for name in (name.removeprefix("base_model.model.") for name in self.source.adapter_tensor_names):
            if not name.startswith(tuple(places)):
                trait = "holds more than LoRA on the blocks: whole layers, or target_modules outside them"
                raise refusal(self.folder, f"{trait} ({name})", use)

    def spec(self, device: torch.device = CPU) -> ModelSpec:
        """The model as it is saved."""
        return ModelSpec(self.source, device, len(self.tokenizer), lora=self.lora)

    def load(self, hardware: Hardware) -> Model:
        """A GGUF folder overrides this."""
        return build_model(self.spec(hardware.device))

    def original_spec(self, device: torch.device = CPU) -> ModelSpec | None:
        """The base as it was before the first step, added tokens included, if there is one."""
        if self.lora:
            files = replace(self.source, adapter=None)
        elif base := self.manifest and self.manifest.base:
            trusted = self.source.trust_remote_code
            files = find_model(
                ModelSection(name=base.name, revision=base.revision, trust_remote_code=trusted)
            )
        else:
            return None
        new_ids = range(len(files.load_tokenizer()), len(self.tokenizer))
        return ModelSpec(files, device, len(self.tokenizer), new_tokens(self.template, new_ids))

    def spec_with(self, template: ChatTemplate, device: torch.device) -> ModelSpec:
        """With rows for the further tokens of `template`, as training on that began."""
        size = len(template.tokenizer.pretrained)
        rows = new_tokens(template, range(len(self.tokenizer), size))
        return replace(self.spec(device), vocab_size=size, new_tokens=rows)

    def shape_for(self, recipe: Recipe) -> LoraSection:
        """An adapter that is trained further keeps its settings. Only dropout may change."""
        if recipe.train.method == "full":
            raise UserError(
                f"model.name: {recipe.model.name} is an adapter, and train.method: full needs a whole model. "
                "Run `lorakit merge` on it first."
            )
        self.check_use(Use.TRAIN)
        config: Any = self.lora
        targets, asked = config.target_modules, recipe.lora
        shape = LoraSection(
            rank=config.r,
            alpha=config.lora_alpha,
            dropout=asked.dropout,
            targets=[targets] if isinstance(targets, str) else sorted(targets or ()),
            variant="dora" if config.use_dora else "rslora" if config.use_rslora else "lora",
        )
        for key, value in (vars(asked) | {"targets": sorted(asked.targets)}).items():
            if value not in (getattr(shape, key), getattr(LoraSection(), key)):
                raise UserError(
                    f"lora.{key} is {value}, but the adapter in model.name has {getattr(shape, key)}. "
                    "Leave the key out, or run `lorakit merge` and start from the merged model."
                )
        return shape

    def config_for(self, lora: LoraSection, base: PreTrainedModel, token_ids: Sequence[int]) -> LoraConfig:
        """Its peft settings for training further, with the rows of these tokens too."""
        config: Any = copy.deepcopy(self.lora)
        config.task_type, config.inference_mode, config.lora_dropout = "CAUSAL_LM", False, lora.dropout
        config.base_model_name_or_path = config.revision = None  # peft fills them in from the base.
        config.trainable_token_indices = trainable_rows(base, [*dict.fromkeys([*self.token_ids, *token_ids])])
        return config

    @property
    def token_ids(self) -> list[int]:
        """The tokens whose rows the adapter has."""
        ids = getattr(self.lora, "trainable_token_indices", None) or []
        first, *others = ids.values() if isinstance(ids, dict) else [ids]
        if any(other != first for other in others):
            raise refusal(self.folder, "trains other rows in each layer (trainable_token_indices)", Use.TRAIN)
        return first

    @torch.no_grad()
    def check_start(self, ours: ModelSpec, known_tokens: int) -> None:
        """Refuse to start from another model than stock peft loads. It takes little memory."""
        ids = torch.tensor([[*range(0, known_tokens, known_tokens // 4), *self.token_ids[-12:]]])

        def logits(spec: ModelSpec) -> torch.Tensor:
            model = build_model(replace(spec, device=CPU), quantize="streamed").eval()
            return model(input_ids=ids, use_cache=False).logits[0, :, :known_tokens]

        expected = logits(self.spec())
        difference = float((logits(ours) - expected).abs().max())
        if not difference <= _RELATIVE_TOLERANCE * max(1.0, float(expected.abs().max())):
            trait = f"would not start as the model that peft loads (logits differ by {difference:.3g})"
            raise refusal(self.folder, trait, Use.TRAIN)


def new_tokens(template: ChatTemplate, new_ids: Sequence[int]) -> dict[int, list[int]]:
    """For a ModelSpec. A speaker's row starts near the tokens that spell the name."""
    tokenizer = template.tokenizer
    names = {tokenizer.added_ids[speaker_token(name)]: f" {name}" for name in template.config.speakers}
    return {id_: tokenizer.encode([names[id_]])[0] if id_ in names else [] for id_ in new_ids}


def open_named(name: str | os.PathLike[str], trust_remote_code: bool) -> SavedModel:
    return open_saved(ModelSection(name=os.fspath(name), trust_remote_code=trust_remote_code))


def open_saved(section: ModelSection) -> SavedModel:
    source = find_model(section)
    folder = source.named_folder
    manifest = record_of_weights(folder)
    saved = SavedModel(
        source, manifest, source.load_tokenizer(), _read_lora(source) if source.adapter else None
    )
    if manifest and (lost := set(manifest.template.tokens) - set(saved.tokenizer.get_added_vocab())):
        raise UserError(f"{folder}: its tokenizer lacks the token {min(lost)}. Copy the whole folder again.")
    public = read_manifest(folder)  # Not the run's record: users may clear the fingerprint in this file.
    trained_on = public.base.fingerprint if public and public.base and source.adapter else None
    if trained_on and trained_on != source.fingerprint:
        raise source.misfit(f"its weights are not those that {MANIFEST} records")
    return saved


def _read_lora(source: ModelFiles) -> LoraConfig:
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
