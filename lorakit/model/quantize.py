"""Keeping a base's frozen layers in 16, 8 or 4 bits, or in their file. A run in fp32 needs none of it."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import BitsAndBytesConfig, PreTrainedModel

from lorakit.model import fast
from lorakit.model.files import ModelFiles, saved_quantization
from lorakit.model.lora import block_layers, is_plain_linear, linear_weight
from lorakit.recipe import Quantize
from lorakit.system.allocator import close_gaps, discard, mapped_files, retype


@torch.no_grad()
def to_int8(model: PreTrainedModel) -> PreTrainedModel:
    """Rounds one layer at a time out of the mapped file, so that the float model is never in memory."""
    for name, layer in _convertible_layers(model).items():
        model.set_submodule(name, fast("int8_layer")(linear_weight(layer), layer.bias))
        discard(layer.weight)
        close_gaps()
    # The file is unmapped once no parameter is a view of it.
    for param in model.parameters():
        retype(param, torch.float32)
    model.config.dtype = torch.float32
    return model.float()


def bitsandbytes_options(files: ModelFiles, quantize: Quantize, dtype: torch.dtype) -> dict[str, Any]:
    """For `from_pretrained`. A base that was saved quantized brings its own."""
    if saved_quantization(files) != "none":
        return {}
    config = BitsAndBytesConfig(
        load_in_8bit=quantize == "int8",
        load_in_4bit=quantize == "nf4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config}


def keep_trainable(model: PreTrainedModel) -> PreTrainedModel:
    """Stops two things that the layers of bitsandbytes would do on a CPU."""
    for layer in model.modules():
        # On such a CPU, the first evaluation would repack nf4 weights into a form that cannot be trained.
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = False
        # Once only: on a CPU, peft's DoRA renews the weight, and a second time would lose its scales.
        if getattr(getattr(layer, "weight", None), "CB", None) is not None:
            layer.init_8bit_state()
            layer.init_8bit_state = lambda: None
    return model


def to_gpu_in_16_bits(model: PreTrainedModel, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    """Layer by layer from the mapped file, or the GPU would need room for all of it in fp32."""
    rounded = _convertible_layers(model).values()
    for layer in rounded:
        _hold_in(layer, dtype, device)
    kept = {id(param) for layer in rounded for param in layer.parameters()}
    for tensor in (*model.parameters(), *model.buffers()):
        if id(tensor) not in kept and tensor.is_floating_point():
            tensor.data = tensor.data.float()
    model.config.dtype = torch.float32
    return model.to(device)


def store_frozen_as(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Rounds the frozen block layers for good, where autocast would round them anew for every matmul."""
    for name, layer in _convertible_layers(model).items():
        if "lora_" in name:
            continue  # Frozen for now perhaps, but they are what gets saved.
        if layer.weight.dtype != dtype and not any(param.requires_grad for param in layer.parameters()):
            old = layer.weight.data
            _hold_in(layer, dtype, old.device)
            discard(old)


def _hold_in(layer: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Keeps a frozen layer in 16 bits. It still works outside autocast, where it takes and gives fp32."""

    def widen(_: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return output if torch.is_autocast_enabled(device.type) else output.float()

    layer.to(dtype).to(device)
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
    layer.register_forward_hook(widen)


def _convertible_layers(model: PreTrainedModel) -> dict[str, Any]:
    """The block layers that can be held in fewer bits. A shared weight is still needed by its other owner."""
    owners = Counter(param.data_ptr() for _, param in model.named_parameters(remove_duplicate=False))
    return {
        name: layer
        for name, layer in block_layers(model).items()
        if is_plain_linear(layer) and owners[layer.weight.data_ptr()] == 1
    }


def streamed(model: PreTrainedModel) -> PreTrainedModel:
    """A model in fp32 whose frozen matrices stay in their file, and are read for one matmul at a time.

    It takes a model on the CPU, loaded in the type it was saved in, so that its weights are only mapped.
    """
    files, head = mapped_files(), model.get_output_embeddings()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dim() < 2 or module is head or isinstance(module, nn.Embedding):
                weight.data = weight.data.float()
            else:
                pages = weight.data if any(weight.data_ptr() in span for span in files) else None
                setattr(module, name, nn.Parameter(Streamed(weight.data, pages), requires_grad=False))
    model.config.dtype = torch.float32
    return model.float()


class Streamed(Tensor):
    """Passes for an fp32 tensor. So the backward pass keeps this, and not a float copy of every matrix."""

    stored: Tensor
    pages: Tensor | None
    """The part of a mapped file that `stored` is a view of. It can be given back, and read again."""

    def __new__(cls, stored: Tensor, pages: Tensor | None = None) -> "Streamed":
        self = Tensor._make_wrapper_subclass(cls, stored.shape, strides=stored.stride(), dtype=torch.float32)
        self.stored, self.pages = stored, pages
        return self

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator.is_view:
            views = operator(args[0].stored, *args[1:], **kwargs or {})
            return tree_map_only(Tensor, lambda view: cls(view, args[0].pages), views)
        if operator.overloadpacket.__name__.endswith("_") and isinstance(args[0], cls):
            args[0].data = args[0].stored.to(torch.float32, copy=True)
        widened, options = tree_map_only(cls, lambda tensor: tensor.stored.float(), (args, kwargs or {}))
        result = operator(*widened, **options)
        tree_map_only(cls, cls._give_back, args)
        return result

    def _give_back(self) -> None:
        if self.pages is not None:
            discard(self.pages)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """Some ways to start an adapter, such as PiSSA, change the base. That matrix then stays in memory."""
        self.stored, self.pages = getattr(values, "stored", values), getattr(values, "pages", None)
