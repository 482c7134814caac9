"""From a description of a model to the model: `build_model` is the one place where weights load.

A run first chooses its speed-ups as plain values, which it stores, and then puts them on the model:

    speedups = choose_speedups(spec, sample)
    patches = patch(build_model(spec, speedups.precision), speedups)
"""

import copy
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from peft import LoraConfig
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from lorakit.console import no_bars
from lorakit.errors import UserError
from lorakit.model import FUSED_LORA, Speedups, fast, has_fast, kernel_obstacle
from lorakit.model.embeddings import keep_rows_apart, make_rows, move_rows_towards
from lorakit.model.files import ModelFiles, check_float, check_supported, reading, saved_quantization
from lorakit.model.logprobs import Model, Patches
from lorakit.model.lora import add_lora, copy_adapter, load_adapter, offline, only_adds_to_base, rewrites_base
from lorakit.recipe import Device, Precision, Quantize, ScratchSection
from lorakit.system.allocator import keep_freed_memory
from lorakit.system.hardware import CPU, DTYPES, Hardware, choose_hardware, gpu_obstacle

logger = logging.getLogger(__name__)

Quantization = Quantize | Literal["streamed"]
"""Streamed, the frozen layers stay in their file: exact and small, but slow. That suits a reference."""

INT8_WIDTH = 256
SCAN_CHUNK = 64
"""Mamba-2 pads each example to whole chunks, and keeps a square for each. The size changes no result."""

# Not the prompts: they may be empty, and a model should pass or fail whatever it is asked.
_PROBES = (
    "The train left the station at nine, and by noon it had crossed the river and reached the hills.",
    "Could you tell me how much this costs? I would like to pay for it before the shop closes.",
    "Mix the flour with two eggs and a little milk, then let the dough rest for half an hour.",
)

# Offline, it warns about each kernel that it then does not find.
logging.getLogger("kernels").setLevel(logging.ERROR)


@dataclass(frozen=True)
class ModelSpec:
    """All that decides a model's weights. The same spec always builds the same model."""

    files: ModelFiles
    """The base, and the saved adapter that goes on it if there is one."""
    device: torch.device = CPU
    vocab_size: int = 0
    """The tokenizer's length. The base gets a row for each token that it has none for."""
    new_tokens: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """Ids whose rows start afresh, each with the old tokens that its row starts near, if any."""
    lora: LoraConfig | None = None
    train: bool = False
    """Whether it is to be trained: LoRA if there is a config, else every weight."""
    seed: int = 0
    scratch: GPT2Config | None = None
    """A new model of this shape takes the base's place."""
    scale: float = 1
    """The weight of a saved adapter's update."""

    @property
    def config(self) -> PreTrainedConfig:
        return self.scratch or self.files.config


def build_model(spec: ModelSpec, precision: str = "fp32", quantize: Quantization = "none") -> Model:
    """A stock transformers or peft model. `precision` and `quantize` say how its frozen layers are kept."""
    if spec.scratch:
        torch.manual_seed(spec.seed)
        base = GPT2LMHeadModel(copy.deepcopy(spec.scratch)).to(spec.device)
    else:
        is_frozen = spec.lora or not spec.train
        base = _load_base(spec, DTYPES[precision], quantize) if is_frozen else _load_base(spec)
        make_rows(base, sorted({*spec.new_tokens, *range(spec.files.vocab_size, spec.vocab_size)}))
        move_rows_towards(base, spec.new_tokens)
    if spec.train:
        turn_off_dropout(base)
        for layer in base.modules():
            if hasattr(layer, "A_log") and hasattr(layer, "chunk_size"):
                layer.chunk_size = min(layer.chunk_size, SCAN_CHUNK)
    elif quantize != "none":
        base.requires_grad_(False)  # Only a frozen head is rounded once and for all.
    return _with_adapter(base, spec, precision)


def _with_adapter(base: PreTrainedModel, spec: ModelSpec, precision: str) -> Model:
    if not spec.lora:
        return base
    config = copy.deepcopy(spec.lora)  # peft writes to it.
    if spec.train:
        torch.manual_seed(spec.seed)
        model = add_lora(base, config, spec.files.revision)
        if spec.files.adapter:
            copy_adapter(model, spec.files)
    else:
        model = load_adapter(base, spec.files, config, spec.scale)
    keep_rows_apart(base)
    if precision != "fp32":
        from lorakit.model.quantize import store_frozen_as

        store_frozen_as(base, DTYPES[precision])
    return model


