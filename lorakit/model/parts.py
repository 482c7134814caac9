"""What a model's parts compute. Each is run on four made-up tokens, and held to a formula.

So a family needs no code of its own, whatever it calls its classes. No layer is multiplied: stand-ins take
the place of the weights, which makes this quick, and the same on any device and in any number of bits.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lorakit.model.logprobs import Replacement, replaced
from lorakit.system.hardware import CPU

CURVES: dict[str, Callable[[Tensor], Tensor]] = {"gelu": partial(F.gelu, approximate="tanh"), "silu": F.silu}


def text_parts(model: PreTrainedModel) -> Iterator[Any]:
    """Those of an image encoder never run."""
    return (model if model.config.get_text_config() is model.config else model.get_decoder()).modules()


def made_up(width: int, seed: int = 0) -> Tensor:
    """From huge to tiny, so that a clamp or an epsilon shows."""
    numbers = torch.randn((1, 4, width), generator=torch.Generator().manual_seed(seed))
    return numbers * torch.tensor([[1e3], [1e-3], [1], [4]])


def attempt(run: Callable[[], Any], replacements: Iterable[Replacement] = ()) -> Any:
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), replaced(replacements):
            return run()
    except Exception:  # A part of another kind may fail in any way.
        return None


def agree(got: Any, formula: Tensor, tolerance: float = 1e-5) -> bool:
    has_shape = isinstance(got, Tensor) and got.shape == formula.shape
    return has_shape and bool(((got - formula).norm(dim=-1) <= tolerance * formula.norm(dim=-1)).all())


def _takes_one(part: nn.Module) -> bool:
    """A further argument, such as a gate, may change what it computes."""
    return len(inspect.signature(part.forward).parameters) == 1


def is_gelu(part: nn.Module) -> bool:
    is_bare = not [*part.children(), *part.parameters(recurse=False)] and _takes_one(part)
    return is_bare and agree(attempt(lambda: part.forward(made_up(16))), CURVES["gelu"](made_up(16)))


def rms_norm_of(part: Any) -> tuple[int, float] | None:
    """The offset and the epsilon, if it is RMSNorm with a gain of offset + weight."""
    shapes = {name: param.dim() for name, param in part.named_parameters(recurse=False)}
    if shapes != {"weight": 1} or [*part.children()] or not _takes_one(part):
        return None
    x, weight = made_up(len(part.weight)), made_up(len(part.weight), 1)[0, 2]
    got = attempt(lambda: part.forward(x), [(part, "weight", nn.Parameter(weight))])
    for offset, epsilon in product((0, 1), vars(part).values()):
        if type(epsilon) is float and agree(got, F.rms_norm(x, weight.shape, offset + weight, epsilon)):
            return offset, epsilon
    return None


def turns_halves(rotary: Any) -> bool:
    """Whether that is the rotary embedding which pairs each channel with the one half a head further on."""
    x, angles = made_up(8)[None], made_up(4, 1).repeat(1, 1, 2)
    turned = x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], dim=-1) * angles.sin()
    got = attempt(lambda: torch.cat(rotary(x, -x, angles.cos(), angles.sin())))
    return agree(got, torch.cat([turned, -turned]))


class Tap(nn.Module):
    """Stands in for a linear layer. It notes what it takes, and gives made-up numbers."""

    def __init__(self, name: str, gives: Tensor) -> None:
        super().__init__()
        self.name, self.gives, self.took = name, gives, torch.empty(0)

    def forward(self, x: Tensor) -> Tensor:
        self.took = x.clone()
        return self.gives.clone()


def tapped(part: nn.Module, device: torch.device = CPU) -> list[Tap]:
    """If one or two linear layers take the part's input, and a last one gives its output: those."""
    bare = {name: getattr(child, "base_layer", child) for name, child in part.named_children()}
    widths = {name: layer.nf for name, layer in bare.items() if isinstance(layer, Conv1D)}
    widths |= {name: layer.out_features for name, layer in bare.items() if isinstance(layer, nn.Linear)}
    # Another weight might do nothing now, and something once it is trained.
    others = [child for name, child in bare.items() if name not in widths and type(child) is not nn.Conv1d]
    if len(widths) not in (2, 3) or [*part.parameters(recurse=False), *nn.ModuleList(others).parameters()]:
        return []
    x = made_up(8).to(device)
    taps = [Tap(name, made_up(widths[name], seed).to(device)) for seed, name in enumerate(widths, 1)]
    out = attempt(lambda: part.forward(x.clone()), [(part, tap.name, tap) for tap in taps])
    firsts, lasts = [tap for tap in taps if agree(tap.took, x)], [t for t in taps if agree(out, t.gives)]
    return [*firsts, *lasts] if (len(firsts), len(lasts)) == (len(taps) - 1, 1) else []


class FeedForward(NamedTuple):
    """down(curve(gate(x)) * up(x)), or without up. The layers are gate and up, or both in one, and down."""

    part: nn.Module
    layers: Sequence[Any]
    curve: str
    is_gated: bool


def feed_forwards(parts: Iterable[nn.Module]) -> Iterator[FeedForward]:
    for part in parts:
        if not (taps := tapped(part)) or not _takes_one(part):
            continue
        *firsts, last = taps
        for order, (curve, function) in product((firsts, firsts[::-1]), CURVES.items()):
            both = torch.cat([tap.gives for tap in order], dim=-1)
            gate, up = both[..., : both.shape[-1] // 2], both[..., -(both.shape[-1] // 2) :]
            is_gated = agree(last.took, function(gate) * up)
            if is_gated or (len(firsts) == 1 and agree(last.took, function(both))):
                yield FeedForward(part, [getattr(part, tap.name) for tap in (*order, last)], curve, is_gated)
                break
