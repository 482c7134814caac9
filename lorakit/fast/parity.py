"""The parity check: do a precision, a quantization and the patches, together, train the plain fp32 model?

It compares twice. First the patches alone, in fp32, where a small fault cannot hide in rounding. Then all
that will really run. Both are held to the loss and the gradient of stock transformers and peft in fp32.
"""

import gc
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lorakit.fast.head import INT8_HEAD, SPARSE_HEAD
from lorakit.fast.patches import Unsupported, patch
from lorakit.model import Speedups
from lorakit.model.embeddings import split_rows
from lorakit.model.load import ModelSpec, Quantization, build_model
from lorakit.model.logprobs import IGNORE_INDEX, Batch, Patches, Replacement, replaced, token_logprobs
from lorakit.model.lora import layer_kind
from lorakit.recipe import Quantize
from lorakit.system.allocator import close_gaps, rare_collections
from lorakit.system.hardware import CPU, Hardware

_TOKENS, _LONGEST = 60, 21
_UPDATE = 0.05
"""The size of the made-up LoRA update, beside that of its layer's input."""


class Measurement(NamedTuple):
    losses: Tensor
    gradients: dict[str, Tensor]


class Difference(NamedTuple):
    """Relative errors. The gradient's are those of the worst kind of weight, such as all attn.c_proj's A."""

    loss: float
    gradient: float
    scale: float
    """The error along the true gradient. Noise has little of it, and a lost factor nothing else."""

    def within(self, limits: "Difference") -> bool:
        return all(error <= limit for error, limit in zip(self, limits, strict=True))

    def __str__(self) -> str:
        gradient = f" and the gradient by {self.gradient:.0%}" if self.gradient else ""
        return f"a token's loss by {self.loss:.1%}{gradient}"


# In int8, the gradient is about 10% off in GPT-2, and 30% in SmolLM2-135M. In bf16, Pythia's is over 100%.
_EXACT = Difference(loss=1e-4, gradient=0.02, scale=0.01)
_NEAR_EXACT = Difference(loss=1e-4, gradient=0.06, scale=0.03)
_ROUNDED = Difference(loss=0.06, gradient=0.6, scale=0.25)
_FOUR_BITS = Difference(loss=0.25, gradient=1.2, scale=0.6)


