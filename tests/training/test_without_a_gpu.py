"""What a GPU would ask of the code, as far as the CPU and the meta device can show it."""

import math
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import TrainerCallback

from lorakit.model.load import build_model
from lorakit.model.lora import block_layers
from lorakit.system import hardware as hardware_module
from lorakit.training.optimizer import Muon
from lorakit.training.trainer import LoraTrainer
from tests.models import all_patches, base_spec, lora_model, patched_loss_and_gradients, random_examples
from tests.runs import NAMES, metrics, weights

pytestmark = pytest.mark.slow

META, aten = torch.device("meta"), torch.ops.aten


class Watching(TorchDispatchMode):
    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.watch(
            operator, [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)], result
        )
        return result


@pytest.mark.parametrize("family", ["tiny", "tiny_llama"])
@pytest.mark.parametrize("trains_head", [False, True])
def test_a_step_stays_on_its_device_and_reads_nothing_back(family, trains_head, request, monkeypatch):
    """A tensor on the meta device has no values, so whatever would make the host wait raises an error."""
    model = lora_model(request.getfixturevalue(family), new_tokens=0 if trains_head else 2)
    if trains_head:
        model.get_output_embeddings().requires_grad_()
    monkeypatch.setattr("lorakit.fast.ops.float_obstacle", lambda: "as on a GPU")
    monkeypatch.setattr("lorakit.fast.head._scale_and_cap", lambda _: (1.0, 30.0))  # It needs values.
    monkeypatch.setattr("lorakit.fast.patches.token_bytes", lambda _: 1)  # So does this.
    for each in [*model.parameters(), *model.buffers()]:
        moved = each.to(META)
        torch.utils.swap_tensors(
            each, type(each)(moved, each.requires_grad) if type(each) is not Tensor else moved
        )
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextmanager(lambda: iter([None]))())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    patches, examples = all_patches(model), random_examples(model.config.vocab_size)

    def on_one_device(operator, tensors, _):
        assert len({each.device for each in tensors if each.dim()}) <= 1, operator

    with Watching(on_one_device):
        loss, gradients = patched_loss_and_gradients(model.train(), patches, [*examples, examples[0]])
        Muon(model, 0.01, 0.1).step()
    assert {each.device for each in (loss, *gradients.values())} == {META}


def test_weights_reach_the_device_in_their_final_type(tiny):
    sent = []

    def note(operator, tensors, result):
        if operator is aten._to_copy.default and result.is_meta and tensors[0].is_cpu:
            sent.append(result.numel() * result.element_size())

    with Watching(note):
        model = build_model(base_spec(tiny, device=META), "bf16")
    assert {layer.weight.dtype for layer in block_layers(model).values()} == {torch.bfloat16}
    assert model.get_input_embeddings().weight.dtype == torch.float32
    assert {each.device for each in model.parameters()} == {META}
    held = sum(each.numel() * each.element_size() for each in [*model.parameters(), *model.buffers()])
    assert sum(sent) == held


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_host_waits_once_a_step(work, optimizer, monkeypatch):
    """All that stems from the model counts as on the device. Reading it waits, unless nothing was queued."""
    monkeypatch.setattr("lorakit.fast.ops.float_obstacle", lambda: "as on a GPU")
    on_device, waits, queued = torch.utils.weak.WeakIdKeyDictionary(), [], []

    def read(tensor):
        if tensor in on_device and queued:
            waits[-1] += 1
            queued.clear()

    def follow(operator, tensors, result):
        if operator in (aten._local_scalar_dense.default, aten.nonzero.default):
            read(tensors[0])
        elif any(each in on_device for each in tensors):
            on_device.update({each: True for each in tree_leaves(result) if isinstance(each, Tensor)})
            if any(each.numel() > 1 for each in tensors):
                queued.append(operator)

    class Count(TrainerCallback):
        def on_step_begin(self, *_, model, **parts):
            on_device.update(dict.fromkeys(model.parameters(), True))
            waits.append(0)

    for name in ("tolist", "numpy"):
        real = getattr(Tensor, name)
        monkeypatch.setattr(Tensor, name, lambda self, real=real, **keys: read(self) or real(self, **keys))
    train = {"optimizer": optimizer, "micro_batch_size": 1, "save_epochs": None}
    with Watching(follow):
        work.fit(tokens={"add": NAMES}, train=train, callbacks=[Count()])
    assert waits[:-1] == [1, 1, 1]  # The last step evaluates and saves.


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_fp16_skips_the_steps_that_overflow_and_learns(work, optimizer, monkeypatch, capsys):
    train = {"optimizer": optimizer, "max_steps": 30, "save_epochs": None, "lr": 2e-3}
    in_fp32 = work.fit("fp32", tokens={"add": NAMES}, train=train)
    scaler, begin = torch.amp.GradScaler("cpu", init_scale=2.0**22), LoraTrainer.__init__

    def with_scaler(self, *parts, **options):
        begin(self, *parts, **options)
        self.accelerator.scaler, self.accelerator.native_amp = scaler, True

    monkeypatch.setattr(hardware_module, "_native_precisions", lambda _: ["fp16", "fp32"])
    monkeypatch.setattr(LoraTrainer, "__init__", with_scaler)
    in_fp16 = work.fit(tokens={"add": NAMES}, train=train | {"precision": "fp16"})
    skipped = metrics(work.output, "loss").count(None)
    assert skipped == capsys.readouterr().err.count("was skipped") == 22 - math.log2(scaler.get_scale()) > 0
    assert all(each.isfinite().all() for each in weights(work.output).values())
    assert in_fp16.eval_loss == pytest.approx(in_fp32.eval_loss, rel=0.05)


def test_each_fit_is_a_run_of_its_own_in_wandb_and_begins_at_step_0(work, monkeypatch):
    runs, wandb = [], MagicMock(run=None, __spec__=ModuleSpec("wandb", None))

    def init(**_):
        runs.append([])
        wandb.run = MagicMock()

    wandb.init, wandb.log = init, lambda logs: runs[-1].append(logs)
    wandb.finish = lambda: setattr(wandb, "run", None)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setitem(sys.modules, "wandb.sdk.lib.config_util", SimpleNamespace(ConfigError=KeyError))
    results = [work.fit(name, report={"to": ["wandb"]}) for name in ("first", "second")]
    assert [run[0]["eval/loss"] for run in runs] == [
        pytest.approx(math.log(each.base_perplexity)) for each in results
    ]
