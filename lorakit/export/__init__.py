"""Exports: merged models, GGUF files, mixes and shared copies. Only merge, mix and share come here."""

from typing import NamedTuple


class Format(NamedTuple):
    exporter: str
    """A subclass of merge.Exporter. It is named, not imported, as it may need an extra."""
    folder_suffix: str
    dtypes: tuple[str, ...]


FORMATS = {
    "hf": Format("lorakit.export.merge:TransformersExporter", "merged", ("fp32", "fp16", "bf16")),
    "gguf": Format("lorakit.export.gguf:GGUFExporter", "gguf", ("fp32", "fp16", "bf16", "q8_0")),
}
"""What `merge --format` can write."""