class ParityCheck:
    """It holds one model at a time."""

    def __init__(self, spec: ModelSpec, samples: Sequence[list[Tensor]], may_step_down: bool = True) -> None:
        self._spec, self._samples, self._rows, self._may_step_down = spec, samples, samples[0], may_step_down
        self._held: tuple[Quantization, Sequence[str], Patches] | None = None
        self._plain = Measurement(torch.empty(0), {})
        self._measured: dict[tuple[object, ...], Difference] = {}

    @rare_collections()
    def run(self, hardware: Hardware, quantize: Quantize, names: list[str]) -> Speedups:
        """The fastest that passes, from `hardware` and the patches in `names` down.

        Rounding can upset a rare token's gradient in a model that trains well, whereas a fault shows in any
        sample. So if the first sample speaks against the rounding, the majority decides.
        In SmolLM2, two samples of twelve were 60% and 95% off.
        """
        votes: dict[bool, list[Speedups]] = {True: [], False: []}
        with torch.set_grad_enabled(self._spec.train):
            for rows in self._samples:
                self._rows = rows
                speedups, is_unharmed = self._run_on_sample(hardware, quantize, names)
                votes[is_unharmed].append(speedups)
                if not votes[False] or len(votes[is_unharmed]) > len(self._samples) / 2:
                    break
        self._release()
        return votes[len(votes[True]) > len(votes[False])][0]

    def _run_on_sample(
        self, hardware: Hardware, quantize: Quantize, names: list[str]
    ) -> tuple[Speedups, bool]:
        """With whether all that passed in fp32 also passes rounded."""
        in_floats = hardware.precision == "fp32" and quantize == "none"
        plain: tuple[Hardware, Quantization] = (
            (hardware, "none") if in_floats else (Hardware(CPU, "fp32"), "streamed")
        )
        self._plain = measure(self._build(*plain, []), self._rows)
        self._measured = {(*plain, ()): Difference(0, 0, 0)}
        sound = self._passing(*plain, names) or []

        failed: dict[str, Difference] = {}
        for tried in hardware.and_safer():
            if (kept := self._passing(tried, quantize, sound)) is not None:
                break
            failed[tried.precision] = self._difference(tried, quantize, sound)
        if kept is None or (failed and not self._may_step_down):
            found = failed[hardware.precision]
            if kept is None:
                named = hardware.device.type if quantize == "none" else quantize
                remedy = self._remedy(hardware, quantize)
            else:
                named, remedy = hardware.precision, f"Use train.precision: {tried.precision}"
            refusal = f"{named} does not suit this model: against fp32, it moves {found}. {remedy}."
            in_use = self._build(hardware, quantize, sound).names
            return Speedups(hardware.precision, in_use, str(found), refusal=refusal), False

        notices = [
            f"Using {tried.precision}, as {precision} does not suit this model: it moves {found}."
            for precision, found in failed.items()
        ]
        if dropped := [name for name in names if name not in kept]:
            notices.append(f"Not using {', '.join(dropped)}: this model's loss or gradient would change.")
        deviation = str(self._difference(tried, quantize, kept))
        in_use = self._build(tried, quantize, kept).names
        return Speedups(tried.precision, in_use, deviation, notices), not failed and kept == sound

    def _passing(self, hardware: Hardware, quantize: Quantization, names: list[str]) -> list[str] | None:
        """As many of the patches as pass together, or None if the model fails even without them."""

        def passes(some: list[str]) -> bool:
            found = self._difference(hardware, quantize, some)
            return found.within(_limits(self._build(hardware, quantize, some), quantize))

        if passes(names):
            return names
        if not passes([]):
            return None
        kept: list[str] = []
        for name in names:
            if passes([*kept, name]):
                kept = [*kept, name]
        return kept

    def _difference(self, hardware: Hardware, quantize: Quantization, names: list[str]) -> Difference:
        patches = self._build(hardware, quantize, names)
        key = hardware, quantize, tuple(patches.names)
        if key not in self._measured:
            try:
                self._measured[key] = difference(measure(patches, self._rows), self._plain)
            except Unsupported:
                self._measured[key] = Difference(math.inf, math.inf, math.inf)
        return self._measured[key]

    def _build(self, hardware: Hardware, quantize: Quantization, names: Sequence[str]) -> Patches:
        """The model with those patches. It is loaded anew only if the one at hand is rounded otherwise."""
        if self._held and (self._held[0], self._held[2].hardware) == (quantize, hardware):
            if self._held[1] == names:
                return self._held[2]
            if INT8_HEAD not in self._held[2].names:
                self._held = quantize, names, patch(self._held[2].model, hardware, names)
                return self._held[2]
        self._release()
        model = build_model(replace(self._spec, device=hardware.device), hardware.precision, quantize)
        self._held = quantize, names, patch(model, hardware, names)
        return self._held[2]

    def _release(self) -> None:
        if self._held:
            self._held = None
            gc.collect()  # The patches and the model refer to each other.
            close_gaps()

    def _remedy(self, hardware: Hardware, quantize: Quantize) -> str:
        """When no precision helps."""
        if not self._spec.train:
            return "Leave --quantize out"
        if quantize == "none":
            return "Use train.device: cpu"
        int8_works = quantize == "nf4" and self._passing(hardware.and_safer()[-1], "int8", []) is not None
        remedy = f"Use model.quantize: {'int8' if int8_works else 'none'}"
        is_free = self._may_step_down or hardware.precision == "fp32"
        return remedy if is_free else f"{remedy} and train.precision: auto"


def samples_of(examples: Sequence[Sequence[int]]) -> list[list[Tensor]]:
    """Up to five. Each takes three examples, unless they are very short."""
    longest_first = sorted(examples, key=len, reverse=True)
    return [sample_rows(longest_first[first:]) for first in range(0, min(15, len(examples)), 3)]


