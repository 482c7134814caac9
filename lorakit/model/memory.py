"""How much memory a run will take. Its test holds the terms to the tensors of a real step."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from transformers import PreTrainedModel

from lorakit.kernels.head_logprobs import CHUNK
from lorakit.model.layers import block_layers, linear_weight
from lorakit.model.patches import FUSED_HEAD, FUSED_INT8, FUSED_LORA, PACKING
from lorakit.model.quantize import uses_int8_kernel
from lorakit.recipe import Quantize
from lorakit.system.hardware import Hardware

_LIBRARIES = 660 * 2**20
"""Python with torch, transformers, peft, numba and a tokenizer loaded."""
_GAPS = 1.35
"""Freed blocks that the allocator cannot reuse, as micro-batches differ in size."""
_HEADROOM = 1.08


@dataclass(frozen=True)
class Footprint:
    """A model and the way that it is trained."""

    skeleton: PreTrainedModel
    hardware: Hardware
    quantize: Quantize
    lora: LoraConfig | None
    """None if every weight is trained."""
    patches: Collection[str]
    longest: int
    """The tokens of the longest example."""

    def peak(self, tokens: int, checkpointing: bool) -> int:
        """Bytes, with `tokens` in a micro-batch: the process's RSS, or what a GPU allocates."""
        on_cpu = self.hardware.device.type == "cpu"
        training = self._weights() + self._learning() + _GAPS * self.passing(tokens, checkpointing)
        # bitsandbytes reads the whole mapped file before it lets go.
        by_bitsandbytes = on_cpu and self.quantize != "none" and not self._integer_kernel
        loading = (self._in_blocks * 4 + self._weights()) * by_bitsandbytes
        return int(_HEADROOM * (_LIBRARIES * on_cpu + max(training, loading)))

    def passing(self, tokens: int, checkpointing: bool) -> float:
        """The tensors that live only while a micro-batch goes forward and back."""
        config = self.skeleton.config.get_text_config()
        vocabulary, width = self.skeleton.get_output_embeddings().weight.shape
        depth = config.num_hidden_layers
        per_block = self._kept_per_token() / depth
        if PACKING not in self.patches and getattr(config, "_attn_implementation", "eager") == "eager":
            # Every head keeps its scores, and their softmax.
            per_block += getattr(config, "num_attention_heads", 0) * min(self.longest, tokens) * 8
        # The block that the backward pass is in holds gradients as well.
        blocks = tokens * (2 * per_block + depth * width * 4 if checkpointing else (depth + 0.5) * per_block)

        if FUSED_HEAD in self.patches:
            head = min(tokens, CHUNK) * vocabulary * 4
        else:
            # All logits, their softmax and the gradient of each; and two more, as such large blocks leave
            # large gaps. For added tokens, peft copies the head too.
            has_rows = bool(self.lora and self.lora.trainable_token_indices)
            head = (6 * tokens + 2 * width * has_rows) * vocabulary * 4

        # DoRA and bitsandbytes make float copies of one layer's weight at a time.
        copies = (
            4
            if self.lora and self.lora.use_dora
            else 2 * (self.quantize != "none" and not self._integer_kernel)
        )
        return blocks + head + copies * 4 * max(outputs * inputs for outputs, inputs in self._shapes.values())

    def _kept_per_token(self) -> float:
        """The backward pass keeps about as many numbers as the block layers take in and give out."""
        lora, config = self.lora, self.skeleton.config.get_text_config()
        numbers = sum(map(sum, self._shapes.values()))
        for name, parameter in self.skeleton.named_parameters():
            if "experts" in name and parameter.dim() == 3:
                numbers += getattr(config, "num_experts_per_tok", len(parameter)) * sum(parameter.shape[1:])
            elif name.endswith("A_log"):  # A recurrent layer, such as Mamba's, keeps its states.
                numbers += (
                    4 * parameter.numel()
                    + 2 * sum(map(sum, self._shapes.values())) // config.num_hidden_layers
                )

        is_fused = FUSED_LORA in self.patches and lora and not (lora.use_dora or lora.lora_dropout)
        size = 4.0 if self.hardware.precision == "fp32" else 2.9  # Norms stay in fp32.
        if self._integer_kernel and is_fused:
            size = 1.6 if FUSED_INT8 in self.patches else 2.4
        kept = numbers * size
        if lora:
            # Dropout keeps its mask and a copy of the input; DoRA, the layer's output with and without LoRA.
            per_input, per_output = 6 * bool(lora.lora_dropout), 8 * lora.use_dora
            kept += sum(
                inputs * per_input + outputs * per_output for outputs, inputs in self._targets.values()
            )
        return kept

    def _weights(self) -> float:
        size = self.hardware.dtype.itemsize
        quantized = {"int8": 1, "nf4": 0.57}
        per_weight = quantized.get(self.quantize, size if self.lora else 4)
        # The int8 head adds a byte for each weight, and takes two off the embedding.
        is_int8 = self._integer_kernel and FUSED_HEAD in self.patches
        head_copy = self.skeleton.get_output_embeddings().weight.numel() * (1 - 2 if is_int8 else size % 4)
        return self._in_blocks * per_weight + self._others * 4 + head_copy

    def _learning(self) -> int:
        """A gradient and up to two averages for each trained weight."""
        if not (lora := self.lora):
            # The head has its gradient made three times before the sum.
            return (
                self.skeleton.num_parameters() * 12 + self.skeleton.get_output_embeddings().weight.numel() * 8
            )
        ranks = {
            name: lora.rank_pattern.get(get_pattern_key(lora.rank_pattern, name), lora.r)
            for name in self._targets
        }
        return sum(ranks[name] * sum(shape) for name, shape in self._targets.items()) * 16

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Each block layer's outputs and inputs."""
        return {name: linear_weight(layer).shape for name, layer in block_layers(self.skeleton).items()}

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
        return self.skeleton.num_parameters() - self._in_blocks

    @property
    def _integer_kernel(self) -> bool:
        return uses_int8_kernel(self.quantize, self.hardware, self.skeleton.config)
