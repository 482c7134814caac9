"""lorakit.load: an adapter or model as peft's and transformers' own objects."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from lorakit.commands import command
from lorakit.errors import UserError
from lorakit.recipe import Device, Quantize

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from lorakit.adapter.open import SavedModel
    from lorakit.data.answers import AnswerConfig

MAX_WEIGHT = 1000
Asking = Literal["auto", "text"]


class LoadedModel(tuple["PeftModel | PreTrainedModel", "PreTrainedTokenizerBase"]):
    """(model, tokenizer), which also remembers how the model is prompted."""

    IN_WORDS = "what lorakit.load returns, not unpacked"
    saved: "SavedModel"
    quantize: Quantize


Model = str | os.PathLike[str] | LoadedModel


@command
def load(
    model: str | os.PathLike[str],
    *,
    quantize: Quantize = "none",
    device: Device = "auto",
    trust_remote_code: bool = False,
) -> LoadedModel:
    """The model in fp32, ready to generate, and its tokenizer. `generate` and `chat` take the pair.

    Args:
        model: An adapter's folder, a model's folder or a Hub id.
        quantize: Keep the base's layers in 8 or 4 bits, to save memory. On a CPU, int8 is faster too.
        device: auto takes cuda, or else the CPU; a Mac takes mps if that is faster.
        trust_remote_code: Let the model run its own code, or load from a pickle.
    """
    from transformers import GenerationConfig

    from lorakit.adapter.write import generation_settings

    saved = opened(model, trust_remote_code)
    loaded = LoadedModel((weights(model, saved, device, quantize), saved.tokenizer))
    loaded.saved, loaded.quantize = saved, quantize
    if saved.manifest:
        base = loaded[0].get_base_model() if saved.lora else loaded[0]
        settings = generation_settings(base.generation_config.to_diff_dict(), saved.answers, saved.template)
        base.generation_config = GenerationConfig.from_dict(settings)
    return loaded


def check_weight(weight: float, what: str) -> None:
    if not abs(weight) <= MAX_WEIGHT:
        raise UserError(f"{what} must be a number from -{MAX_WEIGHT} to {MAX_WEIGHT}, not {weight}.")


def opened(model: Model, trust_remote_code: bool) -> "SavedModel":
    from lorakit.adapter.open import open_named

    return model.saved if isinstance(model, LoadedModel) else open_named(model, trust_remote_code)


def asked_as(saved: "SavedModel", answers: Asking) -> "AnswerConfig":
    own = saved.answers
    return own if answers == "auto" or own.kind == "text" else own.as_text()


def weights(
    model: Model, saved: "SavedModel", device: Device, quantize: Quantize = "none", scale: float = 1
) -> "PeftModel | PreTrainedModel":
    """Those in memory, or else those of `saved`."""
    from lorakit.adapter.options import Use
    from lorakit.model.load import choose_device, load_for_generation

    if not isinstance(model, LoadedModel):
        where = choose_device(device, quantize)
        if scale != 1:
            saved.check_use(Use.WEIGHT)
        # Added tokens keep their rows, or the model would no longer know them. At 0, nothing trained is left.
        original = saved.original_spec(where) if scale == 0 else None
        return load_for_generation(original or replace(saved.spec(where), scale=scale), quantize)
    changes = {
        "device": device not in ("auto", model[0].device.type),
        "quantize": quantize not in ("auto", "none", model.quantize),
        "scale": scale != 1,
    }
    for name in filter(changes.get, changes):
        raise UserError(f"{name} cannot change a model that is loaded already. Name its folder instead.")
    return model[0]
