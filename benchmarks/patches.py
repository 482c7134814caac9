"""What each patch is worth alone: a step with all of them, against a step with all but that one.

    python -m benchmarks.patches MODEL [--quantize int8] [--without NAME ...]

It takes turns, and counts the least CPU time on one thread, so that other work disturbs it little.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from benchmarks.studies import print_table
from lorakit.fast.head import INT8_HEAD
from lorakit.fast.patches import patch, patch_names
from lorakit.model.files import find_model
from lorakit.model.load import ModelSpec, build_model, meta_model
from lorakit.model.logprobs import Batch, Patches, token_logprobs
from lorakit.model.lora import lora_config
from lorakit.recipe import LoraSection, ModelSection
from lorakit.system.allocator import keep_freed_memory
from lorakit.system.hardware import CPU, Hardware
from lorakit.training.collator import PackingCollator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--without", nargs="+", help="default: each patch that the model gets")
    parser.add_argument("--examples", type=int, default=8)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--learned", type=int, default=4, help="tokens at the end of each example")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()

    spec = ModelSpec(find_model(ModelSection(name=options.model)), train=True)
    spec = replace(spec, lora=lora_config(LoraSection(), meta_model(spec), []))
    model, hardware = build_model(spec, quantize=options.quantize), Hardware(CPU, "fp32")
    ids = np.random.default_rng(0).integers(spec.files.vocab_size, size=(options.examples, options.length))
    mask = np.arange(options.length) >= options.length - options.learned
    collate = PackingCollator(spec.files.load_tokenizer())
    batch = collate([{"input_ids": row, "loss_mask": mask} for row in ids])

    everything = patch(model, hardware, patch_names())
    rows = []
    for name in options.without or [name for name in everything.names[1:] if name != INT8_HEAD]:
        # The head stays as it is: in int8 it cannot be made twice.
        others = patch(
            model, hardware, [other for other in everything.names if other not in (name, INT8_HEAD)]
        )
        if INT8_HEAD in everything.names:
            others = replace(others, head=everything.head)
        model.train()
        rounds = [[step(others, batch), step(everything, batch)] for _ in range(options.rounds)]
        (seconds, kept), (usual_seconds, usual_kept) = np.min(rounds, axis=0)
        more = (kept - usual_kept) / ids.size * 1024 / 2**20
        rows.append([name, f"{seconds / usual_seconds - 1:+.1%}", f"{more:+.0f}"])
    print_table(["Without", "Time", "MiB kept for the backward pass, per 1,024 tokens"], rows)


def step(patches: Patches, batch: Batch) -> tuple[float, int]:
    """Its seconds, and the bytes that it keeps for the backward pass."""
    began = time.process_time()
    with patches.applied():
        with saved_storages() as sizes:
            loss = -torch.cat(list(token_logprobs(patches.model, batch, patches.head))).sum()
        loss.backward()
    return time.process_time() - began, sum(sizes.values())


@contextmanager
def saved_storages() -> Iterator[dict[int, int]]:
    sizes: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes


if __name__ == "__main__":
    main()
