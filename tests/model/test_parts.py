"""Parts are known by what they compute. Their near relatives, of the very same classes, are left alone."""

import pytest
import torch
from torch import nn
from transformers import Gemma3nTextConfig, LlamaConfig, Phi3Config
from transformers.activations import ACT2FN
from transformers.models.cohere import modeling_cohere as cohere
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.gemma3n.modeling_gemma3n import Gemma3nTextMLP
from transformers.models.llama import modeling_llama as llama
from transformers.models.phi3.modeling_phi3 import Phi3MLP

from lorakit.model.parts import feed_forwards, is_gelu, rms_norm_of, turns_halves

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}


class Unheard(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.c, self.b, self.a, self.formula = nn.Linear(8, 4), nn.Linear(4, 8), nn.Linear(4, 8), formula

    def forward(self, x):
        return self.formula(self, x)


class GatedNorm(llama.LlamaRMSNorm):
    def forward(self, x, gate=1):
        return super().forward(x * gate)


def described(part):
    names = {layer: name for name, layer in part.named_children()}
    return [([names[each] for each in found.layers], *found[2:]) for found in feed_forwards([part])]


def test_a_feed_forward_part_of_any_names_and_order():
    part = Unheard(lambda own, x: own.c(own.b(x) * nn.functional.silu(own.a(x))))
    assert described(part) == [(["a", "b", "c"], "silu", True)]
    assert described(Phi3MLP(Phi3Config(**SHAPE))) == [(["gate_up_proj", "down_proj"], "silu", True)]


@pytest.mark.parametrize(
    "formula",
    [
        lambda own, x: own.c(own.b(x).clamp(max=100) * nn.functional.silu(own.a(x))),
        lambda own, x: own.c(own.b(x) * nn.functional.silu(own.a(x))) * 1.001,
        lambda own, x: own.c(own.b(x) * nn.functional.silu(own.a(2 * x))),
        lambda own, x: own.c(own.b(x) * nn.functional.silu(own.a(x))).cumsum(1),
    ],
    ids=["clamped", "scaled", "another input", "mixing tokens"],
)
def test_a_feed_forward_part_that_does_more(formula):
    assert not described(Unheard(formula))


@pytest.mark.parametrize(
    ("name", "curve"),
    [
        *((name, "gelu") for name in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")),
        *((name, "silu") for name in ("silu", "swish")),
        *((name, None) for name in ("gelu", "gelu_10", "quick_gelu", "relu")),
    ],
)
def test_curves(name, curve):
    part = llama.LlamaMLP(LlamaConfig(**SHAPE, hidden_act=name))
    assert [found.curve for found in feed_forwards([part])] == [curve] * bool(curve)
    assert is_gelu(ACT2FN[name]) == (curve == "gelu")


def test_layers_of_one_class_and_shape_may_differ():
    config = Gemma3nTextConfig(**SHAPE, num_hidden_layers=2, activation_sparsity_pattern=[0.9, 0.0])
    sparse, dense = (Gemma3nTextMLP(config, layer) for layer in range(2))
    assert [found.part for found in feed_forwards([sparse, dense])] == [dense]


def test_norms():
    assert rms_norm_of(llama.LlamaRMSNorm(32, 1e-5)) == (0, 1e-5)
    assert rms_norm_of(Gemma3RMSNorm(32, 1e-6)) == (1, 1e-6)
    assert not rms_norm_of(nn.LayerNorm(32, bias=False))
    assert not rms_norm_of(GatedNorm(32))


def test_rotary_embeddings():
    assert turns_halves(llama.apply_rotary_pos_emb)
    assert not turns_halves(cohere.apply_rotary_pos_emb)  # It pairs neighbours.


def test_probing_needs_no_weights_and_draws_no_random_number():
    with torch.device("meta"):
        parts = llama.LlamaMLP(LlamaConfig(**SHAPE)), llama.LlamaRMSNorm(32)
    state = torch.get_rng_state()
    assert described(parts[0]) and rms_norm_of(parts[1])
    assert torch.equal(torch.get_rng_state(), state) and parts[1].weight.is_meta
