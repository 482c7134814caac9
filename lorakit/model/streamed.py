"""Frozen weights that stay in the type that they were saved in, and if possible in their file."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lorakit.system.allocator import discard

aten = torch.ops.aten

_PART = 2**20
"""The numbers that are widened at a time."""
_LAUNCHERS_CPU = torch.device("cpu", 0)
"""Under torchrun, the model is moved there. To torch that is another device, which needs a copy."""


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
        first, last = args[0], args[-1]
        if operator.is_view:
            views = operator(first.stored, *args[1:], **kwargs or {})
            return tree_map_only(Tensor, lambda view: cls(view, first.pages), views)
        if operator is aten._to_copy.default and kwargs.get("device") == _LAUNCHERS_CPU:
            return cls(first.stored, first.pages)
        if operator.overloadpacket.__name__.endswith("_") and isinstance(first, cls):
            first.data = first.stored.to(torch.float32, copy=True)
        if operator in (aten.embedding.default, aten.index.Tensor):
            result = operator(first.stored, *args[1:]).float()
        elif operator is aten.equal.default:  # A file may hold a tied matrix twice.
            result = first.shape == last.shape and all(map(torch.equal, widened(first), widened(last)))
        elif operator in (aten.mm.default, aten.addmm.default) and isinstance(last, cls) and not kwargs:
            result = _matmul(args[-2], last).add_(first if args[2:] else 0)
        elif operator is aten.bmm.default and isinstance(last, cls) and 0 in (last.stride(0), len(last) - 1):
            result = _matmul(first, last[0])  # One matrix for the whole batch.
        else:
            whole, options = tree_map_only(cls, lambda tensor: tensor.stored.float(), (args, kwargs or {}))
            result = operator(*whole, **options)
        tree_map_only(cls, give_back, args)
        return result

    def __deepcopy__(self, memo: object) -> nn.Parameter:
        """peft copies the layers that an adapter holds whole."""
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """Some ways to start an adapter, such as PiSSA, change the base. That matrix then stays in memory."""
        self.stored, self.pages = stored(values), getattr(values, "pages", None)


def _matmul(x: Tensor, matrix: Tensor) -> Tensor:
    """In parts that lie together in the file."""
    if matrix.stride(0) == 1:
        return torch.cat([x @ part.T for part in widened(matrix.T)], dim=-1)
    pairs = zip(x.split(len(parts(matrix)[0]), dim=-1), widened(matrix), strict=True)
    return reduce(Tensor.add_, (own @ part for own, part in pairs))


def stored(weight: Tensor) -> Tensor:
    return getattr(weight, "stored", weight)


def give_back(weight: Tensor) -> None:
    if isinstance(weight, Streamed) and weight.pages is not None:
        discard(weight.pages)


def parts(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(1, _PART // weight.shape[1:].numel()))


def widened(weight: Tensor) -> Iterator[Tensor]:
    """Each part in fp32, in the place of the last. With torch's own blocks, the heap grows by gigabytes."""
    room = torch.from_numpy(np.empty(parts(weight)[0].shape, np.float32)).to(weight.device)
    for part in parts(stored(weight)):
        yield room[: len(part)].copy_(part)
        give_back(weight)


def mean_row(weight: Tensor) -> Tensor:
    return reduce(Tensor.add_, (part.sum(dim=0) for part in widened(weight))) / len(weight)


def replace_parameters(modules: Iterable[nn.Module], change: Callable[[Tensor], Tensor]) -> None:
    """Those that are tied stay tied. The old ones are left as they are, for a model that shares them."""
    new = cache(lambda old: nn.Parameter(change(old), old.requires_grad))
    for module in modules:
        for name, param in [*module.named_parameters(recurse=False)]:
            setattr(module, name, new(param))
