"""Choosing the patches under which a model gives the loss that it gives without them."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel

from lorakit.model.logprobs import token_logprobs
from lorakit.model.patches import FUSED_HEAD, PATCHES, Patches
from lorakit.model.patches.attention import Unsupported
from lorakit.model.patches.head import FusedHead
from lorakit.model.patches.precision import autocast, store_frozen_as
from lorakit.system.allocator import keep_freed_memory
from lorakit.system.hardware import Hardware


@torch.no_grad()
def choose_patches(model: PeftModel | PreTrainedModel, hardware: Hardware) -> Patches:
    """Under 16 bits, this also rounds an adapter's frozen layers for good."""
    base = model.eval().get_base_model() if isinstance(model, PeftModel) else model.eval()
    if base is not model and hardware.precision != "fp32":
        store_frozen_as(base, hardware.dtype)
    plain = Patches({}, autocast(base, hardware), FusedHead(base, hardware))
    candidates = {name: replacements for name, patch in PATCHES.items() if (replacements := patch(base))}
    expected = _probe(model, plain)
    quantized = plain.fused_head.is_int8 or getattr(base, "is_quantized", False)
    exact = hardware.precision == "fp32" and not quantized

    def only(names: Iterable[str]) -> Patches:
        return replace(plain, chosen={name: candidates[name] for name in names})

    def agrees(patches: Patches) -> bool:
        try:
            difference = (_probe(model, patches) - expected).abs()
        except Unsupported:
            return False
        # Rounding moves a typical token's loss by tenths at most; a leak between examples by units.
        return bool(difference.max() < 2e-3 if exact else difference.median() < 0.25)

    patches = only(candidates)
    if not agrees(patches):
        patches = only(name for name in candidates if agrees(only([name])))
    if FUSED_HEAD in patches.chosen and patches.fused_head.is_int8:
        patches.fused_head.halve_embeddings()
    if hardware.device.type == "cpu":
        keep_freed_memory()
    return patches


def _probe(model: PeftModel | PreTrainedModel, patches: Patches) -> Tensor:
    """Examples of uneven length. They start with the last token, which is an added one if there are any."""
    vocabulary, generator = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    rows = [torch.randint(vocabulary, (length,), generator=generator) for length in (3, 6, 4)]
    rows = [row.index_fill(0, torch.tensor(0), vocabulary - 1) for row in rows]
    batches = [{"input_ids": row[None], "labels": row[None]} for row in rows]
    if patches.packs:
        ids, positions = torch.cat(rows)[None], torch.cat([torch.arange(len(row)) for row in rows])[None]
        batches = [{"input_ids": ids, "labels": ids, "position_ids": positions}]
    with patches.applied():
        return torch.cat([each for batch in batches for each in token_logprobs(model, batch, patches.head)])
