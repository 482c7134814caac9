"""A model's loss, computed by every fast path that agrees with the model's own forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from lorakit.kernels.head_loss import head_loss
from lorakit.kernels.heads import HalfHead, Head, Int8Head, SparseHead
from lorakit.model import speedups
from lorakit.model.batch import IGNORED, Tokens, pack, pad
from lorakit.model.load import has_int8_kernel, store_frozen_as
from lorakit.system.allocator import keep_freed_memory
from lorakit.system.hardware import Hardware

PACKING = "packing"
FUSED_HEAD = "fused head and loss"
INT8_HEAD = "int8 head"
SPARSE_HEAD = "sparse head gradient"
_SPEEDUPS: dict[str, speedups.Speedup] = {
    PACKING: speedups.pack_attention,
    FUSED_HEAD: lambda model, undo: True,  # Changes nothing in the model: see FastPath.loss.
    "fused GELU": speedups.fuse_gelu,
    "fused LoRA": speedups.fuse_lora,
    "direct token rows": speedups.look_up_rows,
}


class Loss(NamedTuple):
    total: Tensor
    """Summed over the learned tokens."""
    per_token: Tensor
    """In the order of the sequences, without a gradient."""


class FastPath:
    """Changes `model` in place until closed. Under 16 bits, an adapter's frozen layers stay rounded."""

    def __init__(self, model: PeftModel | PreTrainedModel, hardware: Hardware) -> None:
        self.model, self.hardware = model, hardware
        self._base = model.get_base_model() if isinstance(model, PeftModel) else model
        self._undo = ExitStack()
        self._applied: list[str] = []
        self._int8 = has_int8_kernel(self._base)
        self._frozen_head: Head | None = None
        _turn_off_base_dropout(self._base)
        if isinstance(model, PeftModel) and hardware.precision != "fp32":
            store_frozen_as(self._base, hardware.dtype)
        self._choose()
        if INT8_HEAD in self.in_use:
            self._halve_embeddings()
        if hardware.device.type == "cpu":
            keep_freed_memory()

    @property
    def in_use(self) -> list[str]:
        """The speedups that passed their check."""
        if FUSED_HEAD not in self._applied:
            return self._applied
        sparse = isinstance(self._frozen_head, SparseHead)
        return self._applied + [INT8_HEAD] * self._int8 + [SPARSE_HEAD] * sparse

    def loss(self, sequences: Sequence[Tokens], wrapped: nn.Module | None = None) -> Loss:
        """`wrapped` is the model inside its wrapper for distributed training, which has to see the call."""
        batch = (pack if PACKING in self._applied else pad)(sequences, self.hardware.device)
        learned = batch.targets != IGNORED
        model = self.model if wrapped is None else wrapped
        with self.hardware.autocast(), _keeping_attention_in_fp16() if self._int8 else nullcontext():
            if FUSED_HEAD not in self._applied:
                logits = model(**batch.inputs, use_cache=False).logits[learned]
                losses = F.cross_entropy(logits.float(), batch.targets[learned], reduction="none")
                return Loss(losses.sum(), losses.detach())
            head = self._base.get_output_embeddings()
            with _intercepting(head) as hidden:
                model(**batch.inputs, use_cache=False)
        layer, rows = speedups.split_rows(head)
        return Loss(*head_loss(hidden[0][learned], self._head(layer.weight), batch.targets[learned], rows))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The model as transformers and peft built it, for generating."""
        names = self._applied
        self.close()
        try:
            yield
        finally:
            self._use(names)

    def close(self) -> None:
        self._use([])

    def _head(self, weight: Tensor) -> Head:
        """A frozen head is prepared once; a trained one changes with every step."""
        if self._frozen_head and not weight.requires_grad:
            return self._frozen_head
        if weight.requires_grad:
            return self._float_head(weight)
        head = Int8Head(weight) if self._int8 else self._float_head(weight)
        # A GPU would wait for the CPU to learn how many rows are kept.
        self._frozen_head = SparseHead(head) if self.hardware.approximate and weight.is_cpu else head
        return self._frozen_head

    def _halve_embeddings(self) -> None:
        """Once the head is packed, rows are only looked up. fp16 takes 123 MiB less in gpt2-large."""
        embedding, head = self._base.get_input_embeddings(), self._base.get_output_embeddings()
        for layer in (embedding, head):
            weight = speedups.split_rows(layer)[0].weight
            weight.data = weight.data.half()
            layer.register_forward_hook(lambda _, inputs, output: output.float())
        # Generating goes through the model's own head, which needs its input in the same type.
        head.register_forward_pre_hook(lambda _, inputs: None if self._applied else inputs[0].half())

    def _float_head(self, weight: Tensor) -> Head:
        return Head(weight) if self.hardware.precision == "fp32" else HalfHead(weight, self.hardware.dtype)

    def _use(self, names: Sequence[str]) -> None:
        self._undo.close()
        self._applied = [name for name in names if _SPEEDUPS[name](self._base, self._undo)]

    @torch.no_grad()
    def _choose(self) -> None:
        self.model.eval()
        probe = _probe(self._base.config.vocab_size)
        expected = self.loss(probe).per_token
        quantized = self._int8 or getattr(self._base, "is_quantized", False)
        exact = self.hardware.precision == "fp32" and not quantized

        def agrees(names: Sequence[str]) -> bool:
            self._use(names)
            try:
                difference = (self.loss(probe).per_token - expected).abs()
            except speedups.Unsupported:
                return False
            # Rounding moves a typical token's loss by tenths at most; a leak between sequences by units.
            return bool(difference.max() < 2e-3 if exact else difference.median() < 0.25)

        candidates = [name for name in _SPEEDUPS if name != FUSED_HEAD or _head_is_plain(self._base)]
        if not agrees(candidates):
            self._use([name for name in candidates if agrees([name])])


class _Probe(NamedTuple):
    ids: list[int]
    learned: list[bool]


def _probe(vocabulary: int) -> list[_Probe]:
    """Sequences of uneven length. They include the last token, which is an added one if there are any."""
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randint(vocabulary, (length,), generator=generator).tolist() for length in (2, 5, 3))
    return [_Probe([vocabulary - 1, *ids], [True] * (len(ids) + 1)) for ids in drawn]


@contextmanager
def _intercepting(head: nn.Module) -> Iterator[list[Tensor]]:
    """Collects what the model hands to its head, and lets the head compute nothing."""
    seen: list[Tensor] = []

    def collect(hidden: Tensor) -> Tensor:
        seen.append(hidden)
        return hidden[:, :0]

    with ExitStack() as undo:
        speedups.replace_forward(head, collect, undo)
        yield seen


def _keeping_attention_in_fp16() -> torch.autograd.graph.saved_tensors_hooks:
    """Beside int8 layers, queries, keys and values are the largest part of what the backward pass keeps."""

    def narrow(kept: Tensor) -> tuple[Tensor, torch.dtype]:
        has_heads = kept.dim() == 4 and kept.dtype == torch.float32 and kept.requires_grad
        return kept.detach().half() if has_heads else kept.detach(), kept.dtype

    return torch.autograd.graph.saved_tensors_hooks(narrow, lambda kept: kept[0].to(kept[1]))


def _head_is_plain(model: PreTrainedModel) -> bool:
    """Whether the logits are hidden @ weight.T and no more. Some models add a bias, or scale or cap them."""
    head = model.get_output_embeddings()
    frozen, _ = speedups.split_rows(head)
    if type(frozen) is not nn.Linear or frozen.bias is not None:
        return False
    # A cap hardly shows on the small logits of a short probe, so the head is made to give large ones.
    large = torch.linspace(-100, 100, frozen.out_features, device=frozen.weight.device)[None, None]
    with ExitStack() as undo, torch.no_grad():
        speedups.replace_forward(head, lambda _: large.clone(), undo)
        logits = model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=large.device)).logits
    return torch.equal(logits, large)


def _turn_off_base_dropout(model: PreTrainedModel) -> None:
    """It costs a seventh of a step, and would make the result depend on the micro-batch."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for rate in ("dropout", "attention_dropout", "hidden_dropout"):
            if isinstance(vars(module).get(rate), float):
                setattr(module, rate, 0.0)
