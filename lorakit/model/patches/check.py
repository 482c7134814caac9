"""Measuring a model's loss and gradient on a few tokens, and how far two such measurements lie apart."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lorakit.model.layers import Replacement, layer_kind, replaced
from lorakit.model.logprobs import IGNORED, Batch, token_logprobs
from lorakit.model.patches import Patches
from lorakit.model.tokens import split_rows

_TOKENS, _LONGEST = 60, 21
_UPDATE = 0.05
"""The size of the made-up LoRA update, beside that of its layer's input."""


class Measurement(NamedTuple):
    losses: Tensor
    gradients: dict[str, Tensor]


class Difference(NamedTuple):
    """Relative errors. The gradient's are those of the worst kind of weight, such as all attn.c_proj's A."""

    loss: float
    gradient: float
    scale: float
    """The error along the true gradient. Noise has little of it, and a lost factor nothing else."""

    def within(self, limits: "Difference") -> bool:
        return all(error <= limit for error, limit in zip(self, limits, strict=True))

    def __str__(self) -> str:
        gradient = f" and the gradient by {self.gradient:.0%}" if self.gradient else ""
        return f"a token's loss by {self.loss:.1%}{gradient}"


def sample_rows(examples: Iterable[Sequence[int]]) -> list[Tensor]:
    """The ends of the first few examples, where answers are. Their lengths differ, as packing must cope."""
    rows: list[Tensor] = []
    room = _TOKENS
    for ids in examples:
        length = max(2, min(room, _LONGEST - len(rows)))
        rows.append(torch.tensor([ids[0], *ids[1:][1 - length :]], dtype=torch.long))
        if (room := room - len(rows[-1])) <= 0:
            break
    # A leak between examples takes two to show.
    rows = rows if len(rows) > 1 else [*rows, rows[0].flip(0)]
    return [torch.cat([rows[0][:4], rows[1][-2:]]), *rows]  # With a prefix to share.


def measure(patches: Patches, rows: list[Tensor]) -> Measurement:
    """The tokens' losses and, if anything is trained, the gradient. The model is left as it was."""
    model = patches.model
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    if added := split_rows(model.get_input_embeddings())[1]:
        rows = [*rows[:-1], rows[-1].index_fill(0, torch.tensor(len(rows[-1]) // 2), int(added.ids[-1]))]
    with replaced(_as_if_trained(model)), patches.applied():
        losses = -torch.cat(list(token_logprobs(model, _batch(rows, patches.packs), patches.head)))
        if not losses.requires_grad:
            return Measurement(losses.cpu(), {})
        gradients = torch.autograd.grad(losses.sum(), list(trained.values()), materialize_grads=True)
    return Measurement(losses.detach().cpu(), dict(zip(trained, map(Tensor.cpu, gradients), strict=True)))


def difference(got: Measurement, plain: Measurement) -> Difference:
    loss = float((got.losses - plain.losses).abs().mean() / plain.losses.mean().clamp(min=1))
    if not plain.gradients:
        return Difference(loss, 0, 0)
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(3))
    for name, exact in plain.gradients.items():
        error = got.gradients[name] - exact
        sums[layer_kind(name)] += torch.stack([(error**2).sum(), (error * exact).sum(), (exact**2).sum()])
    errors, along, sizes = torch.stack(list(sums.values())).T
    # A gradient that should be zero, such as that of the keys' bias, is rounding alone.
    sizes = sizes.clamp(min=1e-6 * float(sizes.max()) + 1e-20)
    return Difference(loss, float((errors / sizes).max().sqrt()), float((along / sizes).abs().max()))


def _as_if_trained(model: nn.Module) -> Iterator[Replacement]:
    """While B is zero, so are the update and the gradient of A, whatever is wrong with them."""
    generator = torch.Generator().manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, lora.LoraLayer) and layer.lora_B:
            b = layer.lora_B["default"].weight
            size = _UPDATE / (layer.scaling["default"] or 1) / math.sqrt(b.shape[1])
            yield b, "data", b.data + size * torch.randn(b.shape, generator=generator).to(b)


def _batch(rows: list[Tensor], packed: bool) -> Batch:
    """The first row starts with a prompt, for the patches that skip those."""
    learned = [rows[0].index_fill(0, torch.tensor(1), IGNORED), *rows[1:]]
    if packed:
        ids, positions = torch.cat(rows)[None], torch.cat([torch.arange(len(row)) for row in rows])[None]
        return {"input_ids": ids, "labels": torch.cat(learned)[None], "position_ids": positions}
    ids, labels = (pad_sequence(each, batch_first=True, padding_value=IGNORED) for each in (rows, learned))
    return {"input_ids": ids.clamp(min=0), "labels": labels, "attention_mask": (ids >= 0).long()}