def sample_rows(examples: Iterable[Sequence[int]]) -> list[Tensor]:
    """The ends of the first few examples, where answers are. Their lengths differ, as packing must cope."""
    rows: list[Tensor] = []
    room = _TOKENS
    for ids in examples:
        length = max(2, min(room, _LONGEST - len(rows)))
        rows.append(torch.tensor([ids[0], *ids[1:][1 - length :]], dtype=torch.long))
        if (room := room - len(rows[-1])) <= 0:
            break
    # A leak between examples takes two to show.
    rows = rows if len(rows) > 1 else [*rows, rows[0].flip(0)]
    return [torch.cat([rows[0][:4], rows[1][-2:]]), *rows]  # With a prefix to share.


def measure(patches: Patches, rows: list[Tensor]) -> Measurement:
    """The tokens' losses and, if anything is trained, the gradient. The model is left as it was."""
    model = patches.model
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    if added := split_rows(model.get_input_embeddings())[1]:
        rows = [*rows[:-1], rows[-1].index_fill(0, torch.tensor(len(rows[-1]) // 2), int(added.ids[-1]))]
    with replaced(_as_if_trained(model)), patches.applied():
        losses = -torch.cat(list(token_logprobs(model, _batch(rows, patches.packs), patches.head)))
        if not losses.requires_grad:
            return Measurement(losses.cpu(), {})
        gradients = torch.autograd.grad(losses.sum(), list(trained.values()), materialize_grads=True)
    return Measurement(losses.detach().cpu(), dict(zip(trained, map(Tensor.cpu, gradients), strict=True)))


def difference(got: Measurement, plain: Measurement) -> Difference:
    loss = float((got.losses - plain.losses).abs().mean() / plain.losses.mean().clamp(min=1))
    if not plain.gradients:
        return Difference(loss, 0, 0)
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(3))
    for name, exact in plain.gradients.items():
        error = got.gradients[name] - exact
        sums[layer_kind(name)] += torch.stack([(error**2).sum(), (error * exact).sum(), (exact**2).sum()])
    errors, along, sizes = torch.stack(list(sums.values())).T
    # A gradient that should be zero, such as that of the keys' bias, is rounding alone.
    sizes = sizes.clamp(min=1e-6 * float(sizes.max()) + 1e-20)
    return Difference(loss, float((errors / sizes).max().sqrt()), float((along / sizes).abs().max()))


def _as_if_trained(model: nn.Module) -> Iterator[Replacement]:
    """While B is zero, so are the update and the gradient of A, whatever is wrong with them."""
    generator = torch.Generator().manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, lora.LoraLayer) and layer.lora_B:
            b = layer.lora_B["default"].weight
            size = _UPDATE / (layer.scaling["default"] or 1) / math.sqrt(b.shape[1])
            yield b, "data", b.data + size * torch.randn(b.shape, generator=generator).to(b)


def _batch(rows: list[Tensor], packed: bool) -> Batch:
    """The first row starts with a prompt, for the patches that skip those."""
    learned = [rows[0].index_fill(0, torch.tensor(1), IGNORE_INDEX), *rows[1:]]
    if packed:
        ids, positions = torch.cat(rows)[None], torch.cat([torch.arange(len(row)) for row in rows])[None]
        return {"input_ids": ids, "labels": torch.cat(learned)[None], "position_ids": positions}
    ids, labels = (pad_sequence(x, batch_first=True, padding_value=IGNORE_INDEX) for x in (rows, learned))
    return {"input_ids": ids.clamp(min=0), "labels": labels, "attention_mask": (ids >= 0).long()}


def _limits(patches: Patches, quantize: Quantization) -> Difference:
    if quantize == "nf4":
        return _FOUR_BITS
    is_quantized = quantize == "int8" or getattr(patches.model, "is_quantized", False)  # Or was saved so.
    if is_quantized or patches.hardware.precision != "fp32":
        return _ROUNDED
    return _NEAR_EXACT if SPARSE_HEAD in patches.names else _EXACT
