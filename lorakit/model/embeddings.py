"""Embedding rows for added tokens."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from lorakit.model.logprobs import replaced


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
