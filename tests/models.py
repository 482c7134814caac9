"""What the tests of models and training share."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lorakit.data.records import Example
from lorakit.fast.head import SPARSE_HEAD
from lorakit.fast.patches import patch, patch_names
from lorakit.inference.engine import Engine
from lorakit.inference.request import Request
from lorakit.model import FUSED_HEAD, PACKING
from lorakit.model.files import find_model
from lorakit.model.load import ModelSpec, build_model, meta_model
from lorakit.model.logprobs import token_logprobs
from lorakit.model.lora import lora_config
from lorakit.recipe import LoraSection, ModelSection
from lorakit.system.hardware import CPU, choose_hardware
from lorakit.training.collator import collator_for

EXACT = choose_hardware("cpu", "fp32")
# By what the machine has. To ask the kernel's self-check would let a wrong kernel skip its own tests.
needs_int8 = pytest.mark.skipif(
    not any(map(torch.cpu.get_capabilities().get, ("avx2", "dot"))), reason="the kernels need AVX2 or NEON"
)


def base_spec(folder, **fields):
    return ModelSpec(find_model(ModelSection(name=folder)), **fields)


def lora_spec(folder, new_tokens=0, device=CPU, **lora):
    spec = base_spec(folder, device=device, train=True)
    first = len(spec.files.load_tokenizer())
    ids = range(first, first + new_tokens)
    config = lora_config(LoraSection(**lora), meta_model(spec), ids)
    return replace(spec, new_tokens=dict.fromkeys(ids, ()), lora=config)


def lora_model(folder, *, new_tokens=0, quantize="none", hardware=EXACT, **lora):
    """A peft model whose B matrices and token rows are not at their start, where most faults hide."""
    model = build_model(lora_spec(folder, new_tokens, hardware.device, **lora), hardware.precision, quantize)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "trainable_tokens_delta" in name:
                parameter.normal_(std=0.05)
    return model.eval()


def all_patches(model, hardware=EXACT, sparse=False):
    """Unchecked: the parity check would drop a wrong patch, and its test would pass without it."""
    return patch(model, hardware, [name for name in patch_names() if sparse or name != SPARSE_HEAD])


def random_examples(vocabulary, lengths=(9, 2, 31, 9, 9), seed=0):
    """Examples with an unlearned start, each ending in the vocabulary's last token."""
    rng = np.random.default_rng(seed)
    return [
        Example(
            input_ids=np.append(rng.integers(vocabulary, size=n - 1), vocabulary - 1),
            loss_mask=np.arange(n) > n // 3,
        )
        for n in lengths
    ]


def target_count(example):
    return int(example["loss_mask"][1:].sum())


def patched_logprobs(model, patches, examples):
    """Call it with the patches applied."""
    collator = collator_for(SimpleNamespace(pad_token_id=0, eos_token_id=0), packs=patches.packs)
    return token_logprobs(model, collator(examples), patches.head)


def patched_loss_and_gradients(model, patches, examples):
    with patches.applied():
        loss = -torch.cat(patched_logprobs(model, patches, examples)).sum()
        return loss, gradients(model, loss)


def stock_loss(model, examples):
    """The summed loss by transformers' own code, one example at a time."""
    total = 0
    for example in examples:
        ids = torch.tensor(example["input_ids"], dtype=torch.long, device=model.device)[None]
        labels = ids.where(torch.tensor(example["loss_mask"], device=model.device), -100)
        total = total + model(input_ids=ids, labels=labels).loss * target_count(example)
    return total


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.requires_grad}


def assert_near_stock_peft(
    folder, hardware, quantize="none", checkpointing=False, cosine=0.995, slack=1, sparse=False, **lora
):
    reference = lora_model(folder, new_tokens=2, **lora)
    model = lora_model(folder, new_tokens=2, quantize=quantize, hardware=hardware, **lora)
    model.load_state_dict({n: p for n, p in reference.named_parameters() if p.requires_grad}, strict=False)
    if checkpointing:
        model.gradient_checkpointing_enable()
    patches, examples = all_patches(model, hardware, sparse), random_examples(model.config.vocab_size)
    for example in examples:
        # The added tokens are read often. At a single position, rounding has nothing to average over.
        example["input_ids"][1:-1:4] = model.config.vocab_size - 1
        example["input_ids"][2:-1:8] = model.config.vocab_size - 2
    model.train("dropout" not in lora)
    (loss, got), expected = (
        patched_loss_and_gradients(model, patches, examples),
        stock_loss(reference, examples),
    )
    assert loss.item() == pytest.approx(expected.item(), rel=0.003 * slack)
    for name, exact in gradients(reference, expected).items():
        assert got[name].dtype == torch.float32
        assert torch.cosine_similarity(got[name].cpu().flatten(), exact.flatten(), dim=0) > cosine, name
        assert got[name].norm().item() == pytest.approx(exact.norm().item(), rel=0.05 * slack), name
    assert {PACKING, FUSED_HEAD} <= set(patches.names)
    return model, patches


def generate(model, prompts, config, stop_ids):
    """Each prompt's new ids."""
    return [request.ids for request in Engine(model).run(Request(ids, config, stop_ids) for ids in prompts)]
