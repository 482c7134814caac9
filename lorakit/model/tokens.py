"""Embedding rows for added tokens."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel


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
