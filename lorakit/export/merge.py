"""Folding an adapter into float weights, and proving that the saved model is the same model."""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lorakit.adapter.manifest import Base, Manifest
from lorakit.adapter.options import Use
from lorakit.adapter.save import save_weights
from lorakit.adapter.saved import SavedModel, open_named
from lorakit.console import notice
from lorakit.errors import RunError, UserError
from lorakit.export.gguf_prompt import Prompting
from lorakit.export.gguf_vocabulary import SENTENCEPIECE, splitter_of
from lorakit.export.modelfile import MODELFILE, modelfile
from lorakit.export.public import finish_export
from lorakit.model.files import check_float
from lorakit.model.load import build_model
from lorakit.system.hardware import DTYPES, choose_hardware
from lorakit.system.ledger import GGUF

_OLLAMA_CONTEXT = 8192
"""At most. Ollama sets aside memory for all of it."""
_PROBE = "It was late, and the train had not come. She wrote: see you at 9, don't wait up!"
_RELATIVE_TOLERANCE = 1e-4
_MAX_ROUNDING_DIVERGENCE = 0.25


class Comparison(NamedTuple):
    max_logit_difference: float
    quantized_divergence: float | None
    rounding_divergence: float | None


def check_mergeable(saved: SavedModel, format: str, dtype: str) -> None:
    check_float(saved.source, "merging")
    saved.check_use(Use.MERGE)
    if format == "gguf":
        from lorakit.export.gguf_file import check_exportable

        check_exportable(saved, dtype)
    elif saved.lora is None:
        raise UserError(
            f"{saved.source.name} is a whole model already, so there is nothing to merge. Name an adapter."
        )


def write_merged(saved: SavedModel, format: str, dtype: str, folder: Path) -> Comparison:
    """The base is always loaded as float: merging into 8-bit weights rounds much of the training away."""
    exact, ids = choose_hardware("cpu", "fp32"), _probe_ids(saved)
    model = saved.load(exact)
    expected = _logits(model, ids)
    model = model.merge_and_unload() if saved.lora else model
    _check_exact(_logits(model, ids), expected)  # Before rounding, which would hide a wrong merge.
    source = saved.source
    manifest = saved.manifest or Manifest(Base(source.name, source.revision, None), saved.template_config)
    manifest = dataclasses.replace(manifest, run={}, made_by="merge")
    prompting = Prompting(saved.template, is_sentencepiece=splitter_of(saved.tokenizer) == SENTENCEPIECE)
    context = min(source.position_limit or _OLLAMA_CONTEXT, _OLLAMA_CONTEXT)
    if text := modelfile(GGUF if format == "gguf" else ".", saved.template, context, notice, prompting.spell):
        (folder / MODELFILE).write_bytes(text.encode())
    if format == "gguf":
        from lorakit.export.gguf_file import GGUFFile, write_gguf

        write_gguf(model, saved, prompting, dtype, folder / GGUF, notice)
        del model
        finish_export(folder, manifest, saved.template)
        merged = _logits(GGUFFile(folder / GGUF).model(), ids)
    else:
        save_weights(model.to(DTYPES[dtype]), folder)
        _repeat_rope_settings(folder / "config.json")
        saved.tokenizer.save_pretrained(folder)
        del model
        finish_export(folder, manifest, saved.template)
        merged = _logits(open_named(folder, source.trust_remote_code).load(exact), ids)

    difference, rounding = (merged - expected).abs().max().item(), None
    if dtype == "fp32":
        _check_exact(merged, expected)
    else:
        rounding = _checked_rounding(merged, expected, dtype)
    quantize = manifest.section("model").get("quantize")
    if not saved.lora or quantize not in ("int8", "nf4"):
        return Comparison(difference, None, rounding)
    return Comparison(
        difference, _divergence(_logits(build_model(saved.spec(), quantize=quantize), ids), merged), rounding
    )


def _repeat_rope_settings(file: Path) -> None:
    """Under their names before transformers 5. Ollama knows no others, and would use its defaults."""
    config = json.loads(file.read_bytes())
    if "rope_theta" in (rope := config.get("rope_parameters") or {}):
        scaling = {} if rope["rope_type"] == "default" else {"rope_scaling": rope}
        config |= {"rope_theta": rope["rope_theta"], **scaling}
        file.write_text(json.dumps(config), encoding="utf-8")


def _check_exact(merged: Tensor, expected: Tensor) -> None:
    difference = (merged - expected).abs().max().item()
    if not difference <= _RELATIVE_TOLERANCE * max(1.0, expected.abs().max().item()):
        raise RunError(
            f"The merged model's logits differ from the adapter's by {difference:.3g}, so it was not kept. "
            "This happens when an adapter holds NaN, or changes only one of a tied embedding and head. "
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
