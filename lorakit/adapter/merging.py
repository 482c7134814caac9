"""Folding an adapter into float weights, and proving that the saved model is the same model."""

import dataclasses
from pathlib import Path

import torch
from torch import Tensor, nn

from lorakit.adapter.manifest import Base, Manifest
from lorakit.adapter.save import describe, save_model
from lorakit.adapter.stored import Stored, open_named
from lorakit.errors import RunError
from lorakit.model.hardware import choose_hardware

_PROBE = "It was late, and the train had not come. She wrote: see you at 9, don't wait up!"
_RELATIVE_TOLERANCE = 1e-4


def write_merged(adapter: Stored, folder: Path) -> tuple[float, float | None]:
    """Returns the largest logit difference, and the divergence from the quantized model if one was trained.

    The base is always loaded as float: merging into 8-bit weights rounds much of the training away.
    """
    exact = choose_hardware("cpu", "fp32")
    ids = _probe_ids(adapter)
    model = adapter.load(exact)
    expected = _logits(model, ids)
    save_model(model.merge_and_unload(), adapter.tokenizer, folder)
    del model
    source = adapter.source
    manifest = adapter.manifest or Manifest(Base(source.name, source.revision, None), adapter.layout)
    # Without the run's record, `fit` cannot take this folder for a run of its own.
    describe(folder, dataclasses.replace(manifest, run={}), adapter.template)

    merged = _logits(open_named(folder, source.trust_remote_code).load(exact), ids)
    difference = (merged - expected).abs().max().item()
    if not difference <= _RELATIVE_TOLERANCE * max(1.0, expected.abs().max().item()):
        raise RunError(
            f"The merged model's logits differ from the adapter's by {difference:.3g}, so it was not kept. "
            "This happens when an adapter holds NaN, or changes only one of a tied embedding and head. "
            "Use the adapter unmerged."
        )
    quantize = manifest.section("model").get("quantize")
    if quantize not in ("int8", "nf4"):
        return difference, None
    trained = _logits(adapter.load(exact, quantize), ids).log_softmax(-1)
    return difference, (trained.exp() * (trained - merged.log_softmax(-1))).sum(-1).mean().item()


def _probe_ids(adapter: Stored) -> Tensor:
    """A sentence with added tokens in it. All of them are checked on the head's side, by their logits."""
    tokens = adapter.layout.tokens
    [ids] = adapter.template.codec.encode(["".join(tokens[:1]) + _PROBE + "".join(tokens[-8:])])
    return torch.tensor([ids[: adapter.source.position_limit]])


@torch.no_grad()
def _logits(model: nn.Module, ids: Tensor) -> Tensor:
    return model.eval()(input_ids=ids).logits[0].float()
