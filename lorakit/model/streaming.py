"""A model in fp32 whose frozen matrices stay in their file. Each is read for one product at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lorakit.system.allocator import discard, mapped_files


def streamed(model: PreTrainedModel) -> PreTrainedModel:
    """Takes a model on the CPU, loaded in the type it was saved in, so that its weights are only mapped."""
    if not hasattr(Tensor, "_make_wrapper_subclass"):  # Without it, the reference only takes more memory.
        return model.float()
    files, head = mapped_files(), model.get_output_embeddings()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dim() < 2 or module is head or isinstance(module, nn.Embedding):
                weight.data = weight.data.float()
            else:
                pages = weight.data if any(weight.data_ptr() in each for each in files) else None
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
        kwargs = kwargs or {}
        if operator.is_view:
            views = operator(args[0].stored, *args[1:], **kwargs)
            return _mapped(lambda view: cls(view, args[0].pages), Tensor, views)
        if operator.overloadpacket.__name__.endswith("_") and isinstance(args[0], cls):
            args[0].data = args[0].stored.to(torch.float32, copy=True)
        widened, options = _mapped(lambda each: each.stored.float(), cls, (args, list(kwargs.values())))
        result = operator(*widened, **dict(zip(kwargs, options, strict=True)))
        _mapped(cls._give_back, cls, args)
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


def _mapped(change: Callable[[Any], Any], kind: type, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_mapped(change, kind, each) for each in value)
    return change(value) if isinstance(value, kind) else value
