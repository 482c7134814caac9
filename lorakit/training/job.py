"""Everything about a run that can be known, and so refused, before any weights load."""

import dataclasses
import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lorakit.adapter.manifest import Base, Manifest
from lorakit.adapter.output import NEW_RUN, RUN
from lorakit.adapter.saved import Stored, open_stored
from lorakit.adapter.speaker_rows import start_from_names
from lorakit.data.chat_template import chat_template
from lorakit.data.corpus import Corpus
from lorakit.data.prepare import prepare_recipe
from lorakit.display.console import notice
from lorakit.errors import UserError
from lorakit.model.load import load_base, new_gpt2, skeleton
from lorakit.model.lora import add_lora, continued_config, lora_config
from lorakit.model.memory import limit_threads
from lorakit.model.source import ADAPTER_WEIGHTS, ModelSource
from lorakit.model.tokens import make_rows
from lorakit.recipe.keys import Recipe
from lorakit.system.hardware import Hardware
from lorakit.training.state import RunState

_DECISIVE = ("method", "batch_size", "schedule", "warmup", "weight_decay", "seed", "precision")


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    hardware: Hardware
    start: Stored
    """What model.name names. Its tokenizer has the added tokens."""
    corpus: Corpus
    new_ids: list[int]
    skeleton: PreTrainedModel
    lora: LoraConfig | None

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.start.tokenizer

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.corpus.train) / self.recipe.train.batch_size)

    def fresh_state(self) -> RunState:
        train = self.recipe.train
        steps = train.max_steps or train.epochs * self.steps_per_epoch
        return RunState(self._identity(), {"steps": steps, "minutes": train.max_minutes}, total_steps=steps)

    def manifest(self) -> Manifest:
        source = self.start.source
        from_scratch = self.recipe.train.method == "scratch"
        return Manifest(
            base=None if from_scratch else Base(source.name, source.revision, source.fingerprint),
            template=self.corpus.template.layout,
            max_length=self.corpus.max_length,
            data_fingerprint=self.corpus.fingerprint,
            recipe=dataclasses.asdict(self.recipe),
        )

    def load_model(self) -> PeftModel | PreTrainedModel:
        recipe, source = self.recipe, self.start.source
        if recipe.train.method == "scratch":
            torch.manual_seed(recipe.train.seed)
            return new_gpt2(recipe.scratch, self.tokenizer).to(self.hardware.device)
        base = load_base(source, self.hardware, recipe.model.quantize)
        make_rows(base, sorted({*self.new_ids, *range(source.config.vocab_size, len(self.tokenizer))}))
        start_from_names(base, self.corpus.template, self.new_ids)
        if self.lora is None:
            return base
        torch.manual_seed(recipe.train.seed)
        model = add_lora(base, self.lora, source.revision)
        if source.adapter:
            self._copy_adapter_into(model)
        return model

    def _copy_adapter_into(self, model: PeftModel) -> None:
        self.start.check_tensor_names(model)
        tensors = load_file(self.start.source.named_folder / ADAPTER_WEIGHTS)
        for name, parameter in model.named_parameters():
            if ".trainable_tokens_delta." in name:
                # The old tokens come first and keep what they learned.
                key, rows = name.removesuffix(".default"), parameter.detach().cpu().clone()
                old = tensors.get(key, rows[:0])
                tensors[key] = torch.cat([old, rows[len(old) :]])
        try:
            set_peft_model_state_dict(model, tensors)
        except RuntimeError as error:
            raise self.start.misfit("its tensors have other shapes") from error

    def _identity(self) -> dict[str, Any]:
        recipe, source = self.recipe, self.start.source
        tokens = repr(self.corpus.template.layout.tokens).encode()
        identity = {
            "data": f"{self.corpus.fingerprint}-{_digest(tokens)}",
            "model.quantize": recipe.model.quantize,
            "train.lr": recipe.train.peak_lr,
            **{f"train.{key}": getattr(recipe.train, key) for key in _DECISIVE},
        }
        if recipe.train.method != "scratch":
            adapter = f"-{_digest((source.adapter / ADAPTER_WEIGHTS).read_bytes())}" if source.adapter else ""
            identity["model.name"] = source.fingerprint + adapter
        if (method := recipe.train.method) != "full":
            identity |= {f"{method}.{key}": value for key, value in vars(getattr(recipe, method)).items()}
        return identity


def prepare_job(recipe: Recipe, hardware: Hardware) -> Job:
    limit_threads()
    method = recipe.train.method
    start = open_stored(recipe.model, allow_pickle=True)
    _check_output_spares(start.source, Path(recipe.output).resolve())
    if start.lora and method == "full":
        raise UserError(
            f"model.name: {recipe.model.name} is an adapter, and train.method: full needs a whole model. "
            "Run `lorakit merge` on it first."
        )
    known = len(start.tokenizer)
    corpus = prepare_recipe(recipe, start.tokenizer, start.source.position_limit, start.layout)
    template = corpus.template
    if jinja := chat_template(template.layout, expects_start=template.codec.expects_start):
        start.tokenizer.chat_template = jinja
    for message in corpus.notices:
        notice(message)
    new_ids = list(range(known, len(start.tokenizer)))
    with torch.device("meta"):
        layers = new_gpt2(recipe.scratch, start.tokenizer) if method == "scratch" else skeleton(start.source)
    lora = None
    if method == "lora" and start.lora:
        section, lora = continued_config(recipe.lora, start.lora, start.tensor_names, layers, new_ids)
        recipe = dataclasses.replace(recipe, lora=section)
    elif method == "lora":
        lora = lora_config(recipe.lora, layers, new_ids)
    return Job(recipe, hardware, start, corpus, new_ids, layers, lora)


def _check_output_spares(source: ModelSource, output: Path) -> None:
    """Writing the output replaces its files and checkpoints, so they cannot be what the run stands on."""
    for folder in (source.folder, source.named_folder):
        if output == folder or folder.parent in (output / RUN, output / NEW_RUN):
            raise UserError(f"The output {output} holds the model to start from. Choose another --output.")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
