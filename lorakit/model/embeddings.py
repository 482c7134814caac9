"""The embedding rows that are trained beside LoRA: of added tokens, and of those the base never learned."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any, NamedTuple

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from lorakit.model.files import ModelFiles, saved_tensors
from lorakit.model.logprobs import replaced

_ALIKE = 0.1
"""Of the usual distance from a row to the mean row. The unused rows of SmolLM2 and Pythia lie within 0.05 of
one another. SmolLM2-Instruct's end of turn, which only its fine-tuning has moved, lies beyond 0.2."""


class Rows(NamedTuple):
    """Trainable rows that stand in for some of an embedding's or a head's own."""

    ids: Tensor
    values: Tensor


@torch.no_grad()
def make_rows(model: PreTrainedModel, token_ids: Sequence[int]) -> None:
    """Give each new token the mean of the old rows, in the input and in the head.

    Its logit is then the mean logit, so it takes at most 1 / vocabulary of any prediction. Random rows
    would raise distilgpt2's loss from 4 to 44.
    """
    if not token_ids:
        return
    old_size = model.get_input_embeddings().weight.shape[0]
    # Some models, such as Pythia, come with spare rows. They must not shrink.
    if max(token_ids) >= old_size:
        model.resize_token_embeddings(max(token_ids) + 1, mean_resizing=False)
    head = model.get_output_embeddings()
    for layer in (model.get_input_embeddings(), head):
        layer.weight[list(token_ids)] = layer.weight[: min(token_ids)].mean(dim=0)
    if head.bias is not None:
        # An adapter stores no bias, so this has to be the value that peft's own resize gives it.
        head.bias[old_size:] = head.bias[:old_size].mean()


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
            rows[id_] = (rows[id_] + rows[list(pieces)].mean(dim=0)) / 2


def split_rows(layer: nn.Module) -> tuple[Any, Rows | None]:
    """An embedding or head as its frozen layer and the added tokens' rows, if it has any."""
    if not isinstance(layer, TrainableTokensWrapper):
        return layer, None
    tokens = layer.token_adapter
    values = tokens.trainable_tokens_delta["default"]
    return tokens.base_layer, Rows(
        torch.tensor(tokens.token_indices["default"], device=values.device), values
    )


@contextmanager
def rows_in_place(model: PreTrainedModel) -> Iterator[None]:
    """For generating, where peft would copy the whole embedding twice for every token."""
    with ExitStack() as undo:
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            frozen, rows = split_rows(layer)
            if rows:
                weight = frozen.weight.data
                undo.callback(weight.index_copy_, 0, rows.ids, weight[rows.ids])
                weight[rows.ids] = rows.values.detach().to(weight)
                undo.enter_context(replaced([(layer, "forward", frozen.forward)]))
        yield
