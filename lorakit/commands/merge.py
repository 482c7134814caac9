"""lorakit merge: from an adapter to a standalone model."""

import os
import pkgutil
from pathlib import Path
from typing import Literal

from lorakit.commands import command
from lorakit.results import MergeResult


@command
def merge(
    adapter: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    format: Literal["hf", "gguf", "gguf-lora"] = "hf",
    dtype: Literal["fp32", "fp16", "bf16", "q8_0"] = "fp32",
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> MergeResult:
    """Write a standalone model, reload it, and check its logits against the adapter's.

    Args:
        adapter: An adapter's folder or Hub id.
        output: The folder to write. Default: the adapter's, with -merged, -gguf or -gguf-lora at the end.
        format: hf is for transformers. gguf is for llama.cpp and Ollama, and also takes a whole model.
            gguf-lora is the adapter alone, to go on a GGUF file of its base.
        dtype: The type of the weights. q8_0 is for gguf only.
        overwrite: Replace an earlier merge in that folder, once the new one is whole.
        trust_remote_code: Let the base model run its own code, or load from a pickle.
    """
    from lorakit.adapter.open import open_named
    from lorakit.adapter.write import exporting
    from lorakit.export import EXPORTERS

    saved = open_named(adapter, trust_remote_code)
    exporter = pkgutil.resolve_name(EXPORTERS[format])(saved, dtype)
    is_local = Path(adapter).expanduser().is_dir()
    named = saved.folder if is_local else Path("adapters", Path(adapter).name)
    folder = Path(output or f"{named}-{exporter.folder_suffix}").expanduser().resolve()
    with exporting(folder, "merge", [saved.source], overwrite) as staging:
        return MergeResult(output=str(folder), **exporter.export(staging))
