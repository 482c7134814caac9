import numpy as np
import pytest

from lorakit import UserError
from lorakit.model import memory
from lorakit.recipe import TrainSection
from tests.models import lora_spec


@pytest.fixture
def choose(tiny, monkeypatch):
    """The plan for steps of 16 blocks of 100, where a token costs 10 bytes, or 2 with checkpointing."""
    spec = lora_spec(tiny)

    def estimate(self, tokens, checkpointing):
        return {"none": 4000, "int8": 2000, "nf4": 1000}[self.quantize] + tokens * (
            2 if checkpointing else 10
        )

    def choose(available, earlier_tokens=0, **train):
        monkeypatch.setattr(memory.MemoryEstimate, "peak", estimate)
        monkeypatch.setattr(memory, "available_memory", lambda _: available)
        train = TrainSection(batch_size=16, **train)
        plan = memory.plan_memory(spec, train, np.full(40, 100), earlier_tokens=earlier_tokens)
        return plan.tokens, plan.gradient_checkpointing

    return choose


def test_the_micro_batch_shrinks_before_checkpointing_is_turned_on(choose):
    assert choose(10**6) == (1024, False)
    assert choose(7000) == (256, False)
    assert choose(5000) == (100, False)
    assert choose(4600) == (256, True)


def test_a_resumed_run_keeps_its_micro_batch(choose):
    assert choose(10**6, earlier_tokens=256) == (256, False)


@pytest.mark.parametrize(
    ("width", "length", "shared", "tokens"),
    [(1024, 256, 0, 256), (512, 256, 0, 1024), (1024, 64, 0, 1024), (1024, 256, 100, 1024)],
)
def test_a_wide_model_takes_long_examples_singly_unless_they_begin_alike(tiny, width, length, shared, tokens):
    spec = lora_spec(tiny)
    spec.config.n_embd = width
    plan = memory.plan_memory(
        spec, TrainSection(batch_size=16), np.full(40, length), available=2**40, shared=shared
    )
    assert plan.tokens == tokens


def test_if_nothing_fits_the_setting_that_would_is_named(choose):
    for available, remedy in {
        3000: "model.quantize: int8",
        1500: "model.quantize: nf4",
        10: "smaller model",
    }.items():
        with pytest.raises(UserError, match=remedy):
            choose(available)
    with pytest.raises(UserError, match="micro_batch_size: 1"):
        choose(5000, micro_batch_size=16)
    assert choose(10, micro_batch_size=2, gradient_checkpointing=False) == (200, False)