def choose_device(wanted: Device, quantize: Quantize = "none") -> torch.device:
    """A card that is passed over is named, and on a Mac the GPU has to beat the CPU."""
    device = choose_hardware(wanted).device
    if wanted == "auto" and device == CPU and (obstacle := gpu_obstacle()):
        logger.info(f"Using the CPU. {obstacle}")
    if (
        wanted == "auto"
        and device.type == "mps"
        and has_fast()
        and fast("cpu_beats_mps")(quantize in ("auto", "int8"))
    ):
        logger.info(
            "Using the CPU, which is faster at this than the Mac's GPU. The device mps overrides that."
        )
        return CPU
    return device


def choose_speedups(
    spec: ModelSpec,
    sample: Sequence[Sequence[int]],
    precision: Precision = "auto",
    quantize: Quantize = "none",
    stored: Mapping[str, Any] | None = None,
    *,
    may_refuse: bool = True,
) -> Speedups:
    """The fastest precision and the patches that give the plain model's loss and gradient on `sample`.

    `sample` is the token ids of the longest examples. `stored` is what a run that resumes began with.
    """
    if not has_fast():
        return Speedups("fp32" if precision == "auto" else precision)
    speedups = fast("choose")(spec, sample, precision, quantize, Speedups(**stored) if stored else None)
    if speedups.refusal and not may_refuse:
        return speedups
    if speedups.refusal and stored is None:
        raise UserError(f"{spec.files.adapter or spec.files.name}: {speedups.refusal}")
    if speedups.refusal:
        logger.info(f"This run goes on as it began, but {speedups.refusal}")
    for notice in speedups.notices:
        logger.info(notice)
    return speedups


def patch(model: Model, speedups: Speedups) -> Patches:
    """Prepares the patches for this model."""
    hardware = Hardware(model.eval().device, speedups.precision)
    patches = fast("patch")(model, hardware, speedups.patches) if has_fast() else Patches(model, hardware)
    if hardware.device == CPU:
        keep_freed_memory()
    return replace(patches, deviation=speedups.deviation)


def int8_is_faster(spec: ModelSpec) -> bool:
    """Whether `quantize: auto` tries it. In narrow layers, the rounding costs what the matmul saves."""
    lora, width = spec.lora, getattr(spec.config.get_text_config(), "hidden_size", 0)
    needs_floats = lora.use_dora or rewrites_base(lora.init_lora_weights) if lora else spec.train
    return width >= INT8_WIDTH and not needs_floats and not kernel_obstacle("int8", spec.device, spec.config)


def load_for_generation(
    spec: ModelSpec, quantize: Quantize = "auto", checked: Collection[str] | None = None
) -> Model:
    """none is exact. auto is int8 on a CPU and 16 bits on a GPU, if that passes the parity check.

    `checked` are patches that a run passed.
    """
    quantize, speedups = _for_generation(spec, quantize, checked)
    return _patched_to_generate(build_model(spec, speedups.precision, quantize), speedups)


def load_on_one_base(specs: Sequence[ModelSpec], quantize: Quantize = "auto") -> list[Model]:
    """Each as `load_for_generation` gives it, with one copy of the weights that they have in common."""
    bases: dict[object, PreTrainedModel] = {}
    built = []
    for spec in specs:
        bits, speedups = _for_generation(spec, quantize)
        bare = ModelSpec(replace(spec.files, adapter=None), spec.device)
        changes_base = spec.new_tokens or (spec.lora and not only_adds_to_base(spec.lora))
        # The layers of bitsandbytes carry hooks, which are tied to the module that they were made for.
        if changes_base or (bits != "none" and kernel_obstacle(bits, spec.device, spec.config)):
            built.append((build_model(spec, speedups.precision, bits), speedups))
            continue
        key = bare.files.folder, bits, speedups.precision, frozenset(speedups.patches) - {FUSED_LORA}
        if key not in bases:
            bases[key] = build_model(bare, speedups.precision, bits)
        base = _sharing_weights(bases[key])
        make_rows(base, range(spec.files.vocab_size, spec.vocab_size))
        built.append((_with_adapter(base, spec, speedups.precision), speedups))
    return [_patched_to_generate(model, speedups) for model, speedups in built]


def _for_generation(
    spec: ModelSpec, quantize: Quantize, checked: Collection[str] | None = None
) -> tuple[Quantize, Speedups]:
    may_step_down = quantize == "auto"
    precision: Precision = "fp32"
    if may_step_down:
        quantize = "int8" if int8_is_faster(spec) else "none"
        precision = "auto" if spec.device.type == "cuda" else precision
    if not has_fast() or (quantize, precision) == ("none", "fp32"):
        return quantize, Speedups()
    if checked is not None:
        return quantize, Speedups(patches=list(checked))
    sample = spec.files.load_tokenizer()(list(_PROBES), add_special_tokens=False).input_ids
    speedups = choose_speedups(spec, sample, precision, quantize, may_refuse=not may_step_down)
    return ("none", Speedups()) if speedups.refusal else (quantize, speedups)


