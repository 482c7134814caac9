"""The embedding rows that are trained beside LoRA: of added tokens, and of those the base never learned."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from lorakit.model import has_int8_kernel
from lorakit.model.files import ModelFiles, saved_tensors
from lorakit.model.logprobs import replaced
from lorakit.model.streamed import Streamed, mean_row, parts, replace_parameters, stored, widened

_ALIKE = 0.1
"""Of the usual distance from a row to the mean row. The unused rows of SmolLM2 and Pythia lie within 0.05 of
one another. SmolLM2-Instruct's end of turn, which only its fine-tuning has moved, lies beyond 0.2."""


class Rows(NamedTuple):
    """Trainable rows that stand in for some of an embedding's or a head's own."""

    ids: Tensor
    values: Tensor


def token_tables(model: PreTrainedModel) -> set[Any]:
    """The layers with about a row for each token: the head and the embedding, or several of them."""
    head = model.get_output_embeddings()
    embeddings = (layer for layer in model.modules() if isinstance(layer, nn.Embedding))
    return {head, *(layer for layer in embeddings if 2 * len(layer.weight) > len(head.weight))}


@torch.no_grad()
def make_rows(model: PreTrainedModel, token_ids: Sequence[int]) -> None:
    """Give each new token the mean of the old rows, in the input and in the head.

    Its logit is then the mean logit, so it takes at most 1 / vocabulary of any prediction. Random rows
    would raise distilgpt2's loss from 4 to 44.
    """
    if not token_ids:
        return
    # Some models, such as Pythia, come with spare rows. They must not shrink.
    if max(token_ids) >= len(model.get_input_embeddings().weight):
        _resize(model, max(token_ids) + 1)
    for weight in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        _set_rows(weight, list(token_ids), mean_row(weight[: min(token_ids)]))


def _resize(model: PreTrainedModel, size: int) -> None:
    """All that grows with the vocabulary gets its mean, as when peft loads the adapter.

    That is also the head's bias, and Gemma 4's embedding for each layer, which no adapter stores.
    """
    old = dict(model.named_parameters(remove_duplicate=False))
    # On the meta device, transformers only sets the sizes. It would make each table anew in fp32.
    replace_parameters(token_tables(model), lambda param: torch.empty(param.shape, device="meta"))
    model.resize_token_embeddings(size, mean_resizing=False)
    grown: dict[Tensor, Tensor] = {}
    for name, param in old.items():
        if (new := model.get_parameter(name)).is_meta:
            if new.shape != param.shape and param not in grown:
                # Beside int8 layers, rows are only looked up, or rounded further.
                dtype = torch.float16 if has_int8_kernel(model) and param.dim() > 1 else stored(param).dtype
                grown[param] = nn.Parameter(_grown(param, len(new), dtype), param.requires_grad)
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, grown.get(param, param))


