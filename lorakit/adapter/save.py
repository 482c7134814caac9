"""The files of an adapter or a whole model."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from peft import PeftModel
from transformers import PreTrainedModel

from lorakit.adapter.card import model_card
from lorakit.adapter.manifest import Manifest
from lorakit.data.template import Template
from lorakit.model.source import ADAPTER_CONFIG
from lorakit.system.ledger import CARD


def save_weights(model: PeftModel | PreTrainedModel, folder: Path) -> None:
    if isinstance(model, PeftModel):
        # Left to itself, peft stores the whole embedding twice once a token is added: 311 MB for 2.4.
        model.save_pretrained(str(folder), save_embedding_layers=False)
    else:
        model.config.use_cache = True  # The Trainer turns it off, which would slow everyone's generation.
        model.save_pretrained(folder)


def copy_files(source: Path, names: Iterable[str], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)


def describe_checkpoint(manifest: Manifest, template: Template, folder: Path) -> None:
    """Add to trained weights all else that an adapter's folder holds."""
    tokenizer = template.tokenizer.pretrained
    tokenizer.chat_template = template.jinja() or tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    describe(folder, manifest, template)


def describe(folder: Path, manifest: Manifest, template: Template) -> None:
    """Add the model card and the manifest to the saved files."""
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    card = model_card(manifest, template, is_adapter=is_adapter)
    (folder / CARD).write_text(card, encoding="utf-8")
    manifest.write(folder)
