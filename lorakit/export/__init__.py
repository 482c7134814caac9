"""Exports: merged models, GGUF files, mixes and shared copies. Only merge, mix and share come here."""

EXPORTERS = {
    "hf": "lorakit.export.merge:TransformersExporter",
    "gguf": "lorakit.export.gguf:GGUFExporter",
    "gguf-lora": "lorakit.export.gguf_lora:GGUFLoraExporter",
}
"""What `merge --format` can write. Each is a merge.Exporter, and is not imported, as it may need an extra."""
