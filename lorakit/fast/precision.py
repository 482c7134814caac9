"""Mixed precision: products in 16 bits."""

import torch
from torch import Tensor


def autocast_once(x: Tensor) -> Tensor:
    """For an input of several layers, each of which would make and keep a rounded copy of its own."""
    return x.to(product_type(x))


def product_type(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
