"""How far a fast path is from its plain twin."""

import numpy as np
import torch


def error(got, exact):
    return ((got - exact).norm() / exact.norm()).item()


def worst_error(fast, plain, inputs):
    """In value or in any gradient. numpy's max keeps a NaN, which Python's may pass over."""
    upstream = torch.randn_like(plain)
    gradients = (torch.autograd.grad(each, inputs, upstream) for each in (fast, plain))
    return np.max([error(fast, plain), *map(error, *gradients)])
