"""lorakit merge: from an adapter to a standalone model."""

import os
from pathlib import Path
from typing import Literal

from lorakit.errors import UserError
from lorakit.results import MergeResult


def merge(
    adapter: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    format: Literal["hf"] = "hf",
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> MergeResult:
    """Write a standalone float model, reload it, and check its logits against the adapter's.

    Args:
        adapter: An adapter's folder or Hub id.
        output: The folder to write. Default: the adapter's, with -merged at the end.
        format: hf is a folder that transformers loads.
        overwrite: Replace an earlier merge in that folder, once the new one is whole.
        trust_remote_code: Let the base model run its own code, or load from a pickle.
    """
    from lorakit.adapter.manifest import read_manifest
    from lorakit.adapter.merging import write_merged
    from lorakit.adapter.output import check_writable, is_half_published, only_writer, publishing
    from lorakit.adapter.stored import open_named

    if format != "hf":
        raise UserError(f"format must be hf, not {format!r}.")
    stored = open_named(adapter, trust_remote_code)
    if stored.lora is None:
        raise UserError(f"{adapter} is a whole model already, so there is nothing to merge. Name an adapter.")
    named = (
        stored.source.named_folder
        if Path(adapter).expanduser().is_dir()
        else Path("adapters", Path(adapter).name)
    )
    folder = Path(output or f"{named}-merged").expanduser().resolve()

    check_writable(folder)
    earlier = None if is_half_published(folder) else read_manifest(folder)
    if folder in (stored.source.folder, stored.source.adapter) or (earlier and "identity" in earlier.run):
        raise UserError(
            f"{folder} holds trained weights, which a merge never replaces. Choose another --output."
        )
    if earlier and not overwrite:
        raise UserError(f"{folder} already holds a model. Choose another --output, or pass --overwrite.")
    with only_writer(folder), publishing(folder) as staging:
        difference, divergence = write_merged(stored, staging)
    return MergeResult(output=str(folder), max_logit_difference=difference, quantized_divergence=divergence)
