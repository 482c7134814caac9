"""The language model head, taken out of the model so that it runs on learned positions only."""

from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lorakit.fast.kernels.head_logprobs import head_logprobs
from lorakit.fast.kernels.heads import HalfHead, Head, Int8Head, SparseHead
from lorakit.fast.kernels.self_check import is_compiled_for
from lorakit.model.embeddings import split_rows
from lorakit.model.layers import Replacement, replaced
from lorakit.model.quantize import has_int8_kernel
from lorakit.system.allocator import retype
from lorakit.system.hardware import Hardware

INT8_HEAD = "int8 head and fp16 embedding"
SPARSE_HEAD = "sparse head gradient"


def skip_head(model: PreTrainedModel) -> list[Replacement]:
    """The model gives its last hidden states in place of logits, and FusedHead goes on from there."""
    return [(model.get_output_embeddings(), "forward", _unchanged)] if _head_is_plain(model) else []


class FusedHead:
    def __init__(self, model: PreTrainedModel, hardware: Hardware, allowed: Collection[str]) -> None:
        self._hardware = hardware
        self._layer, self._rows = split_rows(model.get_output_embeddings())
        weight = self._layer.weight
        suits = {
            INT8_HEAD: has_int8_kernel(model),
            # A GPU would wait for the CPU to learn how many rows are kept.
            SPARSE_HEAD: not weight.requires_grad and is_compiled_for(weight),
        }
        self.approximations = [name for name in suits if suits[name] and name in allowed]
        if INT8_HEAD in self.approximations:
            self._frozen_products  # noqa: B018 (made now, while the weight is still in fp32)
            _halve_embeddings(model)
            self._layer.forward = model.get_output_embeddings().forward = self._logits

    def __call__(self, hidden: Tensor, targets: Tensor) -> Tensor:
        # A frozen head is prepared once; a trained one changes with every step.
        products = self._products() if self._layer.weight.requires_grad else self._frozen_products
        return head_logprobs(hidden, products, targets, self._rows)

    def _logits(self, hidden: Tensor) -> Tensor:
        """The model's own head, for generating."""
        head, rows = self._frozen_products, hidden.flatten(0, -2).float()
        if rows.requires_grad:
            logits = rows @ head.weight.float().T
        else:
            with torch.autocast("cpu", enabled=False):
                logits = head.logits(rows).add_(rows @ head.centre[:, None])
        if self._rows:
            logits[:, self._rows.ids] = (rows @ self._rows.values.T).to(logits)
        return logits.unflatten(0, hidden.shape[:-1])

    @cached_property
    def _frozen_products(self) -> Head:
        return SparseHead(self._products()) if SPARSE_HEAD in self.approximations else self._products()

    def _products(self) -> Head:
        weight = self._layer.weight
        if INT8_HEAD in self.approximations:
            return Int8Head(weight)
        return Head(weight) if self._hardware.precision == "fp32" else HalfHead(weight, self._hardware.dtype)


def _halve_embeddings(model: PreTrainedModel) -> None:
    """Once the head is in int8, rows are only looked up. fp16 takes 123 MiB less in gpt2-large."""
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if (weight := split_rows(layer)[0].weight).dtype != torch.float16:
            retype(weight, torch.float16)
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: output.float())


def _unchanged(hidden: Tensor) -> Tensor:
    return hidden


@torch.no_grad()
def _head_is_plain(model: PreTrainedModel) -> bool:
    """Whether the logits are hidden @ weight.T and no more. Some models add a bias, or scale or cap them."""
    head = model.get_output_embeddings()
    frozen, _ = split_rows(head)
    if type(frozen) is not nn.Linear or frozen.bias is not None:
        return False
    # A cap hardly shows on the small logits of a short probe, so the head is made to give large ones.
    large = torch.linspace(-100, 100, frozen.out_features, device=frozen.weight.device)[None, None]
    with replaced([(head, "forward", lambda _: large.clone())]):
        logits = model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=large.device)).logits
    return torch.equal(logits, large)
