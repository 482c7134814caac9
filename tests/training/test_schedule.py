import pytest

from lorakit.recipe import TrainSection
from lorakit.training.trainer import lr_factor


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.854, 0.5, 0.146]), ("constant", [1, 1, 1, 1])],
)
def test_the_rate_rises_and_falls_and_is_never_zero(schedule, after_warmup):
    train = TrainSection(schedule=schedule, warmup=0.3)
    assert [lr_factor(train, 6, step) for step in range(6)] == pytest.approx(
        [0.5, 1, *after_warmup], abs=1e-3
    )
    assert lr_factor(train, 1, 0) == 1
