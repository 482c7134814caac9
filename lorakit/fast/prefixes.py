"""Doing less in a packed row: equal beginnings are computed once, and the last block skips the prompts.

A token's state depends only on the tokens up to it, so equal beginnings have equal states:

    the examples   a b c d a b e f      all layers take   a b c d e f      lengths  4 4      shared  0 2

Attention alone has to know that e and f follow a and b.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from lorakit.fast.attention import Unsupported, pack_attention
from lorakit.fast.kernels.packed_attention import row_sources
from lorakit.model.layers import Replacement, replaced
from lorakit.model.logprobs import PackedRow, common_length, to_device

_WORTH_SHARING = 0.02
"""Of the tokens. Blocks of a book may begin alike by chance, and a GPU has to spread the row out again."""


def share_prefixes(model: PreTrainedModel) -> list[Replacement]:
    plain = model.forward

    def forward(packed: PackedRow | None = None, **inputs: Any) -> Any:
        if packed is None:
            raise Unsupported
        shorter, positions, places = _without_repeats(packed)
        if sum(shorter.shared) < _WORTH_SHARING * len(packed.ids):
            return plain(packed=packed, **inputs)
        changes = {
            "input_ids": shorter.ids[None],
            "position_ids": positions[None],
            "logits_to_keep": shorter.learned,
        }
        outputs = plain(
            packed=shorter, **inputs | {name: to_device(each, model) for name, each in changes.items()}
        )
        outputs.logits = outputs.logits.index_select(1, to_device(places, model))
        return outputs

    return [(model, "forward", forward)] if pack_attention(model) else []


def _without_repeats(row: PackedRow) -> tuple[PackedRow, NDArray[np.int64], NDArray[np.int64]]:
    """The shorter row, its position ids, and which of its outputs stands for each of the whole row's."""
    examples = np.split(row.ids, np.cumsum(row.lengths)[:-1])
    # In the order of a dictionary, an example shares the most with its neighbour.
    order = sorted(range(len(examples)), key=lambda n: examples[n].tolist())
    shared = [0, *(common_length(examples[a], examples[b]) for a, b in pairwise(order))]
    lengths = [row.lengths[n] for n in order]
    sources = row_sources(lengths, shared)
    in_given_order = np.concatenate([sources[place] for place in np.argsort(order)])
    learned, places = np.unique(in_given_order[row.learned], return_inverse=True)
    ids = np.concatenate([examples[n][skipped:] for n, skipped in zip(order, shared, strict=True)])
    positions = np.concatenate([np.arange(*span) for span in zip(shared, lengths, strict=True)])
    return replace(row, ids=ids, lengths=lengths, shared=shared, learned=learned), positions, places


def skip_unlearned(model: PreTrainedModel) -> list[Replacement]:
    """No later token reads what the last feed-forward part gives, so it runs on learned positions alone."""
    depth = model.config.get_text_config().num_hidden_layers
    stacks = [each for each in model.modules() if isinstance(each, nn.ModuleList) and len(each) == depth]
    if len(stacks) != 1 or not hasattr(stacks[0][-1], "mlp") or not pack_attention(model):
        return []
    block: Any = stacks[0][-1]
    plain = block.forward

    def forward(*inputs: Any, **options: Any) -> Any:
        if "packed" not in options:
            raise Unsupported
        row, whole = options["packed"], block.mlp.forward

        def on_learned(x: Tensor) -> Tensor:
            places = to_device(row.learned, model)
            some = whole(x.index_select(1, places))
            if not isinstance(some, Tensor):
                raise Unsupported
            return some.new_zeros(x.shape).index_copy_(1, places, some)

        # Gradient checkpointing runs the block again later, and may not come through here.
        is_run_again = getattr(block, "gradient_checkpointing", True)
        skips = 0 < len(row.learned) < len(row.ids) and not is_run_again
        with replaced([(block.mlp, "forward", on_learned)] * skips):
            return plain(*inputs, **options)

    return [(block, "forward", forward)]
