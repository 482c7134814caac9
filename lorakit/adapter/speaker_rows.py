"""Where a new speaker's embedding row starts."""

from collections.abc import Container
from typing import Any

import torch

from lorakit.data.framing import speaker_token
from lorakit.data.template import Template


@torch.no_grad()
def start_from_names(model: Any, template: Template, new_ids: Container[int]) -> None:
    """Move each new speaker's row from the mean row halfway to the tokens of the name.

    Rows that start equal are still alike after a short run, so that everyone answers the same. All the way,
    a head that shares the rows would write the token wherever it means the name.
    """
    codec, rows = template.codec, model.get_input_embeddings().weight
    for name in template.layout.speakers:
        if (id_ := codec.added_ids[speaker_token(name)]) in new_ids:
            [pieces] = template.framing.encode([name])
            rows[id_] = (rows[id_] + rows[pieces].mean(dim=0)) / 2
