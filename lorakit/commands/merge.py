"""lorakit merge: from an adapter to a standalone model."""

import os
import pkgutil
from pathlib import Path
from typing import Literal

from lorakit.commands import command
from lorakit.errors import UserError
from lorakit.results import MergeResult

# As torch and llama.cpp spell them.
_SPELLINGS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "f32": "fp32", "f16": "fp16"}


@command
def merge(
    adapter: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    format: Literal["hf", "gguf"] = "hf",
    dtype: str = "fp32",
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> MergeResult:
    """Write a standalone model, reload it, and check its logits against the adapter's.

    Args:
        adapter: An adapter's folder or Hub id.
        output: The folder to write. Default: the adapter's, with -merged or -gguf at the end.
        format: hf is for transformers. gguf is for llama.cpp and Ollama, and also takes a whole model.
        dtype: The type of the weights: fp32, fp16, bf16 or, in GGUF, q8_0.
        overwrite: Replace an earlier merge in that folder, once the new one is whole.
        trust_remote_code: Let the base model run its own code, or load from a pickle.
    """
    from lorakit.export import FORMATS

    chosen, dtype = FORMATS[format], _SPELLINGS.get(dtype.lower(), dtype.lower())
    if dtype not in chosen.dtypes:
        raise UserError(
            f"With --format {format}, dtype must be one of {', '.join(chosen.dtypes)}, not {dtype!r}."
        )

    from lorakit.adapter.open import open_named
    from lorakit.adapter.write import exporting
    from lorakit.export.merge import write_merged

    saved = open_named(adapter, trust_remote_code)
    exporter = pkgutil.resolve_name(chosen.exporter)(saved, dtype)
    is_local = Path(adapter).expanduser().is_dir()
    named = saved.folder if is_local else Path("adapters", Path(adapter).name)
    folder = Path(output or f"{named}-{chosen.folder_suffix}").expanduser().resolve()
    with exporting(folder, "merge", [saved.source], overwrite) as staging:
        return MergeResult(output=str(folder), **write_merged(exporter, staging))
