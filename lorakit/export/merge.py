"""Folding an adapter into float weights, and proving that the saved model is the same model."""

import logging
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lorakit.adapter.manifest import Base, Manifest
from lorakit.adapter.open import SavedModel, open_named
from lorakit.adapter.options import Use
from lorakit.adapter.write import make_public, save_tokenizer, save_weights
from lorakit.data.template import ChatTemplate, has_own_template, template_for
from lorakit.errors import RunError, UserError
from lorakit.model.files import check_float
from lorakit.model.load import build_model
from lorakit.system.hardware import DTYPES

logger = logging.getLogger(__name__)

_PROBE = "It was late, and the train had not come. She wrote: see you at 9, don't wait up!"
_RELATIVE_TOLERANCE = 1e-4
_MAX_ROUNDING_DIVERGENCE = 0.25


class Exporter(ABC):
    """Writes a model in one format."""

    folder_suffix: str
    merges = True
    """Else `write` gets the adapter on its base."""

    def __init__(self, saved: SavedModel, dtype: str) -> None:
        self.saved, self.dtype = saved, dtype
        check_float(saved.source, "merging")
        saved.check_use(Use.MERGE)
        self.template = public_template(saved)
        self.check()

    @abstractmethod
    def check(self) -> None:
        """Refuse what the format cannot hold, before any weights load."""

    @abstractmethod
    def write(self, model: PreTrainedModel, folder: Path) -> None: ...

    @abstractmethod
    def read(self, folder: Path) -> PreTrainedModel:
        """What was written, in fp32."""

    def export(self, folder: Path) -> dict[str, Any]:
        """Returns the fields of a MergeResult."""
        saved, dtype = self.saved, self.dtype
        ids = _probe_ids(saved)
        model = build_model(saved.spec())  # Never quantized: that would round much of the training away.
        expected = _logits(model, ids)
        if saved.lora and self.merges:
            model = model.merge_and_unload()
            _check_exact(_logits(model, ids), expected)  # Before rounding, which would hide a wrong merge.
        self.write(model, folder)
        del model

        source = saved.source
        manifest = saved.manifest or Manifest(Base(source.name, source.revision, None), saved.template_config)
        make_public(folder, replace(manifest, made_by="merge"), self.template)

        logger.info("Reading the written model back, to compare it with the original.")
        merged, rounding, quantized = _logits(self.read(folder), ids), None, None
        if dtype == "fp32":
            _check_exact(merged, expected)
        else:
            rounding = _checked_rounding(merged, expected, dtype)
        quantize = manifest.section("model").get("quantize")
        if saved.lora and quantize in ("int8", "nf4"):
            quantized = _divergence(_logits(build_model(saved.spec(), quantize=quantize), ids), merged)
        return {
            "max_logit_difference": (merged - expected).abs().max().item(),
            "rounding_divergence": rounding,
            "quantized_divergence": quantized,
        }


class TransformersExporter(Exporter):
    folder_suffix = "merged"

    def check(self) -> None:
        if self.dtype not in DTYPES:
            raise UserError(f"{self.dtype} is for GGUF files. Add --format gguf, or choose another --dtype.")
        if self.saved.lora is None:
            raise UserError(
                f"{self.saved.name} is a whole model already, so there is nothing to merge. Name an adapter."
            )

    def write(self, model: PreTrainedModel, folder: Path) -> None:
        save_weights(model.to(DTYPES[self.dtype]), folder)
        save_tokenizer(self.template, folder, base=self.saved.source.folder)

    def read(self, folder: Path) -> PreTrainedModel:
        return build_model(open_named(folder, self.saved.source.trust_remote_code).spec())


def public_template(saved: SavedModel) -> ChatTemplate:
    """Without private words. A model that lorakit did not train keeps its own chat template."""
    if saved.manifest:
        return template_for(saved.tokenizer, saved.manifest.public(is_adapter=False).template)
    if has_own_template(saved.tokenizer):
        with suppress(UserError):
            return template_for(saved.tokenizer, replace(saved.template_config, turns="rendered"))
    return saved.template


def _check_exact(merged: Tensor, expected: Tensor) -> None:
    difference = (merged - expected).abs().max().item()
    if not difference <= _RELATIVE_TOLERANCE * max(1.0, expected.abs().max().item()):
        raise RunError(
            f"The merged model's logits differ from the adapter's by {difference:.3g}, so it was not kept. "
            "This happens when an adapter changes only one of a tied embedding and head. "
            "Use the adapter unmerged."
        )


def _checked_rounding(merged: Tensor, expected: Tensor, dtype: str) -> float:
    """Rounding shifts all of GPT-2's logits together, so rounded weights are judged by their predictions."""
    divergence = _divergence(expected, merged)
    if not divergence <= _MAX_ROUNDING_DIVERGENCE:
        raise RunError(
            f"In {dtype}, the model's predictions diverge from the adapter's by {divergence:.3g} nats a "
            "token, so it was not kept. Use --dtype fp32."
        )
    return divergence


def _divergence(logits: Tensor, others: Tensor) -> float:
    first, second = logits.double().log_softmax(-1), others.double().log_softmax(-1)
    return (first.exp() * (first - second)).sum(-1).mean().item()


def _probe_ids(adapter: SavedModel) -> Tensor:
    """A sentence with added tokens in it. All of them are checked on the head's side, by their logits."""
    tokens = adapter.template_config.tokens
    [ids] = adapter.template.tokenizer.encode(["".join(tokens[:1]) + _PROBE + "".join(tokens[-8:])])
    return torch.tensor([ids[: adapter.source.position_limit]])


@torch.no_grad()
def _logits(model: nn.Module, ids: Tensor) -> Tensor:
    return model.eval()(input_ids=ids).logits[0].float()