def _grown(old: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    new = torch.empty((length, *old.shape[1:]), dtype=dtype, device=old.device)
    for rows, part in zip(parts(new[: len(old)]), widened(old), strict=True):
        rows.copy_(part)
    new[len(old) :] = mean_row(old)
    return Streamed(new) if isinstance(old, Streamed) else new


def _set_rows(weight: Tensor, ids: list[int], values: Tensor) -> None:
    if isinstance(weight, Streamed) and weight.pages is not None:
        weight.pages = weight.pages[
            : min(ids)
        ]  # The rest is not given back, or the file's rows would return.
    stored(weight)[ids] = values.to(stored(weight))


def untrained_ids(files: ModelFiles, special_ids: Collection[int], targets: Collection[int]) -> list[int]:
    """The special tokens among `targets` that pretraining never saw, such as a base model's end of turn.

    Such a row is still zero or the mean row, or it has moved just as all other unused rows have. LoRA cannot
    make a head tell equal rows apart, so the model would never learn to write that token.
    """
    size = files.vocab_size
    ids = sorted(id_ for id_ in {*special_ids} & {*targets} if id_ < size)
    # Spare rows, for which the tokenizer has no token, lie at the end.
    others = sorted(id_ for id_ in {*special_ids, *range(size)[-8:]} if id_ < size)
    untrained = torch.zeros(len(ids), dtype=torch.bool)
    for file in files.weight_files if ids else ():
        for _, matrix in saved_tensors(file):
            if matrix.dim() == 2 and len(matrix) == size:  # The embedding or the head, by whatever name.
                sample = matrix[:: max(1, size // 2000)].float()
                mean = sample.mean(dim=0, keepdim=True)
                distances = torch.cdist(
                    matrix[ids].float(), torch.cat([matrix[others].float(), mean, 0 * mean])
                )
                distances[range(len(ids)), [*map(others.index, ids)]] = torch.inf
                untrained |= distances.amin(dim=1) < _ALIKE * (sample - mean).norm(dim=1).median()
    return [*compress(ids, untrained)]


def trainable_rows(
    model: PreTrainedModel, token_ids: Sequence[int]
) -> list[int] | dict[str, list[int]] | None:
    """peft's trainable_token_indices. A tied head shares the input's rows; an untied one needs its own."""
    if not token_ids:
        return None
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    if layers[0].weight is layers[1].weight:
        return list(token_ids)
    return {name: list(token_ids) for name, layer in model.named_modules() if layer in layers}


@torch.no_grad()
def move_rows_towards(model: PreTrainedModel, spellings: Mapping[int, Sequence[int]]) -> None:
    """Move each new speaker's row from the mean row halfway to the tokens that spell the name.

    Rows that start equal are still alike after a short run, so that everyone answers the same. All the way,
    a head that shares the rows would write the token wherever it means the name.
    """
    rows = model.get_input_embeddings().weight
    for id_, pieces in spellings.items():
        if pieces:
            _set_rows(rows, [id_], (rows[id_] + rows[list(pieces)].mean(dim=0)) / 2)


def split_rows(layer: nn.Module) -> tuple[Any, Rows | None]:
    """An embedding or head as its frozen layer and the added tokens' rows, if it has any."""
    if not isinstance(layer, TrainableTokensWrapper):
        return layer, None
    tokens = layer.token_adapter
    values = tokens.trainable_tokens_delta["default"]
    return tokens.base_layer, Rows(
        torch.tensor(tokens.token_indices["default"], device=values.device), values
    )


def keep_rows_apart(model: PreTrainedModel) -> None:
    """To put trained rows into a streamed embedding or head, peft would copy all of it in fp32."""
    for layer, forward in ((model.get_input_embeddings(), look_up), (model.get_output_embeddings(), _logits)):
        frozen, rows = split_rows(layer)
        if rows and isinstance(frozen.weight, Streamed):
            # Even to read the wrapper's weight would make that copy.
            vars(layer).update(forward=partial(forward, frozen, rows), weight=frozen.weight)


def look_up(frozen: nn.Module, rows: Rows, ids: Tensor) -> Tensor:
    is_trained, slots = (ids[..., None] == rows.ids).max(dim=-1)
    scale = getattr(frozen, "embed_scale", 1)  # Gemma, XGLM and BioGPT scale each row as they look it up.
    return torch.where(is_trained[..., None], F.embedding(slots, rows.values) * scale, frozen(ids))


def _logits(frozen: nn.Linear, rows: Rows, hidden: Tensor) -> Tensor:
    bias = None if frozen.bias is None else frozen.bias[rows.ids]
    return frozen(hidden).index_copy(-1, rows.ids, F.linear(hidden, rows.values, bias))


@contextmanager
def rows_in_place(model: PreTrainedModel) -> Iterator[None]:
    """For generating, where peft would copy the whole embedding twice for every token."""
    with ExitStack() as undo:
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            frozen, rows = split_rows(layer)
            if rows and not isinstance(frozen.weight, Streamed):
                weight = frozen.weight.data
                undo.callback(weight.index_copy_, 0, rows.ids, weight[rows.ids])
                weight[rows.ids] = rows.values.detach().to(weight)
                undo.enter_context(replaced([(layer, "forward", frozen.forward)]))
        yield
