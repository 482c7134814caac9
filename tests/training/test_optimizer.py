import math

import pytest
import torch
from torch import nn

from lorakit import UserError
from lorakit.training.optimizer import Muon, orthogonalized
from tests.runs import NAMES, assert_same_weights, metrics, stop_in_step

MUON = {"train.optimizer": "muon", "train.lr": None}


def layer():
    torch.manual_seed(0)
    factors = {"lora_A": (4, 24), "lora_B": (40, 4)}
    parts = {name: nn.ParameterList(torch.randn(shape) for _ in range(2)) for name, shape in factors.items()}
    return nn.ModuleDict({"layer": nn.ModuleDict(parts), "rows": nn.ParameterList([torch.randn(3, 24)])})


def draw_gradients(model):
    for each in model.parameters():
        each.grad = torch.randn_like(each) * torch.linspace(0.1, 3, each.shape[1])


@pytest.mark.parametrize("smallest", [1, 0.1, 0.005])
def test_newton_schulz_equals_the_decomposition(smallest):
    torch.manual_seed(0)
    u, _, vt = torch.linalg.svd(torch.randn(3, 8, 100), full_matrices=False)
    matrices = u * torch.logspace(0, math.log10(smallest), 8) @ vt
    assert torch.linalg.matrix_norm(orthogonalized(1e-6 * matrices) - u @ vt, 2).max() < 0.05
    assert not orthogonalized(0 * matrices).any()


def test_it_equals_muon_written_out_for_one_matrix_and_torchs_adamw():
    model, twin = layer(), layer()
    optimizer, adamw = (
        Muon(model, 0.01, 0.1),
        torch.optim.AdamW(twin.rows.parameters(), 0.01, weight_decay=0.1),
    )
    momenta, channels = [0] * 4, [0] * 4
    for _ in range(3):
        draw_gradients(model)
        optimizer.step()
        twin.rows[0].grad = model.rows[0].grad
        adamw.step()
        for n, (ours, weight) in enumerate(
            zip(model.layer.parameters(), twin.layer.parameters(), strict=True)
        ):
            grad, wide = (each if len(each) == 4 else each.T for each in (ours.grad, weight.data))
            momenta[n] = 0.8 * momenta[n] + grad
            channels[n] = 0.95 * channels[n] + grad.square().mean(0) / grad.square().mean()
            ahead = (grad + 0.8 * momenta[n]) / (channels[n] / channels[n].mean() + 1e-3).sqrt()
            u, _, vt = torch.linalg.svd(ahead, full_matrices=False)
            wide -= 0.01 * (0.3 * math.sqrt(wide.shape[1]) * u @ vt + 0.1 * wide)
    torch.testing.assert_close(model.layer.state_dict(), twin.layer.state_dict(), rtol=0, atol=5e-4)
    torch.testing.assert_close(model.rows[0], twin.rows[0])


@pytest.mark.parametrize("bad_step", [0, 1])
def test_a_skipped_step_leaves_no_trace(bad_step):
    models = []
    for skips in (False, True):
        models.append(model := layer())
        optimizer = Muon(model, 0.01, 0.1)
        for step in range(3):
            if skips and step == bad_step:
                for each in model.parameters():
                    each.grad = torch.full_like(each, math.nan)
                optimizer.found_inf = torch.ones(())
                optimizer.step()
            draw_gradients(model)
            optimizer.found_inf = torch.zeros(())
            optimizer.step()
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "name", "lr"),
    [({"train.lr": None, "train.optimizer": "adamw"}, "adamw", 2e-3), ({"train.lr": None}, "muon", 1e-2)],
)
def test_each_optimizer_has_its_own_rate(work, capsys, settings, name, lr):
    work.fit(**settings)
    state = torch.load(work.output / "run/checkpoint-4/optimizer.pt")["state"][0]
    assert ("momentum" in state, "exp_avg" in state) == (name == "muon", name == "adamw")
    assert f"with {name}" in capsys.readouterr().err
    assert max(metrics(work.output, "lr")) == pytest.approx(lr)


@pytest.mark.parametrize("variant", ["lora", "dora"])
def test_muon_learns_and_resumes_bit_equal(work, variant):
    settings = {**MUON, "tokens.add": NAMES, "lora.variant": variant, "train.max_steps": 8}
    result = work.fit("unbroken", **settings)
    assert result.perplexity < result.base_perplexity
    stop_in_step(work, 4, **settings)
    work.fit(**settings)
    assert_same_weights(work.output, work.folder / "unbroken")


def test_a_run_does_not_resume_with_another_optimizer(work):
    stop_in_step(work, 2)
    with pytest.raises(UserError, match=r"train\.optimizer"):
        work.fit(train={"optimizer": "muon"})


def test_muon_is_for_lora_only(work):
    with pytest.raises(UserError, match="muon"):
        work.fit(train={"optimizer": "muon", "method": "full"})
