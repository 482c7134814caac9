"""LoRA, through peft.

A linear layer's weight W is frozen, and two thin matrices beside it are trained: the layer computes
x @ W.T + (alpha / rank) * x @ A.T @ B.T. A starts random and B as zeros, so training starts from the base
model itself. The adapter is every A and B, and the embedding rows of any added tokens.
"""

import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from huggingface_hub import constants
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lorakit.errors import UserError, did_you_mean
from lorakit.model.embeddings import trainable_rows
from lorakit.model.files import ADAPTER_WEIGHTS, ModelFiles
from lorakit.model.logprobs import replaced
from lorakit.model.parts import text_parts
from lorakit.recipe import LoraSection

_WITHOUT_OUT_PROJ = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
"""peft refuses that layer as a target in these."""


def lora_config(section: LoraSection, float_base: PreTrainedModel, token_ids: Sequence[int]) -> LoraConfig:
    """The adapter's settings. A meta model will do for `float_base`, so that mistakes surface early."""
    layers = block_layers(float_base)
    kinds = sorted({layer_kind(name) for name in layers})
    for target in section.targets:
        if not any(_is_named(name, target) for name in layers):
            raise UserError(
                f"lora.targets: {target} is no linear layer of the blocks.{did_you_mean(target, kinds)} "
                f"Choose among {', '.join(kinds)}. The head and the embeddings cannot be targets: they are "
                "often one tensor, so that merging into one would change the other."
            )
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=section.rank,
        lora_alpha=section.alpha,
        lora_dropout=section.dropout,
        target_modules=section.targets or kinds,
        exclude_modules=_outside_text(float_base),
        use_rslora=section.variant == "rslora",
        use_dora=section.variant == "dora",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        trainable_token_indices=trainable_rows(float_base, token_ids),
    )


def add_lora(base: PreTrainedModel, config: LoraConfig, revision: str | None = None) -> PeftModel:
    """Freezes the base, and wraps each targeted layer in one that has A and B."""
    for mixer in _mamba_mixers(base):
        # In training mode it gives its layers' bare weights to mamba-ssm, if that is installed.
        mixer.register_forward_pre_hook(lambda mixer, _: setattr(mixer, "training", False))
    with offline(), _keeping_layout_flag(config), _sparing_bitsandbytes(base):
        return get_peft_model(base, config, revision=revision)


def load_adapter(base: PreTrainedModel, files: ModelFiles, config: LoraConfig, scale: float) -> PeftModel:
    """The saved adapter, frozen, just as stock peft loads it. `scale` weights its update."""
    with offline(), _keeping_layout_flag(config), _sparing_bitsandbytes(base), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*adapter keys")
        try:
            model = PeftModel.from_pretrained(base, str(files.adapter), config=config)
        except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise files.misfit(" ".join(str(error).split())[:300]) from error
    _check_tensor_names(model, files)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.scale_layer(scale)
    return model.eval()


def copy_adapter(model: PeftModel, files: ModelFiles) -> None:
    """Starts a new adapter from the saved one's weights. The new one may have rows for more tokens."""
    _check_tensor_names(model, files)
    tensors = load_file(files.named_folder / ADAPTER_WEIGHTS)
    for name, param in model.named_parameters():
        if ".trainable_tokens_delta." in name:
            # The old tokens come first and keep what they learned.
            key, rows = name.removesuffix(".default"), param.detach().cpu().clone()
            old = tensors.get(key, rows[:0])
            tensors[key] = torch.cat([old, rows[len(old) :]])
    try:
        set_peft_model_state_dict(model, tensors)
    except RuntimeError as error:
        raise files.misfit("its tensors have other shapes") from error


def rewrites_base(start: object) -> bool:
    """PiSSA and OLoRA move a part of each weight into A and B, and peft takes it out again at every load."""
    return str(start).lower().startswith(("pissa", "olora"))


def only_adds_to_base(config: LoraConfig) -> bool:
    """Whether loading the adapter leaves every tensor of the base as it is."""
    return config.bias == "none" and not (config.modules_to_save or rewrites_base(config.init_lora_weights))


@contextmanager
def offline(wanted: bool = True) -> Iterator[None]:
    """Merely importing bitsandbytes, or GPT-Neo's code, would ask the Hub for native kernels."""
    with replaced([(constants, "HF_HUB_OFFLINE", wanted or constants.HF_HUB_OFFLINE)]):
        yield


def _sparing_bitsandbytes(base: PreTrainedModel) -> AbstractContextManager[None]:
    """peft imports it just to see that no layer is its own. That loads torch's compiler, for seconds."""
    users = filter(None, map(sys.modules.get, ("peft.tuners.lora.model", "peft.utils.quantization_utils")))
    checks = ("is_bnb_available", "is_bnb_4bit_available")
    has_layers = getattr(base, "is_quantized", False)
    return replaced(
        (module, name, lambda: False)
        for module in users
        for name in checks
        if name in vars(module) and not has_layers
    )


@contextmanager
def _keeping_layout_flag(config: LoraConfig) -> Iterator[None]:
    """peft flips fan_in_fan_out to suit quantized layers, and warns. The saved flag is for the float base."""
    flag = config.fan_in_fan_out
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        yield
    config.fan_in_fan_out = flag


def _check_tensor_names(model: PeftModel, files: ModelFiles) -> None:
    """peft would leave missing layers untrained, and pass over those that have no place."""
    needed = get_peft_model_state_dict(model, save_embedding_layers=False)
    unmatched = sorted(name for name in {*files.adapter_tensor_names} ^ {*needed} if ".lora_" in name)
    if unmatched:
        raise files.misfit(f"{len(unmatched)} tensors have no counterpart, such as {unmatched[0]}")


def _is_named(layer_name: str, target: str) -> bool:
    return f".{layer_name}".endswith(f".{target}")


def block_layers(model: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """The linear layers that text goes through, but for the head, by name.

    GPT-2's are Conv1D: a Linear with its weight transposed.
    """
    body = set(text_parts(model)) - set(model.get_output_embeddings().modules())
    # Mamba takes the weight of dt_proj without calling it, so neither LoRA nor int8 can stand in.
    left_out = ("dt_proj", "out_proj") if model.config.model_type in _WITHOUT_OUT_PROJ else ("dt_proj",)
    body -= {getattr(mixer, name, None) for mixer in _mamba_mixers(model) for name in left_out}
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer in body
    }


def _mamba_mixers(model: nn.Module) -> list[nn.Module]:
    """In any family, they are known by the matrices A and D of their state space."""
    return [part for part in model.modules() if hasattr(part, "A_log") and hasattr(part, "D")]


def _outside_text(model: PreTrainedModel) -> str | None:
    """A pattern for all but the language model, whose layers may have namesakes in an image encoder."""
    if model.config.get_text_config() is model.config:
        return None
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    return rf"(?!{re.escape(decoder)}\.).*"


def is_plain_linear(layer: nn.Module) -> bool:
    """A subclass may compute anything. Falcon's only adds its bias in a step of its own."""
    return type(layer) in (nn.Linear, Conv1D) or type(layer).__name__ == "FalconLinear"


def linear_weight(layer: nn.Linear | Conv1D) -> Tensor:
    """As (outputs, inputs)."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def layer_kind(layer_name: str) -> str:
    """transformer.h.3.attn.c_proj -> attn.c_proj"""
    parts = layer_name.split(".")
    numbered = [index for index, part in enumerate(parts[:-1]) if part.isdigit()]
    return ".".join(parts[numbered[-1] + 1 :]) if numbered else layer_name
