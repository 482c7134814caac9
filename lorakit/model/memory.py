"""How much memory a run will take, and the micro-batch that fits. A test holds the terms to a real step."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from transformers import PreTrainedModel

from lorakit.console import size
from lorakit.errors import UserError
from lorakit.model import (
    FUSED_HEAD,
    FUSED_INT8,
    FUSED_LORA,
    HEAD_CHUNK,
    PACKING,
    SHARED_PREFIXES,
    Speedups,
    int8_head_chunk,
    kernel_obstacle,
)
from lorakit.model.embeddings import token_tables
from lorakit.model.load import SCAN_CHUNK, ModelSpec, meta_model
from lorakit.model.lora import block_layers, linear_weight
from lorakit.recipe import Quantize, TrainSection
from lorakit.system.hardware import CPU, Hardware, available_memory, choose_hardware, held_memory

_FASTEST_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 16384}
"""Beyond this many tokens at once, a micro-batch costs memory and gains no speed."""
_BLOCK, _WIDE = 256, 1024
"""In so wide a model, so many tokens keep a CPU busy. More gain only by what they have in common."""
_LATER = 100 * 2**20
"""What the libraries take after the plan is made."""
_GAPS = 1.35
"""Freed blocks that the allocator cannot reuse, as micro-batches differ in size."""
_HEADROOM = 1.08


@dataclass(frozen=True)
class MemoryPlan:
    tokens: int
    """The most in a micro-batch."""
    examples: int | None
    """The most in a micro-batch, if the user set that."""
    shares_prompts: bool
    """Whether a prompt's beginning that neighbours share counts once."""
    gradient_checkpointing: bool
    estimate: int
    available: int


def plan_memory(
    spec: ModelSpec,
    train: TrainSection,
    lengths: NDArray[np.int32],
    quantize: Quantize = "none",
    speedups: Speedups | None = None,
    earlier_tokens: int = 0,
    available: int | None = None,
    shared: int = 0,
) -> MemoryPlan:
    """The fastest way that fits. A resumed run keeps its `earlier_tokens` if it can, to round alike.

    Without `speedups` it counts on all of them, so that it refuses, before any weights load, only what cannot
    fit. Afterwards it is given those in use, and what was `available` before. All examples begin with the
    same `shared` tokens.
    """
    if speedups:
        hardware, patches = Hardware(spec.device, speedups.precision), speedups.patches
    else:
        hardware = choose_hardware(spec.device.type, train.precision)
        patches = [PACKING, SHARED_PREFIXES, FUSED_HEAD, FUSED_LORA, FUSED_INT8]
    available = available or available_memory(spec.device)

    longest_first = np.sort(lengths)[::-1]
    longest, usual, examples = int(longest_first[0]), int(np.median(lengths)), None
    # On a GPU, attention spreads the row out again, and takes as much memory as ever.
    shares = SHARED_PREFIXES in patches and spec.device.type == "cpu" and not train.micro_batch_size
    if train.micro_batch_size:
        examples = min(train.micro_batch_size, train.examples_per_step, len(longest_first))
        limits = [most := examples * longest]
    else:
        others = min(train.examples_per_step, len(lengths)) - 1
        most, fastest = int(longest_first[: others + 1].sum()), _FASTEST_TOKENS[spec.device.type]
        is_wide = getattr(spec.config.get_text_config(), "hidden_size", 0) >= _WIDE
        if spec.device.type == "cpu" and is_wide and usual > _BLOCK / 2 and shared < usual / 8:
            fastest = _BLOCK
        fastest = min(earlier_tokens or fastest, most)
        if shares:  # The longest examples hardly all meet in one step.
            most = longest + int(others * (lengths.mean() - shared) + lengths.std() * others**0.5)
        halves = (fastest >> shift for shift in range(fastest.bit_length()))
        limits = [*(tokens for tokens in halves if tokens > longest), longest]

    sizes = longest, usual, spec.vocab_size, held_memory(CPU) + _LATER
    estimate = MemoryEstimate(meta_model(spec), hardware, quantize, spec.lora, patches, *sizes)
    modes = [False, True] if train.gradient_checkpointing is None else [train.gradient_checkpointing]
    plans = [
        MemoryPlan(tokens, examples, shares, mode, estimate.peak(min(tokens, most), mode), available)
        for mode in modes
        for tokens in limits
    ]
    fitting = [plan for plan in plans if plan.estimate <= available]
    insisted = train.micro_batch_size and train.gradient_checkpointing is not None
    if fitting or insisted:
        return (fitting or plans)[0]
    raise UserError(
        f"This run needs about {size(plans[-1].estimate)} of memory, and {size(available)} is free. "
        f"{_remedy(estimate, available)} "
        "To try regardless, set both train.micro_batch_size and train.gradient_checkpointing."
    )


