"""lorakit.load: an adapter or model as peft's and transformers' own objects."""

import os
from typing import TYPE_CHECKING

from lorakit.commands.entry import command
from lorakit.recipe.keys import Device

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


@command
def load(
    model: str | os.PathLike[str], *, device: Device = "auto", trust_remote_code: bool = False
) -> tuple["PeftModel | PreTrainedModel", "PreTrainedTokenizerBase"]:
    """The model in fp32, ready to generate, and its tokenizer.

    Args:
        model: An adapter's folder, a model's folder or a Hub id.
        device: auto takes cuda, then mps, then cpu.
        trust_remote_code: Let the model run its own code, or load from a pickle.
    """
    from lorakit.adapter.save import with_stops
    from lorakit.adapter.saved import open_named
    from lorakit.system.hardware import choose_hardware

    hardware = choose_hardware(device, "fp32")
    saved = open_named(model, trust_remote_code)
    loaded = saved.load(hardware)
    if saved.manifest:
        settings = loaded.generation_config
        settings.eos_token_id = with_stops(settings.eos_token_id, saved.template)
    return loaded, saved.tokenizer
