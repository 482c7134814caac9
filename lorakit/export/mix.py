"""A weighted sum of adapters, as one adapter."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from tokenizers import AddedToken
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lorakit.adapter.manifest import Base, Manifest
from lorakit.adapter.open import SavedModel
from lorakit.adapter.options import Use
from lorakit.adapter.write import make_public, save_tokenizer, save_weights
from lorakit.data.answers import AnswerConfig, combined
from lorakit.data.template import TemplateConfig, template_for
from lorakit.errors import UserError
from lorakit.model.embeddings import rows_in_place, split_rows
from lorakit.model.load import ModelSpec, build_model
from lorakit.model.lora import add_lora, layer_kind, lora_config
from lorakit.recipe import LoraSection

logger = logging.getLogger(__name__)


class Part(NamedTuple):
    adapter: SavedModel
    weight: float


class Factors(NamedTuple):
    """A layer's weight changes by b @ a. The adapter's scale is inside b."""

    a: Tensor
    b: Tensor


class Update(NamedTuple):
    """What an adapter adds to its base."""

    layers: dict[str, Factors]
    rows: dict[str, Tensor]
    """By the token's text: its row in the input and its row in the head, stacked."""


def check_mixable(parts: Sequence[Part]) -> None:
    first = parts[0].adapter.source
    for adapter, _ in parts:
        adapter.check_use(Use.WEIGHT)  # Only a sum of low-rank terms can be weighted.
        if adapter.source.fingerprint != first.fingerprint:
            raise UserError(
                f"{first.named_folder} was trained on {first.name}, and {adapter.folder} on "
                f"other weights ({adapter.source.name}). Only adapters of one base model can be mixed."
            )


def write_mix(parts: Sequence[Part], rank: int | None, folder: Path) -> tuple[int, float]:
    """Returns the mix's rank, and what that rank loses as a share of the whole update's norm."""
    update = weighted_sum([(read_update(adapter), weight) for adapter, weight in parts])
    error = 0.0
    if rank and rank < _rank(update):
        update, error = truncate(update, rank)

    first, config = parts[0].adapter, _common_config(parts)
    tokenizer = first.source.load_tokenizer()
    known = tokenizer.get_vocab()
    new = [AddedToken(token, special=True, normalized=False) for token in update.rows if token not in known]
    tokenizer.add_tokens(new, special_tokens=True)
    save_weights(_as_adapter(update, first, tokenizer), folder)
    manifest = Manifest(
        Base.of(first.source),
        config,
        # What is subtracted adds no answers.
        combined([saved.answers for saved, weight in parts if weight > 0] or [AnswerConfig()]),
        first.manifest.max_length if first.manifest else None,
        made_by="mix",
        parts=[saved.manifest or Manifest.unknown(saved.name, saved.template_config) for saved, _ in parts],
    )
    template = template_for(tokenizer, manifest.public(is_adapter=True).template)
    save_tokenizer(template, folder)
    make_public(folder, manifest, template)
    return _rank(update), error


@torch.no_grad()
def read_update(saved: SavedModel) -> Update:
    """Through peft, which knows each layer's scale: rsLoRA, and ranks and alphas that vary by layer."""
    model = build_model(saved.spec())
    layers = {
        name: Factors(layer.lora_A["default"].weight.data, layer.lora_B["default"].weight * scale)
        for name, layer in model.get_base_model().named_modules()
        if isinstance(layer, LoraLayer)
        for scale in layer.scaling.values()
    }
    ends = [split_rows(end) for end in (model.get_input_embeddings(), model.get_output_embeddings())]
    ids = {*saved.added_ids}
    ids |= {id_ for _, rows in ends if rows for id_ in rows.ids.tolist() if id_ < len(saved.tokenizer)}
    with rows_in_place(model):
        rows = {
            saved.tokenizer.convert_ids_to_tokens(id_): torch.stack([end.weight[id_] for end, _ in ends])
            for id_ in sorted(ids)
        }
    return Update(layers, rows)


