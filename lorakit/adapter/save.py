"""The files of an adapter or a whole model."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from peft import PeftModel
from transformers import PreTrainedModel

from lorakit.adapter.card import model_card
from lorakit.adapter.manifest import Manifest
from lorakit.console import no_bars
from lorakit.data.template import Template
from lorakit.model.files import ADAPTER_CONFIG, read_json
from lorakit.system.ledger import CARD


@no_bars()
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
    """Add the stop tokens, the model card and the manifest to the saved files."""
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    if (file := folder / "generation_config.json").exists():
        settings = read_json(file)
        settings["eos_token_id"] = with_stops(settings.get("eos_token_id"), template)
        file.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    card = model_card(manifest, template, is_adapter=is_adapter)
    (folder / CARD).write_text(card, encoding="utf-8")
    manifest.write(folder)


def with_stops(eos_token_id: int | list[int] | None, template: Template) -> int | list[int]:
    """A base may stop only at the end of a text, and so run on past the end of the turn that it learned."""
    own = [eos_token_id] if isinstance(eos_token_id, int) else eos_token_id or []
    ids = list(dict.fromkeys([*template.stop_ids, *own]))
    return ids if len(ids) > 1 else ids[0]