@dataclass(frozen=True)
class MemoryEstimate:
    """A model and the way that it is trained."""

    model: PreTrainedModel
    """Without its weights."""
    hardware: Hardware
    quantize: Quantize
    lora: LoraConfig | None
    """None if every weight is trained."""
    patches: Collection[str]
    longest: int
    usual: int = SCAN_CHUNK
    """The tokens of the longest example, and of a usual one."""
    vocabulary: int = 0
    """With the added tokens."""
    held: int = 0
    """The libraries, the tokenizer and all else that the process holds without the model."""

    def peak(self, tokens: int, checkpointing: bool) -> int:
        """Bytes, with `tokens` in a micro-batch: the process's RSS, or what a GPU allocates."""
        weights, passing = self._weights() + self._learning(), _GAPS * self.passing(tokens, checkpointing)
        if self.hardware.device.type != "cpu":
            return int(_HEADROOM * (weights + passing))
        saved, count = self.model.dtype.itemsize, self.model.num_parameters()
        if self._integer_kernel:  # All of the head is read to pack it.
            loading = self._weights() + saved * self.model.get_output_embeddings().weight.numel()
        else:  # transformers reads the whole mapped file before it lets go. One in fp32 needs no copy.
            loading = saved * count + (self._weights() if self._bitsandbytes else 4 * count * (saved < 4))
        # The parity check keeps all of its few examples, each padded to a whole chunk.
        passing = max(passing, _GAPS * 4 * SCAN_CHUNK * self._scanned)
        return int(self.held + max(_HEADROOM * weights + passing, _HEADROOM * loading))

    def passing(self, tokens: int, checkpointing: bool) -> float:
        """The tensors that live only while a micro-batch goes forward and back."""
        config = self.model.config.get_text_config()
        vocabulary, width = self.model.get_output_embeddings().weight.shape
        depth = config.num_hidden_layers
        per_block = self._kept_per_token() / depth
        scores = getattr(config, "num_attention_heads", 0) * min(self.longest, tokens)
        if self._has_quadratic_attention:
            per_block += 8 * scores  # Every head keeps its scores, and their softmax.
        # The block that the backward pass is in holds gradients as well.
        blocks = tokens * (2 * per_block + depth * width * 4 if checkpointing else (depth + 0.5) * per_block)
        if self.hardware.device.type != "cpu" and getattr(config, "attn_logit_softcapping", None):
            blocks += 16 * tokens * scores  # No lean kernel takes a cap, so one block's are made again.

        if FUSED_HEAD in self.patches:
            chunk = int8_head_chunk(vocabulary, width) if self._integer_kernel else HEAD_CHUNK
            # A cap's derivative lies beside the logits.
            head = (
                min(tokens, chunk) * vocabulary * (8 if getattr(config, "final_logit_softcapping", 0) else 4)
            )
        else:
            # All logits, their softmax and the gradient of each; and two more, as such large blocks leave
            # large gaps. For added tokens, peft copies the head too.
            has_rows = bool(self.lora and self.lora.trainable_token_indices)
            head = (6 * tokens + 2 * width * has_rows) * vocabulary * 4

        # DoRA and bitsandbytes make float copies of one layer's weight at a time.
        copies = 4 if self.lora and self.lora.use_dora else 2 if self._bitsandbytes else 0
        return blocks + head + copies * 4 * max(outputs * inputs for outputs, inputs in self._shapes.values())

    @property
    def _has_quadratic_attention(self) -> bool:
        """torch's lean kernels have no backward pass on a Mac, and take grouped heads only from Ampere on."""
        config, device = self.model.config.get_text_config(), self.hardware.device.type
        if device == "mps" or PACKING in self.patches:
            return device == "mps"
        heads = getattr(config, "num_attention_heads", None)
        is_grouped = getattr(config, "num_key_value_heads", None) not in (None, heads)
        is_eager = getattr(config, "_attn_implementation", "eager") == "eager"
        return is_eager or (device == "cuda" and is_grouped and self.hardware.precision != "bf16")

    def _kept_per_token(self) -> float:
        """The backward pass keeps about as many numbers as the block layers take in and give out."""
        lora, config = self.lora, self.model.config.get_text_config()
        numbers = sum(map(sum, self._shapes.values()))
        for name, parameter in self.model.named_parameters():
            if "experts" in name and parameter.dim() == 3:
                numbers += getattr(config, "num_experts_per_tok", len(parameter)) * sum(parameter.shape[1:])

        is_fused = FUSED_LORA in self.patches and lora and not (lora.use_dora or lora.lora_dropout)
        itemsize = 4.0 if self.hardware.precision == "fp32" else 2.9  # Norms stay in fp32.
        if self._integer_kernel and is_fused:
            itemsize = 1.6 if FUSED_INT8 in self.patches else 2.4
        kept = numbers * itemsize + self._scanned * (1 + -self.usual % SCAN_CHUNK / self.usual)
        if lora:
            # Dropout keeps its mask and a copy of the input; DoRA, the layer's output with and without LoRA.
            per_input, per_output = 6 * bool(lora.lora_dropout), 8 * lora.use_dora
            kept += sum(
                inputs * per_input + outputs * per_output for outputs, inputs in self._targets.values()
            )
        return kept

    def _weights(self) -> float:
        itemsize = self.hardware.dtype.itemsize
        quantized = {"int8": 1, "nf4": 0.57}
        per_weight = quantized.get(self.quantize, itemsize if self.lora else 4)
        head = self.model.get_output_embeddings().weight
        if not self._integer_kernel:
            return self._in_blocks * per_weight + self._others * 4 + head.numel() * (itemsize % 4)
        # The head is in bytes twice, and the tables stay in their file. If they grow, they are in fp16.
        tables = sum(weight.numel() for weight in {layer.weight for layer in token_tables(self.model)})
        rows = 2 * tables if self.vocabulary > len(head) else head.numel()
        return self._in_blocks + (self._others - tables) * 4 + head.numel() + rows

    def _learning(self) -> int:
        """A gradient and up to two averages for each trained weight."""
        if not (lora := self.lora):
            # The head has its gradient made three times before the sum.
            return self.model.num_parameters() * 12 + self.model.get_output_embeddings().weight.numel() * 8
        ranks = {
            name: lora.rank_pattern.get(get_pattern_key(lora.rank_pattern, name), lora.r)
            for name in self._targets
        }
        return sum(ranks[name] * sum(shape) for name, shape in self._targets.items()) * 16

    @cached_property
    def _scanned(self) -> float:
        return 4 * sum(_scan_floats(layer) for layer in self.model.modules() if hasattr(layer, "A_log"))

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Each block layer's outputs and inputs."""
        return {name: linear_weight(layer).shape for name, layer in block_layers(self.model).items()}

    @cached_property
    def _targets(self) -> dict[str, tuple[int, ...]]:
        return {
            name: shape for name, shape in self._shapes.items() if check_target_module_exists(self.lora, name)
        }

    @property
    def _in_blocks(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self._shapes.values())

    @property
    def _others(self) -> int:
        return self.model.num_parameters() - self._in_blocks

    @property
    def _integer_kernel(self) -> bool:
        return not kernel_obstacle(self.quantize, self.hardware.device, self.model.config)

    @property
    def _bitsandbytes(self) -> bool:
        return self.quantize != "none" and not self._integer_kernel


