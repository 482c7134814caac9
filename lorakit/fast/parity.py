"""The parity check: do a precision, a quantization and the patches, together, train the plain fp32 model?

It compares twice. First the patches alone, in fp32, where a small fault cannot hide in rounding. Then all
that will really run. Both are held to the loss and the gradient of stock transformers and peft in fp32.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lorakit.errors import first_line
from lorakit.fast import ops
from lorakit.fast.head import INT8_HEAD, SPARSE_HEAD
from lorakit.fast.patches import Unsupported, patch
from lorakit.model import Speedups
from lorakit.model.embeddings import split_rows
from lorakit.model.load import ModelSpec, Quantization, build_model
from lorakit.model.logprobs import IGNORE_INDEX, Batch, Model, Patches, Replacement, replaced, token_logprobs
from lorakit.model.lora import layer_kind
from lorakit.recipe import Quantize
from lorakit.system.allocator import let_go, rare_collections
from lorakit.system.hardware import CPU, Hardware, is_out_of_memory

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


class Trial(NamedTuple):
    """How one precision fared with one set of patches."""

    precision: str
    in_use: list[str]
    """Those of the patches that the model has a part for."""
    difference: Difference
    has_passed: bool
    error: str = ""
    """What the back end raised, if it did."""
    dropped: tuple[tuple[str, str], ...] = ()
    """The patches that were left out, each with the reason."""

    @property
    def fault(self) -> str:
        return self.error or f"against fp32, it moves {self.difference}"


@rare_collections()
def check_parity(
    spec: ModelSpec,
    samples: Sequence[list[Tensor]],
    hardware: Hardware,
    quantize: Quantize,
    names: list[str],
    may_step_down: bool = True,
) -> Speedups:
    """The fastest that passes, from `hardware` and the patches in `names` down.

    Rounding can upset a rare token's gradient in a model that trains well, whereas a fault shows in any
    sample. So if the first sample speaks against the rounding, the majority decides.
    In SmolLM2, two samples of twelve were 60% and 95% off.
    """
    votes: dict[bool, list[list[Trial]]] = {True: [], False: []}
    with torch.set_grad_enabled(spec.train):
        for rows in samples:
            exact, trials = _trials(spec, rows, hardware, quantize, names)
            is_unharmed = trials[0].has_passed and trials[0].dropped == exact.dropped
            votes[is_unharmed].append(trials)
            if not votes[False] or len(votes[is_unharmed]) > len(samples) / 2:
                break
    trials = votes[len(votes[True]) > len(votes[False])][0]
    asked, last = trials[0], trials[-1]

    if asked.has_passed or (last.has_passed and may_step_down):
        notices = [
            f"Using {last.precision}, as {trial.precision} does not suit this model: {trial.fault}."
            for trial in trials[:-1]
        ]
        for reason, dropped in groupby(last.dropped, key=lambda pair: pair[1]):
            notices.append(f"Not using {', '.join(name for name, _ in dropped)}: {reason}.")
        return Speedups(last.precision, last.in_use, str(last.difference), notices)

    if last.has_passed:
        named, remedy = asked.precision, f"Use train.precision: {last.precision}"
    elif quantize == "none":
        named, remedy = hardware.device.type, "Use train.device: cpu"
    else:
        named, remedy = quantize, "Use model.quantize: none" if spec.train else "Leave --quantize out"
    refusal = f"{named} does not suit this model: {asked.fault}. {remedy}."
    return Speedups(asked.precision, asked.in_use, str(asked.difference), refusal=refusal)


def _trials(
    spec: ModelSpec, rows: list[Tensor], hardware: Hardware, quantize: Quantize, names: list[str]
) -> tuple[Trial, list[Trial]]:
    """Of the patches in fp32; then of what would really run, in each precision until one passes."""
    is_rounded = hardware.precision != "fp32" or quantize != "none"
    plain = _Candidate(spec, Hardware(CPU, "fp32"), "streamed") if is_rounded else _Candidate(spec, hardware)
    reference = measure(plain.patched([]), rows)
    # A GPU may have no room for fp32. The CPU stands in, and without its kernels it runs the GPU's code.
    as_on_a_gpu = [] if hardware.device == CPU else [(ops, "float_obstacle", lambda: "a GPU has no kernels")]
    with replaced(as_on_a_gpu):
        exact = plain.best_trial(names, rows, reference)
    if not is_rounded:
        return exact, [exact]
    trials, left = [], [name for name in names if name not in dict(exact.dropped)]
    for tried in hardware.and_safer():
        trial = _Candidate(spec, tried, quantize).best_trial(left, rows, reference)
        trials.append(trial._replace(dropped=exact.dropped + trial.dropped))
        if trial.has_passed:
            break
    return exact, trials


@dataclass
class _Candidate:
    """The model in one precision and quantization. It is in memory only until its best trial is found."""

    spec: ModelSpec
    hardware: Hardware
    quantize: Quantization = "none"
    _held: Patches | None = None

    def patched(self, names: list[str]) -> Patches:
        if self._held and INT8_HEAD in self._held.names:  # It has rounded the model for good.
            self._release()
        spec, precision = replace(self.spec, device=self.hardware.device), self.hardware.precision
        model = self._held.model if self._held else build_model(spec, precision, self.quantize)
        self._held = patch(model, self.hardware, names)
        return self._held

    def best_trial(self, names: list[str], rows: list[Tensor], reference: Measurement) -> Trial:
        """With as many of the patches as pass together. If the model fails even without any, with all."""
        best, allowed, dropped = self._trial(names, rows, reference), list[str](), []
        if not best.has_passed and (bare := self._trial([], rows, reference)).has_passed:
            best = bare
            for name in names:
                if (more := self._trial([*allowed, name], rows, reference)).has_passed:
                    best, allowed = more, [*allowed, name]
                else:
                    dropped.append((name, more.error or "this model's loss or gradient would change"))
        self._release()
        return best._replace(dropped=tuple(dropped))

    def _trial(self, names: list[str], rows: list[Tensor], reference: Measurement) -> Trial:
        failed = Trial(self.hardware.precision, names, Difference(math.inf, math.inf, math.inf), False)
        try:
            patches = self.patched(names)
            found = difference(measure(patches, rows), reference)
        except Unsupported:
            return failed
        except RuntimeError as error:
            # The verdict is kept, so it must not rest on full memory, or on a device that now fails in all.
            if is_out_of_memory(error):
                raise
            torch.get_device_module(self.hardware.device).synchronize()
            return failed._replace(error=f"the back end fails ({first_line(error)})")
        return Trial(failed.precision, patches.names, found, found.within(_limits(patches, self.quantize)))

    def _release(self) -> None:
        self._held = None
        let_go()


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


def _as_if_trained(model: Model) -> Iterator[Replacement]:
    """While B is zero, so are the update and the gradient of A, whatever is wrong with them.

    A new token takes a common token's rows. The mean row that it starts from, and leaves in a few steps, is
    rounded in a streamed model, and is so unlike any token that rounding upsets gpt2-large's whole gradient.
    """
    for frozen, added in map(split_rows, (model.get_input_embeddings(), model.get_output_embeddings())):
        if added:
            common = (len(frozen.weight) // 64 + torch.arange(len(added.ids))) % len(frozen.weight)
            yield added.values, "data", frozen.weight[common].to(added.values)
    generator = torch.Generator().manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, lora.LoraLayer) and layer.lora_B:
            b = layer.lora_B["default"].weight
            size = _UPDATE / (layer.scaling["default"] or 1) / math.sqrt(b.shape[1])
            yield b, "data", b.data + size * torch.randn(b.shape, generator=generator).to(b)


def _batch(rows: list[Tensor], packed: bool) -> Batch:
    """Each row starts with a prompt, for the patches that skip those. What one row learns, none may skip."""
    learned = [row.index_fill(0, torch.tensor(1), IGNORE_INDEX) for row in rows]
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