def _patched_to_generate(model: Model, speedups: Speedups) -> Model:
    # In 16 bits the patches count on autocast, which would round the logits. Plain layers give fp32.
    if speedups.patches and speedups.precision == "fp32":
        fast("patch")(model, Hardware(model.device, "fp32"), speedups.patches, generating=True)
        keep_freed_memory()
    return model


def _sharing_weights(base: PreTrainedModel) -> PreTrainedModel:
    """New modules around the same tensors."""
    held = [getattr(module, "matrix", None) for module in base.modules()]
    return copy.deepcopy(base, {id(part): part for part in (*base.parameters(), *base.buffers(), *held)})


def meta_model(spec: ModelSpec) -> PreTrainedModel:
    """The base's layers without any weights, to check settings against before the long load."""
    with torch.device("meta"):
        if spec.scratch:
            return GPT2LMHeadModel(copy.deepcopy(spec.scratch))
        check_supported(spec.files)
        with _building(spec.files, "config.json"):
            return AutoModelForCausalLM.from_config(
                spec.config, trust_remote_code=spec.files.trust_remote_code
            )


def scratch_config(shape: ScratchSection, tokenizer: PreTrainedTokenizerBase) -> GPT2Config:
    return GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=shape.context,
        n_embd=shape.width,
        n_layer=shape.layers,
        n_head=shape.heads,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )


def turn_off_dropout(base: PreTrainedModel) -> None:
    """It costs a seventh of a step, and would make the result depend on the micro-batch. LoRA has its own."""
    for name, module in base.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for rate in ("dropout", "attention_dropout", "hidden_dropout"):
            if isinstance(vars(module).get(rate), float):
                setattr(module, rate, 0.0)


def _load_base(
    spec: ModelSpec, dtype: torch.dtype = torch.float32, quantize: Quantization = "none"
) -> PreTrainedModel:
    """What is not quantized is fp32, but for the frozen blocks on a GPU."""
    files, device = spec.files, spec.device
    if quantize in ("int8", "nf4") and spec.lora and rewrites_base(spec.lora.init_lora_weights):
        raise UserError(
            f"{files.adapter} rewrites its base when it loads (init_lora_weights), which needs float "
            "weights. Do not quantize it, or run `lorakit merge` on it first."
        )
    files.check_finite()
    bits = saved_quantization(files)  # A base that was saved in bitsandbytes form stays as it is.
    if quantize not in ("none", "streamed", bits):
        check_float(files, f"quantizing to {quantize}")
        bits = "int8" if quantize == "int8" else "nf4"
    if bits == quantize == "none" and (dtype == torch.float32 or device == CPU):
        return _from_pretrained(files, device)

    from lorakit.model import quantize as low

    if bits != "none" and kernel_obstacle(bits, device, files.config):
        options = low.bitsandbytes_options(files, bits, dtype)
        return low.keep_trainable(_from_pretrained(files, device, **options))
    # Loaded in 16 bits, a model would have its constants rounded, and what its file keeps in fp32.
    with reading(files.name, "weights"):
        options = {"state_dict": low.streamed_weights(files)}
        if (files.folder / "generation_config.json").exists():
            options["generation_config"] = GenerationConfig.from_pretrained(files.folder)
    model = _from_pretrained(files, CPU, meta_model(spec), **options).requires_grad_(False)
    if bits == "int8":
        return low.to_int8(model)
    return model if quantize == "streamed" else low.to_gpu_in_16_bits(model, dtype, device)


@no_bars()
def _from_pretrained(
    files: ModelFiles, device: torch.device, like: PreTrainedModel | None = None, **options: Any
) -> PreTrainedModel:
    """From the folder; or from a `state_dict`, as a model `like` that one."""
    use_safetensors = files.weight_files[0].suffix == ".safetensors"
    with _building(files, "weights"):
        model, report = (type(like) if like else AutoModelForCausalLM).from_pretrained(
            None if like else files.folder,
            config=like.config if like else None,
            device_map={"": device},
            dtype=torch.float32,
            use_safetensors=use_safetensors,
            trust_remote_code=files.trust_remote_code,
            # By default it fetches kernels from the Hub, and each train() or eval() undoes our patches.
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    # transformers fills these in at random, and only logs it.
    if absent := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise UserError(
            f"{files.name}: {len(absent)} weights that a causal language model needs are missing or of "
            f"another shape, such as {absent[0]}. Name a whole model of the GPT kind."
        )
    model.name_or_path, model.config.name_or_path = files.name, files.folder
    return model


@contextmanager
def _building(files: ModelFiles, what: str) -> Iterator[None]:
    """Around the making of a model from its files."""
    # A model's own code may lie in another repository.
    with reading(files.name, f"{what} as a causal language model"), offline(not files.trust_remote_code):
        yield