def weighted_sum(parts: Sequence[tuple[Update, float]]) -> Update:
    """Factors side by side multiply out to the sum of their products. Summed factors would not.

    A token's row is no change to the base, so it is averaged among the adapters that have the token.
    """
    layers: dict[str, list[Factors]] = defaultdict(list)
    rows: dict[str, list[tuple[Tensor, float]]] = defaultdict(list)
    for update, weight in parts:
        for name, (a, b) in update.layers.items():
            layers[name].append(Factors(a, b * weight))
        for token, row in update.rows.items():
            rows[token].append((row, abs(weight)))
    return Update(
        {
            name: Factors(torch.cat([a for a, _ in terms]), torch.cat([b for _, b in terms], dim=1))
            for name, terms in layers.items()
        },
        {token: _weighted_mean(weighted) for token, weighted in rows.items()},
    )


def truncate(update: Update, rank: int) -> tuple[Update, float]:
    """The nearest update of that rank, by each layer's singular values, and its relative error."""
    layers, lost, whole = {}, 0.0, 0.0
    for name, (a, b) in update.layers.items():
        # b @ a has the singular values of a small square core, so the full matrix is never formed.
        (left, from_b), (right, from_a) = torch.linalg.qr(b.double()), torch.linalg.qr(a.double().T)
        u, values, v = torch.linalg.svd(from_b @ from_a.T, full_matrices=False)
        root = values[:rank].sqrt()
        layers[name] = Factors(root[:, None] * v[:rank] @ right.T, left @ u[:, :rank] * root)
        lost, whole = lost + values[rank:].square().sum().item(), whole + values.square().sum().item()
    return Update(layers, update.rows), (lost / whole) ** 0.5 if whole else 0.0


def _weighted_mean(rows: Sequence[tuple[Tensor, float]]) -> Tensor:
    total = sum(weight for _, weight in rows)
    return torch.stack([row * (weight / total) for row, weight in rows]).sum(dim=0)


def _rank(update: Update) -> int:
    return max(len(a) for a, _ in update.layers.values())


def _common_config(parts: Sequence[Part]) -> TemplateConfig:
    """The first adapter's way of prompting, with everyone's tokens."""
    configs = [adapter.template_config for adapter, _ in parts]
    layouts = {
        (config.format, config.turns, config.separator, config.system, config.row_keys.get("prompt_template"))
        for config in configs
    }
    if len(layouts) > 1:
        logger.info(
            "These adapters were trained on differently laid out text. The mix is prompted like the first: "
            f"as {configs[0].format}."
        )
    tokens = tuple(dict.fromkeys(token for config in configs for token in config.tokens))
    speakers = tuple(dict.fromkeys(name for config in configs for name in config.speakers))
    return dataclasses.replace(configs[0], tokens=tokens, speakers=speakers)


@torch.no_grad()
def _as_adapter(update: Update, first: SavedModel, tokenizer: PreTrainedTokenizerBase) -> PeftModel:
    source, rank = first.source, _rank(update)
    base = build_model(ModelSpec(source, vocab_size=len(tokenizer)))
    shape = LoraSection(rank=rank, alpha=rank, targets=sorted({*map(layer_kind, update.layers)}))
    ids = tokenizer.convert_tokens_to_ids(list(update.rows))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = add_lora(base, lora_config(shape, base, ids), source.revision)
    # Where a layer needs less than the whole rank, the rest of b stays zero.
    for name, (a, b) in update.layers.items():
        layer = base.get_submodule(name)
        layer.lora_A["default"].weight[: len(a)] = a
        layer.lora_B["default"].weight[:, : len(a)] = b
    for side, end in enumerate((base.get_input_embeddings(), base.get_output_embeddings())):
        if rows := split_rows(end)[1]:
            rows.values.copy_(torch.stack([row[side] for row in update.rows.values()]))
    return model