def _scan_floats(layer: Any) -> float:
    """What a recurrent layer keeps for each token, by measurement."""
    if hasattr(layer, "head_k_dim"):  # A gated delta net, as in Qwen3.5.
        width, state, copies = layer.head_v_dim, layer.head_k_dim, 15
    elif hasattr(layer, "chunk_size") and hasattr(layer, "ssm_state_size"):  # Mamba-2
        width, state, copies = layer.head_dim, layer.ssm_state_size, 6
    else:
        return 4 * layer.A_log.numel() + 12 * len(layer.A_log)
    return len(layer.A_log) * (4 * SCAN_CHUNK + 8 * width + copies * state + width * state / 30)


def _remedy(estimate: MemoryEstimate, available: int) -> str:
    """The mildest change that would fit."""
    changes = {"train.micro_batch_size: 1 and train.gradient_checkpointing: true": estimate}
    if estimate.lora:
        kinds: list[Quantize] = ["int8", "nf4"]
        changes |= {f"model.quantize: {kind}": replace(estimate, quantize=kind) for kind in kinds}
    else:
        changes["train.method: lora"] = replace(estimate, lora=LoraConfig(target_modules=".*"))
    lengths = [n for n in (512, 256, 128, 64) if n < estimate.longest]
    changes |= {f"data.max_length: {n}": replace(estimate, longest=n) for n in lengths}
    for change, changed in changes.items():
        if (needed := changed.peak(changed.longest, checkpointing=True)) <= available:
            return f"With {change}, it would need {size(needed)}."
    return "No setting makes it fit: close other programs, or choose a smaller model.name."
