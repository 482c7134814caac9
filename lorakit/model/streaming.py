"""A model in fp32 whose frozen matrices stay in their file. Each is read for one product at a time."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from lorakit.system.allocator import discard, mapped_files


def streamed(model: PreTrainedModel) -> PreTrainedModel:
    """Takes a model on the CPU, loaded in the type it was saved in, so that its weights are only mapped."""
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
            return tree_map_only(Tensor, lambda view: cls(view, args[0].pages), views)
        if operator._schema.is_mutable and isinstance(args[0], cls):
            args[0].data = args[0].stored.to(torch.float32, copy=True)
        widened, options = tree_map_only(cls, lambda each: each.stored.float(), (args, kwargs))
        result = operator(*widened, **options)
        for each in tree_leaves(args):
            if isinstance(each, cls) and each.pages is not None:
                discard(each.pages)
        return result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """Some ways to start an adapter, such as PiSSA, change the base. That matrix then stays in memory."""
        self.stored, self.pages = getattr(values, "stored", values), getattr(values, "pages", None)
